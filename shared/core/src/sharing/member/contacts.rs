//! A member's words to and from others: the latest of each is kept, and its own are repeated for
//! as long as it waits for an answer.
//!
//! That one word is also the queue for a neighbour that is early. Its tensors stay where they are.

use std::collections::BTreeSet;

use super::{Cx, Member};
use crate::cluster::{Duration, Level, MemberId, MemberName, Moment};
use crate::sharing::cards::{Seat, Token};
use crate::sharing::messages::{Body, Message, Offer, Word};
use crate::sharing::{EdgeState, MAX_VERTICES, Output};

const RESEND: Duration = Duration::from_millis(400);
/// A member that leaves words unanswered this long is avoided, even if its node seems up.
const SILENCE: Duration = Duration::from_secs(10);
const AVOIDANCE: Duration = Duration::from_secs(30);
/// An account with a member that has not been heard of for this long is written off.
const FORGOTTEN: Duration = Duration::from_secs(3_600);
/// A word from a further member is dropped.
const MAX_CONTACTS: usize = 2 * MAX_VERTICES as usize;

pub struct Contact {
    /// As which it last attached.
    id: MemberId,
    word: Option<(MemberId, Word)>,
    heard: Option<Moment>,
    /// A word to it is due.
    due: bool,
    told: Moment,
    /// Since when this member has waited for a word.
    unanswered: Option<Moment>,
    broke: Option<Moment>,
    avoided_until: Option<Moment>,
}

impl Member {
    pub(super) fn word_of(&self, token: Token) -> Option<&Word> {
        Some(&self.contacts.get(&token)?.word.as_ref()?.1)
    }

    /// As `word_of`, but not from another life of its agent, whose offers are void.
    pub(super) fn word_from(&self, seat: &Seat) -> Option<&Word> {
        let (from, word) = self.contacts.get(&seat.token)?.word.as_ref()?;
        (*from == seat.id).then_some(word)
    }

    pub(super) fn obstacle(&self, cx: &Cx, seat: &Seat) -> Option<EdgeState> {
        let contact = self.contacts.get(&seat.token).filter(|c| c.id == seat.id);
        let is_avoided = contact.is_some_and(|contact| contact.avoided_until.is_some());
        (cx.seating.presence(&seat.id).err()).or(is_avoided.then_some(EdgeState::Broken))
    }

