//! The sharing service, which mixes tensors with neighbours on a graph.
//!
//! The state machine of [`zwerm_core::sharing`] makes all decisions, and this service does its I/O.
//! Start at `drive_machine`. Inputs come from `trainer`, `commands` and `service`. `outputs`
//! carries out what the machine asks for, and `transfer` moves the tensors.

mod buffers;
mod commands;
mod graphs;
mod members;
mod outputs;
mod service;
mod spreads;
mod trainer;
mod transfer;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use zwerm_core::cluster::{Duration, MemberId, MemberName, Moment, RunName, StepId};
use zwerm_core::sharing::{Config, Rejection, Sharing, SketchSampler, Sketches, Status};
use zwerm_proto::{Failure, FailureKind};

use self::buffers::{MemberBuffers, Sum};
use self::graphs::Graphs;
use self::spreads::Spreads;
use super::framework::handles::{IdSource, LossRecorder};
use super::framework::{Context, RoundLog};
use crate::cluster::Cluster;
use crate::node::clock;
use crate::node::timer::Timer;

/// How often the steps that are under way are announced.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// How often sketches are announced and compared.
const SKETCH_INTERVAL: Duration = Duration::from_secs(1);

pub struct SharingService {
    /// Lets methods that take `&self` spawn tasks.
    this: Weak<Self>,
    cluster: Arc<Cluster>,
    round_log: Arc<RoundLog>,
    ids: Arc<dyn IdSource>,
    losses: Arc<dyn LossRecorder>,
    control_runtime: Handle,
    bulk_runtime: Handle,
    graphs: Graphs,
    spreads: Spreads,
    state: Mutex<State>,
    timer: Timer,
}

struct State {
    machine: Sharing,
    local_members: HashMap<MemberId, LocalMember>,
    last_announced: Moment,
    last_sketched: Moment,
}

/// What the agent keeps for one member, beside the state machine's own record of it.
struct LocalMember {
    run: RunName,
    name: MemberName,
    buffers: Arc<MemberBuffers>,
    /// The trainer's number for its latest step.
    step_number: u64,
    /// The step that is under way.
    step: Option<StepId>,
    /// How many tasks are packing its tensors. Such a task may outlast its step, and still write to
    /// a slot.
    packing: usize,
    sum: Option<Arc<Sum>>,
    /// The tasks that fetch the neighbours' tensors. Replacing the set aborts them.
    pulls: JoinSet<()>,
    sketches: SketchSampler,
    /// When the step began to pull from its last neighbour.
    last_pull_started: Option<Moment>,
    /// The round that the step has completed, and its transfer time.
    completed_round: Option<(u64, Duration)>,
    /// Wakes the trainer's request that waits for an instruction.
    instruction_changed: Arc<Notify>,
}

pub fn start(
    context: &Context,
    ids: Arc<dyn IdSource>,
    losses: Arc<dyn LossRecorder>,
) -> Arc<SharingService> {
    let cluster = &context.cluster;
    let config = Config {
        patience: context.settings.averaging.patience,
        assembly: context.settings.averaging.assembly,
    };
    let state = State {
        machine: Sharing::new(clock::now(), cluster.node.clone(), config),
        local_members: HashMap::new(),
        last_announced: Moment::START,
        last_sketched: Moment::START,
    };
    let service = Arc::new_cyclic(|this| SharingService {
        this: this.clone(),
        cluster: cluster.clone(),
        round_log: context.round_log.clone(),
        ids,
        losses,
        control_runtime: Handle::current(),
        bulk_runtime: context.bulk_runtime.clone(),
        graphs: Graphs::new(cluster.clone()),
        spreads: Spreads::default(),
        state: Mutex::new(state),
        timer: Timer::default(),
    });
    tokio::spawn(service.clone().run_timer());
    service
}

impl SharingService {
    /// Gives the machine an input, and carries out the outputs that follow from it.
    fn drive_machine<T>(&self, input: impl FnOnce(&mut Sharing, Moment) -> T) -> T {
        let state = &mut *self.state.lock();
        let result = input(&mut state.machine, clock::now());
        self.handle_outputs(state);
        if let Some(deadline) = state.machine.next_deadline() {
            self.timer.set(deadline);
        }
        result
    }

    /// The runtime for a member's work. Small tensors stay on the control thread, since switching
    /// threads would cost more than the work.
    fn runtime(&self, is_small: bool) -> &Handle {
        if is_small {
            &self.control_runtime
        } else {
            &self.bulk_runtime
        }
    }

    async fn run_timer(self: Arc<Self>) {
        loop {
            self.timer.expired().await;
            self.announce_progress();
            self.drive_machine(|machine, now| machine.tick(now));
        }
    }

    /// Gives the machine the latest traffic, and has the steps under way announced now and then.
    fn announce_progress(&self) {
        let now = clock::now();
        let state = &mut *self.state.lock();
        for (member, local_member) in &state.local_members {
            local_member.report_traffic(&mut state.machine, member);
        }
        let is_busy = state
            .local_members
            .values()
            .any(|local_member| local_member.step.is_some());
        if is_busy && now - state.last_announced >= PROGRESS_INTERVAL {
            state.last_announced = now;
            self.cluster.announcements.announce_soon();
        }
    }
}

impl State {
    /// The sketches of the members that are mixing, if it is time to announce them.
    fn sketches_if_due(&mut self, now: Moment, status: &Status) -> Option<Vec<Sketches>> {
        if now - self.last_sketched < SKETCH_INTERVAL {
            return None;
        }
        self.last_sketched = now;
        let members = status.runs.iter().flat_map(|run| &run.members);
        let mixing = members.filter(|member| member.absence.is_none() && member.vertex.is_some());
        let sketches = mixing.filter_map(|member| {
            let local_member = self.local_members.get(&member.id)?;
            let rounds = local_member.sketches.rounds();
            (!rounds.is_empty()).then(|| Sketches {
                run: local_member.run.clone(),
                member: member.id.clone(),
                rounds,
            })
        });
        Some(sketches.collect())
    }
}

impl LocalMember {
    /// Tells the machine how many bytes have passed over each edge since the last call.
    fn report_traffic(&self, machine: &mut Sharing, member: &MemberId) {
        for (vertex, bytes) in self.buffers.take_traffic() {
            machine.count(clock::now(), member, vertex, bytes);
        }
    }
}

fn to_failure(rejection: Rejection) -> Failure {
    match rejection {
        Rejection::NoMember(_) | Rejection::NoStep(_) | Rejection::RunIsFull => {
            FailureKind::Failed.because(rejection)
        }
        _ => FailureKind::Usage.because(rejection),
    }
}
