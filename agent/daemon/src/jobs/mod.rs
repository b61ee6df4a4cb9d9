//! This node's share of the jobs that operators start: running each, and announcing how it goes.

mod allreduce;
mod checkpoint;
mod roots;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{JobId, Level, NodeName, NodeState};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::command::AllreduceJob;
use zwerm_proto::peer::topic;
use zwerm_proto::{Failure, FailureKind};

use self::allreduce::Allreduce;
pub use self::roots::Roots;
use crate::averaging::AveragingService;
use crate::cluster::{Cluster, Service};

const MAX_RUNNING: usize = 4;
/// Beyond this many jobs, the oldest that has ended is forgotten.
const MAX_KEPT: usize = 32;

struct Entry {
    status: JobStatus,
    cancel: CancellationToken,
}

pub struct Jobs {
    cluster: Arc<Cluster>,
    averaging: Arc<AveragingService>,
    roots: Roots,
    entries: Mutex<VecDeque<Entry>>,
}

impl Jobs {
    pub fn new(cluster: Arc<Cluster>, averaging: Arc<AveragingService>, roots: Roots) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            averaging,
            roots,
            entries: Mutex::default(),
        })
    }

    pub fn start(self: &Arc<Self>, job: AllreduceJob) -> Result<(), Failure> {
        let node = self.cluster.node.name.clone();
        let work = Allreduce::new(&job, &node, &self.roots)?;
        let mut entries = self.entries.lock();
        if entries.iter().any(|entry| entry.status.id == job.id) {
            return Err(FailureKind::Failed.because(format!("{node} already has a job {}", job.id)));
        }
        let running = |entry: &&Entry| entry.status.state == JobState::Running;
        if entries.iter().filter(running).count() >= MAX_RUNNING {
            let text = format!("{node} is running {MAX_RUNNING} jobs, the most it takes");
            return Err(FailureKind::Failed
                .because(text)
                .hint("try again when one has ended"));
        }
        if entries.len() >= MAX_KEPT
            && let Some(oldest) = entries.iter().position(|entry| !running(&entry))
        {
            entries.remove(oldest);
        }
        let status = JobStatus {
            id: job.id.clone(),
            node,
            nodes: job.nodes.clone(),
            state: JobState::Running,
            text: "preparing its tensors".to_owned(),
            blames: None,
            timed_out: false,
            result: None,
        };
        let cancel = CancellationToken::new();
        entries.push_back(Entry {
            status,
            cancel: cancel.clone(),
        });
        drop(entries);
        self.announce();
        self.cluster.spread();
        tokio::spawn(self.clone().run(job, work, cancel));
        Ok(())
    }

    /// Says whether the job was running.
    pub fn cancel(&self, id: &JobId) -> bool {
        let entries = self.entries.lock();
        let running = entries
            .iter()
            .find(|e| e.status.id == *id && e.status.state == JobState::Running);
        running.inspect(|entry| entry.cancel.cancel()).is_some()
    }

    async fn run(self: Arc<Self>, job: AllreduceJob, work: Allreduce, cancel: CancellationToken) {
        let report = |text: &str| self.update(&job.id, |status| status.text = text.to_owned());
        let own_fault = |error: anyhow::Error| (None, Failure::from_chain(error.as_ref()));
        let averaged = tokio::select! {
            biased;
            averaged = work.average(&self.averaging, &job, report) => averaged.map_err(own_fault),
            (node, text) = self.partner_failure(&job) => Err((Some(node), FailureKind::Failed.because(text))),
            () = cancel.cancelled() => Err((None, FailureKind::Failed.because("it was cancelled"))),
        };
        // A committed mean is delivered whatever becomes of the others.
        let ended = match averaged {
            Ok(mean) => mean.deliver(report).await.map_err(own_fault),
            Err(failure) => Err(failure),
        };
        self.update(&job.id, |status| {
            match ended {
                Ok((text, result)) => {
                    (status.state, status.text, status.result) =
                        (JobState::Done, text, Some(result))
                }
                Err((blames, failure)) => {
                    (status.state, status.text, status.blames) =
                        (JobState::Failed, failure.message, blames);
                    status.timed_out = failure.kind == FailureKind::TimedOut;
                }
            }
            let (level, kind) = match status.state {
                JobState::Done => (Level::Info, "job_done"),
                _ => (Level::Warning, "job_failed"),
            };
            self.cluster
                .events
                .log(level, kind, format!("job {}: {}", job.id, status.text));
        });
        self.announce();
        self.cluster.spread();
    }

    /// Returns when another node of the job is down, or has failed before averaging.
    async fn partner_failure(&self, job: &AllreduceJob) -> (NodeName, String) {
        let mut changes = self.cluster.changes();
        let lives: Vec<_> = job
            .nodes
            .iter()
            .map(|node| self.cluster.health(node).map(|h| h.incarnation))
            .collect();
        loop {
            for (node, life) in job.nodes.iter().zip(&lives) {
                let health = self.cluster.health(node);
                if health.is_some_and(|h| {
                    h.state == NodeState::Down || life.is_some_and(|life| life < h.incarnation)
                }) {
                    return (node.clone(), format!("{node} went down"));
                }
                let (jobs, _) = self
                    .cluster
                    .read::<Vec<JobStatus>>(node, topic::JOBS)
                    .unwrap_or_default();
                let failed =
                    |share: &&JobStatus| share.id == job.id && share.state == JobState::Failed;
                if let Some(share) = jobs
                    .iter()
                    .find(failed)
                    .filter(|share| share.blames.is_none())
                {
                    return (node.clone(), format!("it failed on {node}: {}", share.text));
                }
            }
            changes.changed().await.ok();
        }
    }

    fn update(&self, id: &JobId, change: impl FnOnce(&mut JobStatus)) {
        if let Some(entry) = self
            .entries
            .lock()
            .iter_mut()
            .find(|entry| entry.status.id == *id)
        {
            change(&mut entry.status);
        }
        self.cluster.mark_stale();
    }
}

impl Service for Jobs {
    fn announce(&self) {
        let statuses: Vec<_> = self
            .entries
            .lock()
            .iter()
            .map(|entry| entry.status.clone())
            .collect();
        self.cluster.announce(topic::JOBS, &statuses);
    }
}
