//! Keeps a connection to each watched node, and records why a node cannot be reached. Start at
//! `Dialer::run`.
//!
//! Only addresses that this agent was given, or that members have told it, are ever dialled.

use std::sync::Arc;

use futures::future::join_all;
use zwerm_core::cluster::Level;
use zwerm_net::ConnectError;
use zwerm_proto::handshake::{Refusal, RefusalKind};

use super::addresses::AddressBook;
use super::dial_attempts::Target;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::network::{DIRECT_RETRY_INTERVAL, Network};
use super::watchlist::Watchlist;
use crate::node::clock;

/// Each address that was tried, with what went wrong there.
type Errors = Vec<(String, ConnectError)>;

pub struct Dialer {
    local: Arc<LocalNode>,
    health: Arc<HealthMonitor>,
    address_book: Arc<AddressBook>,
    watchlist: Arc<Watchlist>,
    network: Arc<Network>,
}

impl Dialer {
    pub fn new(
        local: &Arc<LocalNode>,
        health: &Arc<HealthMonitor>,
        address_book: &Arc<AddressBook>,
        watchlist: &Arc<Watchlist>,
        network: &Arc<Network>,
    ) -> Self {
        Self {
            local: local.clone(),
            health: health.clone(),
            address_book: address_book.clone(),
            watchlist: watchlist.clone(),
            network: network.clone(),
        }
    }

    /// Dials each wanted target whenever its backoff allows.
    pub async fn run(self: Arc<Self>) {
        let attempts = &self.address_book.attempts;
        loop {
            let (due, until_next) = attempts.take_due(self.wanted());
            for target in due {
                tokio::spawn(self.clone().dial(target));
            }
            tokio::select! {
                () = attempts.wake_dialer.notified() => {}
                () = clock::sleep(until_next) => {}
            }
        }
    }

    /// The targets to dial. A watched node is dialled directly until it has a direct connection. If
    /// it is behind NAT, it is also dialled through its relays until it has any connection.
    fn wanted(&self) -> Vec<Target> {
        let mut targets = Vec::new();
        for node in self.watchlist.nodes() {
            let connection = self.local.roster.connection(&node);
            // A relayed connection has no ends.
            if connection.as_ref().is_none_or(|peer| peer.ends.is_none()) {
                targets.push(Target::Node(node.clone()));
            }
            if connection.is_none() && self.address_book.reachability.is_behind_nat(&node) {
                targets.push(Target::Relayed(node));
            }
        }
        targets
    }

    /// Makes one attempt at a target, and records how it went.
    async fn dial(self: Arc<Self>, target: Target) {
        let attempts = &self.address_book.attempts;
        let result = match &target {
            Target::Seed(address) => self.dial_addresses(&target, vec![address.clone()]).await,
            Target::Node(node) => {
                self.dial_addresses(&target, self.address_book.of(node))
                    .await
            }
            Target::Relayed(node) => match self.network.connect_by_relay(node).await {
                true => Ok(()),
                false => Err(Errors::new()),
            },
        };
        match (result, &target) {
            (Ok(()), _) => attempts.succeeded(&target),
            (Err(_), Target::Relayed(_)) => {
                let fixed_pause = None;
                attempts.failed(&target, fixed_pause);
            }
            (Err(errors), _) => self.handle_failure(&target, &errors),
        }
        attempts.wake_dialer.notify_one();
    }

    /// Dials all addresses at once. It succeeds if the target is at any of them.
    async fn dial_addresses(&self, target: &Target, addresses: Vec<String>) -> Result<(), Errors> {
        let endpoint = &self.local.endpoint;
        let results = join_all(addresses.iter().map(|address| endpoint.dial(address))).await;
        let mut errors = Errors::new();
        let mut reached = false;
        for (address, result) in addresses.into_iter().zip(results) {
            match (result, target) {
                (Ok(peer), Target::Node(node)) if peer.identity.name != *node => {
                    let text = format!("{} is there now", peer.identity.name);
                    errors.push((address, std::io::Error::other(text).into()));
                }
                (Ok(peer), _) => {
                    // The address may be a host name, which stays valid when the IP changes.
                    self.address_book.add(&peer.identity.name, &address);
                    reached = true;
                }
                (Err(ConnectError::Itself), Target::Seed(_)) => {
                    self.address_book.attempts.mark_self_as_seed();
                    reached = true;
                }
                (Err(error), _) => errors.push((address, error)),
            }
        }
        if reached { Ok(()) } else { Err(errors) }
    }

