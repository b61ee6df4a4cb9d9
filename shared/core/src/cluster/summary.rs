//! What a node announces about itself, and the roles that a key can have.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Watches, and takes part in runs. It commands no other node.
    Node,
    /// Watches and commands.
    Operator,
    /// Watches. A role from a later version gets no more than this.
    #[serde(other)]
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
    pub version: String,
    pub host: String,
    pub pid: u32,
    pub uptime: Span,
    /// Absent until they have been measured.
    pub readings: Option<Readings>,
    /// The `seq` of its newest event.
    pub last_event: u64,
}

/// Sizes are in bytes and rates in bytes a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Readings {
    pub cores: usize,
    /// Of all cores together, 0 to 100.
    pub cpu_percent: f64,
    pub memory_used: u64,
    pub memory_total: u64,
    /// Of the file system that holds the state folder.
    pub disk_free: Option<u64>,
    pub receive_rate: u64,
    pub send_rate: u64,
}
