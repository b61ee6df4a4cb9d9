//! libp2p's circuit relay, for nodes that cannot dial each other. Every agent is server and client.
//!
//! It has a swarm of its own for each class of lane, whose connections are lanes of that class. So
//! relayed tensors share neither a socket nor a thread with heartbeats.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::io::BufWriter;
use futures::{FutureExt, StreamExt};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::{DialOpts, ListenerId, PortUse, TransportEvent};
use libp2p::core::upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade};
use libp2p::multiaddr::Protocol;
use libp2p::relay::{self, client};
use libp2p::swarm::{self, NetworkBehaviour, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Swarm, Transport as _, yamux};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::compat::TokioAsyncReadCompatExt;
use zwerm_core::cluster::NodeName;

use crate::admission::within_limit;
use crate::transport::{Transport, Upgrading};
use crate::wire::Wire;
use crate::{ConnectError, Direction, Lane, Peer};

const QUEUE: usize = 256;
/// With one node, and so for each class. A circuit has no limit of bytes or of time.
const MAX_CIRCUITS: usize = 1_000;
/// libp2p drops what is asked of a connection beyond 10 requests at once.
const ASKED_AT_ONCE: usize = 8;
const TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

type Opening = <client::Transport as libp2p::Transport>::Dial;

enum Order {
    Join(NodeName, PeerId, StreamMuxerBox, oneshot::Sender<()>),
    IsJoined(NodeName, oneshot::Sender<()>),
    Leave(NodeName),
    /// The sender speaks whenever the reservation is granted, and is dropped when it is lost.
    Reserve(NodeName, mpsc::Sender<()>),
    Open(NodeName, PeerId, oneshot::Sender<Opening>),
}

/// A relay's promise to pass circuits on to this agent.
pub(crate) struct Reservation(mpsc::Receiver<()>);

impl Reservation {
    pub async fn lost(&mut self) {
        while self.0.recv().await.is_some() {}
    }
}

struct Turns {
    joining: Semaphore,
    asking: Semaphore,
}

pub(crate) struct Relays {
    orders: mpsc::Sender<Order>,
    turns: Mutex<HashMap<NodeName, Arc<Turns>>>,
}

impl Relays {
    /// The circuits that others open to this agent go to `circuits`.
    pub fn start(id: PeerId, runtime: &Handle, circuits: mpsc::Sender<Wire>) -> Self {
        let (orders, queue) = mpsc::channel(QUEUE);
        runtime.spawn(async move { Driver::new(id, circuits).run(queue).await });
        let turns = Mutex::default();
        Self { orders, turns }
    }

    /// Makes the lane this agent's connection to that peer, in place of any earlier one.
    pub async fn join(&self, lane: Lane, peer: &Peer, direction: Direction) -> io::Result<()> {
        let (mut config, stream) = (yamux::Config::default(), BufWriter::new(lane.compat()));
        config.set_max_num_streams(MAX_CIRCUITS + ASKED_AT_ONCE);
        let muxer = match direction {
            Direction::Dialled => config.upgrade_outbound(stream, "").await,
            Direction::Accepted => config.upgrade_inbound(stream, "").await,
        }?;
        let id = peer.identity.key.parse().map_err(io::Error::other)?;
        let (name, muxer) = (peer.identity.name.clone(), StreamMuxerBox::new(muxer));
        self.ask(|done| Order::Join(name, id, muxer, done)).await
    }

    /// `lane` is awaited only if there is no connection to that relay yet.
    pub async fn reach(
        &self,
        relay: &NodeName,
        lane: impl Future<Output = Result<(Lane, Peer), ConnectError>>,
    ) -> Result<(), ConnectError> {
        let turns = self.turns(relay);
        let _turn = turns.joining.acquire().await;
        let asking = self.ask(|yes| Order::IsJoined(relay.clone(), yes));
        if asking.await.is_err() {
            let (lane, peer) = lane.await?;
            self.join(lane, &peer, Direction::Dialled).await?;
        }
        Ok(())
    }

    /// Ends every circuit through that node, or relayed for it.
    pub fn leave(&self, node: &NodeName) {
        self.orders.try_send(Order::Leave(node.clone())).ok();
    }

    pub async fn reserve(&self, relay: &NodeName) -> Result<Reservation, ConnectError> {
        let (sender, mut grants) = mpsc::channel(1);
        let order = Order::Reserve(relay.clone(), sender);
        self.orders.send(order).await.ok();
        let refused = || io::Error::other(format!("{relay} does not relay")).into();
        within_limit(async { grants.recv().await.ok_or_else(refused) }).await?;
        Ok(Reservation(grants))
    }

    pub async fn open(&self, relay: &NodeName, to: PeerId) -> Result<Wire, ConnectError> {
        let turns = self.turns(relay);
        let _turn = turns.asking.acquire().await;
        let mut tries = 1;
        within_limit(async {
            loop {
                let opening = self.ask(|reply| Order::Open(relay.clone(), to, reply));
                match opening.await?.await {
                    Ok(circuit) => return Ok(Wire::circuit(circuit)),
                    Err(error) if tries == TRIES => return Err(refusal(relay, &error).into()),
                    Err(_) => tokio::time::sleep(RETRY_PAUSE * tries).await,
                }
                tries += 1;
            }
        })
        .await
    }

