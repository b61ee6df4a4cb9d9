//! What a node announces about itself, and the roles that a key can have.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Duration, NodeName, Readings, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Watches, and takes part in runs. It commands no other node.
    Node,
    /// Watches and commands.
    Operator,
    /// Watches.
    Viewer,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Node => "node",
            Self::Operator => "operator",
            Self::Viewer => "viewer",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSummary {
    /// Where it can be dialled, as `HOST:PORT`.
    pub addresses: Vec<String>,
    /// The nodes that relay to it. Absent unless some node has found that it cannot be dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relays: Option<Vec<NodeName>>,
    pub version: String,
    pub host: String,
    pub pid: u32,
    pub uptime: Duration,
    /// Absent until they have been measured.
    pub readings: Option<Readings>,
    /// The `seq` of its newest event.
    pub last_event: u64,
    /// By its own wall clock, when it wrote this. It shows a clock that is wrong, and decides nothing.
    pub unix_ms: Option<i64>,
    /// Of the settings that nodes should agree on, those that are not the default.
    pub settings: BTreeMap<String, String>,
    /// The nodes that it sends heartbeats to, and counts as down.
    pub unheard: Vec<NodeName>,
    pub traffic: Option<Traffic>,
    /// It knows that it is drained, and takes no new work.
    pub drained: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub state_faults: Vec<StateFault>,
}

/// Something that is wrong with a file of the state folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateFault {
    pub kind: StateFaultKind,
    /// For a damaged file, the path of the copy that was kept.
    pub path: String,
    /// The error, or what was lost.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateFaultKind {
    /// The last write failed, and is being tried again.
    Unsaved,
    /// It was damaged, and no peer has supplied its contents yet.
    Rebuilding,
    /// It was damaged, and the agent started without it.
    Damaged,
}
