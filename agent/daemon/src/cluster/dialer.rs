//! Keeping a connection to each node that is watched. Only addresses that this agent was given, or
//! that members told it, are ever dialled.

use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use zwerm_core::cluster::{Duration, Level, NodeName};
use zwerm_net::{CallError, ConnectError, Direction, Peer};
use zwerm_proto::handshake::{Refusal, RefusalKind};
use zwerm_proto::peer::{Call, Reply};

use super::Cluster;
use super::addresses::{LONGEST_PAUSE, MAX_ADDRESSES, Target};
use super::routes::TRY_AGAIN;
use crate::clock;

/// How long a direct connection, made by either side, is given before a relay is asked.
const HEAD_START: Duration = Duration::from_millis(300);

impl Cluster {
    /// Calls any node, connecting first to one that is not watched.
    pub async fn call(
        &self,
        node: &NodeName,
        call: Call,
        limit: StdDuration,
    ) -> Result<Reply, CallError> {
        if !self.roster.is_connected(node) {
            tokio::time::timeout(limit, self.connect(node)).await.ok();
        }
        self.endpoint.call(node, call, limit).await
    }

    /// Returns when the node is connected, or every way to it has failed.
    pub(super) async fn connect(&self, node: &NodeName) {
        let addresses = self.addresses(node);
        let direct = addresses.iter().map(|address| {
            let dialling = self.endpoint.dial(address);
            dialling
                .map(|peer| peer.is_ok_and(|peer| peer.identity.name == *node))
                .boxed()
        });
        let tries: FuturesUnordered<_> = direct
            .chain([self.connect_by_relay(node).boxed()])
            .collect();
        tries.any(std::future::ready).await;
    }

    async fn connect_by_relay(&self, node: &NodeName) -> bool {
        if self.detours(node).is_empty() {
            return false;
        }
        clock::sleep(HEAD_START).await;
        self.roster.is_connected(node) || {
            let dialled = self.endpoint.dial_through(&self.detours(node)).await;
            (dialled.inspect_err(|error| tracing::debug!("{node} was not reached: {error}")))
                .is_ok()
        }
    }

    /// Where to dial the node.
    pub fn addresses(&self, node: &NodeName) -> Vec<String> {
        match self
            .roster
            .connection(node)
            .and_then(|peer| peer.ends.filter(|_| peer.direction == Direction::Dialled))
        {
            Some(ends) => vec![ends.remote.to_string()],
            None => self.state.lock().addresses.of(node),
        }
    }

    /// A connection shows where the peer is, and which of this machine's addresses reaches it.
    pub(super) fn note_addresses(&self, peer: &Peer) {
        let Some(ends) = peer.ends else { return };
        let mut state = self.state.lock();
        if peer
            .address()
            .is_some_and(|at| state.addresses.add(&peer.identity.name, &at.to_string()))
        {
            self.peers_file.save_soon();
        }
        let own = std::net::SocketAddr::new(ends.local.ip(), self.listen.port());
        let (listed, text) = (&mut state.summary.addresses, own.to_string());
        let useful = !own.ip().is_loopback() || listed.is_empty();
        if self.advertise.is_none()
            && self.listen.ip().is_unspecified()
            && useful
            && !listed.contains(&text)
        {
            listed.insert(0, text);
            listed.truncate(MAX_ADDRESSES - 1);
            self.stale.notify_one();
        }
    }

    pub(super) async fn keep_dialling(self: Arc<Self>) {
        loop {
            let pause = self.dial_what_is_due();
            tokio::select! {
                () = self.redial.notified() => {}
                () = clock::sleep(pause) => {}
            }
        }
    }

    /// Returns how long it is until more is due.
    fn dial_what_is_due(self: &Arc<Self>) -> Duration {
        let now = clock::now();
        let state = &mut *self.state.lock();
        let book = &mut state.addresses;
        let seeds = book
            .seeds
            .iter()
            .map(|seed| (Target::Seed(seed.clone()), vec![seed.clone()]));
        let connection = |node| self.roster.connection(node);
        let watched = || state.watched.iter();
        let indirect =
            watched().filter(|node| connection(node).is_none_or(|peer| peer.ends.is_none()));
        let hidden =
            watched().filter(|node| state.routing.is_hidden(node) && connection(node).is_none());
        let wanted: Vec<_> = indirect
            .map(|node| (Target::Node(node.clone()), book.of(node)))
            .chain(hidden.map(|node| (Target::Relayed(node.clone()), Vec::new())))
            .chain(seeds)
            .collect();
        let mut pause = LONGEST_PAUSE;
        for (target, addresses) in wanted {
            let tries = book.tries.entry(target.clone()).or_default();
            if tries.under_way {
                continue;
            }
            if tries.not_before > now {
                pause = pause.min(tries.not_before - now);
            } else {
                tries.under_way = true;
                tokio::spawn(self.clone().dial(target, addresses));
            }
        }
        pause
    }

