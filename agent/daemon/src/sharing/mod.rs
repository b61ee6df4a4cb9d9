//! The sharing service: a shell that gives the rules their time, their messages and their bytes.

mod graphs;
mod outputs;
mod session;
mod supplies;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use zwerm_core::cluster::{
    Duration, HealthChange, MemberId, MemberName, Moment, NodeId, NodeName, RecordKey,
    RecordVersion, RunName, StepId,
};
use zwerm_core::sharing::{
    Config, Message, Rejection, RunCard, Sharing, Sketches, Spread, Status, Trail,
};
use zwerm_proto::command::{Action, CommandResult};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, topic};
use zwerm_proto::{Failure, FailureKind};

use self::graphs::Graphs;
pub use self::session::Session;
use self::supplies::{Sum, Supplies};
use crate::alarm::Alarm;
use crate::averaging::AveragingService;
use crate::clock;
use crate::cluster::{Cluster, Service};
use crate::settings::Settings;

/// How often steps are announced, and sketches announced and compared.
const NEWS_EVERY: Duration = Duration::from_millis(500);
const SKETCHES_EVERY: Duration = Duration::from_secs(1);

struct Attachment {
    run: RunName,
    name: MemberName,
    supplies: Arc<Supplies>,
    /// The trainer's number for its latest step, and the step if one began.
    latest: (u64, Option<StepId>),
    /// Packs that are under way. They may outlast their turn, and still write to its slot.
    packs: usize,
    sum: Option<Arc<Sum>>,
    pulls: JoinSet<()>,
    trail: Trail,
    /// When the last neighbour of its step was ready.
    pulled: Option<Moment>,
    /// The round that its step has had, and how long the tensors moved.
    had: Option<(u64, Duration)>,
    cue_changed: Arc<Notify>,
}

struct Inner {
    machine: Sharing,
    attachments: HashMap<MemberId, Attachment>,
    announced: Moment,
    sketched: Moment,
}

pub struct SharingService {
    this: Weak<Self>,
    cluster: Arc<Cluster>,
    /// Gives out the ids, so that no step of either service has the id of another.
    averaging: Arc<AveragingService>,
    control: Handle,
    bulk: Handle,
    pub graphs: Graphs,
    inner: Mutex<Inner>,
    spreads: Mutex<BTreeMap<RunName, Spread>>,
    alarm: Alarm,
}

fn to_failure(rejection: Rejection) -> Failure {
    match rejection {
        Rejection::NoMember(_) | Rejection::NoStep(_) | Rejection::RunIsFull => {
            FailureKind::Failed.because(rejection)
        }
        _ => FailureKind::Usage.because(rejection),
    }
}

