//! Reaching nodes that cannot be dialled, and being reached as one.
//!
//! An agent that accepts a connection tries to dial its peer. If that fails, it asks the peer to
//! dial whenever it needs a lane, and offers to be its relay. The peer announces the relays that
//! it has taken, and through them any node can connect.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Level, NodeName, NodeState, Span};
use zwerm_net::{Channel, ConnectError, Detour, Direction, Peer, Route};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Purpose, Reply};

use super::Cluster;
use crate::clock;

/// How many relays a node takes, so that it is not cut off by the loss of one.
const RELAYS: usize = 2;
const PAUSE: Span = Span::millis(500);
const CALL_LIMIT: Span = Span::secs(5);

pub struct Routing {
    /// Of the connected nodes that this agent has tried to dial in return, whether it could.
    dialable: BTreeMap<NodeName, bool>,
    /// By each node that has announced that it cannot be dialled.
    relays: BTreeMap<NodeName, Vec<NodeName>>,
    /// For each node that has offered: the task that holds a reservation there, or awaits its turn.
    offers: BTreeMap<NodeName, AbortOnDropHandle<()>>,
    turns: Arc<Semaphore>,
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            dialable: BTreeMap::new(),
            relays: BTreeMap::new(),
            offers: BTreeMap::new(),
            turns: Arc::new(Semaphore::new(RELAYS)),
        }
    }
}

impl Routing {
    /// Says whether that is news.
    pub fn note_relays(&mut self, node: &NodeName, relays: Option<Vec<NodeName>>) -> bool {
        let before = match relays.clone() {
            Some(relays) => self.relays.insert(node.clone(), relays),
            None => self.relays.remove(node),
        };
        before != relays
    }

    pub fn is_hidden(&self, node: &NodeName) -> bool {
        self.relays.contains_key(node)
    }

    pub fn relays_of(&self, node: &NodeName) -> impl Iterator<Item = &NodeName> {
        self.relays.get(node).into_iter().flatten().take(RELAYS)
    }

    pub fn disconnected(&mut self, node: &NodeName) {
        self.dialable.remove(node);
        self.offers.remove(node);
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
            (None, _) if !state.routing.is_hidden(node) => vec![direct],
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

    /// For a connection that has just been made.
    pub(super) async fn try_dialling_back(&self, peer: &Peer) {
        if peer.direction == Direction::Dialled || peer.ends.is_none() {
            return;
        }
        let node = &peer.identity.name;
        let addresses = self.addresses(node);
        let tries = join_all(
            addresses
                .iter()
                .map(|at| self.endpoint.try_address(node, at)),
        )
        .await;
        // An open port with a slow agent behind it shows nothing.
        let is_slow = |result| matches!(result, &Err(ConnectError::TimedOut));
        let is_dialable = tries.iter().any(Result::is_ok);
        let current = self.roster.connection(node).and_then(|now| now.node());
        if current != peer.node() || (!is_dialable && tries.iter().any(is_slow)) {
            return;
        }
        (self.state.lock().routing.dialable).insert(node.clone(), is_dialable);
        if !is_dialable {
            let telling = self
                .endpoint
                .call(node, Call::Undialable, CALL_LIMIT.into());
            telling.await.ok();
        }
    }

    pub async fn dial_back(&self, node: &NodeName, class: LaneClass) -> Reply {
        let addresses = self.addresses(node);
        match self.endpoint.lend_lane(node, &addresses, class).await {
            Ok(()) => Reply::Done,
            Err(error) => Reply::Failed {
                cause: error.to_string(),
            },
        }
    }

    pub(super) fn take_offer(self: &Arc<Self>, relay: &NodeName) {
        let is_news = {
            let state = &mut *self.state.lock();
            let turns = state.routing.turns.clone();
            state
                .routing
                .offers
                .entry(relay.clone())
                .or_insert_with(|| {
                    let keeping = self.clone().keep_reservation(relay.clone(), turns);
                    AbortOnDropHandle::new(tokio::spawn(keeping))
                });
            let is_news = state.summary.relays.is_none();
            state.summary.relays.get_or_insert_default();
            is_news
        };
        if is_news {
            let own = &self.node.name;
            let text = format!("{relay} cannot dial {own}, which will dial out and use relays");
            self.events.log(Level::Info, "undialable", text);
        }
    }

    async fn keep_reservation(self: Arc<Self>, relay: NodeName, turns: Arc<Semaphore>) {
        loop {
            let turn = turns.acquire().await;
            match self.endpoint.reserve(&relay, &self.addresses(&relay)).await {
                Ok(lost) => {
                    let _announced = Announced::new(&self, &relay);
                    lost.await;
                }
                Err(error) => tracing::debug!("{relay} gave no reservation: {error}"),
            }
            drop(turn);
            clock::sleep(PAUSE).await;
        }
    }
}

/// A relay is in this node's summary for as long as this lives.
struct Announced<'a>(&'a Cluster, &'a NodeName);

impl<'a> Announced<'a> {
    fn new(cluster: &'a Cluster, relay: &'a NodeName) -> Self {
        let this = Self(cluster, relay);
        this.change(|relays| relays.push(relay.clone()));
        this
    }

    fn change(&self, change: impl FnOnce(&mut Vec<NodeName>)) {
        change(self.0.state.lock().summary.relays.get_or_insert_default());
        self.0.mark_stale();
    }
}

impl Drop for Announced<'_> {
    fn drop(&mut self) {
        self.change(|relays| relays.retain(|relay| relay != self.1));
    }
}
