//! Keeps the list of jobs on disk, in `jobs.json`. After a restart, a job that was under way is
//! shown as interrupted.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Level};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::Failure;
use zwerm_proto::data::Report;

use super::{JobService, LocalJob};
use crate::cluster::Cluster;
use crate::node::state::{StateDir, StateFile};

/// The longest wait for the disk before a job's end is announced anyway.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    jobs: Vec<SavedJob>,
}

#[derive(Serialize, Deserialize)]
struct SavedJob {
    status: JobStatus,
    report: Option<Report>,
}

/// Loads the list, and marks the jobs that had not ended as interrupted.
pub fn open(
    folder: &Arc<StateDir>,
    cluster: &Cluster,
) -> anyhow::Result<(Arc<StateFile>, Vec<LocalJob>)> {
    let file = StateFile::new(folder, "jobs.json", "the list of its earlier jobs");
    let mut saved: Saved = file.load()?;
    let statuses = saved.jobs.iter_mut().map(|job| &mut job.status);
    for status in statuses.filter(|status| !status.state.has_ended()) {
        status.state = JobState::Interrupted;
        status.text = format!("{} stopped before the job had ended", status.node);
        status.hint = Some("its target is as it was, or complete: run it again".to_owned());
        let text = format!("job {}: {}", status.id, status.text);
        cluster.events.log(Level::Warning, "job_interrupted", text);
        file.save_soon();
    }
    let local_jobs = saved.jobs.into_iter();
    Ok((
        file,
        local_jobs
            .map(|job| LocalJob::new(job.status, job.report))
            .collect(),
    ))
}

impl JobService {
    /// Blocks until the list is on disk.
    pub(super) fn save_history(&self) -> Result<(), Failure> {
        let to_saved = |local_job: &LocalJob| SavedJob {
            status: local_job
                .ending
                .as_ref()
                .unwrap_or(&local_job.status)
                .clone(),
            report: local_job.report.clone(),
        };
        self.history.save(|| Saved {
            jobs: self.local_jobs.lock().iter().map(to_saved).collect(),
        })
    }

    /// Saves the list, and waits for that at most [`SAVE_TIMEOUT`]. A write that fails is a
    /// finding, and is tried again.
    pub(super) async fn try_to_save(self: &Arc<Self>) {
        let jobs = self.clone();
        let saving = tokio::task::spawn_blocking(move || jobs.save_history());
        tokio::time::timeout(SAVE_TIMEOUT.into(), saving).await.ok();
    }
}
