//! An agent's handle on the network.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use libp2p::request_response::ResponseChannel;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use zwerm_core::cluster::{NodeId, NodeName};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Facts, Purpose, Reply};

use crate::admission::Admission;
use crate::lane::LaneMaker;
use crate::listener::Sorter;
use crate::pool::Pool;
use crate::relay::Relays;
use crate::swarm::{Driver, Order, PendingCall};
use crate::transport::Upgrader;
use crate::{Channel, ConnectError, Credential, Gate, Identity, IncomingChannel, Peer, Route};

/// The length of each queue. When one is full, callers wait, and what needs no answer is dropped.
const QUEUE: usize = 1_024;
/// The most calls under way to one node, heartbeats apart. Further ones wait for their turn. A
/// connection drops calls beyond 100 in both directions together, and heartbeats must not be those.
const MAX_CALLS: usize = 32;

pub enum SwarmEvent {
    /// For each new connection, so perhaps twice for one peer.
    Connected(Arc<Peer>),
    /// The last connection to that node has closed.
    Disconnected(NodeName),
    Call {
        from: NodeId,
        call: Call,
        responder: Responder,
    },
    News(Facts),
}

pub struct Responder {
    pub(crate) channel: ResponseChannel<Reply>,
    pub(crate) orders: mpsc::Sender<Order>,
}

impl Responder {
    pub fn send(self, reply: Reply) {
        self.orders
            .try_send(Order::Respond(self.channel, Box::new(reply)))
            .ok();
    }
}

pub struct Inbox {
    pub events: mpsc::Receiver<SwarmEvent>,
    pub channels: mpsc::Receiver<IncomingChannel>,
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("there is no connection to it")]
    NotConnected,
    #[error("it did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone)]
pub struct Endpoint {
    pub(crate) orders: mpsc::Sender<Order>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) upgrader: Upgrader,
    call_slots: Arc<Mutex<HashMap<NodeName, Arc<Semaphore>>>>,
}

impl Endpoint {
    /// Serves `listener` on the current runtime, and bulk lanes on `bulk`.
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
        let (orders, order_queue) = mpsc::channel(QUEUE);
        let (event_sender, events) = mpsc::channel(QUEUE);
        let (channel_sender, channels) = mpsc::channel(QUEUE);
        let (circuit_sender, circuits) = mpsc::channel(QUEUE);
        let arrivals = mpsc::channel(QUEUE);

        let id = admission.credential.key.public().to_peer_id();
        let classes = [Handle::current(), bulk].map(|runtime| {
            let relays = Relays::start(id, &runtime, circuit_sender.clone());
            (runtime, relays)
        });
        let maker = LaneMaker::new(admission.clone())?;
        let pool = Arc::new(Pool::new(maker, classes, channel_sender));
        let upgrader = Upgrader::new(admission)?;
        let sorter = Sorter {
            pool: pool.clone(),
            upgrader: upgrader.clone(),
            swarm: arrivals.0.clone(),
        };
        let driver = Driver::new(id, upgrader.clone(), arrivals, orders.downgrade())?;
        tokio::spawn(driver.run(order_queue, event_sender));
        tokio::spawn(sorter.serve(listener, circuits));
        tokio::spawn(Pool::keep_trimming(Arc::downgrade(&pool)));
        let endpoint = Self {
            orders,
            pool,
            upgrader,
            call_slots: Arc::default(),
        };
        Ok((endpoint, Inbox { events, channels }))
    }

    /// Connects for calls to whichever agent is at `HOST:PORT`.
    pub async fn dial(&self, address: &str) -> Result<Arc<Peer>, ConnectError> {
        let mut outcome = Err(io::Error::other("that name has no address").into());
        for resolved in tokio::net::lookup_host(address).await? {
            let (sender, result) = oneshot::channel();
            self.orders.send(Order::Dial(resolved, sender)).await.ok();
            outcome = result.await.unwrap_or(Err(ConnectError::TimedOut));
            if !matches!(outcome, Err(ConnectError::Io(_) | ConnectError::TimedOut)) {
                break;
            }
        }
        outcome
    }

    /// The node must be connected. A `limit` over 10 seconds counts as 10.
    pub async fn call(
        &self,
        node: &NodeName,
        call: Call,
        limit: Duration,
    ) -> Result<Reply, CallError> {
        let (sender, result) = oneshot::channel();
        let calling = async {
            let slot = match call {
                Call::Heartbeat { .. } | Call::Pulse { .. } | Call::Leaving => None,
                _ => self.call_slots(node).acquire_owned().await.ok(),
            };
            let pending = PendingCall {
                result: sender,
                _slot: slot,
            };
            self.orders
                .send(Order::Call(node.clone(), Box::new(call), pending))
                .await
                .ok();
            result.await.unwrap_or(Err(CallError::NotConnected))
        };
        tokio::time::timeout(limit, calling)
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

    /// Spreads news by gossip, which is quick and not certain.
    pub fn publish(&self, facts: &Facts) {
        self.orders
            .try_send(Order::Publish(Cbor.encode(facts)))
            .ok();
    }

    /// Asks the other members where the holder of `key` is now. If any knows, a connection follows.
    pub fn find(&self, key: &str) {
        if let Ok(id) = key.parse() {
            self.orders.try_send(Order::Find(id)).ok();
        }
    }

    /// Closes the connections for calls to a node that has stopped answering on them.
    pub fn disconnect(&self, node: &NodeName) {
        self.orders.try_send(Order::Disconnect(node.clone())).ok();
    }

    /// The bytes sent on lanes to each node, and received from it.
    pub fn traffic(&self) -> BTreeMap<NodeName, (u64, u64)> {
        self.pool.maker.meters.read()
    }

    /// Ends every lane of such a peer, be it idle or in use.
    pub fn cut(&self, is_unwelcome: impl Fn(&Identity) -> bool) {
        self.pool.maker.lines.cut(is_unwelcome);
    }

    pub fn close_idle_lanes(&self, node: &NodeName) {
        self.pool.forget(node);
    }

    /// Ends the circuits that the node relays for this agent, and that this agent relays for it.
    pub fn close_circuits(&self, node: &NodeName) {
        for class in [LaneClass::Control, LaneClass::Bulk] {
            self.pool.relays(class).leave(node);
        }
    }

    /// Opens a channel on an idle lane, or on a new one by the first of `routes` that works. Call
    /// it on the runtime that is to serve the lane.
    pub async fn open(
        &self,
        node: &NodeName,
        routes: impl Future<Output = Vec<Route>>,
        class: LaneClass,
        purpose: &Purpose,
    ) -> Result<Channel, ConnectError> {
        // Boxed, so that the usual case of an idle lane does not carry its size.
        let new_lane = async {
            Box::pin(async { Ok(self.new_lane(node, &routes.await, class).await?.0) }).await
        };
        self.pool.open(node, new_lane, class, purpose).await
    }
}
