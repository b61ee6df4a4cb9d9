//! Sends and receives the updates between members. Only the latest update from each sender is kept,
//! and a member repeats its own update for as long as it waits for an answer.
//!
//! A neighbour that is early needs no queue: its update is kept, and its tensors stay in its own
//! slot.
//!
//! [`Member::receive`] takes a message, and [`Member::send_updates`] sends the updates that are
//! due.

use std::collections::BTreeSet;

use super::{Context, Member};
use crate::cluster::{Duration, Level, MemberId, Moment};
use crate::sharing::announcement::{Occupant, TrainerToken};
use crate::sharing::messages::{Body, Message, Offer, Update};
use crate::sharing::{EdgeState, MAX_VERTICES, Output};

/// How often an unanswered update is sent again.
const RESEND_INTERVAL: Duration = Duration::from_millis(400);
/// A member that leaves updates unanswered this long is avoided, even if its node seems up.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long a neighbour whose lanes or agent failed is avoided.
const AVOID_TIME: Duration = Duration::from_secs(30);
/// The most contacts of one member. Updates from further members are dropped.
const MAX_CONTACTS: usize = 2 * MAX_VERTICES as usize;

/// The state of a member's conversation with one other trainer.
pub struct Contact {
    /// The id under which the trainer last attached.
    id: MemberId,
    /// The latest update, with the id that it was sent under.
    update: Option<(MemberId, Update)>,
    /// When the latest update arrived.
    heard_at: Option<Moment>,
    is_update_due: bool,
    last_sent: Moment,
    /// Since when this member has waited for an update.
    unanswered_since: Option<Moment>,
    /// When a lane from the trainer last failed.
    lane_failed_at: Option<Moment>,
    /// Until when the edge to the trainer is left out, after its lanes or its agent failed.
    avoided_until: Option<Moment>,
}

impl Contact {
    pub fn latest_update(&self) -> Option<&Update> {
        self.update.as_ref().map(|(_, update)| update)
    }
}

impl Member {
    /// The latest update from a trainer.
    pub(super) fn update_of(&self, token: TrainerToken) -> Option<&Update> {
        self.contacts.get(&token)?.latest_update()
    }

    /// As `update_of`, but ignores an update from another incarnation of the agent, whose offers
    /// are void.
    pub(super) fn update_from(&self, occupant: &Occupant) -> Option<&Update> {
        let (from, update) = self.contacts.get(&occupant.token)?.update.as_ref()?;
        (*from == occupant.id).then_some(update)
    }

    /// Why this member cannot exchange with `occupant` now, if it cannot.
    pub(super) fn obstacle(&self, cx: &Context, occupant: &Occupant) -> Option<EdgeState> {
        let contact = self
            .contacts
            .get(&occupant.token)
            .filter(|c| c.id == occupant.id);
        let is_avoided = contact.is_some_and(|contact| contact.avoided_until.is_some());
        (cx.membership.presence(&occupant.id).err()).or(is_avoided.then_some(EdgeState::Broken))
    }

