//! One agent's sharing state machine. The daemon or the simulator calls a command or an input with
//! the current time, and then takes the outputs from [`Sharing::poll`].
//!
//! A trainer's calls are [`Sharing::attach`] once, and then for each step [`Sharing::begin`],
//! [`Sharing::instruction`] until it is told to take the sum, and [`Sharing::end`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::config::{Config, MAX_MEMBERS};
use super::member::{Context, Member};
use super::membership::Directory;
use super::rejection::Rejection;
use super::run::{AgentState, Run};
use super::{
    Begin, Instruction, MemberSpec, Message, Output, PullError, RunInfo, RunStatus, Topology,
    Vertex,
};
use crate::cluster::{
    Duration, HealthChange, MemberId, MemberName, Moment, NodeId, NodeName, RunName, StepId,
};

/// How often `tick` is due while there are members.
const TICK: Duration = Duration::from_millis(100);

/// The sharing state machine of one agent.
pub struct Sharing {
    shared: AgentState,
    runs: BTreeMap<RunName, Run>,
    run_of_member: BTreeMap<MemberId, RunName>,
    /// The graph that is set for each run, with its version, even if the run has no member here.
    topologies: BTreeMap<RunName, (u64, Arc<Topology>)>,
    /// When `tick` was last called.
    ticked: Moment,
}

impl Sharing {
    pub fn new(now: Moment, node: NodeId, config: Config) -> Self {
        Self {
            shared: AgentState {
                now,
                node,
                config,
                directory: Directory::default(),
                out: VecDeque::new(),
            },
            runs: BTreeMap::new(),
            run_of_member: BTreeMap::new(),
            topologies: BTreeMap::new(),
            ticked: now,
        }
    }

    // Commands.

    /// Adds a member under a new `id`, and returns its name and its vertex.
    pub fn attach(
        &mut self,
        now: Moment,
        id: MemberId,
        spec: MemberSpec,
    ) -> Result<(MemberName, Vertex), Rejection> {
        if self.run_of_member.len() >= MAX_MEMBERS {
            return Err(Rejection::RunIsFull);
        }
        self.shared.now = now;
        let name = spec.run.clone();
        let topology = self.topologies.get(&name).cloned().unwrap_or_default();
        let run = (self.runs.entry(name.clone()))
            .or_insert_with(|| Run::new(now, name.clone(), topology));
        let occupant = run.attach(&self.shared, id.clone(), spec);
        if occupant.is_ok() {
            self.run_of_member.insert(id, name.clone());
        }
        self.refresh(now, |run| *run == name);
        occupant.map(|occupant| (occupant.name, occupant.vertex))
    }

    pub fn detach(&mut self, now: Moment, member: &MemberId) {
        if let Some(name) = self.run_of_member.remove(member) {
            if let Some(run) = self.runs.get_mut(&name) {
                run.members.remove(member);
            }
            self.refresh(now, |run| *run == name);
        }
    }

    /// Begins a step.
    pub fn begin(
        &mut self,
        now: Moment,
        member: &MemberId,
        step: StepId,
        begin: Begin,
    ) -> Result<(), Rejection> {
        let name = self.run_of_member.get(member);
        if let Some(run) = name.and_then(|name| self.runs.get_mut(name)) {
            run.is_stale |= !run.info.started;
        }
        self.drive(now, member, |member, cx| member.begin(cx, step, begin))
    }

    /// Notes that the trainer has followed a `Load` instruction. The member mixes with the
    /// neighbours `chosen`, or with all.
    pub fn load(
        &mut self,
        now: Moment,
        member: &MemberId,
        attempt: u64,
        chosen: Option<&[Vertex]>,
    ) -> Result<(), Rejection> {
        self.drive(now, member, |member, cx| member.load(cx, attempt, chosen))?
    }

    /// Ends a step. `taken` is the last attempt whose `Take` instruction the trainer followed.
    pub fn end(&mut self, now: Moment, member: &MemberId, taken: u64) -> Result<(), Rejection> {
        self.drive(now, member, |member, cx| member.end(cx, taken))
    }

