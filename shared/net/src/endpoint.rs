//! An agent's handle on the network: starts the background tasks, and makes calls. Opening channels
//! is in `routes`.
//!
//! [`Endpoint`] is meant as in networking libraries: this agent's end of all its connections. It is
//! unrelated to the *endpoint* that users see, which is a port for an HTTP API or a store.
//!
//! The *swarm* is libp2p's object for a set of connections and the protocols on them. Ours carries
//! calls and gossip, and one task, the `Driver`, owns it. Each arrow here is a queue:
//!
//! ```text
//! Endpoint -- commands ------------> Driver -- events ----> Inbox
//! Acceptor -- libp2p connections --> Driver
//! Relays   -- circuits ------------> Acceptor
//!                                    Pool ---- channels --> Inbox
//! ```
//!
//! The `Acceptor` takes every incoming connection, and gives those that are lanes to the `Pool`.
//! After TLS, each connection goes through `Admission`, the handshake that checks the peer's
//! certificates and then asks the agent's [`Gate`] whether to let it in. For a libp2p connection,
//! the `Upgrader` runs both steps.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use zwerm_core::cluster::NodeName;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Facts, Reply};

use crate::admission::Admission;
use crate::lane::LaneConnector;
use crate::listener::Acceptor;
use crate::pool::Pool;
use crate::relay::Relays;
use crate::swarm::{CallError, Command, Driver, PendingCall, SwarmEvent};
use crate::transport::Upgrader;
use crate::{ConnectError, Credential, Gate, Identity, IncomingChannel, Peer};

/// The capacity of each queue. When one is full, callers wait, and messages that need no answer are
/// dropped.
const QUEUE_CAPACITY: usize = 1_024;
/// The most calls in flight to one node, apart from heartbeats. Further calls wait. libp2p drops a
/// connection's calls beyond 100, and must never drop a heartbeat.
const MAX_CALLS: usize = 32;

/// What arrives from other agents and from consoles.
pub struct Inbox {
    pub events: mpsc::Receiver<SwarmEvent>,
    pub channels: mpsc::Receiver<IncomingChannel>,
}

/// An agent's handle on the network. Clones share the same connections.
#[derive(Clone)]
pub struct Endpoint {
    /// The queue to the task that owns the libp2p swarm.
    pub(crate) commands: mpsc::Sender<Command>,
    /// The lanes, which carry channels.
    pub(crate) pool: Arc<Pool>,
    /// Turns a raw stream into an admitted libp2p connection.
    pub(crate) upgrader: Upgrader,
    /// For each node, the permits that enforce `MAX_CALLS`.
    call_slots: Arc<Mutex<HashMap<NodeName, Arc<Semaphore>>>>,
}

impl Endpoint {
    /// Starts serving `listener` on the current runtime. Bulk lanes are served on `bulk`.
    ///
    /// It spawns a relay swarm for each lane class, the main swarm's task, the task that accepts
    /// connections, and the task that closes idle lanes.
    pub fn start(
        credential: Credential,
        gate: Arc<dyn Gate>,
        listener: TcpListener,
        bulk: Handle,
    ) -> io::Result<(Self, Inbox)> {
        let admission = Admission {
            credential,
            gate: Some(gate),
        };
        let (commands, command_queue) = mpsc::channel(QUEUE_CAPACITY);
        let (event_sender, events) = mpsc::channel(QUEUE_CAPACITY);
        let (channel_sender, channels) = mpsc::channel(QUEUE_CAPACITY);
        let (circuit_sender, circuits) = mpsc::channel(QUEUE_CAPACITY);
        let (upgrade_sender, upgrades) = mpsc::channel(QUEUE_CAPACITY);

        let peer_id = admission.credential.key.public().to_peer_id();
        // Each lane class, control and then bulk, has its own runtime and its own relay swarm.
        let runtimes_and_relays = [Handle::current(), bulk].map(|runtime| {
            let relays = Relays::start(peer_id, &runtime, circuit_sender.clone());
            (runtime, relays)
        });
        let connector = LaneConnector::new(admission.clone())?;
        let pool = Arc::new(Pool::new(connector, runtimes_and_relays, channel_sender));
        let upgrader = Upgrader::new(admission)?;
        let acceptor = Acceptor {
            pool: pool.clone(),
            upgrader: upgrader.clone(),
            upgrade_sender: upgrade_sender.clone(),
        };
        let driver = Driver::new(
            peer_id,
            upgrader.clone(),
            upgrade_sender,
            upgrades,
            commands.downgrade(),
        )?;
        tokio::spawn(driver.run(command_queue, event_sender));
        tokio::spawn(acceptor.serve(listener, circuits));
        tokio::spawn(Pool::keep_trimming(Arc::downgrade(&pool)));
        let endpoint = Self {
            commands,
            pool,
            upgrader,
            call_slots: Arc::default(),
        };
        Ok((endpoint, Inbox { events, channels }))
    }

