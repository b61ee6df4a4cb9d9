//! The averaging service. It runs the state machine of [`zwerm_core::averaging`]: it gives it the
//! time and its messages, and moves the tensors when the machine says so.

mod buffers;
mod commands;
mod exchange;
mod handles;
mod members;
mod meter;
mod outputs;
mod pipes;
mod records;
mod reduction;
mod service;
mod step_events;
mod steps;
mod trainer;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::averaging::{Averaging, Rejection};
use zwerm_core::cluster::{Duration, MemberId, Moment, StepId};
use zwerm_proto::{Failure, FailureKind};

use self::buffers::AttemptBuffers;
use self::pipes::PipeRouter;
use self::step_events::StepEvents;
use super::framework::{Context, RoundLog};
use crate::cluster::Cluster;
use crate::node::clock;
use crate::node::state::StateFile;
use crate::node::timer::Timer;

/// While a step waits or exchanges for long, its progress is announced this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

pub struct AveragingService {
    this: Weak<Self>,
    cluster: Arc<Cluster>,
    round_log: Arc<RoundLog>,
    bulk_runtime: Handle,
    /// This node's bandwidth in bytes a second, if its settings declare it.
    bandwidth: Option<u64>,
    pipes: PipeRouter,
    state: Mutex<State>,
    records_file: Arc<StateFile>,
    timer: Timer,
    /// Wakes a stopping agent, which waits for the exchanges under way.
    step_finished: Notify,
}

struct State {
    machine: Averaging,
    local_members: HashMap<MemberId, LocalMember>,
    step_events: StepEvents,
    /// When a trainer or an operator last asked for something.
    last_request: Moment,
    last_announced: Moment,
    /// The measurement of this node's bandwidth, while one is under way.
    measurement: Option<AbortOnDropHandle<()>>,
    /// Dropping a step's sender wakes those who wait for it to change.
    waiters: HashMap<StepId, watch::Sender<()>>,
}

/// What the agent keeps for one member, beside the state machine's own record of it.
struct LocalMember {
    buffers: Arc<AttemptBuffers>,
    /// The task of the exchange under way. Dropping it stops the transfers.
    exchange: Option<AbortOnDropHandle<()>>,
    last_start: Option<Start>,
}

/// A trainer numbers its starts, so that it can abandon one whose step has no id yet.
struct Start {
    number: u64,
    /// `None` if it was abandoned before it arrived.
    step: Option<StepId>,
}

/// Starts the service, and an auxiliary member for each run that the settings say to assist.
pub fn start(context: &Context) -> anyhow::Result<Arc<AveragingService>> {
    let Context {
        settings, cluster, ..
    } = context;
    let (records_file, records) = records::load(&context.state_dir)?;
    let mut machine = Averaging::new(clock::now(), cluster.node.clone(), settings.averaging);
    machine.restore_records(clock::now(), records);
    let state = State {
        machine,
        local_members: HashMap::new(),
        step_events: StepEvents::new(cluster.events.clone()),
        last_request: Moment::START,
        last_announced: Moment::START,
        measurement: None,
        waiters: HashMap::new(),
    };
    let service = Arc::new_cyclic(|this| AveragingService {
        this: this.clone(),
        cluster: cluster.clone(),
        round_log: context.round_log.clone(),
        bulk_runtime: context.bulk_runtime.clone(),
        bandwidth: settings.bandwidth,
        pipes: PipeRouter::default(),
        state: Mutex::new(state),
        records_file: records_file.clone(),
        timer: Timer::default(),
        step_finished: Notify::new(),
    });

    tokio::spawn(service.clone().run_timer());
    let saver = service.clone();
    tokio::spawn(records_file.keep_saved(move || saver.save_records()));
    for run in &settings.assist {
        tokio::spawn(service.clone().assist(run.clone()));
    }
    Ok(service)
}

impl AveragingService {
    /// Gives the machine an input, and carries out the outputs that follow from it.
    fn drive_machine<T>(&self, input: impl FnOnce(&mut Averaging, Moment) -> T) -> T {
        let state = &mut *self.state.lock();
        let result = input(&mut state.machine, clock::now());
        self.handle_outputs(state);
        if let Some((deadline, _)) = state.machine.next_deadline() {
            self.timer.set(deadline);
        }
        result
    }

    /// As [`Self::drive_machine`], for a request of a trainer or an operator. Consoles are shown
    /// its effect soon.
    fn apply_request<T>(
        &self,
        request: impl FnOnce(&mut Averaging, Moment) -> Result<T, Rejection>,
    ) -> Result<T, Failure> {
        let result = self.drive_machine(request).map_err(to_failure)?;
        self.state.lock().last_request = clock::now();
        self.cluster.announcements.announce_soon();
        Ok(result)
    }

    fn read<T>(&self, read: impl FnOnce(&Averaging, Moment) -> T) -> T {
        read(&self.state.lock().machine, clock::now())
    }

    /// Has the steps announced again. During a long wait or exchange that is rate-limited, so that
    /// the announcements do not take a slow link away from the tensors.
    fn announce_progress(&self) {
        let now = clock::now();
        let state = &mut *self.state.lock();
        if now - state.last_request < PROGRESS_INTERVAL
            || now - state.last_announced >= PROGRESS_INTERVAL
        {
            state.last_announced = now;
            self.cluster.announcements.announce_soon();
        }
    }

    async fn run_timer(self: Arc<Self>) {
        loop {
            self.timer.expired().await;
            self.drive_machine(|machine, now| machine.tick(now));
            self.announce_progress();
        }
    }
}

fn to_failure(rejection: Rejection) -> Failure {
    use Rejection::{Gather, MinSize, TargetSize, Voters, Weight};
    match rejection {
        MinSize(_) | TargetSize(..) | Weight(_) | Gather(_) | Voters => {
            FailureKind::Usage.because(rejection)
        }
        _ => FailureKind::Failed.because(rejection),
    }
}