    /// Cancels a step unless its sum is ready, and returns whether it did.
    pub fn cancel(&mut self, now: Moment, step: &StepId, by: &str) -> Result<bool, Rejection> {
        let owner = self.members().find(|member| member.step_id() == Some(step));
        let owner = owner.ok_or_else(|| Rejection::NoStep(step.clone()))?;
        let owner = owner.info.occupant.id.clone();
        self.drive(now, &owner, |member, cx| member.cancel(cx, by))
    }

    /// Asks for a round at the trainer's next safe point. Returns the member's name.
    pub fn request(&mut self, now: Moment, member: &MemberId) -> Result<MemberName, Rejection> {
        self.drive(now, member, |member, _| {
            member.requested = member.step_id().is_none();
            member.info.occupant.name.clone()
        })
    }

    // Inputs.

    /// Takes a message from a member on `node`. It is dropped if it names a sender elsewhere, or no
    /// member here.
    pub fn receive(&mut self, now: Moment, node: &NodeId, message: Message) {
        let Message {
            run,
            from,
            to,
            body,
        } = message;
        if from.node == *node && self.run_of_member.get(&to) == Some(&run) {
            self.drive(now, &to, |member, cx| member.receive(cx, from, body))
                .ok();
        }
    }

    /// Takes another node's announcements.
    pub fn infos_changed(&mut self, now: Moment, node: &NodeId, infos: Vec<RunInfo>) {
        let changed = self.shared.directory.set_infos(node, infos);
        self.refresh(now, |run| changed.contains(run));
    }

    pub fn health_changed(&mut self, now: Moment, change: &HealthChange) {
        self.shared.directory.set_health(change);
        self.refresh(now, |_| true);
    }

    /// Forgets a node that has been removed from the cluster. Another may take its name.
    pub fn forget(&mut self, now: Moment, node: &NodeName) {
        self.shared.directory.forget(node);
        self.refresh(now, |_| true);
    }

    /// Sets a run's topology and its version. `None` restores the default.
    pub fn graph_changed(&mut self, now: Moment, name: &RunName, graph: Option<(u64, Topology)>) {
        let graph = graph.map(|(version, topology)| (version, Arc::new(topology)));
        if let Some(run) = self.runs.get_mut(name) {
            run.topology = graph.clone().unwrap_or_default();
        }
        match graph {
            Some(graph) => self.topologies.insert(name.clone(), graph),
            None => self.topologies.remove(name),
        };
        self.refresh(now, |run| run == name);
    }

    pub fn trainer_frozen(&mut self, now: Moment, member: &MemberId, frozen: bool) {
        self.drive(now, member, |member, _| member.set_frozen(frozen))
            .ok();
    }

    /// Takes the result of [`Output::Pack`]. The error is the offset of a value that is not finite.
    pub fn packed(
        &mut self,
        now: Moment,
        member: &MemberId,
        attempt: u64,
        result: Result<(), usize>,
    ) {
        self.drive(now, member, |member, cx| member.packed(cx, attempt, result))
            .ok();
    }

    /// Takes the result of [`Output::Pull`]. An error comes with whether part of the flow had been
    /// added.
    pub fn pulled(
        &mut self,
        now: Moment,
        member: &MemberId,
        pull: u64,
        result: Result<(), (PullError, bool)>,
    ) {
        self.drive(now, member, |member, cx| member.pulled(cx, pull, result))
            .ok();
    }

    /// Counts the bytes sent to and received from `vertex`.
    pub fn count(&mut self, now: Moment, member: &MemberId, vertex: Vertex, bytes: (u64, u64)) {
        let run = self
            .run_of_member
            .get(member)
            .and_then(|run| self.runs.get_mut(run));
        if let Some(member) = run.and_then(|run| run.members.get_mut(member)) {
            member.count(now, vertex, bytes.0, bytes.1);
        }
    }