impl SharingService {
    pub fn start(
        cluster: Arc<Cluster>,
        averaging: Arc<AveragingService>,
        settings: &Settings,
        bulk: Handle,
    ) -> Arc<Self> {
        let config = Config {
            patience: settings.averaging.patience,
            assembly: settings.averaging.assembly,
        };
        let inner = Inner {
            machine: Sharing::new(clock::now(), cluster.node.clone(), config),
            attachments: HashMap::new(),
            announced: Moment::START,
            sketched: Moment::START,
        };
        let service = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            graphs: Graphs::new(cluster.clone()),
            cluster,
            averaging,
            control: Handle::current(),
            bulk,
            inner: Mutex::new(inner),
            spreads: Mutex::default(),
            alarm: Alarm::default(),
        });
        tokio::spawn(service.clone().keep_time());
        service
    }

    pub fn receive(&self, from: &NodeId, message: Message) {
        self.drive(|machine, now| machine.receive(now, from, message));
    }

    /// `None` for a command that is not about a member or a step of this service.
    pub fn command(&self, action: &Action, by: &str) -> Option<CommandResult> {
        let failed = |text: String| Err(FailureKind::Failed.because(text));
        match action {
            Action::RequestAverage { member } => {
                let name = self
                    .drive(|machine, now| machine.request(now, member))
                    .ok()?;
                Some(Ok(format!("asked {name} to mix at its next safe point")))
            }
            Action::CancelStep { step, .. } if self.has(step) => Some(
                match self.drive(|machine, now| machine.cancel(now, step, by)) {
                    Ok(true) => Ok(format!("cancelled step {step}")),
                    _ => failed(format!("it is too late to cancel step {step}")),
                },
            ),
            Action::TriggerStep { step } | Action::SetStep { step, .. } if self.has(step) => {
                Some(failed(format!(
                    "step {step} mixes with its neighbours, and has no trigger, weight or schedule"
                )))
            }
            _ => None,
        }
    }

    /// Has its neighbours go on without that member until it steps again. Says whether it is here.
    pub fn evict(&self, run: &RunName, name: &MemberName, by: &str) -> bool {
        let found = (self.inner.lock().attachments.iter())
            .find(|(_, own)| (&own.run, &own.name) == (run, name))
            .map(|(member, own)| (member.clone(), own.latest.1.clone()));
        let Some((member, step)) = found else {
            return false;
        };
        self.drive(|machine, now| {
            if let Some(step) = step {
                machine.cancel(now, &step, by).ok();
            }
            machine.trainer_frozen(now, &member, true);
        });
        true
    }

    pub fn spreads(&self) -> BTreeMap<RunName, Spread> {
        self.spreads.lock().clone()
    }

    fn has(&self, step: &StepId) -> bool {
        let attachments = &self.inner.lock().attachments;
        (attachments.values()).any(|attachment| attachment.latest.1.as_ref() == Some(step))
    }

    fn runtime(&self, is_small: bool) -> Handle {
        if is_small { &self.control } else { &self.bulk }.clone()
    }

    /// Gives the machine a command or an input, and carries out what follows from it.
    fn drive<T>(&self, input: impl FnOnce(&mut Sharing, Moment) -> T) -> T {
        let inner = &mut *self.inner.lock();
        let result = input(&mut inner.machine, clock::now());
        self.carry_out_all(inner);
        if let Some(due) = inner.machine.next_deadline() {
            self.alarm.set(due);
        }
        result
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            self.alarm.ring().await;
            self.tick();
        }
    }

    fn tick(&self) {
        {
            let (now, inner) = (clock::now(), &mut *self.inner.lock());
            for (member, attachment) in &inner.attachments {
                attachment.count(&mut inner.machine, member);
            }
            let is_busy = |attachment: &Attachment| attachment.latest.1.is_some();
            if now - inner.announced >= NEWS_EVERY && inner.attachments.values().any(is_busy) {
                inner.announced = now;
                self.cluster.mark_stale();
            }
        }
        self.drive(|machine, now| machine.tick(now));
    }

    /// Every agent keeps each run's history, so that a console has it from the moment it opens.
    fn compare_sketches(&self) {
        let is_live = |node: &NodeName| self.cluster.is_live(node);
        let nodes = self.cluster.roster.nodes().into_iter().filter(is_live);
        let said =
            nodes.filter_map(|node| self.cluster.read::<Vec<Sketches>>(&node, topic::SKETCHES));
        let all: Vec<_> = said.flat_map(|(sketches, _)| sketches).collect();
        let mut runs = BTreeMap::<_, Vec<_>>::new();
        for sketches in &all {
            runs.entry(&sketches.run)
                .or_default()
                .push(&sketches.rounds);
        }
        let spreads = &mut *self.spreads.lock();
        spreads.retain(|run, _| runs.contains_key(run));
        for (run, members) in runs {
            spreads.entry(run.clone()).or_default().observe(&members);
        }
    }
}

impl Attachment {
    fn count(&self, machine: &mut Sharing, member: &MemberId) {
        for (vertex, bytes) in self.supplies.read_meters() {
            machine.count(clock::now(), member, vertex, bytes);
        }
    }
}

impl Service for SharingService {
    fn announce(&self) {
        let (now, saved) = (clock::now(), self.graphs.receipts());
        let sketches = {
            let inner = &mut *self.inner.lock();
            let runs = inner.machine.status(now);
            let members = runs.iter().flat_map(|run| &run.members);
            let mixing =
                members.filter(|member| member.absence.is_none() && member.vertex.is_some());
            let sketches = mixing.filter_map(|member| {
                let attachment = inner.attachments.get(&member.id)?;
                Some(Sketches {
                    run: attachment.run.clone(),
                    member: member.id.clone(),
                    rounds: Some(attachment.trail.rounds()).filter(|all| !all.is_empty())?,
                })
            });
            let is_due = now - inner.sketched >= SKETCHES_EVERY;
            let sketches = is_due.then(|| sketches.collect::<Vec<_>>());
            inner.sketched = if is_due { now } else { inner.sketched };
            self.cluster.announce(topic::SEATS, &inner.machine.cards());
            self.cluster
                .announce(topic::SHARING, &Status { runs, saved });
            sketches
        };
        if let Some(sketches) = sketches {
            self.cluster.announce(topic::SKETCHES, &sketches);
            self.compare_sketches();
        }
    }

    fn health_changed(&self, change: &HealthChange) {
        self.drive(|machine, now| machine.health_changed(now, change));
    }

    fn announced(&self, said: &Announcement) {
        if said.topic == topic::SEATS
            && let Ok(cards) = Cbor.decode::<Vec<RunCard>>(&said.body)
        {
            let node = said.author();
            if !cards.is_empty() {
                self.cluster.expect(&node);
            }
            self.drive(|machine, now| machine.cards_changed(now, &node, cards));
        }
    }

    fn forget(&self, node: &NodeName) {
        self.drive(|machine, now| machine.forget(now, node));
    }

    fn records_changed(&self) {
        for (run, graph) in self.graphs.refresh() {
            self.drive(|machine, now| machine.graph_changed(now, &run, graph));
        }
    }

    fn records_saved(&self, versions: &BTreeMap<RecordKey, RecordVersion>) {
        if self.graphs.note_saved(versions) {
            self.cluster.mark_stale();
        }
    }

    fn colleagues(&self) -> BTreeSet<NodeName> {
        self.inner.lock().machine.colleagues()
    }
}
