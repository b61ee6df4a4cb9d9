//! One node's part in one run: its members, its announcement, and the wait for the run to begin.
//!
//! Start at [`Run::advance`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::announcement::{MemberInfo, Occupant, RunInfo};
use super::epochs::{Epoch, Epochs};
use super::member::{Context, Member};
use super::membership::{Directory, Membership};
use super::{Config, MAX_VERTICES, MemberSpec, Output, Rejection, RunStatus, Topology, Vertex};
use crate::cluster::{Duration, Level, MemberId, MemberName, Moment, NodeId, RunName, count, list};

/// A run of unknown size begins when no member has attached for this long.
const ARRIVAL_WAIT: Duration = Duration::from_secs(3);

/// What all runs of an agent share.
pub struct AgentState {
    pub now: Moment,
    pub node: NodeId,
    pub config: Config,
    pub directory: Directory,
    pub out: VecDeque<Output>,
}

/// One run, on a node that has members in it.
pub struct Run {
    /// What this node announces for the run.
    pub info: RunInfo,
    pub members: BTreeMap<MemberId, Member>,
    /// The topology, with its version.
    pub topology: (u64, Arc<Topology>),
    membership: Membership,
    epochs: Epochs,
    /// The graph's version in the latest decided epoch, and the round from which that version
    /// holds.
    agreed: Option<(u64, u64)>,
    /// The vertices that members have claimed, whether or not they are still there.
    arrived: BTreeSet<Vertex>,
    /// When `arrived` last grew.
    last_arrival: Moment,
    /// What the first round still waits for, worded to follow "waiting for".
    assembly: Option<String>,
    /// The membership must be worked out again.
    pub is_stale: bool,
}

impl Run {
    pub fn new(now: Moment, run: RunName, topology: (u64, Arc<Topology>)) -> Self {
        Self {
            info: RunInfo {
                run,
                members: Vec::new(),
                reaches: Vec::new(),
                promises: Vec::new(),
                started: false,
            },
            members: BTreeMap::new(),
            topology,
            membership: Membership::default(),
            epochs: Epochs::default(),
            agreed: None,
            arrived: BTreeSet::new(),
            last_arrival: now,
            assembly: None,
            is_stale: true,
        }
    }

    /// Adds a member, and gives it a name and a vertex.
    pub fn attach(
        &mut self,
        shared: &AgentState,
        id: MemberId,
        spec: MemberSpec,
    ) -> Result<Occupant, Rejection> {
        self.update_membership(shared);
        let room = self.room();
        if self.membership.present().count() >= MAX_VERTICES as usize {
            return Err(Rejection::RunIsFull);
        }
        if let Some(rank) = spec.rank.filter(|_| spec.former().is_none()) {
            let is_rival = |info: &&MemberInfo| info.ranked && info.occupant.vertex == rank;
            if let Some(rival) = self.membership.present().find(is_rival) {
                return Err(Rejection::RankTaken(rank, rival.occupant.name.clone()));
            }
            if rank >= room {
                return Err(Rejection::RankBeyond(rank, room));
            }
        }
        let (name, vertex) = spec.former().unzip();
        let node = &shared.node.name;
        let name = name.filter(|name| name.node() == *node).cloned();
        let numbered = (1..=u16::MAX).map(|number| MemberName::nth(node, number));
        let is_free =
            |name: &MemberName| self.members.values().all(|m| m.info.occupant.name != *name);
        let vertex = vertex.filter(|vertex| !self.membership.occupants.contains_key(vertex));
        let occupant = Occupant {
            id: id.clone(),
            token: spec.token,
            name: (name.into_iter().chain(numbered).find(is_free)).ok_or(Rejection::RunIsFull)?,
            vertex: (spec.rank.or(vertex)).unwrap_or_else(|| self.membership.free_vertex()),
        };
        // A returning member does not displace a member that has taken its vertex meanwhile.
        let claim = match spec.former() {
            Some(_) => 0,
            None => self.membership.next_claim(occupant.vertex),
        };
        self.members
            .insert(id, Member::new(occupant.clone(), claim, spec)?);
        self.is_stale = true;
        Ok(occupant)
    }

