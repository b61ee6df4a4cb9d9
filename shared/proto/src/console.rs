//! The messages between a console and its one agent, over a lane or the local socket.
//!
//! A console sends [`Request`]s, and its agent sends [`Update`]s.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Event, NodeName};
use zwerm_core::diagnosis::{ClusterState, Patch};
use zwerm_core::tasks::TaskStatus;
use zwerm_core::training::Checkpoint;

use crate::Failure;
use crate::command::{Command, CommandId, CommandResult};
use crate::data::Answer;
use crate::doctor::DoctorReport;
use crate::handshake::Signed;
use crate::manifest::FileHash;
use crate::roster::Holders;
use crate::serving::{Fit, Token};
use crate::store::StoreAnswer;
use crate::task::{LogLines, ProcessStack};
use crate::training::PastRun;

/// A message from a console.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// Starts, or restarts, the stream of cluster states.
    Watch(Watch),
    /// A signed command for the agent `to`, which checks the signer's role.
    Signed {
        id: CommandId,
        to: NodeName,
        signed: Signed,
    },
    /// An unsigned command. It is accepted only on the local socket, and only for that agent.
    Local { command: Command },
    /// Asks for a node's log. Any role may ask, inside a `Stream`. With `follow`, new lines keep
    /// coming.
    Logs {
        node: NodeName,
        level: LogLevel,
        follow: bool,
    },
    /// Asks who holds a key. Any role may ask, inside a `Stream`.
    Holders,
    /// Asks for the runs that a node remembers. Any role may ask, inside a `Stream`.
    PastRuns { node: NodeName },
    /// Wraps one of the five requests above, so that its answer comes in parts. The work stops when
    /// the connection closes.
    Stream { request: Box<Request> },
}

impl Request {
    /// The node whose agent must answer, or `None` if any agent can.
    pub fn node(&self) -> Option<&NodeName> {
        match self {
            Self::Signed { to: node, .. } | Self::Logs { node, .. } | Self::PastRuns { node } => {
                Some(node)
            }
            _ => None,
        }
    }
}

/// A subscription to the cluster state. The agent sends a whole state first, and then an update on
/// every change and at least twice a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    /// Also send events: the recent events after the first cluster state, and then each new event.
    pub events: bool,
    /// The least time between two cluster states, up to half a second.
    pub pace: Duration,
    /// A number that comes back with each whole cluster state, to tell this watch's states from an
    /// earlier watch's.
    pub mark: u64,
}

/// A message to a console.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Update {
    /// A whole cluster state, which replaces the console's.
    ClusterState {
        cluster_state: ClusterState,
        /// The `mark` of the watch that this answers.
        mark: u64,
    },
    /// The parts of the cluster state that have changed since the last update.
    Patch {
        patch: Patch,
    },
    Events {
        events: Vec<Event>,
    },
    /// The result of the command with that id.
    Result {
        id: CommandId,
        result: CommandResult,
    },
    /// The next part of the answer to a `Stream` request.
    Part {
        part: ReplyPart,
    },
}

/// One part of the answer to a streamed command. A part comes at least every second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ReplyPart {
    /// No result yet. `text` says what the work waits for.
    Waiting {
        text: String,
    },
    /// One generated token. `route` lists the nodes that the request passes through.
    Token {
        token: Token,
        route: Vec<NodeName>,
        prompt_tokens: usize,
    },
    Fit(Fit),
    Data {
        answer: Box<Answer>,
    },
    Store {
        answer: Box<StoreAnswer>,
    },
    Doctor {
        report: DoctorReport,
    },
    Holders {
        holders: Holders,
    },
    PastRuns {
        runs: Vec<PastRun>,
    },
    Checkpoint {
        checkpoint: Box<Checkpoint>,
    },
    /// The next bytes of a model's file.
    File {
        name: String,
        bytes: serde_bytes::ByteBuf,
    },
    /// A model has been written to a folder on the node.
    Saved {
        folder: String,
        files: Vec<String>,
    },
    Log {
        lines: Vec<LogLine>,
        /// How many lines before these were dropped because the reader was too slow.
        skipped: u64,
    },
    /// The files that a node needs before it can launch a task.
    MissingFiles {
        files: Vec<FileHash>,
    },
    /// A task's state once a command has taken effect, or when its log ends.
    Task {
        status: Box<TaskStatus>,
        /// The offset in its log at which the command's effects begin.
        log_offset: u64,
    },
    TaskLog(LogLines),
    Stacks {
        stacks: Vec<ProcessStack>,
    },
    /// The last part of an answer that has succeeded.
    Done,
    /// The last part of an answer that has failed.
    Failed(Failure),
}

/// The level of a line in an agent's own log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warning,
    Info,
    Debug,
}

impl LogLevel {
    pub const ALL: [Self; 4] = [Self::Error, Self::Warning, Self::Info, Self::Debug];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }
}

/// A line of an agent's own log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    pub unix_ms: i64,
    pub level: LogLevel,
    pub text: String,
}
