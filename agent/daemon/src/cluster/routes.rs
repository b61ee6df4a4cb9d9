//! Reaching nodes that cannot be dialled.
//!
//! An agent that accepts a connection tries to dial its peer. If that fails, it asks the peer to
//! dial whenever it needs a lane, and offers to be its relay. The peer announces the relays that
//! it has taken, and through them any node can connect.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, NodeName, NodeState};
use zwerm_net::{Channel, ConnectError, Detour, Direction, Peer, Route};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Purpose, Reply};

use super::Cluster;
use super::reservations::RELAYS;
use crate::clock;

/// How often a node that is reached another way is dialled, in case that has come to work.
pub const TRY_AGAIN: Duration = Duration::from_secs(10);
const CALL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Routing {
    /// Of the connected nodes that this agent has tried to dial, whether it could.
    dialable: BTreeMap<NodeName, bool>,
    /// By each node that has announced that it cannot be dialled.
    relays: BTreeMap<NodeName, Vec<NodeName>>,
    /// Those that did so earlier, and have not been dialled since. After a restart, a node takes a
    /// while to find out again.
    doubtful: BTreeSet<NodeName>,
}

impl Routing {
    /// Says whether that is news.
    pub fn note_relays(&mut self, node: &NodeName, relays: Option<Vec<NodeName>>) -> bool {
        let before = match relays.clone() {
            Some(relays) => self.relays.insert(node.clone(), relays),
            None => self.relays.remove(node),
        };
        if before.is_some() && self.dialable.get(node) != Some(&true) {
            self.doubtful.insert(node.clone());
        }
        before != relays
    }

    pub fn is_hidden(&self, node: &NodeName) -> bool {
        self.relays.contains_key(node) || self.doubtful.contains(node)
    }

    pub fn relays_of(&self, node: &NodeName) -> impl Iterator<Item = &NodeName> {
        self.relays.get(node).into_iter().flatten().take(RELAYS)
    }

    pub fn disconnected(&mut self, node: &NodeName) {
        self.dialable.remove(node);
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.relays.remove(node);
        self.doubtful.remove(node);
    }

    /// Says whether the node should be told.
    fn tried(&mut self, node: &NodeName, reached: bool) -> bool {
        let before = self.dialable.insert(node.clone(), reached);
        if reached {
            self.doubtful.remove(node);
        }
        !reached || before == Some(false) || self.relays.contains_key(node)
    }
}

impl Cluster {
    /// Call it on the runtime that is to serve the lane.
    pub async fn open(
        &self,
        node: &NodeName,
        class: LaneClass,
        purpose: &Purpose,
    ) -> Result<Channel, ConnectError> {
        let routes = self.routes(node);
        self.endpoint.open(node, routes, class, purpose).await
    }

    /// The ways to open a lane to the node, best first.
    pub async fn routes(&self, node: &NodeName) -> Vec<Route> {
        let detours = self.detours(node);
        if !detours.is_empty() && !self.roster.is_connected(node) {
            self.connect(node).await;
        }
        let direct = Route::Direct(self.addresses(node));
        let relayed = detours.into_iter().map(Route::Relayed);
        let Some(peer) = self.roster.connection(node) else {
            return vec![direct];
        };
        let state = self.state.lock();
        match (peer.ends, peer.direction) {
            (Some(_), Direction::Dialled) => vec![direct],
            (Some(_), Direction::Accepted) => match state.routing.dialable.get(node) {
                Some(true) => vec![direct],
                Some(false) => vec![Route::Back, direct],
                None => vec![direct, Route::Back],
            },
            (None, _) if !state.routing.is_hidden(node) => vec![direct, Route::Back],
            (None, _) if state.summary.relays.is_some() => relayed.chain([Route::Back]).collect(),
            (None, _) => [Route::Back].into_iter().chain(relayed).collect(),
        }
    }

    /// Through those of its relays that are not known to be down.
    pub(super) fn detours(&self, node: &NodeName) -> Vec<Detour> {
        let relays: Vec<_> = self.state.lock().routing.relays_of(node).cloned().collect();
        let is_usable = |relay: &NodeName| {
            *relay != self.node.name && self.health(relay).is_none_or(|h| h.state == NodeState::Up)
        };
        let detour = |relay| {
            Some(Detour {
                addresses: self.addresses(&relay),
                key: self.roster.key(node)?,
                relay,
            })
        };
        let usable = relays.into_iter().filter(is_usable);
        usable.filter_map(detour).collect()
    }

    /// Finds out whether the peer of a new connection can be dialled. While it cannot, and that
    /// connection lasts, it goes on trying.
    pub(super) async fn keep_trying(&self, peer: &Arc<Peer>) {
        let node = &peer.identity.name;
        let is_current =
            || (self.roster.connection(node)).is_some_and(|now| Arc::ptr_eq(&now, peer));
        while peer.ends.is_some() && is_current() {
            let reached = match peer.direction {
                Direction::Dialled => Some(true),
                Direction::Accepted => self.try_addresses(node).await,
            };
            if let Some(reached) = reached.filter(|_| is_current()) {
                if self.state.lock().routing.tried(node, reached) {
                    let call = Call::Dialled { reached };
                    self.endpoint.call(node, call, CALL_LIMIT.into()).await.ok();
                }
                if reached {
                    return;
                }
            }
            clock::sleep(TRY_AGAIN).await;
        }
    }

    /// An open port with a slow agent behind it shows nothing.
    async fn try_addresses(&self, node: &NodeName) -> Option<bool> {
        let addresses = self.addresses(node);
        let tries = addresses
            .iter()
            .map(|at| self.endpoint.try_address(node, at));
        let results = join_all(tries).await;
        let is_slow = |result| matches!(result, &Err(ConnectError::TimedOut));
        let reached = results.iter().any(Result::is_ok);
        (reached || !results.iter().any(is_slow)).then_some(reached)
    }

    pub async fn dial_back(&self, node: &NodeName, class: LaneClass) -> Reply {
        let routes = self.routes(node).await;
        match self.endpoint.lend_lane(node, routes, class).await {
            Ok(()) => Reply::Done,
            Err(error) => Reply::Failed {
                cause: error.to_string(),
            },
        }
    }
}
