//! An entry of a node's event log.

use serde::{Deserialize, Serialize};

use super::NodeName;

/// How serious an event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Error,
    Warning,
}

impl Level {
    /// Whether this is as serious as `least`. The variants are not declared in that order.
    pub fn is_at_least(self, least: Self) -> bool {
        self == least || self == Self::Error || least == Self::Info
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }
}

/// One entry of a node's event log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The node that logged the event.
    pub node: NodeName,
    /// The event's sequence number on that node, across restarts.
    pub seq: u64,
    /// The time by that node's wall clock. It orders a timeline for people, and decides nothing.
    pub unix_ms: i64,
    pub level: Level,
    /// A stable word for scripts, such as `node_down`.
    pub kind: String,
    pub text: String,
    /// Who gave the command, if the event is a command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}
