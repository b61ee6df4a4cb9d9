//! libp2p's circuit relay, for nodes that cannot dial each other. Every agent is both a relay
//! server and a client.
//!
//! Both nodes first *join* the relay, by opening a lane to it. The node behind NAT then calls
//! `Relays::reserve`, and the other calls `Relays::open` to get a circuit to it.
//!
//! Each lane class has its own relay swarm, whose connections are lanes of that class. So relayed
//! tensors share neither a socket nor a thread with heartbeats.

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

use crate::admission::with_handshake_timeout;
use crate::raw_stream::RawStream;
use crate::transport::{IDLE_CONNECTION_TIMEOUT, Transport, Upgrading};
use crate::{ConnectError, Direction, Lane, Peer};

const QUEUE_CAPACITY: usize = 256;
/// The most circuits with one node in each lane class. A circuit's bytes and duration are
/// unlimited.
const MAX_CIRCUITS: usize = 1_000;
/// The most circuits being opened through one relay. libp2p drops requests on a connection beyond
/// 10 at once.
const MAX_CONCURRENT_OPENS: usize = 8;
const MAX_ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(100);

type Opening = <client::Transport as libp2p::Transport>::Dial;

/// A request to the task that owns the relay swarm.
enum Command {
    /// Adds a connection to the swarm, and answers once it is established.
    Join(NodeName, PeerId, StreamMuxerBox, oneshot::Sender<()>),
    /// Answers if the node is connected, and otherwise drops the sender.
    IsJoined(NodeName, oneshot::Sender<()>),
    /// Closes the connection to the node.
    Leave(NodeName),
    /// Asks for a reservation. The sender signals each grant, and is dropped when the reservation
    /// is lost.
    Reserve(NodeName, mpsc::Sender<()>),
    /// Opens a circuit through the named relay to the peer.
    Open(NodeName, PeerId, oneshot::Sender<Opening>),
}

/// A relay's promise to pass circuits on to this agent.
pub(crate) struct Reservation(mpsc::Receiver<()>);

impl Reservation {
    /// Waits until the reservation is lost.
    pub async fn lost(&mut self) {
        loop {
            if self.0.recv().await.is_none() {
                return;
            }
        }
    }
}

/// Limits the concurrent requests to one relay.
struct RelayPermits {
    connecting: Semaphore,
    opening: Semaphore,
}

/// The handle on one lane class's relay swarm.
pub(crate) struct Relays {
    commands: mpsc::Sender<Command>,
    permits: Mutex<HashMap<NodeName, Arc<RelayPermits>>>,
}

impl Relays {
    /// Starts the swarm on `runtime`. The circuits that others open to this agent go to `circuits`.
    pub fn start(id: PeerId, runtime: &Handle, circuits: mpsc::Sender<RawStream>) -> Self {
        let (commands, queue) = mpsc::channel(QUEUE_CAPACITY);
        runtime.spawn(async move { Driver::new(id, circuits).run(queue).await });
        let permits = Mutex::default();
        Self { commands, permits }
    }

    /// Makes the lane this agent's connection to that peer, in place of any earlier one.
    pub async fn join(&self, lane: Lane, peer: &Peer, direction: Direction) -> io::Result<()> {
        let mut config = yamux::Config::default();
        let stream = BufWriter::new(lane.compat());
        config.set_max_num_streams(MAX_CIRCUITS + MAX_CONCURRENT_OPENS);
        let muxer = match direction {
            Direction::Dialled => config.upgrade_outbound(stream, "").await,
            Direction::Accepted => config.upgrade_inbound(stream, "").await,
        }?;
        let id = peer.identity.key.parse().map_err(io::Error::other)?;
        let name = peer.identity.name.clone();
        let muxer = StreamMuxerBox::new(muxer);
        self.request(|done| Command::Join(name, id, muxer, done))
            .await
    }

    /// Connects to a relay. `lane` is awaited only if there is no connection yet.
    pub async fn ensure_joined(
        &self,
        relay: &NodeName,
        lane: impl Future<Output = Result<(Lane, Peer), ConnectError>>,
    ) -> Result<(), ConnectError> {
        let permits = self.permits(relay);
        let _permit = permits.connecting.acquire().await;
        let checking = self.request(|yes| Command::IsJoined(relay.clone(), yes));
        if checking.await.is_err() {
            let (lane, peer) = lane.await?;
            self.join(lane, &peer, Direction::Dialled).await?;
        }
        Ok(())
    }

    /// Ends every circuit through that node, or relayed for it.
    pub fn leave(&self, node: &NodeName) {
        self.commands.try_send(Command::Leave(node.clone())).ok();
    }

    /// Asks a joined relay to pass on circuits to this agent.
    pub async fn reserve(&self, relay: &NodeName) -> Result<Reservation, ConnectError> {
        let (sender, mut grants) = mpsc::channel(1);
        let command = Command::Reserve(relay.clone(), sender);
        self.commands.send(command).await.ok();
        let refused = || io::Error::other(format!("{relay} does not relay")).into();
        with_handshake_timeout(async { grants.recv().await.ok_or_else(refused) }).await?;
        Ok(Reservation(grants))
    }

    /// Opens a circuit to `to` through a joined relay.
    pub async fn open(&self, relay: &NodeName, to: PeerId) -> Result<RawStream, ConnectError> {
        let permits = self.permits(relay);
        let _permit = permits.opening.acquire().await;
        let mut attempt = 1;
        with_handshake_timeout(async {
            loop {
                let opening = self.request(|reply| Command::Open(relay.clone(), to, reply));
                match opening.await?.await {
                    Ok(circuit) => return Ok(RawStream::circuit(circuit)),
                    Err(error) if attempt == MAX_ATTEMPTS => {
                        return Err(refusal(relay, &error).into());
                    }
                    Err(_) => tokio::time::sleep(RETRY_DELAY * attempt).await,
                }
                attempt += 1;
            }
        })
        .await
    }