    fn turns(&self, relay: &NodeName) -> Arc<Turns> {
        let new = || {
            let (joining, asking) = (Semaphore::new(1), Semaphore::new(ASKED_AT_ONCE));
            Arc::new(Turns { joining, asking })
        };
        let mut turns = self.turns.lock();
        turns.entry(relay.clone()).or_insert_with(new).clone()
    }

    async fn ask<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Order) -> io::Result<T> {
        let (sender, reply) = oneshot::channel();
        self.orders.send(order(sender)).await.ok();
        let lost = |_| io::Error::other("the connection to the relay is lost");
        reply.await.map_err(lost)
    }
}

fn refusal(relay: &NodeName, error: &dyn std::error::Error) -> io::Error {
    let cause = error.source().unwrap_or(error);
    io::Error::other(format!("{relay} does not relay to it: {cause}"))
}

/// libp2p wants an address for each relay. Nobody dials it, since connections are handed in.
fn nowhere() -> Multiaddr {
    Protocol::Memory(0).into()
}

fn through(relay: PeerId) -> Multiaddr {
    let relay = nowhere().with(Protocol::P2p(relay));
    relay.with(Protocol::P2pCircuit)
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    server: relay::Behaviour,
    client: client::Behaviour,
}

struct Driver {
    swarm: Swarm<Behaviour>,
    arrivals: mpsc::Sender<Upgrading>,
    /// It is kept outside the swarm, so that its circuits come out bare.
    client: client::Transport,
    circuits: mpsc::Sender<Wire>,
    ids: HashMap<NodeName, PeerId>,
    joining: HashMap<PeerId, oneshot::Sender<()>>,
    reservations: HashMap<ListenerId, mpsc::Sender<()>>,
}

impl Driver {
    fn new(id: PeerId, circuits: mpsc::Sender<Wire>) -> Self {
        // Only members get this far, so nothing is rationed.
        let limits = relay::Config {
            max_reservations: usize::MAX,
            reservation_rate_limiters: Vec::new(),
            max_circuits: usize::MAX,
            max_circuits_per_peer: MAX_CIRCUITS,
            max_circuit_duration: Duration::from_secs(u32::MAX.into()),
            max_circuit_bytes: 0,
            circuit_src_rate_limiters: Vec::new(),
            ..relay::Config::default()
        };
        let (transport, client) = client::new(id);
        let server = relay::Behaviour::new(id, limits);
        let (arrivals, queue) = mpsc::channel(QUEUE);
        let config = swarm::Config::with_tokio_executor()
            .with_idle_connection_timeout(Duration::from_secs(60));
        let lanes = Transport::new(None, queue).boxed();
        let mut swarm = Swarm::new(lanes, Behaviour { server, client }, id, config);
        swarm.add_external_address(nowhere());
        Self {
            swarm,
            arrivals,
            client: transport,
            circuits,
            ids: HashMap::new(),
            joining: HashMap::new(),
            reservations: HashMap::new(),
        }
    }

    async fn run(mut self, mut orders: mpsc::Receiver<Order>) {
        loop {
            tokio::select! {
                order = orders.recv() => match order {
                    Some(order) => self.obey(order),
                    None => return,
                },
                event = self.swarm.select_next_some() => {
                    if let SwarmEvent::ConnectionEstablished { peer_id, .. } = event {
                        self.joining.remove(&peer_id).map(|done| done.send(()));
                    }
                }
                event = poll_fn(|cx| Pin::new(&mut self.client).poll(cx)) => match event {
                    TransportEvent::Incoming { upgrade, .. } => {
                        if let Ok(circuit) = upgrade.into_inner() {
                            self.circuits.try_send(Wire::circuit(circuit)).ok();
                        }
                    }
                    TransportEvent::NewAddress { listener_id, .. } => {
                        self.reservations.get(&listener_id).map(|grants| grants.try_send(()));
                    }
                    TransportEvent::ListenerClosed { listener_id, .. } => {
                        self.reservations.remove(&listener_id);
                    }
                    _ => {}
                },
            }
        }
    }

    /// An order that cannot be carried out is dropped, which its giver notices.
    fn obey(&mut self, order: Order) {
        match order {
            Order::Join(node, id, muxer, done) => {
                self.swarm.disconnect_peer_id(id).ok();
                let arrival = futures::future::ok((id, muxer)).boxed();
                if self.arrivals.try_send(arrival).is_ok() {
                    self.ids.insert(node, id);
                    self.joining.insert(id, done);
                }
            }
            Order::IsJoined(node, yes) => drop(self.joined(&node).map(|_| yes.send(()))),
            Order::Leave(node) => {
                let id = self.ids.remove(&node);
                id.map(|id| self.swarm.disconnect_peer_id(id));
            }
            Order::Reserve(relay, grants) => {
                let listener = ListenerId::next();
                if let Some(relay) = self.joined(&relay)
                    && self.client.listen_on(listener, through(relay)).is_ok()
                {
                    self.reservations.insert(listener, grants);
                }
            }
            Order::Open(relay, to, reply) => {
                let options = DialOpts {
                    role: libp2p::core::Endpoint::Dialer,
                    port_use: PortUse::New,
                };
                if let Some(relay) = self.joined(&relay).map(through)
                    && let Ok(opening) = self.client.dial(relay.with(Protocol::P2p(to)), options)
                {
                    reply.send(opening).ok();
                }
            }
        }
    }

    fn joined(&self, node: &NodeName) -> Option<PeerId> {
        let id = self.ids.get(node).filter(|id| self.swarm.is_connected(id));
        id.copied()
    }
}
