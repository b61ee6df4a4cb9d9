//! The service for the jobs that operators start: all-reduces of files, and work on datasets.
//!
//! A job may run on several nodes. Each runs its own share, and announces its status.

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
struct Entry {
    status: JobStatus,
    report: Option<Report>,
    cancel: CancellationToken,
    /// For progress and cancelling, while its work runs.
    control: Option<Arc<Control>>,
    /// Its final status, while that is being saved and is not announced yet.
    ending: Option<JobStatus>,
}

pub struct JobService {
    cluster: Arc<Cluster>,
    averaging: Arc<dyn AllReduce>,
    roots: DataRoots,
    bulk: Handle,
    history: Arc<StateFile>,
    /// Oldest first.
    entries: Mutex<Vec<Entry>>,
    /// One permit for each dataset job that may run at once.
    slots: Semaphore,
    /// How many dataset jobs may be running or queued.
    max_dataset_jobs: usize,
    senders: Mutex<HashMap<JobId, Arc<Sender>>>,
}

/// Why this node's share has failed, and the node whose fault that is, unless it is this one.
type JobFailure = (Option<NodeName>, Failure);

pub fn start(context: &Context, averaging: Arc<dyn AllReduce>) -> anyhow::Result<Arc<JobService>> {
    let Context {
        settings, cluster, ..
    } = context;
    let (history, entries) = history::open(&context.state_dir, cluster)?;
    let jobs = Arc::new(JobService {
        cluster: cluster.clone(),
        averaging,
        roots: context.data_roots.clone(),
        bulk: context.bulk.clone(),
        history: history.clone(),
        entries: Mutex::new(entries),
        slots: Semaphore::new(settings.data_jobs),
        max_dataset_jobs: settings.data_jobs + settings.data_queue,
        senders: Mutex::default(),
    });
    let saver = jobs.clone();
    tokio::spawn(history.keep_saved(move || saver.save_history()));
    Ok(jobs)
}

impl JobService {
    /// Returns whether the job was under way.
    pub fn cancel(&self, id: &JobId) -> bool {
        let entries = self.entries.lock();
        let entry = entries
            .iter()
            .find(|e| e.status.id == *id && !e.status.state.has_ended());
        entry.inspect(|entry| entry.cancel.cancel()).is_some()
    }

    /// As `register`, but the job is refused unless it is on disk, so that a crash cannot hide it.
    fn register_durably(
        &self,
        status: JobStatus,
        most: usize,
    ) -> Result<CancellationToken, Failure> {
        let id = status.id.clone();
        let cancel = self.register(status, most)?;
        if let Err(failure) = self.save_history() {
            self.entries.lock().retain(|entry| entry.status.id != id);
            self.publish();
            return Err(failure);
        }
        Ok(cancel)
    }

    /// Adds a job to the list, unless `most` of its kind (all-reduce or dataset) are under way.
    fn register(&self, mut status: JobStatus, most: usize) -> Result<CancellationToken, Failure> {
        let (node, mut entries) = (&self.cluster.node.name, self.entries.lock());
        let is_same_kind = |other: &&Entry| {
            !other.status.state.has_ended() && other.status.is_allreduce() == status.is_allreduce()
        };
        if entries.iter().any(|entry| entry.status.id == status.id) {
            return Err(
                FailureKind::Failed.because(format!("{node} already has a job {}", status.id))
            );
        } else if entries.iter().filter(is_same_kind).count() >= most {
            let text = format!("{node} has {most} such jobs under way, the most it takes");
            return Err(FailureKind::Failed
                .because(text)
                .hint("try again when one has ended"));
        }
        status.unix_ms = jiff::Timestamp::now().as_millisecond();
        let entry = Entry::new(status, None);
        let cancel = entry.cancel.clone();
        entries.push(entry);
        drop(entries);
        self.publish();
        Ok(cancel)
    }

    /// Records how a job has ended. On success, `ended` holds a function that completes its status.
    /// Nobody hears of the end before it is saved.
    async fn end(
        self: &Arc<Self>,
        id: &JobId,
        ended: Result<impl FnOnce(&mut JobStatus), JobFailure>,
        failed: JobState,
    ) {
        self.update(id, |entry| {
            let status = entry.ending.insert(entry.status.clone());
            match ended {
                Ok(done) => {
                    status.state = JobState::Done;
                    done(status);
                }
                Err((blames, failure)) => {
                    (status.state, status.blames) = (failed, blames);
                    status.timed_out = failure.kind == FailureKind::TimedOut;
                    status.denied = failure.kind == FailureKind::Denied;
                    (status.text, status.hint) = (failure.message, failure.hint);
                }
            }
        });
        self.try_to_save().await;
        self.update(id, |entry| {
            entry.status = entry.ending.take().unwrap_or(entry.status.clone());
            entry.control = None;
            let (level, kind) = match entry.status.state {
                JobState::Done => (Level::Info, "job_done"),
                _ => (Level::Warning, "job_failed"),
            };
            (self.cluster.events).log(level, kind, format!("job {id}: {}", entry.status.text));
        });
        let mut entries = self.entries.lock();
        let is_old = |entry: &Entry| entry.status.state.has_ended() && entry.status.id != *id;
        if entries.iter().filter(|entry| is_old(entry)).count() >= MAX_ENDED {
            entries
                .iter()
                .position(is_old)
                .map(|oldest| entries.remove(oldest));
        }
        drop(entries);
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
        if health.is_some_and(|h| {
            h.state == NodeState::Down || incarnation.is_some_and(|l| l < h.incarnation)
        }) {
            return Err((
                Some(node.clone()),
                FailureKind::Failed.because(format!("{node} went down")),
            ));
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

    fn update(&self, id: &JobId, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.lock().iter_mut().find(|e| e.status.id == *id) {
            change(entry);
        }
        self.cluster.announcements.mark_stale();
    }

    fn announce_jobs(&self) {
        let status = |entry: &Entry| JobStatus {
            progress: entry
                .control
                .as_ref()
                .and_then(|control| control.gauge.read()),
            ..entry.status.clone()
        };
        let statuses: Vec<_> = self.entries.lock().iter().map(status).collect();
        self.cluster.announcements.announce(topic::JOBS, &statuses);
    }

    fn publish(&self) {
        self.announce_jobs();
        self.cluster.announcements.gossip_now();
    }
}

fn failure_of(share: &JobStatus) -> JobFailure {
    let text = format!("it failed on {}: {}", share.node, share.text);
    (Some(share.node.clone()), FailureKind::Failed.because(text))
}

fn cancelled() -> JobFailure {
    (None, FailureKind::Failed.because("it was cancelled"))
}

impl Entry {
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
