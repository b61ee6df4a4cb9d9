//! A simulated trainer. It does with its agent what `zwerm.Optimizer` does.
//!
//! Start at [`World::act`]. [`World::step_finished`] takes each step's result.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use rand::RngExt;
use zwerm_core::averaging::{
    FaultKind, Lineage, MemberSpec, Outcome, Quorum, Relation, Resume, Resumes, Round, StepOptions,
    StepStatus,
};
use zwerm_core::cluster::{Branch, Duration, MemberId, MemberName, Position, RunName};
use zwerm_core::tensor::{Dtype, Layout};

use super::history::State;
use super::scenario::Start;
use super::{Event, World};
use crate::sim::Violation;
use crate::sim::averaging::environment::index_of;
use crate::sim::averaging::scenario::COMPUTE;
use crate::sim::lanes::{Packet, Transfer};
use crate::sim::random::up_to;
use crate::sim::violation::require;

/// How long a trainer waits before it tries something again.
const RETRY: Duration = Duration::from_millis(200);
/// The history, the branch and the value of the [`stray`] checkpoint.
const STRAY: u64 = 1;

/// One process of a training script. It outlasts its agent.
pub struct Trainer {
    /// A random number that identifies this process.
    pub nonce: u64,
    pub state: State,
    pub member: Option<MemberId>,
    /// The one f64 that the current step contributes.
    pub tensors: [u8; 8],
    pub transfer: Option<Transfer>,
    /// Packets for an exchange that has not started here yet.
    pub parked: Vec<Packet>,
    /// The exchange has finished, as the status record in shared memory would say.
    pub mean_is_whole: bool,
    pub last_commit: Duration,
    name: Option<MemberName>,
    is_stepping: bool,
    /// The trainer could not learn whether its last round was committed.
    unsure: bool,
    /// The trainer is catching up.
    follows: bool,
    /// The checkpoint that the script has yet to load.
    to_load: Start,
}

pub fn run_name() -> RunName {
    "sim".parse().expect("a valid name")
}

/// A checkpoint of another run, which has had more rounds than the simulated run.
fn stray() -> State {
    let position = Position {
        round: 200,
        attempt: "n9:1:1".parse().ok(),
        history: STRAY,
        run: "other".parse().ok(),
        era: 7,
        generation: 7,
        branches: vec![Branch {
            id: STRAY,
            after: 0,
        }],
        voters: Arc::default(),
    };
    State {
        position,
        value: STRAY,
    }
}

impl Trainer {
    pub fn new(nonce: u64, to_load: Start) -> Self {
        Self {
            nonce,
            state: State::default(),
            member: None,
            tensors: [0; 8],
            transfer: None,
            parked: Vec::new(),
            mean_is_whole: false,
            last_commit: Duration::ZERO,
            name: None,
            is_stepping: false,
            unsure: false,
            follows: false,
            to_load,
        }
    }

    /// Detaches from an agent that has ended. Returns whether the trainer was in a step, and must
    /// now be woken.
    pub fn lose_agent(&mut self) -> bool {
        self.unsure |= self.is_stepping && self.mean_is_whole;
        self.member = None;
        self.transfer = None;
        std::mem::take(&mut self.is_stepping)
    }

    fn lineage(&self, quorum: Quorum) -> Lineage {
        Lineage {
            position: self.state.position.clone(),
            digest: Some(self.state.value),
            follows: self.follows,
            unsure: self.unsure,
            quorum: Some(quorum),
            resumes: Resumes::Unfinished,
            trainer_nonce: self.nonce,
            ..Lineage::default()
        }
    }

    /// Replaces the trainer's state.
    fn take_on(&mut self, state: State) {
        self.unsure &= !state.position.is_later_than(&self.state.position);
        self.state = state;
        self.follows = false;
    }
}

impl World {
    /// Lets the node's trainer, which has no step under way, do what comes next.
    pub fn wake_trainer(&mut self, index: usize) -> Result<(), Violation> {
        let pause = self.act(index)?;
        self.declare(index)?;
        if let Some(pause) = pause {
            self.wake_after(index, pause);
        }
        Ok(())
    }