    /// Opens a connection for calls to whichever agent is at `HOST:PORT`.
    pub async fn dial(&self, address: &str) -> Result<Arc<Peer>, ConnectError> {
        let mut outcome = Err(io::Error::other("that name has no address").into());
        for resolved in tokio::net::lookup_host(address).await? {
            let (sender, result) = oneshot::channel();
            self.commands
                .send(Command::Dial(resolved, sender))
                .await
                .ok();
            outcome = result.await.unwrap_or(Err(ConnectError::TimedOut));
            if !matches!(outcome, Err(ConnectError::Io(_) | ConnectError::TimedOut)) {
                break;
            }
        }
        outcome
    }

    /// Calls a node that is already connected.
    ///
    /// `timeout` includes the wait for a free call slot. Once the call is sent, libp2p also ends it
    /// after `swarm::CALL_TIMEOUT`, however long `timeout` is.
    pub async fn call(
        &self,
        node: &NodeName,
        call: Call,
        timeout: Duration,
    ) -> Result<Reply, CallError> {
        let (sender, result) = oneshot::channel();
        let calling = async {
            // The failure detector's calls take no slot, so that they never wait behind others.
            let slot = match call {
                Call::Heartbeat { .. } | Call::Pulse { .. } | Call::Leaving => None,
                _ => self.call_slots(node).acquire_owned().await.ok(),
            };
            let pending = PendingCall {
                result: sender,
                _slot: slot,
            };
            self.commands
                .send(Command::Call(node.clone(), Box::new(call), pending))
                .await
                .ok();
            result.await.unwrap_or(Err(CallError::NotConnected))
        };
        tokio::time::timeout(timeout, calling)
            .await
            .unwrap_or(Err(CallError::TimedOut))
    }

    fn call_slots(&self, node: &NodeName) -> Arc<Semaphore> {
        let mut slots = self.call_slots.lock();
        let of_node = slots.entry(node.clone());
        of_node
            .or_insert_with(|| Arc::new(Semaphore::new(MAX_CALLS)))
            .clone()
    }

    /// Gossips facts to the cluster. Delivery is quick, but not guaranteed.
    pub fn publish(&self, facts: &Facts) {
        self.commands
            .try_send(Command::Publish(Cbor.encode(facts)))
            .ok();
    }

    /// Looks up the holder of `key` with Kademlia. If any member knows its address, a connection
    /// follows.
    pub fn find(&self, key: &str) {
        if let Ok(id) = key.parse() {
            self.commands.try_send(Command::Find(id)).ok();
        }
    }

    /// Closes the connections for calls to a node that has stopped answering on them.
    pub fn disconnect(&self, node: &NodeName) {
        self.commands
            .try_send(Command::Disconnect(node.clone()))
            .ok();
    }

    /// The bytes sent on lanes to each node, and received from it.
    pub fn traffic(&self) -> BTreeMap<NodeName, (u64, u64)> {
        self.pool.connector.meters.read()
    }

    /// Ends every lane, idle or in use, whose peer `is_revoked`.
    pub fn abort_lanes(&self, is_revoked: impl Fn(&Identity) -> bool) {
        self.pool.connector.kill_switches.abort_lanes(is_revoked);
    }

    pub fn close_idle_lanes(&self, node: &NodeName) {
        self.pool.close_idle(node);
    }

    /// Ends the circuits that the node relays for this agent, and that this agent relays for it.
    pub fn close_circuits(&self, node: &NodeName) {
        for class in [LaneClass::Control, LaneClass::Bulk] {
            self.pool.relays(class).leave(node);
        }
    }
}
