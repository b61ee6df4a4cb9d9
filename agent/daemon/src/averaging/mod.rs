//! The averaging service: a shell that gives the rules their time, their messages and their bytes.

mod exchange;
mod journal;
mod lifecycle;
mod meter;
mod outputs;
mod pipes;
mod records;
mod reduction;
mod supplies;
mod survey;
mod trainer;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::averaging::{
    Averaging, MemberCard, MemberSpec, Message, Rejection, Roll, StepOptions, StepStatus,
};
use zwerm_core::cluster::{
    Duration, HealthChange, Level, MemberId, Moment, NodeId, NodeName, StepId,
};
use zwerm_local::Buffers;
use zwerm_net::Channel;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Purpose, topic};
use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

use self::journal::Journal;
use self::pipes::{Pipe, Switchboard};
use self::supplies::Supplies;
pub use self::survey::Surveyor;
pub use self::trainer::TrainerSession;
use crate::alarm::Alarm;
use crate::clock;
use crate::cluster::{Cluster, Service};
use crate::logbook::Timekeeper;
use crate::settings::Settings;
use crate::state::{StateDir, StateFile};
use crate::vigil::{AGENT_STOPPED, DRAINED};

const NEWS_EVERY: Duration = Duration::from_secs(1);

struct Attachment {
    supplies: Arc<Supplies>,
    exchange: Option<AbortOnDropHandle<()>>,
    /// The number of the last start that its trainer made or abandoned, and the step if one began.
    latest: Option<(u64, Option<StepId>)>,
}

struct Inner {
    machine: Averaging,
    attachments: HashMap<MemberId, Attachment>,
    journal: Journal,
    /// When a step was last commanded, and when its progress was last announced.
    stirred: Moment,
    announced: Moment,
    survey: Option<AbortOnDropHandle<()>>,
    /// The agent is stopping, and takes no more members.
    leaving: bool,
    /// Those who wait for a step to finish, or to be steered from elsewhere.
    waiters: HashMap<StepId, watch::Sender<()>>,
}

impl Inner {
    fn wake(&mut self, step: &StepId) {
        self.waiters.remove(step);
    }
}

pub struct AveragingService {
    this: Weak<Self>,
    cluster: Arc<Cluster>,
    bulk: Handle,
    /// This node's link as its settings declare it, in bytes a second.
    bandwidth: Option<u64>,
    switchboard: Switchboard,
    pub surveyor: Surveyor,
    pub timekeeper: Arc<Timekeeper>,
    inner: Mutex<Inner>,
    records_file: Arc<StateFile>,
    alarm: Alarm,
    step_finished: Notify,
}

/// Keeps a member attached.
pub struct Membership {
    service: Arc<AveragingService>,
    pub card: MemberCard,
    /// What the member is said to have done when this is dropped.
    pub parting: &'static str,
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.service.detach(&self.card, self.parting);
    }
}

pub fn to_failure(rejection: Rejection) -> Failure {
    use Rejection::{Gather, MinSize, TargetSize, Voters, Weight};
    match rejection {
        MinSize(_) | TargetSize(..) | Weight(_) | Gather(_) | Voters => {
            FailureKind::Usage.because(rejection)
        }
        _ => FailureKind::Failed.because(rejection),
    }
}

