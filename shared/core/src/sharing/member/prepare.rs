//! From the start of a step to its open turn: finding its round and its neighbours, and having the
//! tensors loaded and packed.

use std::collections::BTreeMap;

use super::turn::{Edge, Inflow, Phase, Turn};
use super::{Cx, Member};
use crate::cluster::{Duration, Level, MemberName, clean, list};
use crate::sharing::cards::Seat;
use crate::sharing::messages::Body;
use crate::sharing::{EdgeState, Ending, Output, Rejection, Vertex, Wait, WaitKind};
use crate::tensor::Layout;

/// How long a member that does not fit waits to hear how.
const DESCRIPTION: Duration = Duration::from_secs(2);
/// Every so many rounds CHOCO's sum is made anew from whole copies, so that its rounding errors
/// cannot move the mean.
const REFRESH: u64 = 1_000;
const CHEAP_SLOT: usize = 8 << 20;
/// How long a member that tries a round again waits to hear what its last try owes. No longer: the
/// neighbour is in that very round, and may itself be waiting for this member, through others.
const RECKONING: Duration = Duration::from_secs(2);

fn wait(kind: WaitKind, who: Vec<MemberName>, text: String) -> Wait {
    Wait { kind, who, text }
}

impl Member {
    pub(super) fn prepare(&mut self, cx: &mut Cx) {
        if self.step.is_none() || self.turn().is_some() {
            return;
        }
        let obstacle = self.try_to_prepare(cx).err();
        if let Some(step) = &mut self.step {
            let kind = |wait: &Option<Wait>| wait.as_ref().map(|wait| wait.kind);
            if kind(&step.wait) != kind(&obstacle) {
                step.stirred = cx.now;
            }
            step.wait = obstacle;
        }
    }

    fn try_to_prepare(&mut self, cx: &mut Cx) -> Result<(), Wait> {
        if let Some(text) = cx.assembly {
            return Err(wait(WaitKind::Assembly, Vec::new(), text.to_owned()));
        }
        self.check_fit(cx)?;
        let unfinished = self.unfinished_neighbours(cx);
        if !unfinished.is_empty() {
            let text = format!("{} to finish the round before", list(&unfinished));
            return Err(wait(WaitKind::Finish, unfinished, text));
        }
        let seat = &self.card.seat;
        let placed = match cx.epochs.seats(&seat.id) {
            true => cx.epochs.place(seat, self.round, self.alone),
            false => cx.epochs.place_leaver(seat, self.round),
        };
        let Some((round, epoch)) = placed else {
            return Err(self.unplaced(cx));
        };
        let neighbours = epoch.neighbours(seat.vertex, round);
        if self.spec.trains && !self.card.proven && round > self.origin + 1 {
            self.adoptions = epoch.seats.len();
        }
        self.round = round;
        self.open_turn(cx, neighbours);
        Ok(())
    }

