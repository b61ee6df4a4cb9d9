//! A store's inputs and replies, whichever protocol the client speaks.
//!
//! The machine takes an [`Input`], which usually carries [`Request`]s, and gives [`Reply`]s.

use serde::{Deserialize, Serialize};

use super::Blob;
use crate::cluster::NodeName;

/// Numbers the connections of one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientNo(pub u64);

/// A connection, by its endpoint's node and its number there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ClientId(pub NodeName, pub ClientNo);

/// The wire protocol that a client speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Cupy,
    Pytorch,
}

/// What is known of a client's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// The variable `RANK` that the process was started with.
    pub rank: Option<u32>,
    pub pid: Option<u32>,
}

/// One request of a client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// `Open`, `Identify` and `Close` come from the endpoint, about the connection.
    Open {
        protocol: Protocol,
    },
    Identify {
        process: Process,
    },
    Close,
    /// The requests from here to `Barrier` are those of PyTorch's TCPStore.
    Set {
        pairs: Vec<(Blob, Blob)>,
    },
    CompareSet {
        key: Blob,
        expected: Blob,
        value: Blob,
    },
    Get {
        keys: Vec<Blob>,
    },
    Add {
        key: Blob,
        amount: i64,
    },
    Check {
        keys: Vec<Blob>,
    },
    Wait {
        keys: Vec<Blob>,
    },
    CountKeys,
    Delete {
        key: Blob,
    },
    Append {
        key: Blob,
        value: Blob,
    },
    CancelWait,
    Ping {
        nonce: u32,
    },
    Push {
        key: Blob,
        value: Blob,
    },
    Pop {
        key: Blob,
    },
    QueueLength {
        key: Blob,
    },
    ListKeys,
    Barrier {
        key: Blob,
        size: i64,
    },
    /// `Put`, `Fetch` and `Gather` are CuPy's set, get and barrier. An integer's value is its
    /// decimal text.
    Put {
        key: Blob,
        value: Blob,
        is_integer: bool,
    },
    Fetch {
        key: Blob,
    },
    Gather,
}

/// The bytes that a key or a value costs beside its own, roughly.
const OVERHEAD: usize = 64;

/// The bytes of memory that some keys or values are charged for.
pub(super) fn weight<'a>(blobs: impl IntoIterator<Item = &'a Blob>) -> usize {
    blobs.into_iter().map(|blob| blob.len() + OVERHEAD).sum()
}

impl Request {
    /// Whether the request has a reply that depends on no other client.
    pub fn is_answered_at_once(&self) -> bool {
        !self.may_wait()
            && !self.is_unacknowledged_write()
            && !matches!(
                self,
                Self::Open { .. } | Self::Identify { .. } | Self::Close
            )
    }

    pub fn may_wait(&self) -> bool {
        matches!(
            self,
            Self::Wait { .. } | Self::Barrier { .. } | Self::Gather
        )
    }

    /// Whether this is a write that gets no reply.
    pub fn is_unacknowledged_write(&self) -> bool {
        matches!(
            self,
            Self::Set { .. } | Self::Append { .. } | Self::Push { .. }
        )
    }

    /// An upper bound on the request's size, in memory or in a message.
    pub fn weight(&self) -> usize {
        OVERHEAD
            + match self {
                Self::Set { pairs } => weight(pairs.iter().flat_map(|(key, value)| [key, value])),
                Self::CompareSet {
                    key,
                    expected,
                    value,
                } => weight([key, expected, value]),
                Self::Get { keys } | Self::Check { keys } | Self::Wait { keys } => weight(keys),
                Self::Append { key, value }
                | Self::Push { key, value }
                | Self::Put { key, value, .. } => weight([key, value]),
                Self::Add { key, .. }
                | Self::Delete { key }
                | Self::Pop { key }
                | Self::QueueLength { key }
                | Self::Barrier { key, .. }
                | Self::Fetch { key } => weight([key]),
                _ => 0,
            }
    }
}

/// The answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Values {
        values: Vec<Blob>,
    },
    Number {
        number: i64,
    },
    Checked {
        is_ready: bool,
    },
    /// A wait or a barrier is over.
    Released,
    Cancelled,
    Pong {
        nonce: u32,
    },
    /// The popped value, and the queue's length before the pop.
    Popped {
        length: i64,
        value: Option<Blob>,
    },
    Keys {
        keys: Vec<Blob>,
    },
    Stored,
    Found {
        value: Blob,
        is_integer: bool,
    },
    Missing {
        key: Blob,
    },
    /// The store has done nothing of the request, and takes no more from that client.
    Refused {
        cause: String,
    },
}

impl Reply {
    /// As [`Request::weight`].
    pub fn weight(&self) -> usize {
        OVERHEAD
            + match self {
                Self::Values { values: blobs } | Self::Keys { keys: blobs } => weight(blobs),
                Self::Popped { value, .. } => weight(value),
                Self::Found { value: blob, .. } | Self::Missing { key: blob } => weight([blob]),
                Self::Refused { cause } => cause.len(),
                _ => 0,
            }
    }
}

/// The state of an endpoint's link when it connects. Requests and replies are each numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    /// A random number, drawn whenever the endpoint starts with no clients and both counts at 0.
    pub epoch: u64,
    /// The endpoint has sent no request in this epoch.
    pub is_new: bool,
    /// The endpoint can resend the requests from this number on.
    pub confirmed: u64,
    /// How many requests the endpoint has accepted, whether or not it has sent them.
    #[serde(default)]
    pub taken: u64,
    /// How many replies the endpoint has received.
    pub heard: u64,
}

/// One input of the state machine, as the journal stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Input {
    /// A request from a client of the home's own endpoint.
    Local {
        client: ClientNo,
        request: Request,
    },
    /// Requests from another node's endpoint, numbered from `first`. It also acknowledges `heard`
    /// replies.
    Remote {
        node: NodeName,
        first: u64,
        requests: Vec<(ClientNo, Request)>,
        heard: u64,
    },
    /// Another node's endpoint has connected to the home.
    Attach {
        node: NodeName,
        resume: Resume,
    },
    /// That endpoint's connection has closed. Its clients are kept for the store's patience.
    Detach {
        node: NodeName,
    },
    /// The home's agent has started: its own clients are gone, and no endpoint is attached.
    Restart,
    /// From here on, one job's keys are hidden from the next. A journal that began without this
    /// rule replays its earlier inputs without it.
    SeparateJobs,
    /// The processes that a restart cut off have ended, and so has their job.
    JobEnded,
    /// Time has passed.
    Tick,
    /// The operator sets a key.
    Set {
        key: Blob,
        value: Blob,
    },
    Reset,
}
