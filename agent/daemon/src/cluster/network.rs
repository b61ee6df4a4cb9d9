//! Calls other nodes and opens channels to them, by the best route: direct, dialled back or
//! relayed. Start at `Network::call` and `Network::open`.
//!
//! An agent that accepts a connection tests whether it can dial its peer. If it cannot, the peer is
//! behind NAT. The agent then asks the peer to dial back whenever it needs a lane, and offers to be
//! its relay. The peer announces the relays that it has chosen, and any node can connect through
//! them.

use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use zwerm_core::cluster::{Duration, NodeName, NodeState};
use zwerm_net::{CallError, Channel, ConnectError, Direction, Endpoint, Peer, RelayRoute, Route};
use zwerm_proto::handshake::{LaneClass, RefusalKind};
use zwerm_proto::peer::{Call, Purpose, Reply};
use zwerm_proto::{Failure, FailureKind};

use super::addresses::AddressBook;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::reachability::Dialability;
use super::summaries::Summaries;
use crate::node::clock;

/// How often a node that is reached another way is dialled directly, in case that now works.
pub const DIRECT_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a direct connection, made by either side, is awaited before a relay is used.
const DIRECT_HEAD_START: Duration = Duration::from_millis(300);
/// A firewall gives no answer, so `zwerm up` waits this long for a host that has one.
const MEETING_TIMEOUT: StdDuration = StdDuration::from_secs(4);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Network {
    local: Arc<LocalNode>,
    health: Arc<HealthMonitor>,
    address_book: Arc<AddressBook>,
    summaries: Arc<Summaries>,
}

impl Network {
    pub fn new(
        local: &Arc<LocalNode>,
        health: &Arc<HealthMonitor>,
        address_book: &Arc<AddressBook>,
        summaries: &Arc<Summaries>,
    ) -> Self {
        Self {
            local: local.clone(),
            health: health.clone(),
            address_book: address_book.clone(),
            summaries: summaries.clone(),
        }
    }

    /// The transport itself. Unlike `call`, it does not dial a node that is not connected.
    pub fn endpoint(&self) -> &Endpoint {
        &self.local.endpoint
    }

    /// Dials an address at which there may be a node of this cluster, and remembers it if so. The
    /// failure is `Denied` only if such a node has refused this one.
    pub async fn meet(&self, address: &str) -> Result<NodeName, Failure> {
        let dialling = tokio::time::timeout(MEETING_TIMEOUT, self.endpoint().dial(address));
        match dialling.await.unwrap_or(Err(ConnectError::TimedOut)) {
            Ok(peer) => {
                self.address_book.add(&peer.identity.name, address);
                Ok(peer.identity.name.clone())
            }
            Err(ConnectError::Refused(refusal))
                if !matches!(
                    refusal.kind,
                    RefusalKind::OtherCluster | RefusalKind::Version
                ) =>
            {
                Err(refusal.into())
            }
            Err(error) => Err(FailureKind::Unreachable.because(error)),
        }
    }

    /// Calls any node. One that is not connected is dialled first.
    pub async fn call(
        &self,
        node: &NodeName,
        call: Call,
        timeout: StdDuration,
    ) -> Result<Reply, CallError> {
        if !self.local.roster.is_connected(node) {
            tokio::time::timeout(timeout, self.connect(node)).await.ok();
        }
        self.endpoint().call(node, call, timeout).await
    }

    /// Opens a channel. Call this on the runtime that will read and write it.
    pub async fn open(
        &self,
        node: &NodeName,
        class: LaneClass,
        purpose: &Purpose,
    ) -> Result<Channel, ConnectError> {
        self.endpoint()
            .open(node, self.routes(node), class, purpose)
            .await
    }

    /// Answers [`Call::DialBack`]: dials a lane for a node that cannot dial this one.
    pub async fn dial_back(&self, node: &NodeName, class: LaneClass) -> Reply {
        let routes = self.routes(node).await;
        match self.endpoint().dial_back(node, routes, class).await {
            Ok(()) => Reply::Done,
            Err(error) => Reply::Failed {
                cause: error.to_string(),
            },
        }
    }

    /// Where to dial the node: the address that worked last, or else all that are known.
    pub fn addresses(&self, node: &NodeName) -> Vec<String> {
        let connection = self.local.roster.connection(node);
        let dialled = connection.filter(|peer| peer.direction == Direction::Dialled);
        match dialled.and_then(|peer| peer.ends) {
            Some(ends) => vec![ends.remote.to_string()],
            None => self.address_book.of(node),
        }
    }