    pub(super) fn reachable<'a>(&self, cx: &Cx<'a>, token: Token) -> Option<&'a Seat> {
        (cx.seating.find(token)).filter(|seat| self.obstacle(cx, seat).is_none())
    }

    fn contact(&mut self, token: Token, id: &MemberId) -> &mut Contact {
        let contact = self.contacts.entry(token).or_insert_with(|| Contact {
            id: id.clone(),
            word: None,
            heard: None,
            due: false,
            told: Moment::START,
            unanswered: None,
            broke: None,
            avoided_until: None,
        });
        if contact.id < *id {
            (contact.id, contact.unanswered, contact.avoided_until) = (id.clone(), None, None);
        }
        contact
    }

    pub(super) fn tell(&mut self, seat: &Seat) {
        self.contact(seat.token, &seat.id).due = true;
    }

    /// Tells all that the turn concerns, and any other that has made an offer for its round.
    pub(super) fn tell_all(&mut self) {
        let Some(turn) = self.turn() else { return };
        let offered = turn.edges.iter().filter(|edge| edge.offered);
        let seats = offered.filter_map(|edge| edge.seat.as_ref());
        let seats: Vec<_> = (seats.chain(turn.payments.iter().map(|p| &p.0)).cloned()).collect();
        let round = turn.round;
        seats.iter().for_each(|seat| self.tell(seat));
        for contact in self.contacts.values_mut() {
            let offer = contact.word.as_ref().and_then(|(_, w)| w.offer.as_ref());
            contact.due |= offer.is_some_and(|offer| offer.round <= round && !offer.served);
        }
    }

    /// Notes that a lane from it has failed, and says whether another did a short while ago.
    pub(super) fn breaks_again(&mut self, cx: &Cx, seat: &Seat) -> bool {
        let before = self.contact(seat.token, &seat.id).broke.replace(cx.now);
        before.is_some_and(|before| cx.now - before < AVOIDANCE * 2.0)
    }

    pub(super) fn avoid(&mut self, cx: &mut Cx, seat: &Seat, cause: &str) {
        if self.obstacle(cx, seat).is_none() {
            self.contact(seat.token, &seat.id).avoided_until = Some(cx.now + AVOIDANCE);
            let (own, name) = (&self.card.seat.name, &seat.name);
            let text = format!("{own} mixes without {name} for {AVOIDANCE}: {cause}");
            cx.note(Level::Warning, "neighbour_avoided", text);
        }
    }

    pub fn receive(&mut self, cx: &mut Cx, from: MemberId, body: Body) {
        match body {
            Body::Word(word) => self.take_word(cx, from, word),
            Body::Describe => {
                let (layout, method) = ((*self.spec.layout).clone(), self.spec.method.to_string());
                self.send(cx, &from, Body::Schema { layout, method });
            }
            Body::Schema { layout, method } => self.take_schema(cx, &layout, &method),
        }
    }

    fn take_word(&mut self, cx: &mut Cx, from: MemberId, word: Word) {
        if self.contacts.len() >= MAX_CONTACTS && !self.contacts.contains_key(&word.token) {
            return;
        }
        let is_passed = |offer: &Offer| !offer.served && offer.round < self.position(word.token);
        let has_passed = word.offer.as_ref().is_some_and(is_passed);
        // One that keeps a slot which this member has no claim on is waiting to hear so.
        let (_, claims) = self.ledger.statement(word.token);
        let is_idle = |&turn: &u64| turn <= word.ended && claims.iter().all(|c| c.other != turn);
        let holds_in_vain = word.holds.iter().any(is_idle);
        let contact = self.contact(word.token, &from);
        let held = contact.word.as_ref();
        if held.is_some_and(|(id, held)| (id, held.number) >= (&from, word.number)) {
            return;
        }
        let has_ended = held.is_none_or(|(_, held)| held.ended < word.ended);
        let is_new_offer = held.is_none_or(|(_, held)| held.offer != word.offer);
        let is_avoided = contact.avoided_until.is_some();
        contact.due |= word.asks
            || has_ended && holds_in_vain
            || is_new_offer && word.offer.is_some() && (has_passed || is_avoided);
        (contact.heard, contact.unanswered) = (Some(cx.now), None);
        contact.word = Some((from, word));
    }

    /// Settles what can be settled, and forgets those who have gone.
    pub(super) fn review_contacts(&mut self, cx: &mut Cx) {
        let open: Vec<_> = self.ledger.peers().cloned().collect();
        for peer in &open {
            let seat = cx.seating.find(peer.token).unwrap_or(peer);
            self.ledger.rename(seat);
            let heard = *self
                .contact(seat.token, &seat.id)
                .heard
                .get_or_insert(cx.now);
            if let Some((_, word)) = &self.contacts[&seat.token].word {
                self.ledger
                    .reconcile(word, !self.spec.method.keeps_the_mean());
            }
            if cx.seating.find(seat.token).is_some() {
                continue;
            }
            let is_here = seat.id.node == self.card.seat.id.node;
            let has_left = is_here || cx.directory.has_left(cx.run, &seat.id);
            let is_replaced =
                !cx.seating.knows(seat.token) && cx.seating.seats.contains_key(&seat.vertex);
            if has_left && !cx.seating.knows(seat.token) {
                self.give_up_on(cx, seat.token, "it has left");
            } else if is_replaced && cx.now - heard >= SILENCE {
                self.give_up_on(cx, seat.token, "another has taken its place");
            } else if cx.now - heard >= FORGOTTEN {
                self.give_up_on(cx, seat.token, "it has not come back");
            }
        }
        let (ledger, turn) = (
            &self.ledger,
            self.step.as_ref().and_then(|s| s.turn.as_ref()),
        );
        self.contacts.retain(|&token, contact| {
            // Its node being down has been reason enough meanwhile.
            let is_absent = cx.seating.presence(&contact.id).is_err();
            (contact.avoided_until).take_if(|until| cx.now >= *until || is_absent);
            // Its card may be on the way.
            let is_recent = contact.heard.is_some_and(|heard| cx.now - heard < SILENCE);
            let is_used = turn.is_some_and(|turn| turn.edge_to(token).is_some());
            cx.seating.knows(token) || is_recent || is_used || ledger.deals_with(token)
        });
    }

    fn give_up_on(&mut self, cx: &mut Cx, token: Token, cause: &str) {
        let open = self.ledger.unsettled(|token| self.word_of(token));
        for (.., unsettled) in open.filter(|(_, peer, _)| peer.token == token) {
            if unsettled.balance.is_one_sided() {
                self.write_off(cx, &unsettled.member, unsettled.round, cause);
            }
        }
        let ended = self.ledger.ended;
        self.ledger
            .forget(|turn, peer| peer.token == token && turn <= ended);
    }

    pub(super) fn write_off(&self, cx: &mut Cx, peer: &MemberName, round: u64, cause: &str) {
        let own = &self.card.seat.name;
        let text = format!("{own} gives up evening out round {round} with {peer}: {cause}");
        cx.note(Level::Warning, "edge_written_off", text);
    }

    /// Sends the words that are due.
    pub(super) fn speak(&mut self, cx: &mut Cx) {
        let open = self.ledger.unsettled(|token| self.word_of(token));
        let mut awaited: BTreeSet<_> = open.map(|(_, peer, _)| peer.token).collect();
        for edge in self
            .turn()
            .filter(|t| t.is_open())
            .iter()
            .flat_map(|t| &t.edges)
        {
            let is_open = edge.state == EdgeState::Waiting || edge.serves.is_some();
            awaited.extend(edge.seat.iter().filter(|_| is_open).map(|seat| seat.token));
        }
        let (mut due, mut silent) = (Vec::new(), Vec::new());
        for (&token, contact) in &mut self.contacts {
            let seat = awaited
                .contains(&token)
                .then(|| cx.seating.find(token))
                .flatten();
            let since = seat.map(|_| contact.unanswered.unwrap_or(cx.now));
            // Time in which this agent did not run is no silence of the other's.
            let has_slept = cx.now - contact.told > RESEND * 4.0;
            contact.unanswered = since.map(|since| if has_slept { cx.now } else { since });
            if contact
                .unanswered
                .is_some_and(|since| cx.now - since >= SILENCE)
            {
                silent.extend(seat);
            }
            let asks = seat.is_some() && cx.now - contact.told >= RESEND;
            if std::mem::take(&mut contact.due) || asks {
                contact.told = cx.now;
                due.push((token, contact.id.clone(), asks));
            }
        }
        for seat in silent {
            self.avoid(cx, seat, "its agent does not answer");
        }
        for (token, id, asks) in due {
            self.words_sent += 1;
            self.send(cx, &id, Body::Word(self.word_to(token, asks)));
        }
    }

    fn position(&self, token: Token) -> u64 {
        self.turn().map_or(self.round, |turn| {
            let is_offered = turn.edge_to(token).is_some_and(|edge| edge.offered);
            turn.round + u64::from(turn.is_open() && !is_offered)
        })
    }

    fn word_to(&self, token: Token, asks: bool) -> Word {
        let offer = self.turn().filter(|turn| turn.is_open()).and_then(|turn| {
            let edge = turn.edge_to(token).filter(|edge| edge.offered)?;
            Some(Offer {
                round: turn.round,
                turn: turn.number,
                degree: turn.degree() as u32,
                stance: turn.stance(edge),
                version: self.version,
                served: !matches!(edge.state, EdgeState::Waiting | EdgeState::Moving),
            })
        });
        let (holds, claims) = self.ledger.statement(token);
        Word {
            token: self.card.seat.token,
            number: self.words_sent,
            asks,
            position: self.position(token),
            avoids: (self.contacts.get(&token)).is_some_and(|c| c.avoided_until.is_some()),
            offer,
            ended: self.ledger.ended,
            heard: self.word_of(token).map_or(0, |word| word.ended),
            holds,
            claims,
        }
    }

    pub(super) fn send(&self, cx: &mut Cx, to: &MemberId, body: Body) {
        cx.out.push_back(Output::Send(Box::new(Message {
            run: cx.run.clone(),
            from: self.id(),
            to: to.clone(),
            body,
        })));
    }
}