    /// Gives one member an input, and does what follows from it.
    pub fn drive<T>(
        &mut self,
        shared: &mut AgentState,
        id: &MemberId,
        input: impl FnOnce(&mut Member, &mut Context) -> T,
    ) -> Option<T> {
        let result = self.with_member(shared, id, input)?;
        self.review_info(shared.now, id);
        match self.is_stale {
            true => self.advance(shared),
            false => self.with_member(shared, id, Member::advance)?,
        }
        Some(result)
    }

    /// Does whatever is due. If the membership is stale, works it out again and proposes a new
    /// epoch. Then checks whether the run may begin, decides the pending epochs, and advances each
    /// member.
    pub fn advance(&mut self, shared: &mut AgentState) {
        let ids: Vec<_> = self.members.keys().cloned().collect();
        for id in &ids {
            self.review_info(shared.now, id);
        }
        let before = (self.is_stale || !self.info.started).then(|| self.info.clone());
        if std::mem::take(&mut self.is_stale) {
            self.update_membership(shared);
            while self.move_a_member() {
                self.update_membership(shared);
            }
            let unbegun = self.members.values().map(Member::first_unbegun).max();
            let (version, topology) = self.topology.clone();
            let epoch = Epoch::new(version, topology, &self.membership.occupants);
            self.epochs.propose(shared.now, epoch, unbegun.unwrap_or(1));
            self.info.promises.clone_from(&self.epochs.promises);
        }
        self.assemble(shared);
        self.decide(shared);
        if before.is_some_and(|before| before != self.info) {
            shared.out.push_back(Output::AnnouncementChanged);
        }
        for id in &ids {
            self.with_member(shared, id, Member::advance);
        }
    }

    pub fn status(&self, shared: &AgentState) -> RunStatus {
        let (version, from) = self.agreed.unwrap_or_default();
        let now = shared.now;
        let room = self.room();
        let status = |member: &Member| member.status(now, &shared.config, &self.membership, room);
        RunStatus {
            run: self.info.run.clone(),
            version,
            from,
            started: self.info.started,
            members: self.members.values().map(status).collect(),
        }
    }

    /// The number of vertices that members may occupy.
    fn room(&self) -> Vertex {
        let (_, topology) = &self.topology;
        topology.room()
    }

    /// The number of members that mix, on all nodes.
    pub fn size(&self) -> usize {
        self.membership.occupants.len()
    }

    fn with_member<T>(
        &mut self,
        shared: &mut AgentState,
        id: &MemberId,
        input: impl FnOnce(&mut Member, &mut Context) -> T,
    ) -> Option<T> {
        let cx = &mut Context {
            now: shared.now,
            config: &shared.config,
            run: &self.info.run,
            directory: &shared.directory,
            membership: &self.membership,
            epochs: &mut self.epochs,
            assembly: self.assembly.as_deref(),
            out: &mut shared.out,
        };
        Some(input(self.members.get_mut(id)?, cx))
    }

    fn review_info(&mut self, now: Moment, id: &MemberId) {
        self.is_stale |= (self.members.get_mut(id)).is_some_and(|member| member.review_info(now));
    }

    fn update_membership(&mut self, shared: &AgentState) {
        let info = RunInfo {
            members: self.members.values().map(|m| m.info.clone()).collect(),
            reaches: shared.directory.reaches(&self.info.run),
            ..self.info.clone()
        };
        self.membership = Membership::of(&shared.node.name, &info, &shared.directory);
        self.info = info;
    }

