//! Passes new connections, lost connections and calls to the parts of the cluster that handle them.
//! `api::peers` calls these methods.

use std::sync::Arc;

use zwerm_core::cluster::{NodeId, NodeName};
use zwerm_net::Peer;
use zwerm_proto::peer::{Call, Reply};

use super::Cluster;

impl Cluster {
    /// Takes in a new connection to another node: it enrols the node, learns its address, and
    /// reconciles with it.
    pub fn connected(self: &Arc<Self>, peer: &Arc<Peer>) {
        let Some(node) = peer.node() else { return };
        self.records.enrol(peer);
        let ips = |peer: &Peer| peer.ends.map(|ends| (ends.local.ip(), ends.remote.ip()));
        let previous = self.roster.connection(&node.name);
        if previous.is_some_and(|previous| ips(&previous) != ips(peer)) {
            self.messages.drop_lanes(&node.name);
        }
        self.roster.set_connected(peer.clone());
        self.learn_addresses(peer);
        self.health.heard(&node);
        // A candidate relay that is directly connected again gets its task back.
        if peer.ends.is_some() && self.relays.is_candidate(&node.name) {
            self.relays.add_candidate(&node.name);
        }

        let cluster = self.clone();
        let peer = peer.clone();
        tokio::spawn(async move {
            // Reconcile first, since the peer's summary says which address it advertises.
            cluster.sync.reconcile(&node.name).await;
            cluster.network.test_dialability(&peer).await;
        });
    }

    pub fn disconnected(&self, node: &NodeName) {
        self.roster.set_disconnected(node);
        self.messages.drop_lanes(node);
        self.relays.disconnected(node);
        self.addresses.reachability.disconnected(node);
        self.addresses.attempts.retry_now(node);
    }

    /// Answers the calls that concern only the cluster itself.
    pub fn answer(&self, from: &NodeId, call: Call) -> Reply {
        self.health.heard(from);
        match call {
            Call::Heartbeat { known, refresh } => return self.heartbeats.answer(&known, refresh),
            Call::Pulse { digest } => return self.heartbeats.answer_pulse(&from.name, digest),
            Call::Reconcile { inventory } => return self.sync.answer_reconcile(&inventory),
            Call::Events { after, of, most } => {
                let events = self.events.events_of_node(&of, after, most);
                return Reply::Events { events };
            }
            Call::Tell { facts } => self.sync.learn(facts),
            Call::Leaving => self.health.feed_detector(|detector| detector.left(from)),
            Call::Ping => {}
            Call::Keep { events } => self.events.replicas.store(&from.name, events),
            Call::Dialled { reached: true } => self.relays.remove_candidate(&from.name),
            Call::Dialled { reached: false } => self.relays.add_candidate(&from.name),
            Call::Command { .. } | Call::Messages { .. } | Call::DialBack { .. } => {
                let cause = "that call is not for the cluster".to_owned();
                return Reply::Failed { cause };
            }
        }
        Reply::Done
    }

    /// Learns from a connection where the peer is, and which address of this machine it uses.
    fn learn_addresses(&self, peer: &Peer) {
        let Some(ends) = peer.ends else { return };
        if let Some(address) = peer.address() {
            self.addresses
                .add(&peer.identity.name, &address.to_string());
        }
        if self.summaries.add_own_address(ends.local.ip()) {
            self.announcements.announce_soon();
        }
    }
}