    /// Advances the clock to `now`, and does whatever has fallen due in every run.
    pub fn tick(&mut self, now: Moment) {
        self.ticked = now;
        self.shared.now = now;
        for run in self.runs.values_mut() {
            run.advance(&mut self.shared);
        }
    }

    // Outputs and queries.

    /// The next output. A message between two members of this agent is delivered here, and not
    /// returned.
    pub fn poll(&mut self) -> Option<Output> {
        loop {
            match self.shared.out.pop_front()? {
                Output::Send(message) if message.to.node == self.shared.node => {
                    self.receive(self.shared.now, &message.from.node.clone(), *message);
                }
                output => return Some(output),
            }
        }
    }

    /// When `tick` is next due.
    pub fn next_deadline(&self) -> Option<Moment> {
        let due = |member: &Member| member.deadline(&self.shared.config);
        let tick = (!self.runs.is_empty()).then(|| self.ticked + TICK);
        self.members().filter_map(due).chain(tick).min()
    }

    /// What the member's trainer must do next in that step.
    pub fn instruction(
        &self,
        now: Moment,
        member: &MemberId,
        step: &StepId,
    ) -> Result<Instruction, Rejection> {
        let instruction = self.member(member)?.instruction(now, step);
        instruction.ok_or_else(|| Rejection::NoStep(step.clone()))
    }

    /// The slot and the round of a member's attempt, for as long as it holds those tensors.
    pub fn source(&self, member: &MemberId, attempt: u64) -> Option<(usize, u64)> {
        self.member(member).ok()?.source(attempt)
    }

    /// How many members mix in the member's run, and whether an operator has asked it for a round.
    pub fn run_view(&self, member: &MemberId) -> Result<(usize, bool), Rejection> {
        let member = self.member(member)?;
        Ok((self.runs[&member.spec.run].size(), member.requested))
    }

    /// What this agent announces, for each of its runs.
    pub fn infos(&self) -> Vec<RunInfo> {
        self.runs.values().map(|run| run.info.clone()).collect()
    }

    pub fn status(&mut self, now: Moment) -> Vec<RunStatus> {
        self.shared.now = now;
        self.runs
            .values()
            .map(|run| run.status(&self.shared))
            .collect()
    }

    /// The other nodes of the runs that this agent takes part in.
    pub fn run_peers(&self) -> BTreeSet<NodeName> {
        let nodes = |run| self.shared.directory.nodes(run);
        self.runs.keys().flat_map(nodes).cloned().collect()
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.runs.values().flat_map(|run| run.members.values())
    }

    fn member(&self, id: &MemberId) -> Result<&Member, Rejection> {
        let run = self
            .run_of_member
            .get(id)
            .and_then(|run| self.runs.get(run));
        (run.and_then(|run| run.members.get(id))).ok_or_else(|| Rejection::NoMember(id.clone()))
    }

    /// Gives one member an input, and does what follows from it in its run.
    fn drive<T>(
        &mut self,
        now: Moment,
        id: &MemberId,
        input: impl FnOnce(&mut Member, &mut Context) -> T,
    ) -> Result<T, Rejection> {
        self.shared.now = now;
        let run = self
            .run_of_member
            .get(id)
            .and_then(|run| self.runs.get_mut(run));
        (run.and_then(|run| run.drive(&mut self.shared, id, input)))
            .ok_or_else(|| Rejection::NoMember(id.clone()))
    }

    /// Advances the runs for which `is_concerned` holds, and drops every run that has no members.
    fn refresh(&mut self, now: Moment, is_concerned: impl Fn(&RunName) -> bool) {
        self.shared.now = now;
        self.runs.retain(|name, run| {
            if run.members.is_empty() {
                self.shared.out.push_back(Output::AnnouncementChanged);
            } else if is_concerned(name) {
                run.is_stale = true;
                run.advance(&mut self.shared);
            }
            !run.members.is_empty()
        });
    }
}