impl AveragingService {
    pub fn start(
        cluster: Arc<Cluster>,
        state: &Arc<StateDir>,
        settings: &Settings,
        bulk: Handle,
    ) -> anyhow::Result<Arc<Self>> {
        let (records_file, records) = records::load(state)?;
        let mut machine = Averaging::new(clock::now(), cluster.node.clone(), settings.averaging);
        machine.restore_records(clock::now(), records);
        let inner = Inner {
            machine,
            attachments: HashMap::new(),
            journal: Journal::new(cluster.events.clone()),
            stirred: Moment::START,
            announced: Moment::START,
            survey: None,
            leaving: false,
            waiters: HashMap::new(),
        };
        let service = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            timekeeper: Timekeeper::new(cluster.clone()),
            cluster,
            bulk,
            bandwidth: settings.bandwidth,
            switchboard: Switchboard::default(),
            surveyor: Surveyor::default(),
            inner: Mutex::new(inner),
            records_file: records_file.clone(),
            alarm: Alarm::default(),
            step_finished: Notify::new(),
        });
        tokio::spawn(service.clone().keep_time());
        let own = service.clone();
        tokio::spawn(records_file.keep_saved(move || own.save_records()));
        for run in &settings.assist {
            tokio::spawn(service.clone().assist(run.clone()));
        }
        Ok(service)
    }

    /// Gives the machine a command or an input, and carries out what follows from it.
    pub fn drive<T>(&self, input: impl FnOnce(&mut Averaging, Moment) -> T) -> T {
        let inner = &mut *self.inner.lock();
        let result = input(&mut inner.machine, clock::now());
        self.carry_out_all(inner);
        if let Some((due, _)) = inner.machine.next_deadline() {
            self.alarm.set(due);
        }
        result
    }

    pub fn look<T>(&self, read: impl FnOnce(&Averaging, Moment) -> T) -> T {
        read(&self.inner.lock().machine, clock::now())
    }

    /// As `drive`, for a command that changes what consoles should see.
    pub fn command<T>(
        &self,
        command: impl FnOnce(&mut Averaging, Moment) -> Result<T, Rejection>,
    ) -> Result<T, Failure> {
        let result = self.drive(command).map_err(to_failure)?;
        self.inner.lock().stirred = clock::now();
        self.cluster.mark_stale();
        Ok(result)
    }

    /// Returns once this node knows of the others' members and they know of this one, so that no
    /// group formed afterwards overlooks anyone.
    pub async fn attach(
        self: &Arc<Self>,
        mut spec: MemberSpec,
        buffers: Option<Arc<Buffers>>,
    ) -> Result<Membership, Failure> {
        self.cluster.acquainted().await;
        self.check_staying()?;
        spec.bandwidth = spec.bandwidth.or(self.bandwidth);
        let manner = match (spec.bytes(), spec.resume.name.is_some()) {
            (0, _) => "as an auxiliary".to_owned(),
            (bytes, false) => format!("with {} of tensors", show_size(bytes)),
            (_, true) => "again".to_owned(),
        };
        let card = self.command(|machine, now| machine.attach(now, spec))?;
        self.inner.lock().attachments.insert(
            card.id.clone(),
            Attachment {
                supplies: Arc::new(Supplies::new(buffers)),
                exchange: None,
                latest: None,
            },
        );
        let text = format!("{} joined run {} {manner}", card.name, card.run);
        self.cluster
            .events
            .log(Level::Info, "member_attached", text);
        let membership = Membership {
            service: self.clone(),
            card,
            parting: crate::vigil::TRAINER_GONE,
        };
        self.cluster.tell_all(topic::MEMBERS).await;
        Ok(membership)
    }

    pub fn start_step(
        &self,
        member: &MemberId,
        options: StepOptions,
        number: Option<u64>,
    ) -> Result<StepStatus, Failure> {
        self.check_staying()?;
        if number.is_some()
            && self
                .with_latest(member, |latest| latest.as_ref().map(|l| l.0))
                .flatten()
                >= number
        {
            return Err(FailureKind::Failed.because("that step was abandoned before it began"));
        }
        let status = self.command(|machine, now| {
            let step = machine.start(now, member, options)?;
            machine.step(now, &step)
        })?;
        if let Some(number) = number {
            self.with_latest(member, |latest| {
                *latest = Some((number, Some(status.id.clone())))
            });
        }
        Ok(status)
    }

    /// Returns the step of that start if it has begun, and else sees to it that it never does.
    pub fn abandon(&self, member: &MemberId, number: u64) -> Option<StepId> {
        self.with_latest(member, |latest| match latest {
            Some((last, step)) if *last >= number => step.clone().filter(|_| *last == number),
            _ => latest.insert((number, None)).1.clone(),
        })?
    }

    fn with_latest<T>(
        &self,
        member: &MemberId,
        act: impl FnOnce(&mut Option<(u64, Option<StepId>)>) -> T,
    ) -> Option<T> {
        self.inner
            .lock()
            .attachments
            .get_mut(member)
            .map(|attachment| act(&mut attachment.latest))
    }

    /// Waits until the step ends or `ready` says so of it, or for `limit`. It looks again whenever
    /// the step is steered.
    pub async fn wait(
        &self,
        step: &StepId,
        limit: Duration,
        ready: impl Fn(&StepStatus) -> bool,
    ) -> Result<StepStatus, Failure> {
        let until = clock::now() + limit;
        loop {
            let now = clock::now();
            let mut changed = {
                let inner = &mut *self.inner.lock();
                let status = inner.machine.step(now, step).map_err(to_failure)?;
                if ready(&status) || status.outcome.is_some() || now >= until {
                    return Ok(status);
                }
                inner.waiters.entry(step.clone()).or_default().subscribe()
            };
            tokio::time::timeout((until - now).into(), changed.changed())
                .await
                .ok();
        }
    }

    pub fn receive(&self, from: &NodeId, messages: Vec<Message>) {
        if !messages.is_empty() {
            self.drive(|machine, now| machine.receive_all(now, from, messages));
            self.progressed();
        }
    }

    /// Has the steps announced again. A long wait or exchange is announced only once a second, so
    /// that news of it does not take a slow link away from the tensors.
    fn progressed(&self) {
        let (now, inner) = (clock::now(), &mut *self.inner.lock());
        if now - inner.stirred < NEWS_EVERY || now - inner.announced >= NEWS_EVERY {
            inner.announced = now;
            self.cluster.mark_stale();
        }
    }

    /// A channel that is not for averaging is closed.
    pub fn accept(&self, from: NodeId, purpose: Purpose, channel: Channel) {
        match purpose {
            Purpose::Part(header) => {
                self.switchboard
                    .deliver(from, header, Pipe::Lane(Box::new(channel)))
            }
            Purpose::Reserve => drop(self.bulk.spawn(self.surveyor.clone().lend(channel))),
            Purpose::Sink => drop(self.bulk.spawn(survey::sink(channel))),
            _ => {}
        }
    }

    fn detach(&self, card: &MemberCard, deed: &str) {
        self.drive(
            |machine, now| match [DRAINED, AGENT_STOPPED].contains(&deed) {
                true => machine.suspend(now, &card.id, deed),
                false => machine.detach(now, &card.id, deed),
            },
        );
        if self.inner.lock().attachments.remove(&card.id).is_some() {
            let has_vanished = deed == crate::vigil::TRAINER_GONE;
            self.timekeeper.left((&card.run, &card.name), has_vanished);
            let text = format!("run {}: {} {deed}", card.run, card.name);
            self.cluster
                .events
                .log(Level::Info, "member_detached", text);
        }
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            self.alarm.ring().await;
            self.drive(|machine, now| machine.tick(now));
            self.progressed();
        }
    }
}

impl Service for AveragingService {
    fn announce(&self) {
        self.switchboard.sweep();
        let machine = &self.inner.lock().machine;
        self.cluster.announce(topic::MEMBERS, &machine.roll());
        self.cluster
            .announce(topic::AVERAGING, &machine.status(clock::now()));
    }

    fn health_changed(&self, change: &HealthChange) {
        self.drive(|machine, now| machine.health_changed(now, change));
    }

    fn forget(&self, node: &NodeName) {
        self.drive(|machine, _| machine.forget(node));
    }

    fn announced(&self, said: &Announcement) {
        if said.topic == topic::MEMBERS
            && let Ok(roll) = Cbor.decode::<Roll>(&said.body)
        {
            let node = said.author();
            if !roll.cards.is_empty() {
                self.cluster.expect(&node);
            }
            self.drive(|machine, now| machine.roll_changed(now, &node, roll));
        }
    }

    fn colleagues(&self) -> BTreeSet<NodeName> {
        self.inner
            .lock()
            .machine
            .colleagues()
            .map(|card| card.id.node.name.clone())
            .collect()
    }
}