    pub fn wake_after(&mut self, index: usize, pause: Duration) {
        if let Some(trainer) = &self.hosts[index].trainer {
            self.after(pause, Event::Trainer(index, trainer.nonce));
        }
    }

    /// Attaches, catches up, loads a checkpoint or starts a step. Returns when to act again, unless
    /// it started a step.
    fn act(&mut self, index: usize) -> Result<Option<Duration>, Violation> {
        let host = &mut self.hosts[index];
        let (Some(agent), Some(trainer)) = (&mut host.agent, &mut host.trainer) else {
            return Ok(Some(RETRY));
        };
        let now = agent.clock.read(self.now);
        let machine = &mut agent.averaging;
        let Some(member) = trainer.member.clone() else {
            let layout = Layout::vector(Dtype::F64, 1).expect("a valid layout");
            let spec = MemberSpec {
                lineage: Some(trainer.lineage(self.quorum)),
                min: self.scenario.min_members,
                may_go_below_min: true,
                resume: Resume {
                    name: trainer.name.clone(),
                    ..Resume::default()
                },
                ..MemberSpec::new(run_name(), Arc::new(layout))
            };
            let info = machine.attach(now, spec).map_err(|why| why.to_string())?;
            trainer.member = Some(info.id);
            trainer.name = Some(info.name);
            return Ok(Some(Duration::from_millis(700)));
        };
        let run_view = machine.run_view(&member).map_err(|why| why.to_string())?;
        if run_view.relation != Relation::UpToDate {
            if !std::mem::replace(&mut trainer.follows, true) {
                return Ok(Some(up_to(&mut self.rng, Duration::from_millis(600))));
            }
            let donors = run_view.donors.iter().map(|info| &info.id.node.name);
            let sources: Vec<_> = donors.chain(&run_view.replicas).map(index_of).collect();
            self.catch_up(index, run_view.relation, &run_view.leading, &sources)?;
            return Ok(Some(RETRY));
        }
        if std::mem::take(&mut trainer.follows) {
            return Ok(Some(Duration::ZERO));
        }
        let file = match std::mem::replace(&mut trainer.to_load, Start::Nothing) {
            Start::Nothing => None,
            Start::OwnCheckpoint => host.file.clone(),
            Start::Stray => Some(stray()),
        };
        if let Some(file) = file {
            let run_view = machine.run_view_at(&member, Some(file.position.clone()));
            let is_older = trainer.state.position.includes(&file.position);
            match run_view.map_err(|why| why.to_string())?.relation {
                Relation::UpToDate if !is_older => trainer.take_on(file),
                Relation::Foreign => self.history.coverage.strays_refused += 1,
                Relation::Diverged => self.history.coverage.set_aside += 1,
                _ => require!(
                    self.history.includes(trainer.state.value, file.value),
                    "n{index} passed over its checkpoint of round {} in silence",
                    file.position.round
                ),
            }
            return Ok(Some(Duration::ZERO));
        }
        trainer.tensors = self.rng.random::<f64>().to_le_bytes();
        trainer.is_stepping = true;
        trainer.mean_is_whole = false;
        let started = machine.start(now, &member, StepOptions::default());
        started.map(|_| None).map_err(|why| why.to_string())
    }

    /// Tells the agent which state the trainer holds, unless a step is under way.
    fn declare(&mut self, index: usize) -> Result<(), Violation> {
        let host = &mut self.hosts[index];
        if let (Some(agent), Some(trainer)) = (&mut host.agent, &host.trainer)
            && let Some(member) = trainer.member.as_ref().filter(|_| !trainer.is_stepping)
        {
            let now = agent.clock.read(self.now);
            let lineage = trainer.lineage(self.quorum);
            (agent.averaging.declare(now, member, lineage)).map_err(|why| why.to_string())?;
        }
        Ok(())
    }

