//! Jobs: work that an operator starts on several nodes at once, and its status on each.

use serde::{Deserialize, Serialize};

use crate::cluster::{JobId, NodeName, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Done,
    #[serde(other)]
    Failed,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobResult {
    /// The size of the tensors that were averaged.
    pub bytes: u64,
    /// How long the exchange took.
    pub seconds: Span,
    /// Of the mean, as hexadecimal XXH3-128. It is the same on every node.
    pub digest: String,
    /// The file that was written.
    #[serde(default)]
    pub output: Option<String>,
}
