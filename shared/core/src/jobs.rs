//! Jobs: work that an operator starts on several nodes at once, and its status on each.

use serde::{Deserialize, Serialize};

use crate::cluster::{Duration, JobId, NodeName};

pub const ALLREDUCE: &str = "allreduce";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Queued,
    Running,
    Done,
    Cancelled,
    /// Its agent stopped before it had ended.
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

/// Of a job's present phase, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub phase: String,
    /// The file or the node that it is busy with.
    pub place: String,
    pub done: u64,
    pub total: Option<u64>,
    /// A second.
    pub rate: Option<u64>,
    pub left: Option<Duration>,
    /// Since it last moved.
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
    /// What it is doing, what it did, or why it failed.
    pub text: String,
    /// Set when it failed only because another node's share did.
    #[serde(default)]
    pub blames: Option<NodeName>,
    /// It failed because its time ran out.
    #[serde(default)]
    pub timed_out: bool,
    #[serde(default)]
    pub result: Option<JobResult>,
    /// `allreduce`, or the word after `zwerm data`.
    #[serde(default = "allreduce")]
    pub kind: String,
    /// What it was asked to do.
    #[serde(default)]
    pub title: String,
    #[serde(default)]
    pub progress: Option<Progress>,
    /// When its node took it.
    #[serde(default)]
    pub unix_ms: i64,
    /// What to do about its failure.
    #[serde(default)]
    pub hint: Option<String>,
    /// It failed on a path outside the data roots.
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

    /// It has ended in any way but well.
    pub fn has_failed(&self) -> bool {
        self.state.has_ended() && self.state != JobState::Done
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobResult {
    /// The size of the tensors that were averaged.
    pub bytes: u64,
    /// How long the exchange took.
    pub seconds: Duration,
    /// Of the mean, as hexadecimal XXH3-128. It is the same on every node.
    pub digest: String,
    /// The file that was written.
    #[serde(default)]
    pub output: Option<String>,
}