    /// That trainer's member, if this member can exchange with it now.
    pub(super) fn reachable<'a>(
        &self,
        cx: &Context<'a>,
        token: TrainerToken,
    ) -> Option<&'a Occupant> {
        (cx.membership.find(token)).filter(|occupant| self.obstacle(cx, occupant).is_none())
    }

    fn contact(&mut self, token: TrainerToken, id: &MemberId) -> &mut Contact {
        let contact = self.contacts.entry(token).or_insert_with(|| Contact {
            id: id.clone(),
            update: None,
            heard_at: None,
            is_update_due: false,
            last_sent: Moment::START,
            unanswered_since: None,
            lane_failed_at: None,
            avoided_until: None,
        });
        if contact.id < *id {
            contact.id = id.clone();
            contact.unanswered_since = None;
            contact.avoided_until = None;
        }
        contact
    }

    pub(super) fn queue_update(&mut self, occupant: &Occupant) {
        self.contact(occupant.token, &occupant.id).is_update_due = true;
    }

    /// Queues an update for each neighbour that the attempt concerns, and for any other member that
    /// has made an offer for the attempt's round.
    pub(super) fn queue_updates(&mut self) {
        let Some(attempt) = self.attempt() else {
            return;
        };
        let offered = attempt.edges.iter().filter(|edge| edge.offered);
        let occupants = offered.filter_map(|edge| edge.occupant.as_ref());
        let occupants: Vec<_> = (occupants
            .chain(attempt.payments.iter().map(|(occupant, _)| occupant))
            .cloned())
        .collect();
        let round = attempt.round;
        for occupant in &occupants {
            self.queue_update(occupant);
        }
        for contact in self.contacts.values_mut() {
            let offer = contact
                .latest_update()
                .and_then(|update| update.offer.as_ref());
            contact.is_update_due |=
                offer.is_some_and(|offer| offer.round <= round && !offer.is_done_pulling);
        }
    }

    /// Notes that a lane from `occupant` has failed, and returns whether another lane from it
    /// failed a short while ago.
    pub(super) fn breaks_again(&mut self, cx: &Context, occupant: &Occupant) -> bool {
        let before = self
            .contact(occupant.token, &occupant.id)
            .lane_failed_at
            .replace(cx.now);
        before.is_some_and(|before| cx.now - before < AVOID_TIME * 2.0)
    }

    /// Leaves out the edge to `occupant` for a while.
    pub(super) fn avoid(&mut self, cx: &mut Context, occupant: &Occupant, cause: &str) {
        if self.obstacle(cx, occupant).is_none() {
            self.contact(occupant.token, &occupant.id).avoided_until = Some(cx.now + AVOID_TIME);
            let own = &self.info.occupant.name;
            let name = &occupant.name;
            let text = format!("{own} mixes without {name} for {AVOID_TIME}: {cause}");
            cx.log_event(Level::Warning, "neighbour_avoided", text);
        }
    }

    /// Takes a message from another member.
    pub fn receive(&mut self, cx: &mut Context, from: MemberId, body: Body) {
        match body {
            Body::Update(update) => self.receive_update(cx, from, update),
            Body::Describe => {
                let layout = (*self.spec.layout).clone();
                let method = self.spec.method.to_string();
                self.send(cx, &from, Body::Schema { layout, method });
            }
            Body::Schema { layout, method } => self.take_schema(cx, &layout, &method),
        }
    }

    /// Keeps an update if it is the latest, and queues a reply if the sender needs one.
    fn receive_update(&mut self, cx: &mut Context, from: MemberId, update: Update) {
        if self.contacts.len() >= MAX_CONTACTS && !self.contacts.contains_key(&update.token) {
            return;
        }
        let is_offer_late = update.offer.as_ref().is_some_and(|offer| {
            !offer.is_done_pulling && offer.round < self.position(update.token)
        });
        let holds_needless_slot = self.holds_needless_slot(&update);
        let contact = self.contact(update.token, &from);
        let previous = contact.update.as_ref();
        if previous.is_some_and(|(id, previous)| (id, previous.number) >= (&from, update.number)) {
            return;
        }
        let previous = previous.map(|(_, previous)| previous);

        // The sender can free such a slot only when it hears that this member has no claim on it.
        let has_ended_attempt =
            previous.is_none_or(|previous| previous.last_ended_attempt < update.last_ended_attempt);
        let awaits_release = has_ended_attempt && holds_needless_slot;

        // The sender waits on an offer until it hears that this member will not take it up.
        let has_new_offer = update.offer.is_some()
            && previous.is_none_or(|previous| previous.offer != update.offer);
        let is_avoided = contact.avoided_until.is_some();
        let awaits_refusal = has_new_offer && (is_offer_late || is_avoided);

        contact.is_update_due |= update.wants_reply || awaits_release || awaits_refusal;
        contact.heard_at = Some(cx.now);
        contact.unanswered_since = None;
        contact.update = Some((from, update));
    }

    /// Whether the sender of `update` keeps the slot of an ended attempt on which this member has
    /// no claim.
    fn holds_needless_slot(&self, update: &Update) -> bool {
        let (_, claims) = self.ledger.statement(update.token);
        update.held_attempts.iter().any(|&attempt| {
            let is_claimed = claims
                .iter()
                .any(|claim| claim.recipient_attempt == attempt);
            attempt <= update.last_ended_attempt && !is_claimed
        })
    }

    /// How long `occupant` has been silent. If it was never heard, the clock starts now.
    pub(super) fn measure_silence(&mut self, now: Moment, occupant: &Occupant) -> Duration {
        let contact = self.contact(occupant.token, &occupant.id);
        now - *contact.heard_at.get_or_insert(now)
    }

    /// Ends the avoidances that are over, and forgets the members that have gone.
    pub(super) fn review_contacts(&mut self, cx: &Context) {
        let ledger = &self.ledger;
        let attempt = self.step.as_ref().and_then(|s| s.attempt.as_ref());
        self.contacts.retain(|&token, contact| {
            // A member that is absent is left out anyway, so its avoidance ends.
            let is_absent = cx.membership.presence(&contact.id).is_err();
            (contact.avoided_until).take_if(|until| cx.now >= *until || is_absent);
            // Keep a recent sender, whose announcement may be on the way.
            let is_recent = contact
                .heard_at
                .is_some_and(|heard| cx.now - heard < SILENCE_LIMIT);
            let is_used = attempt.is_some_and(|attempt| attempt.edge_to(token).is_some());
            let is_needed = is_used || ledger.deals_with(token);
            cx.membership.knows(token) || is_recent || is_needed
        });
    }

    /// The trainers from which this member needs an update: to settle an account, or to finish an
    /// edge of its attempt.
    fn awaited_trainers(&self) -> BTreeSet<TrainerToken> {
        let unsettled = self.ledger.unsettled(|token| self.update_of(token));
        let mut awaited: BTreeSet<_> = unsettled.map(|(_, peer, _)| peer.token).collect();
        if let Some(attempt) = self.attempt().filter(|attempt| attempt.has_sent_offers()) {
            let edges = attempt.edges.iter().filter(|edge| edge.awaits_neighbour());
            awaited.extend(edges.filter_map(|edge| Some(edge.occupant.as_ref()?.token)));
        }
        awaited
    }

    /// Sends the updates that are due, and avoids the neighbours that have not answered for too
    /// long.
    pub(super) fn send_updates(&mut self, cx: &mut Context) {
        let awaited = self.awaited_trainers();
        let mut due = Vec::new();
        let mut silent = Vec::new();
        for (&token, contact) in &mut self.contacts {
            let occupant = awaited
                .contains(&token)
                .then(|| cx.membership.find(token))
                .flatten();
            let since = occupant.map(|_| contact.unanswered_since.unwrap_or(cx.now));
            // Time in which this agent was paused does not count as the neighbour's silence.
            let has_slept = cx.now - contact.last_sent > RESEND_INTERVAL * 4.0;
            contact.unanswered_since = since.map(|since| if has_slept { cx.now } else { since });
            if contact
                .unanswered_since
                .is_some_and(|since| cx.now - since >= SILENCE_LIMIT)
            {
                silent.extend(occupant);
            }
            let wants_reply = occupant.is_some() && cx.now - contact.last_sent >= RESEND_INTERVAL;
            if std::mem::take(&mut contact.is_update_due) || wants_reply {
                contact.last_sent = cx.now;
                due.push((token, contact.id.clone(), wants_reply));
            }
        }
        for occupant in silent {
            self.avoid(cx, occupant, "its agent does not answer");
        }
        for (token, id, wants_reply) in due {
            self.updates_sent += 1;
            self.send(cx, &id, Body::Update(self.update_to(token, wants_reply)));
        }
    }

    /// The lowest round in which this member may still mix with that trainer. It is a bare round
    /// number, unlike a training state's position.
    fn position(&self, token: TrainerToken) -> u64 {
        self.attempt().map_or(self.round, |attempt| {
            let is_offered = attempt.edge_to(token).is_some_and(|edge| edge.offered);
            attempt.round + u64::from(attempt.has_sent_offers() && !is_offered)
        })
    }

    /// Builds the update for a trainer.
    fn update_to(&self, token: TrainerToken, wants_reply: bool) -> Update {
        let offer = self
            .attempt()
            .filter(|attempt| attempt.has_sent_offers())
            .and_then(|attempt| {
                let edge = attempt.edge_to(token).filter(|edge| edge.offered)?;
                Some(Offer {
                    round: attempt.round,
                    attempt: attempt.number,
                    degree: attempt.degree() as u32,
                    intent: attempt.intent(edge),
                    version: self.version,
                    is_done_pulling: !matches!(edge.state, EdgeState::Waiting | EdgeState::Moving),
                })
            });
        let (held_attempts, claims) = self.ledger.statement(token);
        Update {
            token: self.info.occupant.token,
            number: self.updates_sent,
            wants_reply,
            position: self.position(token),
            avoids: (self.contacts.get(&token)).is_some_and(|c| c.avoided_until.is_some()),
            offer,
            last_ended_attempt: self.ledger.last_ended_attempt,
            acknowledged_attempt: self
                .update_of(token)
                .map_or(0, |update| update.last_ended_attempt),
            held_attempts,
            claims,
        }
    }

    pub(super) fn send(&self, cx: &mut Context, to: &MemberId, body: Body) {
        cx.out.push_back(Output::Send(Box::new(Message {
            run: cx.run.clone(),
            from: self.id(),
            to: to.clone(),
            body,
        })));
    }
}
