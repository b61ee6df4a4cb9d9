//! The task that owns the libp2p swarm: request-response for calls, gossipsub for facts, and
//! Kademlia for finding a node whose address has changed.
//!
//! `Endpoint` sends it `Command`s, and it reports `SwarmEvent`s to the agent. Start at
//! `Driver::run`.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::TransportError;
use libp2p::request_response::{self as calls, OutboundRequestId, ResponseChannel};
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::swarm::{self, ConnectionId, DialError, NetworkBehaviour};
use libp2p::{PeerId, StreamProtocol, Swarm, Transport as _, gossipsub, kad};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use zwerm_core::cluster::{NodeId, NodeName};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Call, Facts, Reply};

use crate::codec::CallCodec;
use crate::transport::{
    Admitted, IDLE_CONNECTION_TIMEOUT, Transport, Upgrader, Upgrading, multiaddr,
};
use crate::{ConnectError, Peer};

/// libp2p's own limit on a call or a Kademlia lookup, even if a caller's timeout is longer.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Facts that are larger than this are not gossiped. They spread by heartbeats and reconciliation
/// instead.
const MAX_GOSSIP_BYTES: usize = 1 << 20;
/// How long a gossip message's id is kept, to drop its copies. A busy run sends thousands a minute.
/// A copy that comes later is passed on once more, and changes nothing, since facts have versions.
const GOSSIP_ID_LIFETIME: Duration = Duration::from_secs(20);
const GOSSIP_TOPIC: &str = "zwerm/facts";

/// What the swarm reports to the agent.
pub enum SwarmEvent {
    /// A new connection is established. One peer may have several.
    Connected(Arc<Peer>),
    /// The last connection to that node has closed.
    Disconnected(NodeName),
    Call {
        from: NodeId,
        call: Call,
        responder: Responder,
    },
    Gossip(Facts),
}

/// Sends the reply to one incoming call.
pub struct Responder {
    channel: ResponseChannel<Reply>,
    commands: mpsc::Sender<Command>,
}

impl Responder {
    pub fn send(self, reply: Reply) {
        self.commands
            .try_send(Command::Respond(self.channel, Box::new(reply)))
            .ok();
    }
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

/// A request from the endpoint to the swarm's task.
pub(crate) enum Command {
    Dial(SocketAddr, oneshot::Sender<Result<Arc<Peer>, ConnectError>>),
    /// Adds a connection that was opened through a relay.
    Adopt(PeerId, StreamMuxerBox, oneshot::Sender<Arc<Peer>>),
    Call(NodeName, Box<Call>, PendingCall),
    Respond(ResponseChannel<Reply>, Box<Reply>),
    Publish(Vec<u8>),
    Disconnect(NodeName),
    Find(PeerId),
}

pub(crate) struct PendingCall {
    pub result: oneshot::Sender<Result<Reply, CallError>>,
    /// Held for as long as the call takes up a stream, even if its caller has given up.
    pub _slot: Option<OwnedSemaphorePermit>,
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    calls: calls::Behaviour<CallCodec>,
    gossip: gossipsub::Behaviour,
    kademlia: kad::Behaviour<kad::store::MemoryStore>,
}

impl Behaviour {
    fn new(id: PeerId) -> io::Result<Self> {
        let protocol = (
            StreamProtocol::new("/zwerm/call/1"),
            calls::ProtocolSupport::Full,
        );
        let config = calls::Config::default().with_request_timeout(CALL_TIMEOUT);

        // Only members are on these connections, and records carry signatures of their own.
        let gossip = gossipsub::ConfigBuilder::default()
            .validation_mode(gossipsub::ValidationMode::Permissive)
            .validate_messages()
            // Sequence numbers are 64 random bits. The default ids are nine times as long.
            .message_id_fn(|message| message.sequence_number.unwrap_or(0).to_be_bytes().into())
            .duplicate_cache_time(GOSSIP_ID_LIFETIME)
            .heartbeat_initial_delay(Duration::from_millis(200))
            // Each mesh neighbour costs a copy of every message. Heartbeats repair what is missed.
            .mesh_n_low(3)
            .mesh_n(4)
            .mesh_n_high(6)
            .mesh_outbound_min(1)
            .retain_scores(2)
            .gossip_lazy(2)
            .history_gossip(1)
            .max_transmit_size(MAX_GOSSIP_BYTES)
            .connection_handler_queue_len(256)
            .build()
            .map_err(io::Error::other)?;
        let mut gossip =
            gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Author(id), gossip)
                .map_err(io::Error::other)?;
        gossip
            .subscribe(&gossipsub::IdentTopic::new(GOSSIP_TOPIC))
            .map_err(io::Error::other)?;