    fn unplaced(&self, cx: &Cx) -> Wait {
        let room = cx.epochs.latest().map(|epoch| epoch.wiring.room());
        let vertex = self.card.seat.vertex;
        if let Some(room) = room.filter(|&room| vertex >= room && cx.epochs.awaited.is_empty()) {
            let text = match self.card.ranked {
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

    /// Ends the step of a member that can never have a turn.
    fn check_fit(&mut self, cx: &mut Cx) -> Result<(), Wait> {
        let own = self.card.seat.clone();
        let leader = (cx.seating.within()).find(|card| Some(card.schema) == cx.seating.schema);
        let holder = cx.seating.seats.get(&own.vertex);
        let cause = match (leader, holder) {
            (Some(leader), _) if leader.schema != self.card.schema => {
                let name = &leader.seat.name;
                let asked = self.step.as_mut().map(|step| &mut step.asked_schema);
                if let Some(asked) = asked.filter(|asked| asked.is_none()) {
                    *asked = Some(cx.now);
                    self.send(cx, &leader.seat.id, Body::Describe);
                }
                let asked = self.step.as_ref().and_then(|step| step.asked_schema);
                if asked.is_some_and(|asked| cx.now - asked < DESCRIPTION) {
                    let text = format!("{name} to say what its tensors are");
                    return Err(wait(WaitKind::Agreement, vec![name.clone()], text));
                }
                format!("its tensors or its codec are not those of {name}")
            }
            (_, Some(holder)) if holder.id != own.id && self.card.ranked => {
                format!("{} has rank {} too", holder.name, own.vertex)
            }
            _ => return Ok(()),
        };
        self.refuse(cx, &cause);
        Err(wait(WaitKind::Vertex, Vec::new(), cause))
    }

    pub(super) fn take_schema(&mut self, cx: &mut Cx, layout: &Layout, method: &str) {
        let (own, method) = (self.spec.method.to_string(), clean(method));
        let cause = match self.spec.layout.first_difference(layout) {
            Some(found) => format!("{}, and the run has {}", found.ours, found.theirs),
            None if own != method => format!("its codec is {own}, and the run's is {method}"),
            None => return,
        };
        if self.turn().is_none() && (self.step.as_ref()).is_some_and(|s| s.asked_schema.is_some()) {
            self.refuse(cx, &cause);
        }
    }

    fn refuse(&mut self, cx: &mut Cx, cause: &str) {
        let (name, run) = (&self.card.seat.name, cx.run);
        let text = format!("{name} cannot join run \"{run}\": {cause}");
        self.finish(cx, Ending::Mismatch { text });
    }

    /// Those that may still need an earlier turn's slot. The next round needs them anyway, and the
    /// wait keeps the member to one slot. Its other neighbours then wait too, so a member for which
    /// a second slot is cheap uses that. After a failure it must know what it owes.
    fn unfinished_neighbours(&self, cx: &Cx) -> Vec<MemberName> {
        let is_cheap =
            self.spec.layout.bytes() <= CHEAP_SLOT && !self.spec.method.has_public_copy();
        let spare = u64::from(is_cheap && self.last_counted == self.ledger.ended);
        let is_patient = (self.step.as_ref()).is_some_and(|step| cx.now - step.stirred < RECKONING);
        let open = self.ledger.unsettled(|token| self.word_of(token));
        let awaited = open.filter(|(turn, peer, unsettled)| {
            let is_there = self.reachable(cx, peer.token).is_some();
            let is_due = turn + spare <= self.ledger.ended;
            let is_safe = unsettled.round < self.round || is_patient;
            is_due && is_safe && is_there && !unsettled.balance.is_one_sided()
        });
        awaited.map(|(.., unsettled)| unsettled.member).collect()
    }

    fn open_turn(&mut self, cx: &mut Cx, neighbours: Vec<(Vertex, Option<Seat>)>) {
        let edge = |(vertex, seat): (Vertex, Option<Seat>)| {
            let seat = seat.or_else(|| cx.seating.absentee(vertex).cloned());
            let obstacle = match &seat {
                Some(seat) => self.obstacle(cx, seat),
                None => Some(EdgeState::Vacant),
            };
            Edge {
                vertex,
                seat,
                chosen: true,
                state: obstacle.unwrap_or(EdgeState::Waiting),
                offered: obstacle.is_none(),
                serves: None,
                inflow: None,
                ahead: None,
            }
        };
        let edges: Vec<_> = neighbours.into_iter().map(edge).collect();
        let peers = edges.iter().filter(|edge| edge.offered);
        let peers = peers.filter_map(|edge| edge.seat.clone()).collect();
        let (slot, lost) = self.ledger.open(self.round, peers);
        for (round, peer) in lost {
            self.write_off(cx, &peer.name, round, "it has no slot left");
        }
        let turn = Turn {
            number: self.ledger.turn,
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
            step.turn = Some(turn);
        }
        cx.out.push_back(Output::Cue(self.card.seat.id.clone()));
    }

    /// The trainer has filled the slot. It mixes with the neighbours `chosen`, or with all.
    pub fn load(
        &mut self,
        cx: &mut Cx,
        number: u64,
        chosen: Option<&[Vertex]>,
    ) -> Result<(), Rejection> {
        let (member, is_fresh) = (
            self.id(),
            self.version == 0 && self.spec.method.mixes_public_copies(),
        );
        let loading = |turn: &&mut Turn| turn.number == number && turn.phase == Phase::Loading;
        let Some(turn) = self.turn_mut().filter(loading) else {
            return Ok(());
        };
        let is_stranger = |vertex: &&Vertex| turn.edges.iter().all(|edge| edge.vertex != **vertex);
        if let Some(&vertex) = chosen.unwrap_or_default().iter().find(is_stranger) {
            return Err(Rejection::NoNeighbour(vertex));
        }
        for edge in &mut turn.edges {
            edge.chosen = chosen.is_none_or(|chosen| chosen.contains(&edge.vertex));
        }
        turn.phase = Phase::Packing;
        cx.out.push_back(Output::Pack {
            member,
            turn: number,
            slot: turn.slot,
            // A copy of zeros beside the others' full ones would pull them all towards zero.
            publish: is_fresh && turn.round > 1,
        });
        Ok(())
    }

    /// The error is the offset of a value that is not finite.
    pub fn packed(&mut self, cx: &mut Cx, number: u64, result: Result<(), usize>) {
        let (name, layout) = (self.card.seat.name.clone(), self.spec.layout.clone());
        let packing = |turn: &&mut Turn| turn.number == number && turn.phase == Phase::Packing;
        let Some(turn) = self.turn_mut().filter(packing) else {
            return;
        };
        let round = turn.round;
        turn.phase = Phase::Exchanging;
        turn.not_finite = result.err().map(|offset| {
            let (tensor, index) = layout.locate(offset).unwrap_or_default();
            let place = format!("tensor {}, at element {index}", clean(tensor));
            format!("{name} has NaN or infinity in {place}, and sits out round {round}")
        });
        let (fault, adopts) = (turn.not_finite.clone(), turn.adopts);
        if let Some(text) = fault.as_ref().filter(|_| self.not_finite_since.is_none()) {
            cx.note(Level::Error, "not_finite", text);
        }
        self.not_finite_since = fault.as_ref().map(|_| cx.now);
        // Version 1 is only ever a copy that started from zero.
        self.version = (self.version + 1).max(1 + u64::from(round > 1 || fault.is_some()));
        let basis = self
            .basis
            .take()
            .filter(|basis| basis.version + 1 == self.version && !round.is_multiple_of(REFRESH));
        let carried = basis.map(|basis| basis.links).unwrap_or_default();
        let payments = match fault.is_none() && !adopts {
            true => self.claim_debts(cx),
            false => Vec::new(),
        };
        cx.out.push_back(Output::Restart {
            member: self.id(),
            kept: !carried.is_empty(),
        });
        if let Some(turn) = self.turn_mut() {
            (turn.carried, turn.payments) = (carried, payments);
        }
        self.tell_all();
        // The offers go out even if the turn can end at once.
        self.speak(cx);
    }

    fn claim_debts(&mut self, cx: &Cx) -> Vec<(Seat, Inflow)> {
        let mut payments = Vec::new();
        for &token in self.contacts.keys() {
            if let Some((seat, word)) = self.reachable(cx, token).zip(self.word_of(token)) {
                let debts = self.ledger.debts(word).into_iter();
                payments.extend(debts.map(|debt| (seat.clone(), Inflow::new(debt, 0))));
            }
        }
        for (seat, inflow) in &payments {
            self.ledger.claim(seat.token, inflow.flow.clone());
        }
        payments
    }
}
