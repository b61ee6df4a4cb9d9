//! The first half of a step: it finds its round and its neighbours, and has the tensors loaded and
//! packed.
//!
//! Start at [`Member::prepare`]. [`Member::load`] and [`Member::packed`] follow it, in that order.

use std::collections::BTreeMap;

use super::attempt::{Attempt, Edge, Inflow, Phase};
use super::{Context, Member};
use crate::cluster::{Duration, Level, MemberName, list, sanitize};
use crate::sharing::announcement::Occupant;
use crate::sharing::messages::Body;
use crate::sharing::{EdgeState, Ending, Output, Rejection, Vertex, Wait, WaitKind};
use crate::tensor::Layout;

/// How long a member whose schema differs waits for the run's schema, to describe the difference.
const SCHEMA_WAIT: Duration = Duration::from_secs(2);
/// Every this many rounds, CHOCO's sum is rebuilt from whole copies, so that its rounding errors
/// cannot move the mean.
const REFRESH_ROUNDS: u64 = 1_000;
/// Up to this many bytes, a member uses a second slot rather than wait for its neighbours.
const CHEAP_SLOT_BYTES: usize = 8 << 20;
/// How long a member that retries a round waits to hear what its last attempt owes. The wait must
/// be short: the neighbour is in that very round, and may be waiting for this member through
/// others.
const SETTLEMENT_WAIT: Duration = Duration::from_secs(2);

fn wait(kind: WaitKind, who: Vec<MemberName>, text: String) -> Wait {
    Wait { kind, who, text }
}

impl Member {
    /// Opens an attempt for a step that has none, or notes what it waits for.
    pub(super) fn prepare(&mut self, cx: &mut Context) {
        if self.step.is_none() || self.attempt().is_some() {
            return;
        }
        let obstacle = self.try_to_prepare(cx).err();
        if let Some(step) = &mut self.step {
            let kind = |wait: &Option<Wait>| wait.as_ref().map(|wait| wait.kind);
            if kind(&step.wait) != kind(&obstacle) {
                step.last_progress = cx.now;
            }
            step.wait = obstacle;
        }
    }

    /// Opens an attempt at the member's next round. The error says what it must wait for first.
    fn try_to_prepare(&mut self, cx: &mut Context) -> Result<(), Wait> {
        if let Some(text) = cx.assembly {
            return Err(wait(WaitKind::Assembly, Vec::new(), text.to_owned()));
        }
        self.check_fit(cx)?;
        let unfinished = self.unfinished_neighbours(cx);
        if !unfinished.is_empty() {
            let text = format!("{} to finish the round before", list(&unfinished));
            return Err(wait(WaitKind::Finish, unfinished, text));
        }
        let occupant = &self.info.occupant;
        let placed = match cx.epochs.has_member(&occupant.id) {
            true => cx.epochs.place(occupant, self.round, self.alone),
            false => cx.epochs.place_leaver(occupant, self.round),
        };
        let Some((round, epoch)) = placed else {
            return Err(self.unplaced(cx));
        };
        let neighbours = epoch.neighbours(occupant.vertex, round);
        if self.spec.trains && !self.info.has_had_round && round > self.origin + 1 {
            self.adoptions = epoch.occupants.len();
        }
        self.round = round;
        self.open_attempt(cx, neighbours);
        Ok(())
    }

    /// What a member that has no place in an epoch waits for.
    fn unplaced(&self, cx: &Context) -> Wait {
        let room = cx.epochs.latest().map(|epoch| epoch.topology.room());
        let vertex = self.info.occupant.vertex;
        if let Some(room) = room.filter(|&room| vertex >= room && cx.epochs.awaited.is_empty()) {
            let text = match self.info.ranked {
                true => format!("a graph that has vertex {vertex}: this one has {room} vertices"),
                false => format!("a free vertex: all {room} are taken"),
            };
            return wait(WaitKind::Vertex, Vec::new(), text);
        }
        let nodes = &cx.epochs.awaited;
        let text = match nodes.is_empty() {
            true => "its place in the graph".to_owned(),
            false => format!("{} to agree on a change of the graph", list(nodes)),
        };
        let who = nodes.iter().map(|node| MemberName::nth(node, 1));
        wait(WaitKind::Agreement, who.collect(), text)
    }

