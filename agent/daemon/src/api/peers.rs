//! Routes what arrives from the network: connections, gossip, calls and channels.
//!
//! Start at `Api::serve_peers`.

use std::sync::Arc;

use futures::FutureExt;
use tokio::io::BufReader;
use zwerm_core::cluster::NodeId;
use zwerm_net::{Channel, Inbox, IncomingChannel, Responder, SwarmEvent};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::frame::{MAX_FRAME, read_bytes};
use zwerm_proto::peer::{Call, Purpose, Reply};

use super::Api;
use super::console::{self, Origin};
use crate::cluster::BandwidthMeter;

/// How many of a peer's messages are handled before other work gets a turn.
const MESSAGES_AT_ONCE: usize = 256;

impl Api {
    /// Handles what arrives from other agents, until the network has stopped.
    pub async fn serve_peers(self: &Arc<Self>, mut inbox: Inbox) {
        loop {
            tokio::select! {
                Some(event) = inbox.events.recv() => match event {
                    SwarmEvent::Connected(peer) => self.cluster.connected(&peer),
                    SwarmEvent::Disconnected(node) => self.cluster.disconnected(&node),
                    SwarmEvent::Gossip(facts) => self.cluster.sync.learn(facts),
                    SwarmEvent::Call { from, call, responder } => {
                        self.answer_call(from, call, responder).await;
                    }
                },
                Some(incoming) = inbox.channels.recv() => self.accept_channel(incoming),
                else => return,
            }
        }
    }

    /// Answers another agent's call. Slow calls are answered from tasks of their own.
    async fn answer_call(&self, from: NodeId, call: Call, responder: Responder) {
        match call {
            Call::Command { signed } => {
                let result = self.commands.run_signed(&signed);
                tokio::spawn(result.map(|result| responder.send(Reply::Command { result })));
            }
            Call::Messages { frames, stuck } => {
                responder.send(Reply::Done);
                self.deliver(&from, &frames, stuck).await;
            }
            Call::DialBack { class } => {
                let network = self.cluster.network.clone();
                tokio::spawn(
                    async move { responder.send(network.dial_back(&from.name, class).await) },
                );
            }
            call => responder.send(self.cluster.answer(&from, call)),
        }
    }

    /// Hands a new channel to the code that serves its purpose. A peer that is not a node may open
    /// only a console's channel, and its other channels are closed.
    fn accept_channel(self: &Arc<Self>, incoming: IncomingChannel) {
        let IncomingChannel {
            peer,
            purpose,
            channel,
        } = incoming;
        match (purpose, peer.node()) {
            (Purpose::Console, _) => {
                tracing::debug!("a console of {} connected from afar", peer.identity.name);
                self.cluster.records.enrol(&peer);
                tokio::spawn(console::serve(self.clone(), channel.lane, Origin::Network));
            }
            (_, None) => {}
            (Purpose::Messages, Some(from)) => {
                tokio::spawn(self.clone().read_messages(from, channel));
            }
            (Purpose::Reserve, Some(_)) => {
                self.bulk_runtime
                    .spawn(self.cluster.bandwidth.clone().serve_reserve(channel));
            }
            (Purpose::Sink, Some(_)) => {
                self.bulk_runtime.spawn(BandwidthMeter::serve_sink(channel));
            }
            (purpose, Some(from)) => self.services.accept(&from, &purpose, channel),
        }
    }

    async fn read_messages(self: Arc<Self>, from: NodeId, channel: Channel) {
        let mut lane = BufReader::new(channel.lane);
        while let Ok(batch) = read_bytes(&mut lane, MAX_FRAME).await {
            let stuck = false;
            self.deliver(&from, &batch, stuck).await;
        }
    }

    /// Hands a batch of frames to the services. It yields now and then, so that heartbeats are
    /// still answered. With `stuck`, the sender has had no answers by lane.
    async fn deliver(&self, from: &NodeId, mut batch: &[u8], stuck: bool) {
        self.cluster.health.heard_on_lane(from);
        self.cluster.messages.received_from(&from.name, stuck);
        loop {
            let mut messages = Vec::new();
            for _ in 0..MESSAGES_AT_ONCE {
                let Ok(frame) = read_bytes(&mut batch, MAX_FRAME).await else {
                    return self.services.receive(from, messages);
                };
                match Cbor.decode(&frame) {
                    Ok(message) => messages.push(message),
                    Err(error) => {
                        tracing::debug!("a message from {} cannot be read: {error}", from.name)
                    }
                }
            }
            self.services.receive(from, messages);
            tokio::task::yield_now().await;
        }
    }
}