        let mut routing = kad::Config::new(StreamProtocol::new("/zwerm/kad/1"));
        routing
            .set_query_timeout(CALL_TIMEOUT)
            .set_record_filtering(kad::StoreInserts::FilterBoth);
        let mut kademlia =
            kad::Behaviour::with_config(id, kad::store::MemoryStore::new(id), routing);
        kademlia.set_mode(Some(kad::Mode::Server));

        Ok(Self {
            calls: calls::Behaviour::new([protocol], config),
            gossip,
            kademlia,
        })
    }
}

/// The task's state: the swarm, and the callers that wait for it.
pub(crate) struct Driver {
    swarm: Swarm<Behaviour>,
    /// What admission learnt about each peer.
    admitted: Admitted,
    /// Hands connections that were opened through a relay to the swarm.
    upgrade_sender: mpsc::Sender<Upgrading>,
    /// The callers that wait for an adopted connection to be established.
    adoption_waiters: Vec<(PeerId, oneshot::Sender<Arc<Peer>>)>,
    /// The libp2p id of each node that has a connection.
    connected: HashMap<NodeName, PeerId>,
    connections: HashMap<ConnectionId, Arc<Peer>>,
    /// The callers that wait for a dial.
    dial_waiters: HashMap<ConnectionId, oneshot::Sender<Result<Arc<Peer>, ConnectError>>>,
    /// The calls that have been sent, and have no reply yet.
    calls: HashMap<OutboundRequestId, PendingCall>,
    /// For making `Responder`s. It is weak, so that the task ends when the endpoint is dropped.
    commands: mpsc::WeakSender<Command>,
}

impl Driver {
    pub fn new(
        id: PeerId,
        upgrader: Upgrader,
        upgrade_sender: mpsc::Sender<Upgrading>,
        upgrades: mpsc::Receiver<Upgrading>,
        commands: mpsc::WeakSender<Command>,
    ) -> io::Result<Self> {
        let admitted = upgrader.admitted.clone();
        let transport = Transport::new(Some(upgrader), upgrades);
        let config = swarm::Config::with_tokio_executor()
            .with_idle_connection_timeout(IDLE_CONNECTION_TIMEOUT);
        Ok(Self {
            swarm: Swarm::new(transport.boxed(), Behaviour::new(id)?, id, config),
            admitted,
            upgrade_sender,
            adoption_waiters: Vec::new(),
            connected: HashMap::new(),
            connections: HashMap::new(),
            dial_waiters: HashMap::new(),
            calls: HashMap::new(),
            commands,
        })
    }