    /// Ends the step of a member whose schema or rank conflicts with the run's.
    fn check_fit(&mut self, cx: &mut Context) -> Result<(), Wait> {
        let own = self.info.occupant.clone();
        let leader =
            (cx.membership.within()).find(|info| Some(info.schema) == cx.membership.schema);
        let holder = cx.membership.occupants.get(&own.vertex);
        let cause = match (leader, holder) {
            (Some(leader), _) if leader.schema != self.info.schema => {
                let name = &leader.occupant.name;
                let asked = self.step.as_mut().map(|step| &mut step.asked_schema);
                if let Some(asked) = asked.filter(|asked| asked.is_none()) {
                    *asked = Some(cx.now);
                    self.send(cx, &leader.occupant.id, Body::Describe);
                }
                let asked = self.step.as_ref().and_then(|step| step.asked_schema);
                if asked.is_some_and(|asked| cx.now - asked < SCHEMA_WAIT) {
                    let text = format!("{name} to say what its tensors are");
                    return Err(wait(WaitKind::Agreement, vec![name.clone()], text));
                }
                format!("its tensors or its codec are not those of {name}")
            }
            (_, Some(holder)) if holder.id != own.id && self.info.ranked => {
                format!("{} has rank {} too", holder.name, own.vertex)
            }
            _ => return Ok(()),
        };
        self.refuse(cx, &cause);
        Err(wait(WaitKind::Vertex, Vec::new(), cause))
    }

    /// Takes the run's schema, and ends the step with a description of the difference.
    pub(super) fn take_schema(&mut self, cx: &mut Context, layout: &Layout, method: &str) {
        let own = self.spec.method.to_string();
        let method = sanitize(method);
        let cause = match self.spec.layout.first_difference(layout) {
            Some(found) => format!("{}, and the run has {}", found.ours, found.theirs),
            None if own != method => format!("its codec is {own}, and the run's is {method}"),
            None => return,
        };
        if self.attempt().is_none()
            && (self.step.as_ref()).is_some_and(|s| s.asked_schema.is_some())
        {
            self.refuse(cx, &cause);
        }
    }

    /// Ends the step as a mismatch with the run, for that cause.
    fn refuse(&mut self, cx: &mut Context, cause: &str) {
        let name = &self.info.occupant.name;
        let run = cx.run;
        let text = format!("{name} cannot join run \"{run}\": {cause}");
        self.finish(cx, Ending::Mismatch { text });
    }

    /// The neighbours that may still need the slot of an earlier attempt.
    ///
    /// The next round needs those neighbours anyway, and waiting for them keeps the member to one
    /// slot. But its other neighbours then wait too, so a small member uses a second slot instead.
    /// After a failed attempt a member always waits, to learn what it owes.
    fn unfinished_neighbours(&self, cx: &Context) -> Vec<MemberName> {
        let is_cheap =
            self.spec.layout.bytes() <= CHEAP_SLOT_BYTES && !self.spec.method.has_public_copy();
        let spare_slots =
            u64::from(is_cheap && self.last_completed_attempt == self.ledger.last_ended_attempt);
        let is_patient =
            (self.step.as_ref()).is_some_and(|step| cx.now - step.last_progress < SETTLEMENT_WAIT);
        let open = self.ledger.unsettled(|token| self.update_of(token));
        let awaited = open.filter(|(attempt, peer, unsettled)| {
            // A one-sided account is closed by a payment, which waiting would not bring.
            let is_undecided = !unsettled.balance.is_one_sided();
            let can_settle = is_undecided && self.reachable(cx, peer.token).is_some();
            let needs_its_slot = attempt + spare_slots <= self.ledger.last_ended_attempt;
            let may_wait = unsettled.round < self.round || is_patient;
            can_settle && needs_its_slot && may_wait
        });
        awaited.map(|(.., unsettled)| unsettled.member).collect()
    }

    /// Takes a slot, creates the attempt with an edge to each neighbour, and tells the trainer to
    /// load.
    fn open_attempt(&mut self, cx: &mut Context, neighbours: Vec<(Vertex, Option<Occupant>)>) {
        let edge = |(vertex, occupant): (Vertex, Option<Occupant>)| {
            let occupant = occupant.or_else(|| cx.membership.absentee(vertex).cloned());
            let obstacle = match &occupant {
                Some(occupant) => self.obstacle(cx, occupant),
                None => Some(EdgeState::Vacant),
            };
            Edge {
                vertex,
                occupant,
                chosen: true,
                state: obstacle.unwrap_or(EdgeState::Waiting),
                offered: obstacle.is_none(),
                reader_attempt: None,
                inflow: None,
                later_round: None,
            }
        };
        let edges: Vec<_> = neighbours.into_iter().map(edge).collect();
        let peers = edges.iter().filter(|edge| edge.offered);
        let peers = peers.filter_map(|edge| edge.occupant.clone()).collect();
        let (slot, lost) = self.ledger.open(self.round, peers);
        for (round, peer) in lost {
            self.log_write_off(cx, &peer.name, round, "it has no slot left");
        }
        let attempt = Attempt {
            number: self.ledger.attempt,
            round: self.round,
            slot,
            phase: Phase::Loading,
            edges,
            payments: Vec::new(),
            not_finite: None,
            adopts: self.adoptions > 0,
            carried: BTreeMap::new(),
        };
        if let Some(step) = &mut self.step {
            step.attempt = Some(attempt);
        }
        cx.out
            .push_back(Output::Instruction(self.info.occupant.id.clone()));
    }

