//! A store's settings, and the status that its home and its endpoints announce.
//!
//! [`Spec`] is the settings, and [`Status`] the announcement.

use std::fmt;

use core::net::{IpAddr, Ipv4Addr};
use serde::{Deserialize, Serialize};

use super::{MAX_CLIENTS, Process, Protocol};
use crate::cluster::{Duration, NodeName, StoreName};

/// The settings that a store was opened with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub name: StoreName,
    pub home: NodeName,
    /// The nodes that have an endpoint. If the list is empty, all do.
    pub on: Vec<NodeName>,
    /// The address that the endpoints listen on.
    #[serde(with = "as_text")]
    pub address: IpAddr,
    /// Every user of a node may use its endpoint, and not only those who may use its agent.
    #[serde(default)]
    pub all_users: bool,
    /// The endpoints' port. With 0, each endpoint finds a free one, and keeps it.
    pub port: u16,
    /// The size of CuPy's barrier.
    pub world_size: Option<u32>,
    /// The most bytes that the store holds.
    pub memory: u64,
    /// The most connections on each endpoint.
    pub connections: usize,
    /// How long a client is kept waiting while its endpoint cannot reach the home.
    pub patience: Duration,
}

/// Serializes an address as text, since its own CBOR form cannot be read back from within a tagged
/// message.
mod as_text {
    use core::net::IpAddr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(address: &IpAddr, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(address)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<IpAddr, D::Error> {
        String::deserialize(from)?
            .parse()
            .map_err(de::Error::custom)
    }
}

impl Spec {
    pub fn new(name: StoreName, home: NodeName) -> Self {
        Self {
            name,
            home,
            on: Vec::new(),
            address: Ipv4Addr::LOCALHOST.into(),
            all_users: false,
            port: 0,
            world_size: None,
            memory: 256 << 20,
            connections: 4_096,
            patience: Duration::from_secs(300),
        }
    }

    /// Whether every user may connect. That is always so if the store listens beyond localhost.
    pub fn admits_all(&self) -> bool {
        self.all_users || self.address != Ipv4Addr::LOCALHOST
    }

    /// Whether `node` has an endpoint.
    pub fn is_on(&self, node: &NodeName) -> bool {
        self.on.is_empty() || self.on.contains(node)
    }

    pub fn check(&self) -> Result<(), String> {
        let most = MAX_CLIENTS;
        if self
            .world_size
            .is_some_and(|size| !(1..=most).contains(&(size as usize)))
        {
            Err(format!("a store's world size is from 1 to {most}"))
        } else if !(1..=most).contains(&self.connections) {
            Err(format!(
                "a store's limit of connections is from 1 to {most}"
            ))
        } else if !(1 << 10..=2 << 30).contains(&self.memory) {
            Err("a store's memory is from 1KiB to 2GiB".to_owned())
        } else if self.patience < Duration::from_secs(1) {
            Err("a store's patience is 1s or more".to_owned())
        } else {
            Ok(())
        }
    }
}

/// The value of the record `store/NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreRecord {
    /// A random id, to tell this store from an earlier one of its name.
    pub id: u32,
    pub spec: Spec,
    /// Who opened the store.
    pub by: String,
}

/// One node's part in all stores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub homes: Vec<HomeStatus>,
    pub endpoints: Vec<EndpointStatus>,
}

/// The status of a store on its home.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HomeStatus {
    /// The id of the store's [`StoreRecord`].
    pub store: u32,
    /// Why the store is not answering.
    pub fault: Option<String>,
    pub contents: Contents,
}

/// The status of one endpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndpointStatus {
    /// The id of the store's [`StoreRecord`].
    pub store: u32,
    pub port: Option<u16>,
    /// Why the endpoint does not listen.
    pub fault: Option<String>,
    pub is_port_taken: bool,
    pub clients: usize,
    /// How long the endpoint has been unable to reach the home.
    pub apart_for: Option<Duration>,
    /// The last client that was refused, if that was in the last minute.
    pub refusal: Option<Refusal>,
}

/// A client that was refused, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub process: Process,
    pub cause: String,
}

/// A summary of what a store holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Contents {
    pub keys: usize,
    pub queues: usize,
    pub bytes: u64,
    pub clients: usize,
    /// How many of the clients wait for a key or at a barrier.
    pub waiting: usize,
    /// How many keys and queues an earlier job left.
    pub leftovers: usize,
    /// The first leftover key that the present job, or the last, has used.
    pub leftover_used: Option<String>,
    /// The waiting clients, by what they wait for. Barriers come first and then keys, each by their
    /// longest wait. This list and the next may be cut short.
    #[serde(rename = "gatherings")]
    pub wait_groups: Vec<WaitGroup>,
    /// The first of the queues and keys.
    pub listed: Vec<KeyStatus>,
}

/// One key or queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyStatus {
    pub key: String,
    pub bytes: usize,
    /// The number of values, if this is a queue.
    pub length: Option<usize>,
    /// An earlier job wrote this.
    pub is_leftover: bool,
}

/// The kinds of thing that clients wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    Barrier,
    Key,
}

/// All the clients that wait for one key or barrier.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitGroup {
    #[serde(rename = "for")]
    pub awaited: Awaited,
    /// The key. CuPy's barrier has none.
    pub key: Option<String>,
    /// The number of clients that a barrier needs.
    pub size: Option<i64>,
    /// How many clients wait here, among those whose endpoints are connected.
    pub arrived: usize,
    /// The first clients to arrive.
    pub waiters: Vec<Waiter>,
    /// The nodes from which a client has yet to arrive.
    pub missing: Vec<NodeName>,
    /// Processes that are connected, and do not wait here.
    pub absent: Vec<Absentee>,
    /// An earlier job set the key, and the present job does not see that value.
    #[serde(default, skip_serializing_if = "core::ops::Not::not")]
    pub was_left: bool,
}

/// One waiting client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub node: NodeName,
    #[serde(flatten)]
    pub process: Process,
    pub protocol: Protocol,
    pub seconds: Duration,
    /// The waiter's endpoint is connected to the home.
    pub reachable: bool,
}

/// A connected process that has not joined a wait.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Absentee {
    pub node: NodeName,
    #[serde(flatten)]
    pub process: Process,
}

impl WaitGroup {
    /// How long the first waiter has waited.
    pub fn longest(&self) -> Duration {
        self.waiters
            .first()
            .map_or(Duration::ZERO, |first| first.seconds)
    }
}

/// Shows what is awaited: `barrier "init"`, `key "a"` or `CuPy's barrier`.
impl fmt::Display for WaitGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.awaited, &self.key) {
            (_, None) => f.write_str("CuPy's barrier"),
            (Awaited::Barrier, Some(key)) => write!(f, "barrier \"{key}\""),
            (Awaited::Key, Some(key)) => write!(f, "key \"{key}\""),
        }
    }
}

/// Shows `rank 3, pid 4711`, as far as these are known.
impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.rank, self.pid) {
            (Some(rank), Some(pid)) => write!(f, "rank {rank}, pid {pid}"),
            (_, Some(pid)) => write!(f, "pid {pid}"),
            (_, None) => f.write_str("a process"),
        }
    }
}
