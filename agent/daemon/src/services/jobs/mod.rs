//! The service for the jobs that operators start: all-reduces of files, and work on datasets.
//!
//! A job may run on several nodes. Each runs its own share, and announces its status. This file
//! keeps the list of jobs: a job calls `register`, then `update` as it works, and finally `end`.
//! `allreduce`, `data` and `scatter` run the three kinds of job.

mod allreduce;
mod data;
mod history;
mod listing;
mod queries;
mod safetensors_file;
mod scatter;
mod service;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Duration, Incarnation, JobId, Level, NodeName, NodeState};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_dataset::Control;
use zwerm_proto::data::Report;
use zwerm_proto::peer::topic;
use zwerm_proto::{Failure, FailureKind};

use self::scatter::Sender;
use super::framework::Context;
use super::framework::handles::AllReduce;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::state::StateFile;

/// Beyond this many jobs that have ended, the oldest is dropped.
const MAX_ENDED: usize = 32;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// This node's share of one job.
struct LocalJob {
    status: JobStatus,
    /// The result of a dataset job that has succeeded.
    report: Option<Report>,
    cancel: CancellationToken,
    /// Gives the job's progress and passes on a cancel, while its work runs.
    control: Option<Arc<Control>>,
    /// Its final status, while that is being saved and is not announced yet.
    ending: Option<JobStatus>,
}

pub struct JobService {
    cluster: Arc<Cluster>,
    averaging: Arc<dyn AllReduce>,
    roots: DataRoots,
    bulk_runtime: Handle,
    history: Arc<StateFile>,
    /// Oldest first.
    local_jobs: Mutex<Vec<LocalJob>>,
    /// One permit for each dataset job that may run at once. These are unrelated to the slots of
    /// sharing and voting.
    slots: Semaphore,
    /// How many dataset jobs may be running or queued.
    max_dataset_jobs: usize,
    /// The scatters that this node is sending.
    senders: Mutex<HashMap<JobId, Arc<Sender>>>,
}

/// Why this node's share of a job has failed.
#[derive(Clone)]
struct JobFailure {
    /// The node at fault, or `None` if the fault is on this node.
    blames: Option<NodeName>,
    failure: Failure,
}

impl JobFailure {
    fn here(failure: Failure) -> Self {
        Self {
            blames: None,
            failure,
        }
    }

    fn on(node: &NodeName, failure: Failure) -> Self {
        let blames = Some(node.clone());
        Self { blames, failure }
    }
}

pub fn start(context: &Context, averaging: Arc<dyn AllReduce>) -> anyhow::Result<Arc<JobService>> {
    let Context {
        settings, cluster, ..
    } = context;
    let (history, local_jobs) = history::open(&context.state_dir, cluster)?;
    let jobs = Arc::new(JobService {
        cluster: cluster.clone(),
        averaging,
        roots: context.data_roots.clone(),
        bulk_runtime: context.bulk_runtime.clone(),
        history: history.clone(),
        local_jobs: Mutex::new(local_jobs),
        slots: Semaphore::new(settings.data_jobs),
        max_dataset_jobs: settings.data_jobs + settings.data_queue,
        senders: Mutex::default(),
    });
    let saver = jobs.clone();
    tokio::spawn(history.keep_saved(move || saver.save_history()));
    Ok(jobs)
}

impl JobService {
    /// Cancels this node's share of a job. Returns whether that was under way.
    pub fn cancel(&self, id: &JobId) -> bool {
        let local_jobs = self.local_jobs.lock();
        let local_job = local_jobs
            .iter()
            .find(|each| each.status.id == *id && !each.status.state.has_ended());
        if let Some(local_job) = local_job {
            local_job.cancel.cancel();
        }
        local_job.is_some()
    }

    /// As `register`, but the job is refused unless it is on disk, so that a crash cannot hide it.
    fn register_durably(
        &self,
        status: JobStatus,
        max_under_way: usize,
    ) -> Result<CancellationToken, Failure> {
        let id = status.id.clone();
        let cancel = self.register(status, max_under_way)?;
        if let Err(failure) = self.save_history() {
            self.local_jobs
                .lock()
                .retain(|local_job| local_job.status.id != id);
            self.publish();
            return Err(failure);
        }
        Ok(cancel)
    }

    /// Adds a job to the list, unless `max_under_way` of its kind (all-reduce or dataset) are under
    /// way.
    fn register(
        &self,
        mut status: JobStatus,
        max_under_way: usize,
    ) -> Result<CancellationToken, Failure> {
        let node = &self.cluster.node.name;
        let mut local_jobs = self.local_jobs.lock();
        let is_same_kind = |other: &&LocalJob| {
            !other.status.state.has_ended() && other.status.is_allreduce() == status.is_allreduce()
        };
        if local_jobs
            .iter()
            .any(|local_job| local_job.status.id == status.id)
        {
            return Err(
                FailureKind::Failed.because(format!("{node} already has a job {}", status.id))
            );
        } else if local_jobs.iter().filter(is_same_kind).count() >= max_under_way {
            let text = format!("{node} has {max_under_way} such jobs under way, the most it takes");
            return Err(FailureKind::Failed
                .because(text)
                .hint("try again when one has ended"));
        }
        status.unix_ms = jiff::Timestamp::now().as_millisecond();
        let local_job = LocalJob::new(status, None);
        let cancel = local_job.cancel.clone();
        local_jobs.push(local_job);
        drop(local_jobs);
        self.publish();
        Ok(cancel)
    }

