//! Makes this node reachable while it is behind NAT.
//!
//! Each peer that has failed to dial this node is a candidate relay. A peer tries that only after
//! it has accepted a direct connection from this node, so it is known to be reachable from behind
//! the NAT.
//!
//! A *reservation* is a relay's agreement to pass other nodes' connections on to this node. The
//! node holds one at up to [`MAX_RELAYS`] candidates, and lists those in its summary's `relays`.
//! That field is `None` while the node believes that it can be dialled, and an empty list while it
//! is behind NAT but has no reservation.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, Level, NodeName};

use super::announcements::Announcements;
use super::local_node::LocalNode;
use super::network::Network;
use super::reachability::MAX_RELAYS;
use super::summaries::Summaries;
use crate::node::clock;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Relays {
    local: Arc<LocalNode>,
    network: Arc<Network>,
    summaries: Arc<Summaries>,
    announcements: Arc<Announcements>,
    /// Each candidate's task, which holds a reservation or waits for a permit. Dropping the task
    /// gives up both. `None` while the candidate is disconnected: it gets a new task when it
    /// reconnects.
    candidates: Mutex<BTreeMap<NodeName, Option<AbortOnDropHandle<()>>>>,
    /// One permit for each reservation that this node may hold. These are unrelated to the slots of
    /// sharing and voting.
    slots: Semaphore,
}

impl Relays {
    pub fn new(
        local: &Arc<LocalNode>,
        network: &Arc<Network>,
        summaries: &Arc<Summaries>,
        announcements: &Arc<Announcements>,
    ) -> Self {
        Self {
            local: local.clone(),
            network: network.clone(),
            summaries: summaries.clone(),
            announcements: announcements.clone(),
            candidates: Mutex::default(),
            slots: Semaphore::new(MAX_RELAYS),
        }
    }

    pub fn is_candidate(&self, node: &NodeName) -> bool {
        self.candidates.lock().contains_key(node)
    }

    /// Notes that this peer cannot dial this node, and starts asking it to be a relay.
    pub fn add_candidate(self: &Arc<Self>, relay: &NodeName) {
        let is_first = self.summaries.with_own(|summary| {
            let is_first = summary.relays.is_none();
            summary.relays.get_or_insert_default();
            is_first
        });
        let start = || AbortOnDropHandle::new(tokio::spawn(self.clone().reserve(relay.clone())));
        self.candidates
            .lock()
            .entry(relay.clone())
            .or_default()
            .get_or_insert_with(start);
        if is_first {
            let this_node = &self.local.id.name;
            let text =
                format!("{relay} cannot dial {this_node}, which will dial out and use relays");
            self.local.events.log(Level::Info, "undialable", text);
        }
    }

    /// Notes that this peer can dial this node after all. If no connected candidate is left, the
    /// node no longer counts as behind NAT.
    pub fn remove_candidate(&self, relay: &NodeName) {
        let candidates = &mut *self.candidates.lock();
        if candidates.remove(relay).is_some() && candidates.values().all(Option::is_none) {
            candidates.clear();
            self.summaries.with_own(|summary| summary.relays = None);
            self.announcements.announce_soon();
        }
    }

    /// Ends the candidate's task, which frees its permit.
    pub fn disconnected(&self, node: &NodeName) {
        if let Some(task) = self.candidates.lock().get_mut(node) {
            *task = None;
        }
    }

    /// Holds a reservation at that relay whenever a permit is free, and lists the relay meanwhile.
    async fn reserve(self: Arc<Self>, relay: NodeName) {
        loop {
            let permit = self.slots.acquire().await;
            let addresses = self.network.addresses(&relay);
            match self.local.endpoint.reserve(&relay, &addresses).await {
                Ok(reservation_lost) => {
                    self.change_listed(|listed| listed.push(relay.clone()));
                    let _unlist = Unlist {
                        relays: &self,
                        relay: &relay,
                    };
                    reservation_lost.await;
                }
                Err(error) => tracing::debug!("{relay} gave no reservation: {error}"),
            }
            drop(permit);
            clock::sleep(RETRY_INTERVAL).await;
        }
    }

    fn change_listed(&self, change: impl FnOnce(&mut Vec<NodeName>)) {
        self.summaries
            .with_own(|summary| summary.relays.as_mut().map(change));
        self.announcements.announce_soon();
    }
}

/// Takes a relay out of the summary when it is dropped, which covers an aborted task too.
struct Unlist<'a> {
    relays: &'a Relays,
    relay: &'a NodeName,
}

impl Drop for Unlist<'_> {
    fn drop(&mut self) {
        self.relays
            .change_listed(|listed| listed.retain(|other| other != self.relay));
    }
}