    /// Backs off, reports the cause if it is new, and tells the detector if the node is gone.
    fn handle_failure(&self, target: &Target, errors: &Errors) {
        let roster = &self.local.roster;
        let node = match target {
            Target::Node(node) => Some(node),
            _ => None,
        };
        let is_behind_nat =
            node.is_some_and(|node| self.address_book.reachability.is_behind_nat(node));
        let is_relayed = node.is_some_and(|node| roster.is_connected(node));
        let refusal = first_refusal(errors);
        let cause = match is_behind_nat {
            true => "it cannot be dialled, and has not dialled in".to_owned(),
            false => self.describe(errors),
        };
        let attempts = &self.address_book.attempts;
        let is_new_cause = attempts.set_cause(target, &cause, refusal.is_some());
        attempts.failed(target, is_relayed.then_some(DIRECT_RETRY_INTERVAL));

        match (refusal, target) {
            _ if !is_new_cause => {}
            // Another cluster's agent may have the same private address.
            (Some((_, refusal)), _)
                if refusal.kind == RefusalKind::OtherCluster && is_behind_nat => {}
            (Some((address, refusal)), _) => self.handle_refusal(address, refusal),
            (None, Target::Seed(seed)) if roster.connected().is_empty() => {
                tracing::info!("waiting for an agent at {seed}: {cause}");
            }
            (None, _) => {}
        }

        if let Some(node) = node
            && !is_behind_nat
            && !is_relayed
        {
            // Silence or a missing route may pass, so those are left to the detector's timeout.
            if !errors.is_empty() && errors.iter().all(|(_, error)| proves_absence(error)) {
                self.health
                    .feed_detector(|detector| detector.gone(node, &cause));
            }
            if is_new_cause && let Some(key) = roster.key(node) {
                self.local.endpoint.find(&key);
            }
        }
    }

    fn describe(&self, errors: &Errors) -> String {
        if let Some((_, refusal)) = first_refusal(errors) {
            return format!("it refuses {}: {refusal}", self.local.id.name);
        }
        match errors.first() {
            Some((address, ConnectError::Io(error))) if is_closed_port(error) => {
                format!("its agent is not running (nothing listens on {address})")
            }
            Some((address, error)) => format!("it cannot be reached at {address}: {error}"),
            None => "no address of it is known".to_owned(),
        }
    }

    /// Logs a refusal. An agent that is revoked, or was never admitted, stops: trying again cannot
    /// help.
    fn handle_refusal(&self, address: &str, refusal: &Refusal) {
        let kind = refusal.kind;
        let text = format!(
            "the agent at {address} refused {}: {refusal}",
            self.local.id.name
        );
        let is_permanent = match kind {
            RefusalKind::KeyInUse => false,
            RefusalKind::OtherCluster => self.address_book.attempts.all_seeds_refused(),
            _ => true,
        };
        let is_never_admitted = || is_permanent && self.local.roster.is_newcomer();
        if kind == RefusalKind::Revoked || is_never_admitted() {
            self.local.expel(Refusal { kind, text });
        } else {
            let text = format!("{text} ({})", kind.hint());
            self.local.events.log(Level::Error, "refused", text);
        }
    }
}

fn first_refusal(errors: &Errors) -> Option<(&String, &Refusal)> {
    errors.iter().find_map(|(address, error)| match error {
        ConnectError::Refused(refusal) => Some((address, refusal)),
        _ => None,
    })
}

/// Whether something answered at the address, and showed that the node is not there.
fn proves_absence(error: &ConnectError) -> bool {
    match error {
        ConnectError::Io(error) => {
            is_closed_port(error) || error.kind() == std::io::ErrorKind::Other
        }
        // Two nodes behind NAT may have the same private address.
        ConnectError::TimedOut | ConnectError::Itself => false,
        ConnectError::Refused(_) | ConnectError::Refusing(_) => true,
    }
}

/// Whether no agent listens on the port. A reset counts too, since a dying process may still accept
/// a connection.
fn is_closed_port(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(
        error.kind(),
        ConnectionRefused | ConnectionReset | UnexpectedEof | BrokenPipe
    )
}
