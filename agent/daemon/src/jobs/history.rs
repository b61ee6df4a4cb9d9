//! The file in which jobs outlast the agent. One that was under way comes back as interrupted.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Level, Span};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::data::Report;

use super::{Entry, Jobs};
use crate::cluster::Cluster;
use crate::state::StateDir;

const FILE: &str = "jobs.json";
/// A job goes on after this, even if the state folder's disk does not.
const PATIENCE: Span = Span::secs(10);

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    jobs: Vec<SavedJob>,
}

#[derive(Serialize, Deserialize)]
struct SavedJob {
    status: JobStatus,
    report: Option<Report>,
}

pub struct History {
    /// Whoever writes has it, so that an older list never replaces a newer.
    turn: Arc<tokio::sync::Mutex<()>>,
    folder: Arc<StateDir>,
}

impl History {
    pub fn new(folder: Arc<StateDir>) -> Self {
        Self {
            turn: Arc::default(),
            folder,
        }
    }

    pub fn load(&self, cluster: &Cluster) -> anyhow::Result<Vec<Entry>> {
        let mut saved: Saved = self.folder.read(FILE)?.unwrap_or_default();
        let statuses = saved.jobs.iter_mut().map(|job| &mut job.status);
        let mut has_changed = false;
        for status in statuses.filter(|status| !status.state.has_ended()) {
            (status.state, has_changed) = (JobState::Interrupted, true);
            status.text = format!("{} stopped before the job had ended", status.node);
            status.hint = Some("its target is as it was, or complete: run it again".to_owned());
            let text = format!("job {}: {}", status.id, status.text);
            cluster.events.log(Level::Warning, "job_interrupted", text);
        }
        if has_changed {
            // A full disk must not keep the agent from starting.
            self.folder.write(FILE, &saved).ok();
        }
        Ok((saved
            .jobs
            .into_iter()
            .map(|job| Entry::new(job.status, job.report)))
        .collect())
    }
}

impl Jobs {
    pub(super) async fn save(&self) {
        let History { turn, folder } = &self.history;
        let saving = async {
            let (turn, folder) = (turn.clone().lock_owned().await, folder.clone());
            let job = |entry: &Entry| SavedJob {
                status: entry.ending.as_ref().unwrap_or(&entry.status).clone(),
                report: entry.report.clone(),
            };
            let jobs = self.entries.lock().iter().map(job).collect();
            tokio::task::spawn_blocking(move || (folder.write(FILE, Saved { jobs }), turn).0)
                .await?
        };
        let saved = tokio::time::timeout(PATIENCE.into(), saving).await;
        if let Err(error) =
            saved.unwrap_or_else(|_| Err(anyhow::anyhow!("{FILE} is not written after {PATIENCE}")))
        {
            (self.cluster.events).log(Level::Error, "state_not_saved", format!("{error:#}"));
        }
    }
}