    /// Loads the leading state from the first of `sources` that can give it.
    fn catch_up(
        &mut self,
        index: usize,
        relation: Relation,
        leading: &Position,
        sources: &[usize],
    ) -> Result<(), Violation> {
        let offered = |&source: &usize| {
            let host = &self.hosts[source];
            let is_cut = self.network.is_cut(index, source) || self.network.is_cut(source, index);
            let held = (host.trainer.iter()).filter(|own| own.member.is_some() && !own.follows);
            let offers = held
                .map(|own| (&own.state, true))
                .chain(host.kept.iter().map(|s| (s, false)));
            let mut offers = offers.filter(|_| host.agent.is_some() && !is_cut);
            offers.find(|(state, _)| state.position.includes(leading))
        };
        let Some((state, is_peers)) = sources.iter().find_map(offered) else {
            return Ok(());
        };
        let state = state.clone();
        let coverage = &mut self.history.coverage;
        coverage.loads_from_peers += u64::from(is_peers);
        coverage.loads_from_agents += u64::from(!is_peers);
        coverage.set_aside += u64::from(relation == Relation::Diverged);
        let Some(trainer) = &mut self.hosts[index].trainer else {
            return Ok(());
        };
        let is_reported = matches!(relation, Relation::Diverged | Relation::Foreign);
        require!(
            is_reported || self.history.includes(state.value, trainer.state.value),
            "n{index} dropped round {} in silence",
            trainer.state.position.round
        );
        trainer.take_on(state);
        self.log(format_args!(
            "n{index} was {relation:?}, and loads round {}",
            leading.round
        ));
        Ok(())
    }

    /// Takes a step's outcome, and queues the trainer's next action.
    pub fn step_finished(&mut self, index: usize, status: &StepStatus) -> Result<(), Violation> {
        let Some(trainer) = self.hosts[index]
            .trainer
            .as_mut()
            .filter(|own| own.is_stepping)
        else {
            return Ok(());
        };
        trainer.is_stepping = false;
        let mut pause = RETRY;
        match &status.outcome {
            Some(Outcome::Done(round)) => {
                self.commit(index, round)?;
                pause = up_to(&mut self.rng, COMPUTE);
            }
            Some(Outcome::Failed { fault, .. }) if fault.kind == FaultKind::OutcomeUnknown => {
                trainer.unsure = true;
                self.history.coverage.doubts += 1;
            }
            Some(Outcome::TimedOut { .. } | Outcome::Cancelled { .. }) => {
                trainer.unsure |= trainer.mean_is_whole;
            }
            _ => {}
        }
        self.wake_after(index, pause);
        self.declare(index)
    }

    /// Chains a committed round into the trainer's state, and checks it against the history.
    fn commit(&mut self, index: usize, round: &Round) -> Result<(), Violation> {
        let trainer = self.hosts[index].trainer.as_mut().ok_or("no trainer")?;
        let mean = trainer
            .transfer
            .take()
            .ok_or("a round without an exchange")?
            .mean;
        let base = trainer.state.value;
        let mut hasher = DefaultHasher::new();
        (base, mean).hash(&mut hasher);
        let state = State {
            position: *round.position.clone().ok_or("a round without a position")?,
            value: hasher.finish(),
        };
        trainer.take_on(state.clone());
        trainer.last_commit = self.now;
        let voters = state.position.voters.iter();
        let nonces = voters.filter_map(|voter| self.nonces.get(&voter.id).copied());
        let trainers = || self.hosts.iter().filter_map(|host| host.trainer.as_ref());
        let holds =
            |nonce, value| trainers().any(|own| (own.nonce, own.state.value) == (nonce, value));
        if (self.history).committed((base, &state), nonces.collect(), holds)? {
            self.history.coverage.rounds_in_splits += u64::from(!self.network.cuts.is_empty());
            if self.rng.random_bool(0.15) {
                self.keep(index, &state);
                self.after(RETRY, Event::Copy(index, state.clone()));
            }
        }
        if self.rng.random_bool(0.2) {
            self.hosts[index].file = Some(state);
        }
        Ok(())
    }
}
