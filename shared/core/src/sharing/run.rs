//! One node's part in one run: its members, its card, and the wait for the run to begin.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::cards::{Card, RunCard, Seat};
use super::epochs::{Epoch, Epochs};
use super::member::{Cx, Member};
use super::seating::{Directory, Seating};
use super::{Config, MAX_VERTICES, MemberSpec, Output, Rejection, RunStatus, Vertex, Wiring};
use crate::cluster::{Duration, Level, MemberId, MemberName, Moment, NodeId, RunName, count, list};

/// With no size to go by, a run begins when no member has attached for this long.
const QUIET: Duration = Duration::from_secs(3);

/// What all runs of an agent share.
pub struct Shared {
    pub now: Moment,
    pub node: NodeId,
    pub config: Config,
    pub directory: Directory,
    pub out: VecDeque<Output>,
}

pub struct Run {
    pub card: RunCard,
    pub members: BTreeMap<MemberId, Member>,
    /// Its version, and the graph.
    pub wiring: (u64, Arc<Wiring>),
    seating: Seating,
    epochs: Epochs,
    /// The version of the latest epoch, and the round from which that version holds.
    agreed: Option<(u64, u64)>,
    /// The vertices that members have claimed, whether or not they are still there.
    arrived: BTreeSet<Vertex>,
    last_arrival: Moment,
    assembly: Option<String>,
    /// The seating must be worked out again.
    pub is_stale: bool,
}

impl Run {
    pub fn new(now: Moment, run: RunName, wiring: (u64, Arc<Wiring>)) -> Self {
        Self {
            card: RunCard {
                run,
                members: Vec::new(),
                reaches: Vec::new(),
                promises: Vec::new(),
                started: false,
            },
            members: BTreeMap::new(),
            wiring,
            seating: Seating::default(),
            epochs: Epochs::default(),
            agreed: None,
            arrived: BTreeSet::new(),
            last_arrival: now,
            assembly: None,
            is_stale: true,
        }
    }

    pub fn attach(
        &mut self,
        shared: &Shared,
        id: MemberId,
        spec: MemberSpec,
    ) -> Result<Seat, Rejection> {
        self.reseat(shared);
        let room = self.wiring.1.room();
        if self.seating.present().count() >= MAX_VERTICES as usize {
            return Err(Rejection::RunIsFull);
        }
        if let Some(rank) = spec.rank.filter(|_| spec.former().is_none()) {
            let is_rival = |card: &&Card| card.ranked && card.seat.vertex == rank;
            if let Some(rival) = self.seating.present().find(is_rival) {
                return Err(Rejection::RankTaken(rank, rival.seat.name.clone()));
            }
            if rank >= room {
                return Err(Rejection::RankBeyond(rank, room));
            }
        }
        let (name, vertex) = spec.former().unzip();
        let node = &shared.node.name;
        let name = name.filter(|name| name.node() == *node).cloned();
        let numbered = (1..=u16::MAX).map(|number| MemberName::nth(node, number));
        let is_free = |name: &MemberName| self.members.values().all(|m| m.card.seat.name != *name);
        let vertex = vertex.filter(|vertex| !self.seating.seats.contains_key(vertex));
        let seat = Seat {
            id: id.clone(),
            token: spec.token,
            name: (name.into_iter().chain(numbered).find(is_free)).ok_or(Rejection::RunIsFull)?,
            vertex: (spec.rank.or(vertex)).unwrap_or_else(|| self.seating.free_vertex()),
        };
        // One that comes back does not push out a member that has taken its place meanwhile.
        let claim = match spec.former() {
            Some(_) => 0,
            None => self.seating.next_claim(seat.vertex),
        };
        self.members
            .insert(id, Member::new(seat.clone(), claim, spec)?);
        self.is_stale = true;
        Ok(seat)
    }

    /// Gives one member an input, and does what follows from it.
    pub fn drive<T>(
        &mut self,
        shared: &mut Shared,
        id: &MemberId,
        input: impl FnOnce(&mut Member, &mut Cx) -> T,
    ) -> Option<T> {
        let result = self.with_member(shared, id, input)?;
        self.review_card(shared.now, id);
        match self.is_stale {
            true => self.advance(shared),
            false => self.with_member(shared, id, Member::advance)?,
        }
        Some(result)
    }

    /// Does all that can be done now, for the run and for each member.
    pub fn advance(&mut self, shared: &mut Shared) {
        let ids: Vec<_> = self.members.keys().cloned().collect();
        ids.iter().for_each(|id| self.review_card(shared.now, id));
        let before = (self.is_stale || !self.card.started).then(|| self.card.clone());
        if std::mem::take(&mut self.is_stale) {
            self.reseat(shared);
            while self.move_a_member() {
                self.reseat(shared);
            }
            let unbegun = self.members.values().map(Member::first_unbegun).max();
            let (version, wiring) = self.wiring.clone();
            let epoch = Epoch::new(version, wiring, &self.seating.seats);
            self.epochs.propose(shared.now, epoch, unbegun.unwrap_or(1));
            self.card.promises.clone_from(&self.epochs.promises);
        }
        self.assemble(shared);
        self.decide(shared);
        if before.is_some_and(|before| before != self.card) {
            shared.out.push_back(Output::CardsChanged);
        }
        for id in &ids {
            self.with_member(shared, id, Member::advance);
        }
    }

