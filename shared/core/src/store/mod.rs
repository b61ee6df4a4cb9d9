//! Rendezvous stores: keys, counters, queues and barriers, and who waits for which.
//!
//! A store lives on one node, its *home*, and clients reach it through an *endpoint* on their own
//! node. Its state follows from its inputs alone. So a journal of the inputs restores all of it,
//! down to the replies that an endpoint has yet to receive.
//!
//! Start at [`Store`], and [`Store::apply`] for what changes it.

mod barriers;
mod blob;
mod jobs;
mod links;
mod machine;
mod messages;
mod outbox;
mod report;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use self::barriers::Barriers;
use self::jobs::Jobs;
use self::links::Links;
use self::messages::ClientId;
use self::table::Table;
use self::waits::Waits;
use crate::cluster::{Duration, NodeName};
pub use blob::Blob;
pub use messages::{ClientNo, Input, Process, Protocol, Reply, Request, Resume};
pub use outbox::Outbox;
pub use report::Detail;
pub use status::{
    Absentee, Awaited, Contents, EndpointStatus, HomeStatus, KeyStatus, Refusal, Spec, Status,
    StoreRecord, WaitGroup, Waiter,
};

/// The longest key, in bytes. This limit and the next two are those of PyTorch's server. A request
/// beyond a limit is refused.
pub const MAX_KEY: usize = 8 << 10;
pub const MAX_VALUE: usize = 8 << 20;
pub const MAX_KEYS_IN_REQUEST: usize = 128 << 10;
/// The longest request or reply, and the longest value that appends may build.
pub const MAX_MESSAGE: usize = 24 << 20;
/// The most connections on all of a store's endpoints together.
pub const MAX_CLIENTS: usize = 65_536;

/// One open connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Client {
    protocol: Protocol,
    process: Process,
    /// The queue that the client was last woken for, until it pops.
    woken_for: Option<Blob>,
}

/// The state of one store. Its times are the home's wall clock, so that they mean the same after a
/// restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    spec: Spec,
    table: Table,
    waits: Waits,
    barriers: Barriers,
    clients: BTreeMap<ClientId, Client>,
    links: Links,
    /// When the last client left, while its job has not ended.
    #[serde(rename = "deserted_at")]
    empty_since: Option<Duration>,
    #[serde(default)]
    jobs: Jobs,
    /// The first key of an earlier job that a client has used. It is kept until the next job
    /// begins.
    leftover_used: Option<Blob>,
    /// The replies for the home's own endpoint.
    #[serde(skip)]
    local: VecDeque<(ClientNo, Reply)>,
    /// The nodes whose endpoints have new replies to fetch.
    #[serde(skip)]
    nodes_with_replies: BTreeSet<NodeName>,
}