    /// Runs until the endpoint is dropped. While `events` is full, nothing more is read from peers.
    pub async fn run(
        mut self,
        mut commands: mpsc::Receiver<Command>,
        events: mpsc::Sender<SwarmEvent>,
    ) {
        loop {
            // Local commands come first, so that peers cannot starve them.
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(command) => self.handle(command),
                    None => return,
                },
                event = self.swarm.select_next_some() => {
                    if let Some(event) = self.on_swarm_event(event) {
                        events.send(event).await.ok();
                    }
                }
            }
        }
    }

    fn handle(&mut self, command: Command) {
        let behaviour = self.swarm.behaviour_mut();
        match command {
            Command::Dial(address, result) => {
                let options = DialOpts::unknown_peer_id()
                    .address(multiaddr(address))
                    .build();
                let connection = options.connection_id();
                match self.swarm.dial(options) {
                    Ok(()) => {
                        self.dial_waiters.insert(connection, result);
                    }
                    Err(error) => {
                        result.send(Err(dial_error(error))).ok();
                    }
                }
            }
            Command::Adopt(id, muxer, result) => {
                let upgrade = futures::future::ok((id, muxer)).boxed();
                if self.upgrade_sender.try_send(upgrade).is_ok() {
                    self.adoption_waiters.push((id, result));
                }
            }
            Command::Call(node, call, pending) => match self.connected.get(&node) {
                Some(id) => {
                    let request = behaviour.calls.send_request(id, *call);
                    self.calls.insert(request, pending);
                }
                None => {
                    pending.result.send(Err(CallError::NotConnected)).ok();
                }
            },
            Command::Respond(channel, reply) => {
                behaviour.calls.send_response(channel, *reply).ok();
            }
            Command::Publish(facts) => {
                if let Err(error) = behaviour
                    .gossip
                    .publish(gossipsub::IdentTopic::new(GOSSIP_TOPIC), facts)
                {
                    tracing::trace!("news was not gossiped: {error}");
                }
            }
            Command::Disconnect(node) => {
                if let Some(&id) = self.connected.get(&node) {
                    self.swarm.disconnect_peer_id(id).ok();
                }
            }
            // Kademlia dials the peers that it learns of, which include the one sought.
            Command::Find(id) => {
                behaviour.kademlia.get_closest_peers(id);
            }
        }
    }

    fn on_swarm_event(&mut self, event: swarm::SwarmEvent<BehaviourEvent>) -> Option<SwarmEvent> {
        use swarm::SwarmEvent as Event;
        match event {
            Event::ConnectionEstablished {
                peer_id,
                connection_id,
                ..
            } => self
                .on_established(peer_id, connection_id)
                .map(SwarmEvent::Connected),
            Event::ConnectionClosed {
                connection_id,
                num_established,
                ..
            } => {
                let peer = self
                    .connections
                    .remove(&connection_id)
                    .filter(|_| num_established == 0)?;
                self.connected.remove(&peer.identity.name);
                Some(SwarmEvent::Disconnected(peer.identity.name.clone()))
            }
            Event::OutgoingConnectionError {
                connection_id,
                error,
                ..
            } => {
                self.dial_waiters
                    .remove(&connection_id)?
                    .send(Err(dial_error(error)))
                    .ok();
                None
            }
            Event::Behaviour(BehaviourEvent::Calls(event)) => self.on_call_event(event),
            Event::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Message {
                message,
                message_id,
                propagation_source,
            })) => {
                let facts: Option<Facts> = Cbor.decode(&message.data).ok();
                // `Ignore` keeps gossipsub from forwarding facts that every node was sent already.
                let verdict = match &facts {
                    Some(facts) if facts.sent_to_all => gossipsub::MessageAcceptance::Ignore,
                    _ => gossipsub::MessageAcceptance::Accept,
                };
                let gossip = &mut self.swarm.behaviour_mut().gossip;
                gossip.report_message_validation_result(&message_id, &propagation_source, verdict);
                facts.map(SwarmEvent::Gossip)
            }
            _ => None,
        }
    }

    /// Records a new connection, and closes the older ones that it replaces.
    fn on_established(&mut self, id: PeerId, connection: ConnectionId) -> Option<Arc<Peer>> {
        let peer = self.admitted.lock().get(&id)?.clone();
        let instance = |peer: &Peer| peer.agent.as_ref().map(|agent| agent.instance);
        for (&old, earlier) in &self.connections {
            // A connection to an earlier process of that agent may not have noticed its death.
            let is_stale = instance(earlier) != instance(&peer);
            // Only a direct connection has `ends`, and it replaces one through a relay.
            let is_superseded_relay = earlier.ends.is_none() && peer.ends.is_some();
            let is_same_peer = earlier.identity.key == peer.identity.key;
            if is_same_peer && (is_stale || is_superseded_relay) {
                self.swarm.close_connection(old);
            }
        }
        for (_, result) in self
            .adoption_waiters
            .extract_if(.., |(adopted, _)| *adopted == id)
        {
            result.send(peer.clone()).ok();
        }
        self.connections.insert(connection, peer.clone());
        self.connected.insert(peer.identity.name.clone(), id);
        if let Some(address) = peer.address() {
            self.swarm
                .behaviour_mut()
                .kademlia
                .add_address(&id, multiaddr(address));
        }
        if let Some(result) = self.dial_waiters.remove(&connection) {
            result.send(Ok(peer.clone())).ok();
        }
        Some(peer)
    }

    fn on_call_event(&mut self, event: calls::Event<Call, Reply>) -> Option<SwarmEvent> {
        let (id, result) = match event {
            calls::Event::Message {
                connection_id,
                message,
                ..
            } => match message {
                calls::Message::Request {
                    request, channel, ..
                } => {
                    let from = self.connections.get(&connection_id)?.node()?;
                    let responder = Responder {
                        channel,
                        commands: self.commands.upgrade()?,
                    };
                    return Some(SwarmEvent::Call {
                        from,
                        call: request,
                        responder,
                    });
                }
                calls::Message::Response {
                    request_id,
                    response,
                } => (request_id, Ok(response)),
            },
            calls::Event::OutboundFailure {
                request_id,
                connection_id,
                peer,
                error,
            } => match error {
                calls::OutboundFailure::Timeout => {
                    // Calls rotate over a peer's connections, so a dead one among them must be
                    // closed.
                    let key = peer.to_string();
                    let to_peer = self
                        .connections
                        .values()
                        .filter(|other| other.identity.key == key);
                    if to_peer.count() > 1 {
                        self.swarm.close_connection(connection_id);
                    }
                    (request_id, Err(CallError::TimedOut))
                }
                error => (request_id, Err(CallError::Failed(error.to_string()))),
            },
            _ => return None,
        };
        self.calls.remove(&id)?.result.send(result).ok();
        None
    }
}

/// Recovers our transport's own error from libp2p's wrapping.
fn dial_error(error: DialError) -> ConnectError {
    match error {
        DialError::Transport(mut errors) => match errors.pop() {
            Some((_, TransportError::Other(error))) => {
                error.downcast().unwrap_or_else(ConnectError::Io)
            }
            _ => io::Error::other("that address cannot be dialled").into(),
        },
        other => io::Error::other(other.to_string()).into(),
    }
}