    /// Notes that the trainer has filled the slot. The member mixes with the neighbours `chosen`,
    /// or with all.
    pub fn load(
        &mut self,
        cx: &mut Context,
        number: u64,
        chosen: Option<&[Vertex]>,
    ) -> Result<(), Rejection> {
        let member = self.id();
        let is_fresh = self.version == 0 && self.spec.method.mixes_public_copies();
        let loading =
            |attempt: &&mut Attempt| attempt.number == number && attempt.phase == Phase::Loading;
        let Some(attempt) = self.attempt_mut().filter(loading) else {
            return Ok(());
        };
        let is_stranger =
            |vertex: &&Vertex| attempt.edges.iter().all(|edge| edge.vertex != **vertex);
        if let Some(&vertex) = chosen.unwrap_or_default().iter().find(is_stranger) {
            return Err(Rejection::NoNeighbour(vertex));
        }
        for edge in &mut attempt.edges {
            edge.chosen = chosen.is_none_or(|chosen| chosen.contains(&edge.vertex));
        }
        attempt.phase = Phase::Packing;
        cx.out.push_back(Output::Pack {
            member,
            attempt: number,
            slot: attempt.slot,
            // A public copy of zeros, beside the others' full copies, would pull them all towards
            // zero.
            publish: is_fresh && attempt.round > 1,
        });
        Ok(())
    }

    /// Takes the result of packing, and sends the offers. The error is the offset of a value that
    /// is not finite.
    pub fn packed(&mut self, cx: &mut Context, number: u64, result: Result<(), usize>) {
        let name = self.info.occupant.name.clone();
        let layout = self.spec.layout.clone();
        let packing =
            |attempt: &&mut Attempt| attempt.number == number && attempt.phase == Phase::Packing;
        let Some(attempt) = self.attempt_mut().filter(packing) else {
            return;
        };
        let round = attempt.round;
        attempt.phase = Phase::Exchanging;
        attempt.not_finite = result.err().map(|offset| {
            let (tensor, index) = layout.locate(offset).unwrap_or_default();
            let place = format!("tensor {}, at element {index}", sanitize(tensor));
            format!("{name} has NaN or infinity in {place}, and sits out round {round}")
        });
        let fault = attempt.not_finite.clone();
        let adopts = attempt.adopts;
        if let Some(text) = fault.as_ref().filter(|_| self.not_finite_since.is_none()) {
            cx.log_event(Level::Error, "not_finite", text);
        }
        self.not_finite_since = fault.as_ref().map(|_| cx.now);
        // Version 1 is only ever a copy that started from zero.
        self.version = (self.version + 1).max(1 + u64::from(round > 1 || fault.is_some()));
        let choco_sum = self.choco_sum.take().filter(|choco_sum| {
            choco_sum.version + 1 == self.version && !round.is_multiple_of(REFRESH_ROUNDS)
        });
        let carried = choco_sum
            .map(|choco_sum| choco_sum.terms)
            .unwrap_or_default();
        let payments = match fault.is_none() && !adopts {
            true => self.claim_debts(cx),
            false => Vec::new(),
        };
        cx.out.push_back(Output::Restart {
            member: self.id(),
            kept: !carried.is_empty(),
        });
        if let Some(attempt) = self.attempt_mut() {
            attempt.carried = carried;
            attempt.payments = payments;
        }
        self.queue_updates();
        // The offers go out even if the attempt can end at once.
        self.send_updates(cx);
    }

    /// Claims the flows that this member owes to reachable neighbours, to be pulled in this
    /// attempt.
    fn claim_debts(&mut self, cx: &Context) -> Vec<(Occupant, Inflow)> {
        let mut payments = Vec::new();
        for &token in self.contacts.keys() {
            if let Some((occupant, update)) = self.reachable(cx, token).zip(self.update_of(token)) {
                let debts = self.ledger.debts(update).into_iter();
                payments.extend(debts.map(|debt| (occupant.clone(), Inflow::new(debt, 0))));
            }
        }
        for (occupant, inflow) in &payments {
            self.ledger.claim(occupant.token, inflow.flow.clone());
        }
        payments
    }
}
