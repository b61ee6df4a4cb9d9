//! What a node announces of its part of a task.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::{NodeName, TaskName};

/// Tells one launch from the others of the same name. All its nodes have the same id, and a later
/// launch usually has a higher one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LaunchId(pub u64);

impl From<LaunchId> for String {
    fn from(id: LaunchId) -> Self {
        format!("{:016x}", id.0)
    }
}

impl TryFrom<String> for LaunchId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

/// How often each launch has been stopped on all its nodes. A node that was away sees a higher
/// count than its own on a peer, and so learns of the stop that it missed.
pub type StopCounts = BTreeMap<LaunchId, u32>;

/// What is restarted when a task's command fails on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestartPolicy {
    /// The command on that node alone.
    Member,
    /// The command on every node.
    Gang,
    Never,
}

impl RestartPolicy {
    pub const ALL: [Self; 3] = [Self::Member, Self::Gang, Self::Never];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Member => "member",
            Self::Gang => "gang",
            Self::Never => "never",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    /// The setup is running, or the command is waiting to start.
    Starting,
    Running,
    Done,
    Failed,
    Stopped,
}

impl TaskState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Starting | Self::Running)
    }
}

/// A failure of a task's command or setup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crash {
    /// The exception if one is known, or else how the process ended.
    pub cause: String,
    /// By the node's wall clock.
    pub unix_ms: i64,
    /// There was no process at all, as when the program does not exist.
    pub never_started: bool,
}

/// One node's part of a task. It never holds a value of the task's environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskStatus {
    pub name: TaskName,
    pub launch: LaunchId,
    pub state: TaskState,
    /// What a task that is starting or stopping waits for.
    pub waiting_for: Option<String>,
    /// When it entered that state, by the node's wall clock.
    pub since_unix_ms: i64,
    /// The process of the command, or of the setup.
    pub pid: Option<u32>,
    pub restarts: u32,
    pub restart: RestartPolicy,
    /// The command as a shell line, shortened if it is long.
    pub command: String,
    /// Who launched it.
    pub by: String,
    /// The folder that the command runs in.
    pub folder: String,
    /// The GPUs that it has leased, by their numbers in `nvidia-smi`.
    pub gpus: Vec<u32>,
    pub last_crash: Option<Crash>,
    /// The nodes of a gang. It is empty under the other policies.
    pub gang: Vec<NodeName>,
    /// Counts the restarts of a gang.
    pub generation: u32,
    /// Nothing of an earlier generation runs here, and this node would start the present one.
    pub is_ready: bool,
    pub stops: StopCounts,
}