    pub fn status(&self, shared: &Shared) -> RunStatus {
        let (version, from) = self.agreed.unwrap_or_default();
        let (now, room) = (shared.now, self.wiring.1.room());
        let status = |member: &Member| member.status(now, &shared.config, &self.seating, room);
        RunStatus {
            run: self.card.run.clone(),
            version,
            from,
            started: self.card.started,
            members: self.members.values().map(status).collect(),
        }
    }

    pub fn size(&self) -> usize {
        self.seating.seats.len()
    }

    fn with_member<T>(
        &mut self,
        shared: &mut Shared,
        id: &MemberId,
        input: impl FnOnce(&mut Member, &mut Cx) -> T,
    ) -> Option<T> {
        let cx = &mut Cx {
            now: shared.now,
            config: &shared.config,
            run: &self.card.run,
            directory: &shared.directory,
            seating: &self.seating,
            epochs: &mut self.epochs,
            assembly: self.assembly.as_deref(),
            out: &mut shared.out,
        };
        Some(input(self.members.get_mut(id)?, cx))
    }

    fn review_card(&mut self, now: Moment, id: &MemberId) {
        self.is_stale |= (self.members.get_mut(id)).is_some_and(|member| member.review_card(now));
    }

    fn reseat(&mut self, shared: &Shared) {
        let card = RunCard {
            members: self.members.values().map(|m| m.card.clone()).collect(),
            reaches: shared.directory.reaches(&self.card.run),
            ..self.card.clone()
        };
        self.seating = Seating::of(&shared.node.name, &card, &shared.directory);
        self.card = card;
    }

    /// Moves one member without a rank that has lost its vertex, or has none in the graph, to a
    /// free one. Says whether there was such a member.
    fn move_a_member(&mut self) -> bool {
        let (seating, room) = (&self.seating, self.wiring.1.room());
        let free = seating.free_vertex();
        let must_move = |card: &&mut Card| {
            let is_out = seating.seats.get(&card.seat.vertex) != Some(&card.seat);
            let may = !card.ranked && card.absence.is_none() && Some(card.schema) == seating.schema;
            may && (is_out || card.seat.vertex >= room && free < room)
        };
        let mut cards = self.members.values_mut().map(|member| &mut member.card);
        let moved = cards.find(must_move).map(|card| {
            (card.seat.vertex, card.claim) = (free, seating.next_claim(free));
        });
        moved.is_some()
    }

    fn assemble(&mut self, shared: &Shared) {
        if !self.card.started {
            let known = self.arrived.len();
            (self.arrived).extend(self.seating.within().map(|card| card.seat.vertex));
            if self.arrived.len() > known {
                self.last_arrival = shared.now;
            }
            let is_awaited = self
                .members
                .values()
                .any(|member| member.step_id().is_some());
            // Another node's word counts only if this one knows of the same members.
            let latest = self.card.promises.last();
            let has_begun = latest.is_some_and(|own| self.seating.started.contains(&own.key));
            self.assembly = self.lack(shared).filter(|_| !has_begun);
            // Until a member steps, more may come, and the graph may be set.
            self.card.started = self.assembly.is_none() && (is_awaited || has_begun);
        }
    }

    /// What the first round must still wait for.
    fn lack(&self, shared: &Shared) -> Option<String> {
        let (wiring, have) = (&self.wiring.1, self.arrived.len());
        let quiet = shared.now - self.last_arrival;
        let least = self
            .members
            .values()
            .filter_map(|m| m.spec.min_members)
            .max();
        let size = wiring.size().map(|size| size as usize);
        let need = least.unwrap_or(size.unwrap_or(2).min(2));
        let highest = self.arrived.last().map_or(0, |last| last + 1);
        let expected = 0..wiring.size().unwrap_or(highest);
        let missing: Vec<_> = match wiring.as_ref() {
            Wiring::Generated { .. } if size.or(least).is_some_and(|size| have >= size) => vec![],
            _ => expected.filter(|v| !self.arrived.contains(v)).collect(),
        };
        let is_resumed = self.members.values().any(|member| member.card.proven);
        let patience = if is_resumed {
            QUIET
        } else {
            shared.config.assembly
        };
        if is_resumed && quiet >= patience {
            None
        } else if !missing.is_empty() && (quiet < patience || have < need) {
            let noun = if missing.len() == 1 { "rank" } else { "ranks" };
            Some(format!("{noun} {} to attach", list(missing)))
        } else if have < need {
            Some(format!("more members to attach (has {have} of {need})"))
        } else if size.or(least).is_none() && quiet < QUIET {
            Some(format!("any further members to attach (has {have})"))
        } else {
            None
        }
    }

    fn decide(&mut self, shared: &mut Shared) {
        let (directory, run) = (&shared.directory, &self.card.run);
        let promises = |node: &_| directory.card(node, run).map_or(&[][..], |c| &c.promises);
        if !self.epochs.decide(shared.now, &shared.node.name, promises) {
            return;
        }
        let Some(epoch) = self.epochs.latest() else {
            return;
        };
        if self
            .agreed
            .is_none_or(|(version, _)| version != epoch.version)
        {
            self.agreed = Some((epoch.version, epoch.from));
        }
        let first = epoch.seats.values().next();
        if epoch.from > 1 && first.is_some_and(|seat| seat.id.node == shared.node) {
            let (from, wiring) = (epoch.from, &epoch.wiring);
            let members = count(epoch.seats.len(), "member");
            shared.out.push_back(Output::Note {
                level: Level::Info,
                kind: "graph_changed",
                text: format!("run {run}: from round {from}, the graph is {wiring} with {members}"),
            });
        }
    }
}