    async fn dial(self: Arc<Self>, target: Target, addresses: Vec<String>) {
        if let Target::Relayed(node) = &target {
            let reached = self.connect_by_relay(node).await;
            let book = &mut self.state.lock().addresses;
            match reached {
                true => book.reached(&target),
                false => book.tries.entry(target).or_default().fail(),
            }
            return self.redial.notify_one();
        }
        let results = join_all(addresses.iter().map(|address| self.endpoint.dial(address))).await;
        let mut errors = Vec::new();
        let mut reached = false;
        for (address, result) in addresses.iter().zip(results) {
            match (result, &target) {
                (Ok(peer), Target::Node(node)) if peer.identity.name != *node => {
                    let error =
                        std::io::Error::other(format!("{} is there now", peer.identity.name));
                    errors.push((address, error.into()));
                }
                (Ok(peer), _) => {
                    // A host name outlasts the number that it stands for today.
                    self.state
                        .lock()
                        .addresses
                        .add(&peer.identity.name, address);
                    reached = true;
                }
                (Err(ConnectError::Itself), Target::Seed(_)) => {
                    self.state.lock().addresses.is_seed = true;
                    reached = true;
                }
                (Err(error), _) => errors.push((address, error)),
            }
        }
        match reached {
            true => self.state.lock().addresses.reached(&target),
            false => self.missed(&target, &errors),
        }
        self.redial.notify_one();
    }

    fn missed(&self, target: &Target, errors: &[(&String, ConnectError)]) {
        let refusal = errors.iter().find_map(|(address, error)| match error {
            ConnectError::Refused(refusal) => Some((*address, refusal.clone())),
            _ => None,
        });
        let is_hidden =
            matches!(target, Target::Node(node) if self.state.lock().routing.is_hidden(node));
        let cause = match (&refusal, errors.first()) {
            _ if is_hidden => "it cannot be dialled, and has not dialled in".to_owned(),
            (Some((_, refusal)), _) => format!("it refuses {}: {refusal}", self.node.name),
            (_, Some((address, ConnectError::Io(error)))) if is_closed_port(error) => {
                format!("its agent is not running (nothing listens on {address})")
            }
            (_, Some((address, error))) => format!("it cannot be reached at {address}: {error}"),
            (_, None) => "no address of it is known".to_owned(),
        };
        let is_relayed = matches!(target, Target::Node(node) if self.roster.is_connected(node));
        let (repeated, lost) = {
            let book = &mut self.state.lock().addresses;
            let tries = book.tries.entry(target.clone()).or_default();
            let repeated = tries.cause.as_ref() == Some(&cause);
            tries.fail();
            if is_relayed {
                tries.not_before = clock::now() + TRY_AGAIN;
            }
            tries.cause = Some(cause.clone());
            tries.refusal = refusal.as_ref().map(|(_, refusal)| refusal.clone());
            (repeated, book.is_lost())
        };
        match (refusal, target) {
            // Another cluster's agent may have the same private address.
            (Some((_, refusal)), Target::Node(_))
                if refusal.kind == RefusalKind::OtherCluster && is_hidden => {}
            (Some((address, refusal)), _) if !repeated => self.was_refused(address, refusal, lost),
            (None, Target::Seed(seed)) if !repeated && self.roster.connected().is_empty() => {
                tracing::info!("waiting for an agent at {seed}: {cause}");
            }
            _ => {}
        }
        if let Target::Node(node) = target.clone()
            && !is_hidden
            && !self.roster.is_connected(&node)
        {
            // Silence or a missing route may pass, and is left to the detector's clock.
            if !errors.is_empty() && errors.iter().all(|(_, error)| is_proof(error)) {
                self.judge(|detector| detector.gone(&node, &cause));
            }
            if let Some(key) = self.roster.key(&node).filter(|_| !repeated) {
                self.endpoint.find(&key);
            }
        }
    }

    /// One that was never admitted or is revoked stops, since trying again cannot help.
    fn was_refused(&self, address: &str, refusal: Refusal, lost: bool) {
        let text = format!(
            "the agent at {address} refused {}: {refusal}",
            self.node.name
        );
        let hopeless = match refusal.kind {
            RefusalKind::KeyInUse => false,
            RefusalKind::OtherCluster => lost,
            _ => true,
        };
        if refusal.kind == RefusalKind::Revoked || (hopeless && self.roster.is_newcomer()) {
            self.refused.send_replace(Some(Refusal { text, ..refusal }));
        } else {
            self.events.log(
                Level::Error,
                "refused",
                format!("{text} ({})", refusal.kind.hint()),
            );
        }
    }
}

/// Whether something at the address showed that the node is not there for us.
fn is_proof(error: &ConnectError) -> bool {
    match error {
        ConnectError::Io(error) => {
            is_closed_port(error) || error.kind() == std::io::ErrorKind::Other
        }
        // Two nodes behind NAT may have one private address.
        ConnectError::TimedOut | ConnectError::Itself => false,
        ConnectError::Refused(_) | ConnectError::Refusing(_) => true,
    }
}

/// A dying process may still accept a connection, and then reset it.
fn is_closed_port(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(
        error.kind(),
        ConnectionRefused | ConnectionReset | UnexpectedEof | BrokenPipe
    )
}