    /// Records how a job has ended. On success, `ended` holds a function that completes its status.
    /// Otherwise its state becomes `failed`.
    ///
    /// The final status is saved before it is announced. The oldest ended job may then be dropped
    /// from the list.
    async fn end(
        self: &Arc<Self>,
        id: &JobId,
        ended: Result<impl FnOnce(&mut JobStatus), JobFailure>,
        failed: JobState,
    ) {
        self.update(id, |local_job| {
            let status = local_job.ending.insert(local_job.status.clone());
            match ended {
                Ok(done) => {
                    status.state = JobState::Done;
                    done(status);
                }
                Err(JobFailure { blames, failure }) => {
                    status.state = failed;
                    status.blames = blames;
                    status.timed_out = failure.kind == FailureKind::TimedOut;
                    status.denied = failure.kind == FailureKind::Denied;
                    status.text = failure.message;
                    status.hint = failure.hint;
                }
            }
        });
        self.try_to_save().await;
        self.update(id, |local_job| {
            local_job.status = local_job.ending.take().unwrap_or(local_job.status.clone());
            local_job.control = None;
            let (level, kind) = match local_job.status.state {
                JobState::Done => (Level::Info, "job_done"),
                _ => (Level::Warning, "job_failed"),
            };
            (self.cluster.events).log(level, kind, format!("job {id}: {}", local_job.status.text));
        });
        let mut local_jobs = self.local_jobs.lock();
        let is_old =
            |local_job: &LocalJob| local_job.status.state.has_ended() && local_job.status.id != *id;
        if local_jobs
            .iter()
            .filter(|local_job| is_old(local_job))
            .count()
            >= MAX_ENDED
            && let Some(oldest) = local_jobs.iter().position(is_old)
        {
            local_jobs.remove(oldest);
        }
        drop(local_jobs);
        self.publish();
    }

    /// That node's status of a job, if it has announced one. It is an error if the node is down, or
    /// has restarted since `incarnation`.
    fn status_on(
        &self,
        id: &JobId,
        node: &NodeName,
        incarnation: Option<Incarnation>,
    ) -> Result<Option<JobStatus>, JobFailure> {
        let health = self.cluster.health.of(node);
        if health.is_some_and(|health| {
            health.state == NodeState::Down
                || incarnation.is_some_and(|known| known < health.incarnation)
        }) {
            let failure = FailureKind::Failed.because(format!("{node} went down"));
            return Err(JobFailure::on(node, failure));
        }
        let (jobs, _) = (self
            .cluster
            .announcements
            .read::<Vec<JobStatus>>(node, topic::JOBS))
        .unwrap_or_default();
        Ok(jobs.into_iter().find(|share| share.id == *id))
    }

    fn incarnation_of(&self, node: &NodeName) -> Option<Incarnation> {
        self.cluster
            .health
            .of(node)
            .map(|health| health.incarnation)
    }

    /// Returns when one of those nodes is down, or its share has failed through its own fault.
    async fn partner_failure(&self, id: &JobId, nodes: &[NodeName]) -> JobFailure {
        let mut changes = self.cluster.changes();
        let incarnations: Vec<_> = nodes.iter().map(|node| self.incarnation_of(node)).collect();
        loop {
            for (node, incarnation) in nodes.iter().zip(&incarnations) {
                match self.status_on(id, node, *incarnation) {
                    Err(fault) => return fault,
                    Ok(Some(share)) if share.has_failed() && share.blames.is_none() => {
                        return failure_of(&share);
                    }
                    Ok(_) => {}
                }
            }
            changes.changed().await.ok();
        }
    }

    /// Changes a job's state, and has that announced soon.
    fn update(&self, id: &JobId, change: impl FnOnce(&mut LocalJob)) {
        if let Some(local_job) = self
            .local_jobs
            .lock()
            .iter_mut()
            .find(|each| each.status.id == *id)
        {
            change(local_job);
        }
        self.cluster.announcements.announce_soon();
    }

    fn announce_jobs(&self) {
        let status = |local_job: &LocalJob| JobStatus {
            progress: local_job
                .control
                .as_ref()
                .and_then(|control| control.gauge.read()),
            ..local_job.status.clone()
        };
        let statuses: Vec<_> = self.local_jobs.lock().iter().map(status).collect();
        self.cluster.announcements.announce(topic::JOBS, &statuses);
    }

    /// Announces the jobs, and gossips that at once.
    fn publish(&self) {
        self.announce_jobs();
        self.cluster.announcements.gossip_now();
    }
}

fn failure_of(share: &JobStatus) -> JobFailure {
    let text = format!("it failed on {}: {}", share.node, share.text);
    JobFailure::on(&share.node, FailureKind::Failed.because(text))
}

fn cancelled() -> JobFailure {
    JobFailure::here(FailureKind::Failed.because("it was cancelled"))
}

impl LocalJob {
    fn new(status: JobStatus, report: Option<Report>) -> Self {
        Self {
            status,
            report,
            cancel: CancellationToken::new(),
            control: None,
            ending: None,
        }
    }
}
