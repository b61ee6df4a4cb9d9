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
use crate::cluster::{Duration, Level, MemberId, MemberName, Moment};
use crate::sharing::announcement::{Occupant, TrainerToken};
use crate::sharing::messages::{Body, Message, Offer, Update};
use crate::sharing::{EdgeState, MAX_VERTICES, Output};

/// How often an unanswered update is sent again.
const RESEND_INTERVAL: Duration = Duration::from_millis(400);
/// A member that leaves updates unanswered this long is avoided, even if its node seems up.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long a neighbour whose lanes or agent failed is avoided.
const AVOID_TIME: Duration = Duration::from_secs(30);
/// An account with a member that has not been heard of for this long is written off.
const WRITE_OFF_AFTER: Duration = Duration::from_secs(3_600);
/// The most contacts of one member. Updates from further members are dropped.
const MAX_CONTACTS: usize = 2 * MAX_VERTICES as usize;

/// The state of a member's conversation with one other trainer.
pub struct Contact {
    /// The id under which the trainer last attached.
    id: MemberId,
    /// The latest update, with the id that it was sent under.
    update: Option<(MemberId, Update)>,
    /// When the latest update arrived.
    heard: Option<Moment>,
    /// An update to the trainer is due.
    due: bool,
    last_sent: Moment,
    /// Since when this member has waited for an update.
    unanswered: Option<Moment>,
    /// When a lane from the trainer last failed.
    broke: Option<Moment>,
    /// Until when the edge to the trainer is left out, after its lanes or its agent failed.
    avoided_until: Option<Moment>,
}