    /// Finds a member without a rank that has lost its vertex, or has none in the graph, and moves
    /// it to a free vertex. Returns whether there was such a member.
    fn move_a_member(&mut self) -> bool {
        let membership = &self.membership;
        let room = self.room();
        let free = membership.free_vertex();
        let must_move = |info: &&mut MemberInfo| {
            let has_lost_vertex =
                membership.occupants.get(&info.occupant.vertex) != Some(&info.occupant);
            let may_move =
                !info.ranked && info.absence.is_none() && Some(info.schema) == membership.schema;
            let can_enter_graph = info.occupant.vertex >= room && free < room;
            may_move && (has_lost_vertex || can_enter_graph)
        };
        let mut infos = self.members.values_mut().map(|member| &mut member.info);
        let Some(info) = infos.find(must_move) else {
            return false;
        };
        info.occupant.vertex = free;
        info.claim = membership.next_claim(free);
        true
    }

    /// Decides whether the run's first round may begin.
    fn assemble(&mut self, shared: &AgentState) {
        if !self.info.started {
            let known = self.arrived.len();
            (self.arrived).extend(self.membership.within().map(|info| info.occupant.vertex));
            if self.arrived.len() > known {
                self.last_arrival = shared.now;
            }
            let is_awaited = self
                .members
                .values()
                .any(|member| member.step_id().is_some());
            // That the run has begun on another node counts only if this node knows of the same
            // members.
            let latest = self.info.promises.last();
            let has_begun = latest.is_some_and(|own| self.membership.started.contains(&own.key));
            self.assembly = self.missing_for_start(shared).filter(|_| !has_begun);
            // Until a member steps, more may come, and the graph may be set.
            self.info.started = self.assembly.is_none() && (is_awaited || has_begun);
        }
    }

    /// What the first round must still wait for.
    fn missing_for_start(&self, shared: &AgentState) -> Option<String> {
        let (_, topology) = &self.topology;
        let have = self.arrived.len();
        let quiet = shared.now - self.last_arrival;
        let least = self
            .members
            .values()
            .filter_map(|m| m.spec.min_members)
            .max();
        let size = topology.size().map(|size| size as usize);
        let need = least.unwrap_or(size.unwrap_or(2).min(2));
        let highest = self.arrived.last().map_or(0, |last| last + 1);
        let expected = 0..topology.size().unwrap_or(highest);
        let missing: Vec<_> = match topology.as_ref() {
            Topology::Generated { .. } if size.or(least).is_some_and(|size| have >= size) => vec![],
            _ => expected.filter(|v| !self.arrived.contains(v)).collect(),
        };
        let is_resumed = self
            .members
            .values()
            .any(|member| member.info.has_had_round);
        let patience = if is_resumed {
            ARRIVAL_WAIT
        } else {
            shared.config.assembly
        };
        // Once its patience is over, the run starts without missing ranks if it has enough members.
        let awaits_missing = quiet < patience || have < need;
        if is_resumed && quiet >= patience {
            None
        } else if !missing.is_empty() && awaits_missing {
            let noun = if missing.len() == 1 { "rank" } else { "ranks" };
            Some(format!("{noun} {} to attach", list(missing)))
        } else if have < need {
            Some(format!("more members to attach (has {have} of {need})"))
        } else if size.or(least).is_none() && quiet < ARRIVAL_WAIT {
            Some(format!("any further members to attach (has {have})"))
        } else {
            None
        }
    }

    /// Decides the pending epochs, and logs a change of graph.
    fn decide(&mut self, shared: &mut AgentState) {
        let directory = &shared.directory;
        let run = &self.info.run;
        let promises = |node: &_| directory.info(node, run).map_or(&[][..], |c| &c.promises);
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
        let first = epoch.occupants.values().next();
        if epoch.from > 1 && first.is_some_and(|occupant| occupant.id.node == shared.node) {
            let from = epoch.from;
            let topology = &epoch.topology;
            let members = count(epoch.occupants.len(), "member");
            shared.out.push_back(Output::Event {
                level: Level::Info,
                kind: "graph_changed",
                text: format!(
                    "run {run}: from round {from}, the graph is {topology} with {members}"
                ),
            });
        }
    }
}
