//! What a node announces about itself, and the roles that a key can have.
//!
//! Start at [`NodeSummary`].

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Duration, NodeName, Readings, Traffic};

/// What the holder of a key may do.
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

/// A node's announcement about itself and its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSummary {
    /// Where the node can be dialled, as `HOST:PORT`.
    pub addresses: Vec<String>,
    /// The nodes that relay to this node. It is `None` unless some node has failed to dial it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relays: Option<Vec<NodeName>>,
    /// The agent's release of zwerm.
    pub version: String,
    pub host: String,
    pub pid: u32,
    pub uptime: Duration,
    /// The hardware readings, or `None` until they have been taken.
    pub readings: Option<Readings>,
    /// The `seq` of the node's newest event.
    pub last_event: u64,
    /// When the node wrote this, by its own wall clock. It reveals a wrong clock, and decides
    /// nothing.
    pub unix_ms: Option<i64>,
    /// The settings that nodes should agree on, and that are not at their default here.
    pub settings: BTreeMap<String, String>,
    /// The nodes that this node sends heartbeats to, and counts as down.
    pub unheard: Vec<NodeName>,
    pub traffic: Option<Traffic>,
    /// The node knows that it is drained, and takes no new work.
    pub drained: bool,
    /// What is wrong with the files of the node's state folder.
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

/// The ways in which a state file can be at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateFaultKind {
    /// The last write failed, and is being tried again.
    Unsaved,
    /// The file was damaged, and no peer has supplied its contents yet.
    Rebuilding,
    /// The file was damaged, and the agent started without it.
    Damaged,
}