impl Member {
    /// The latest update from a trainer.
    pub(super) fn update_of(&self, token: TrainerToken) -> Option<&Update> {
        Some(&self.contacts.get(&token)?.update.as_ref()?.1)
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
            heard: None,
            due: false,
            last_sent: Moment::START,
            unanswered: None,
            broke: None,
            avoided_until: None,
        });
        if contact.id < *id {
            contact.id = id.clone();
            contact.unanswered = None;
            contact.avoided_until = None;
        }
        contact
    }

    pub(super) fn queue_update(&mut self, occupant: &Occupant) {
        self.contact(occupant.token, &occupant.id).due = true;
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
            let offer = contact.update.as_ref().and_then(|(_, w)| w.offer.as_ref());
            contact.due |= offer.is_some_and(|offer| offer.round <= round && !offer.served);
        }
    }

    /// Notes that a lane from `occupant` has failed, and returns whether another lane from it
    /// failed a short while ago.
    pub(super) fn breaks_again(&mut self, cx: &Context, occupant: &Occupant) -> bool {
        let before = self
            .contact(occupant.token, &occupant.id)
            .broke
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
        let is_passed = |offer: &Offer| !offer.served && offer.round < self.position(update.token);
        let has_passed = update.offer.as_ref().is_some_and(is_passed);
        // A sender that holds a slot on which this member has no claim is waiting to hear that.
        let (_, claims) = self.ledger.statement(update.token);
        let is_idle =
            |&attempt: &u64| attempt <= update.ended && claims.iter().all(|c| c.other != attempt);
        let holds_in_vain = update.holds.iter().any(is_idle);
        let contact = self.contact(update.token, &from);
        let held = contact.update.as_ref();
        if held.is_some_and(|(id, held)| (id, held.number) >= (&from, update.number)) {
            return;
        }
        let has_ended = held.is_none_or(|(_, held)| held.ended < update.ended);
        let is_new_offer = held.is_none_or(|(_, held)| held.offer != update.offer);
        let is_avoided = contact.avoided_until.is_some();
        contact.due |= update.asks
            || has_ended && holds_in_vain
            || is_new_offer && update.offer.is_some() && (has_passed || is_avoided);
        contact.heard = Some(cx.now);
        contact.unanswered = None;
        contact.update = Some((from, update));
    }

    /// Closes the accounts that are settled, and forgets the members that have gone.
    pub(super) fn review_contacts(&mut self, cx: &mut Context) {
        let open: Vec<_> = self.ledger.peers().cloned().collect();
        for peer in &open {
            let occupant = cx.membership.find(peer.token).unwrap_or(peer);
            self.ledger.update_peer_id(occupant);
            let heard = *self
                .contact(occupant.token, &occupant.id)
                .heard
                .get_or_insert(cx.now);
            if let Some((_, update)) = &self.contacts[&occupant.token].update {
                self.ledger
                    .reconcile(update, !self.spec.method.keeps_the_mean());
            }
            if cx.membership.find(occupant.token).is_some() {
                continue;
            }
            let is_here = occupant.id.node == self.info.occupant.id.node;
            let has_left = is_here || cx.directory.has_left(cx.run, &occupant.id);
            let is_replaced = !cx.membership.knows(occupant.token)
                && cx.membership.occupants.contains_key(&occupant.vertex);
            if has_left && !cx.membership.knows(occupant.token) {
                self.give_up_on(cx, occupant.token, "it has left");
            } else if is_replaced && cx.now - heard >= SILENCE_LIMIT {
                self.give_up_on(cx, occupant.token, "another has taken its place");
            } else if cx.now - heard >= WRITE_OFF_AFTER {
                self.give_up_on(cx, occupant.token, "it has not come back");
            }
        }
        let ledger = &self.ledger;
        let attempt = self.step.as_ref().and_then(|s| s.attempt.as_ref());
        self.contacts.retain(|&token, contact| {
            // A member that is absent is left out anyway, so its avoidance ends.
            let is_absent = cx.membership.presence(&contact.id).is_err();
            (contact.avoided_until).take_if(|until| cx.now >= *until || is_absent);
            // Keep a recent sender, whose announcement may be on the way.
            let is_recent = contact
                .heard
                .is_some_and(|heard| cx.now - heard < SILENCE_LIMIT);
            let is_used = attempt.is_some_and(|attempt| attempt.edge_to(token).is_some());
            cx.membership.knows(token) || is_recent || is_used || ledger.deals_with(token)
        });
    }

    /// Writes off the accounts of past attempts with a trainer.
    fn give_up_on(&mut self, cx: &mut Context, token: TrainerToken, cause: &str) {
        let open = self.ledger.unsettled(|token| self.update_of(token));
        for (.., unsettled) in open.filter(|(_, peer, _)| peer.token == token) {
            if unsettled.balance.is_one_sided() {
                self.write_off(cx, &unsettled.member, unsettled.round, cause);
            }
        }
        let ended = self.ledger.ended;
        self.ledger
            .forget(|attempt, peer| peer.token == token && attempt <= ended);
    }

    /// Logs that a one-sided edge will never be compensated.
    pub(super) fn write_off(&self, cx: &mut Context, peer: &MemberName, round: u64, cause: &str) {
        let own = &self.info.occupant.name;
        let text = format!("{own} gives up evening out round {round} with {peer}: {cause}");
        cx.log_event(Level::Warning, "edge_written_off", text);
    }

    /// Sends the updates that are due.
    pub(super) fn send_updates(&mut self, cx: &mut Context) {
        let open = self.ledger.unsettled(|token| self.update_of(token));
        let mut awaited: BTreeSet<_> = open.map(|(_, peer, _)| peer.token).collect();
        for edge in self
            .attempt()
            .filter(|t| t.is_open())
            .iter()
            .flat_map(|t| &t.edges)
        {
            let is_open = edge.state == EdgeState::Waiting || edge.serves.is_some();
            awaited.extend(
                edge.occupant
                    .iter()
                    .filter(|_| is_open)
                    .map(|occupant| occupant.token),
            );
        }
        let mut due = Vec::new();
        let mut silent = Vec::new();
        for (&token, contact) in &mut self.contacts {
            let occupant = awaited
                .contains(&token)
                .then(|| cx.membership.find(token))
                .flatten();
            let since = occupant.map(|_| contact.unanswered.unwrap_or(cx.now));
            // Time in which this agent was paused does not count as the neighbour's silence.
            let has_slept = cx.now - contact.last_sent > RESEND_INTERVAL * 4.0;
            contact.unanswered = since.map(|since| if has_slept { cx.now } else { since });
            if contact
                .unanswered
                .is_some_and(|since| cx.now - since >= SILENCE_LIMIT)
            {
                silent.extend(occupant);
            }
            let asks = occupant.is_some() && cx.now - contact.last_sent >= RESEND_INTERVAL;
            if std::mem::take(&mut contact.due) || asks {
                contact.last_sent = cx.now;
                due.push((token, contact.id.clone(), asks));
            }
        }
        for occupant in silent {
            self.avoid(cx, occupant, "its agent does not answer");
        }
        for (token, id, asks) in due {
            self.updates_sent += 1;
            self.send(cx, &id, Body::Update(self.update_to(token, asks)));
        }
    }

    /// The lowest round in which this member may still mix with that trainer. It is a bare round
    /// number, unlike a training state's position.
    fn position(&self, token: TrainerToken) -> u64 {
        self.attempt().map_or(self.round, |attempt| {
            let is_offered = attempt.edge_to(token).is_some_and(|edge| edge.offered);
            attempt.round + u64::from(attempt.is_open() && !is_offered)
        })
    }

    /// Builds the update for a trainer.
    fn update_to(&self, token: TrainerToken, asks: bool) -> Update {
        let offer = self
            .attempt()
            .filter(|attempt| attempt.is_open())
            .and_then(|attempt| {
                let edge = attempt.edge_to(token).filter(|edge| edge.offered)?;
                Some(Offer {
                    round: attempt.round,
                    attempt: attempt.number,
                    degree: attempt.degree() as u32,
                    intent: attempt.intent(edge),
                    version: self.version,
                    served: !matches!(edge.state, EdgeState::Waiting | EdgeState::Moving),
                })
            });
        let (holds, claims) = self.ledger.statement(token);
        Update {
            token: self.info.occupant.token,
            number: self.updates_sent,
            asks,
            position: self.position(token),
            avoids: (self.contacts.get(&token)).is_some_and(|c| c.avoided_until.is_some()),
            offer,
            ended: self.ledger.ended,
            heard: self.update_of(token).map_or(0, |update| update.ended),
            holds,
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