    /// The ways to open a lane to the node, best first.
    pub async fn routes(&self, node: &NodeName) -> Vec<Route> {
        let relay_routes = self.relay_routes(node);
        if !relay_routes.is_empty() && !self.local.roster.is_connected(node) {
            self.connect(node).await;
        }
        let direct = Route::Direct(self.addresses(node));
        let relayed = relay_routes.into_iter().map(Route::Relayed);
        let Some(peer) = self.local.roster.connection(node) else {
            return vec![direct];
        };
        let reachability = &self.address_book.reachability;
        let is_self_behind_nat = || self.summaries.with_own(|summary| summary.relays.is_some());
        // A relayed connection has no ends.
        match (peer.ends, peer.direction) {
            (Some(_), Direction::Dialled) => vec![direct],
            (Some(_), Direction::Accepted) => match reachability.dialability(node) {
                Dialability::Dialable => vec![direct],
                Dialability::Undialable => vec![Route::DialBack, direct],
                Dialability::Untested => vec![direct, Route::DialBack],
            },
            (None, _) if !reachability.is_behind_nat(node) => vec![direct, Route::DialBack],
            (None, _) if is_self_behind_nat() => relayed.chain([Route::DialBack]).collect(),
            (None, _) => [Route::DialBack].into_iter().chain(relayed).collect(),
        }
    }

    /// Connects through the node's relays, unless a direct connection comes first. Returns whether
    /// the node is connected.
    pub(super) async fn connect_by_relay(&self, node: &NodeName) -> bool {
        if self.relay_routes(node).is_empty() {
            return false;
        }
        clock::sleep(DIRECT_HEAD_START).await;
        if self.local.roster.is_connected(node) {
            return true;
        }
        let dialled = self.endpoint().dial_through(&self.relay_routes(node)).await;
        if let Err(error) = &dialled {
            tracing::debug!("{node} was not reached: {error}");
        }
        dialled.is_ok()
    }

    /// Finds out whether the peer of a new connection can be dialled, and tells it if not. It goes
    /// on trying until that works, or the connection ends.
    pub(super) async fn test_dialability(&self, peer: &Arc<Peer>) {
        let node = &peer.identity.name;
        let is_current = || {
            let current = self.local.roster.connection(node);
            current.is_some_and(|current| Arc::ptr_eq(&current, peer))
        };
        while peer.ends.is_some() && is_current() {
            let dialability = match peer.direction {
                Direction::Dialled => Dialability::Dialable,
                Direction::Accepted => self.try_addresses(node).await,
            };
            if dialability != Dialability::Untested && is_current() {
                let reached = dialability == Dialability::Dialable;
                if self.address_book.reachability.set_dialable(node, reached) {
                    let call = Call::Dialled { reached };
                    self.endpoint()
                        .call(node, call, CALL_TIMEOUT.into())
                        .await
                        .ok();
                }
                if reached {
                    return;
                }
            }
            clock::sleep(DIRECT_RETRY_INTERVAL).await;
        }
    }

    /// Returns when the node is connected, or every way to it has failed.
    async fn connect(&self, node: &NodeName) {
        let addresses = self.addresses(node);
        let direct = addresses.iter().map(|address| {
            let dialling = self.endpoint().dial(address);
            dialling
                .map(|peer| peer.is_ok_and(|peer| peer.identity.name == *node))
                .boxed()
        });
        let attempts: FuturesUnordered<_> = direct
            .chain([self.connect_by_relay(node).boxed()])
            .collect();
        attempts.any(std::future::ready).await;
    }

    /// The routes through the node's relays, except for relays that are known to be failing.
    fn relay_routes(&self, node: &NodeName) -> Vec<RelayRoute> {
        let is_usable = |relay: &NodeName| {
            *relay != self.local.id.name
                && self
                    .health
                    .of(relay)
                    .is_none_or(|health| health.state == NodeState::Up)
        };
        let relay_route = |relay| {
            Some(RelayRoute {
                addresses: self.addresses(&relay),
                key: self.local.roster.key(node)?,
                relay,
            })
        };
        let relays = self.address_book.reachability.relays_of(node).into_iter();
        relays.filter(is_usable).filter_map(relay_route).collect()
    }

    /// Tests whether any of the node's addresses works. A port that opens but whose agent is too
    /// slow to answer proves nothing.
    async fn try_addresses(&self, node: &NodeName) -> Dialability {
        let addresses = self.addresses(node);
        let attempts = addresses
            .iter()
            .map(|address| self.endpoint().try_address(node, address));
        let results = join_all(attempts).await;
        let timed_out = |result| matches!(result, &Err(ConnectError::TimedOut));
        if results.iter().any(Result::is_ok) {
            Dialability::Dialable
        } else if results.iter().any(timed_out) {
            Dialability::Untested
        } else {
            Dialability::Undialable
        }
    }
}