    fn permits(&self, relay: &NodeName) -> Arc<RelayPermits> {
        let new = || {
            Arc::new(RelayPermits {
                connecting: Semaphore::new(1),
                opening: Semaphore::new(MAX_CONCURRENT_OPENS),
            })
        };
        let mut permits = self.permits.lock();
        permits.entry(relay.clone()).or_insert_with(new).clone()
    }

    async fn request<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> io::Result<T> {
        let (sender, reply) = oneshot::channel();
        self.commands.send(command(sender)).await.ok();
        let lost = |_| io::Error::other("the connection to the relay is lost");
        reply.await.map_err(lost)
    }
}

fn refusal(relay: &NodeName, error: &dyn std::error::Error) -> io::Error {
    let cause = error.source().unwrap_or(error);
    io::Error::other(format!("{relay} does not relay to it: {cause}"))
}

/// The address that stands for every relay, since libp2p needs one. It is never dialled: lanes are
/// handed to the swarm instead.
fn placeholder_address() -> Multiaddr {
    Protocol::Memory(0).into()
}

fn circuit_address(relay: PeerId) -> Multiaddr {
    let relay = placeholder_address().with(Protocol::P2p(relay));
    relay.with(Protocol::P2pCircuit)
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    server: relay::Behaviour,
    client: client::Behaviour,
}

/// The task that owns one relay swarm.
struct Driver {
    swarm: Swarm<Behaviour>,
    /// Hands joined lanes to the swarm, as connections.
    incoming: mpsc::Sender<Upgrading>,
    /// The client transport is polled outside the swarm, so that its circuits come out as raw
    /// streams.
    client: client::Transport,
    /// Passes on the circuits that other nodes open to this agent.
    circuits: mpsc::Sender<RawStream>,
    ids: HashMap<NodeName, PeerId>,
    /// The callers that wait for a joined lane to be established.
    joining: HashMap<PeerId, oneshot::Sender<()>>,
    reservations: HashMap<ListenerId, mpsc::Sender<()>>,
}

impl Driver {
    fn new(id: PeerId, circuits: mpsc::Sender<RawStream>) -> Self {
        // Only members pass admission, so there are no rate limits.
        let relay_config = relay::Config {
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
        let server = relay::Behaviour::new(id, relay_config);
        let (incoming, queue) = mpsc::channel(QUEUE_CAPACITY);
        let config = swarm::Config::with_tokio_executor()
            .with_idle_connection_timeout(IDLE_CONNECTION_TIMEOUT);
        let lanes = Transport::new(None, queue).boxed();
        let mut swarm = Swarm::new(lanes, Behaviour { server, client }, id, config);
        swarm.add_external_address(placeholder_address());
        Self {
            swarm,
            incoming,
            client: transport,
            circuits,
            ids: HashMap::new(),
            joining: HashMap::new(),
            reservations: HashMap::new(),
        }
    }

    async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        loop {
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => self.handle(command),
                    None => return,
                },
                event = self.swarm.select_next_some() => {
                    if let SwarmEvent::ConnectionEstablished { peer_id, .. } = event
                        && let Some(done) = self.joining.remove(&peer_id)
                    {
                        done.send(()).ok();
                    }
                }
                event = poll_fn(|cx| Pin::new(&mut self.client).poll(cx)) => match event {
                    TransportEvent::Incoming { upgrade, .. } => {
                        if let Ok(circuit) = upgrade.into_inner() {
                            self.circuits.try_send(RawStream::circuit(circuit)).ok();
                        }
                    }
                    TransportEvent::NewAddress { listener_id, .. } => {
                        if let Some(grants) = self.reservations.get(&listener_id) {
                            grants.try_send(()).ok();
                        }
                    }
                    TransportEvent::ListenerClosed { listener_id, .. } => {
                        self.reservations.remove(&listener_id);
                    }
                    _ => {}
                },
            }
        }
    }

    /// Carries out a command. If that is not possible, the command is dropped, which closes its
    /// reply channel.
    fn handle(&mut self, command: Command) {
        match command {
            Command::Join(node, id, muxer, done) => {
                self.swarm.disconnect_peer_id(id).ok();
                let upgrade = futures::future::ok((id, muxer)).boxed();
                if self.incoming.try_send(upgrade).is_ok() {
                    self.ids.insert(node, id);
                    self.joining.insert(id, done);
                }
            }
            Command::IsJoined(node, yes) => {
                if self.joined(&node).is_some() {
                    yes.send(()).ok();
                }
            }
            Command::Leave(node) => {
                if let Some(id) = self.ids.remove(&node) {
                    self.swarm.disconnect_peer_id(id).ok();
                }
            }
            Command::Reserve(relay, grants) => {
                let listener = ListenerId::next();
                if let Some(relay) = self.joined(&relay)
                    && self
                        .client
                        .listen_on(listener, circuit_address(relay))
                        .is_ok()
                {
                    self.reservations.insert(listener, grants);
                }
            }
            Command::Open(relay, to, reply) => {
                let options = DialOpts {
                    role: libp2p::core::Endpoint::Dialer,
                    port_use: PortUse::New,
                };
                if let Some(relay) = self.joined(&relay).map(circuit_address)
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
