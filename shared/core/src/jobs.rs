//! Jobs: work that an operator starts on several nodes at once, and its status on each.
//!
//! Start at [`JobStatus`]. A node's *share* is its part of a job.

use serde::{Deserialize, Serialize};

use crate::cluster::{Duration, JobId, NodeName};

/// The `kind` of an all-reduce job.
pub const ALLREDUCE: &str = "allreduce";

/// The state of one node's share of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Queued,
    Running,
    Done,
    Cancelled,
    /// The agent stopped before the job had ended.
    Interrupted,
    Failed,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Done => "done",
            Self::Cancelled => "cancelled",
            Self::Interrupted => "interrupted",
            Self::Failed => "failed",
        }
    }
}

/// The progress of a job's current phase, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub phase: String,
    /// The file or the node that the job is busy with.
    pub place: String,
    pub done: u64,
    pub total: Option<u64>,
    /// The speed, in bytes a second.
    pub rate: Option<u64>,
    /// The estimated time until the phase ends.
    pub left: Option<Duration>,
    /// The time since the job last made progress.
    pub still: Duration,
}

impl Progress {
    pub fn fraction(&self) -> Option<f64> {
        let total = self.total.filter(|total| *total > 0)?;
        Some((self.done as f64 / total as f64).min(1.0))
    }
}

/// One node's share of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub id: JobId,
    pub node: NodeName,
    /// Every node that takes part.
    pub nodes: Vec<NodeName>,
    pub state: JobState,
    /// What the job is doing, what it did, or why it failed.
    pub text: String,
    /// The node whose failure made this share fail too.
    #[serde(default)]
    pub blames: Option<NodeName>,
    /// The job failed because its time ran out.
    #[serde(default)]
    pub timed_out: bool,
    #[serde(default)]
    pub result: Option<JobResult>,
    /// `allreduce`, or the word after `zwerm data`.
    #[serde(default = "allreduce")]
    pub kind: String,
    /// What the job was asked to do.
    #[serde(default)]
    pub title: String,
    #[serde(default)]
    pub progress: Option<Progress>,
    /// When the node accepted the job.
    #[serde(default)]
    pub unix_ms: i64,
    /// What to do about the job's failure.
    #[serde(default)]
    pub hint: Option<String>,
    /// The job failed on a path outside the data roots.
    #[serde(default)]
    pub denied: bool,
}

fn allreduce() -> String {
    ALLREDUCE.to_owned()
}

impl JobStatus {
    pub fn new(id: JobId, node: NodeName, nodes: Vec<NodeName>, kind: &str, title: String) -> Self {
        Self {
            id,
            node,
            nodes,
            state: JobState::Running,
            text: String::new(),
            blames: None,
            timed_out: false,
            result: None,
            kind: kind.to_owned(),
            title,
            progress: None,
            unix_ms: 0,
            hint: None,
            denied: false,
        }
    }

    pub fn is_allreduce(&self) -> bool {
        self.kind == ALLREDUCE
    }

    /// Whether the job has ended without success.
    pub fn has_failed(&self) -> bool {
        self.state.has_ended() && self.state != JobState::Done
    }
}

/// The result of an all-reduce job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobResult {
    /// The size of the tensors that were averaged, in bytes.
    pub bytes: u64,
    /// How long the exchange took.
    pub seconds: Duration,
    /// The mean's XXH3-128 hash, in hexadecimal. It is the same on every node.
    pub digest: String,
    /// The file that was written.
    #[serde(default)]
    pub output: Option<String>,
}
