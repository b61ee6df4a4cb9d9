//! The home's side of its link to each endpoint, which applies every request exactly once.
//!
//! Requests and replies are numbered. The home skips a request that it has applied, and keeps each
//! reply until the endpoint has acknowledged it, so a link resumes after either side restarts it.
//!
//! Start at [`Store::take_batch`], and [`Store::attach`] for resuming.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::messages::ClientId;
use super::{ClientNo, Outbox, Reply, Request, Resume, Store};
use crate::cluster::{Duration, NodeName};

/// The home's state for one endpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Link {
    /// See [`Resume::epoch`].
    epoch: u64,
    /// How many of the endpoint's requests have been applied.
    applied: u64,
    /// How many requests the endpoint had accepted when it attached.
    #[serde(default)]
    backlog: u64,
    /// The replies that the endpoint has not acknowledged.
    unheard: Outbox<(ClientNo, Reply)>,
    /// When the endpoint disconnected, or `None` while it is connected.
    detached_at: Option<Duration>,
}

pub(super) type Links = BTreeMap<NodeName, Link>;

impl Store {
    /// The number of the endpoint's next request, or `None` if its clients have been dropped.
    pub fn applied(&self, node: &NodeName) -> Option<u64> {
        self.links.get(node).map(|link| link.applied)
    }

    /// A batch of the replies that an endpoint has not acknowledged, from number `first` on.
    pub fn unheard(&self, node: &NodeName, first: u64) -> Vec<(ClientNo, Reply)> {
        let batch = |link: &Link| link.unheard.batch(first, |(_, reply)| reply.weight());
        self.links.get(node).map(batch).unwrap_or_default()
    }

    /// Whether the node's endpoint is connected to the home. The home's own always is.
    pub(super) fn is_attached(&self, node: &NodeName) -> bool {
        *node == self.spec.home
            || self
                .links
                .get(node)
                .is_some_and(|link| link.detached_at.is_none())
    }

    /// Whether the endpoint is attached, and its backlog has been applied.
    pub(super) fn is_up_to_date(&self, node: &NodeName) -> bool {
        self.is_attached(node)
            && self
                .links
                .get(node)
                .is_none_or(|link| link.applied >= link.backlog)
    }

    /// Queues a reply to a client: on its endpoint's link, or in `local` for the home's own.
    pub(super) fn reply(&mut self, ClientId(node, client): &ClientId, reply: Reply) {
        match self.links.get_mut(node) {
            Some(link) => {
                link.unheard.push((*client, reply));
                self.nodes_with_replies.insert(node.clone());
            }
            None => self.local.push_back((*client, reply)),
        }
    }

    /// Resumes an endpoint's link, or starts a new link. A link cannot resume if a power cut has
    /// made the home forget requests that it had acknowledged, or replies that it had sent.
    pub(super) fn attach(
        &mut self,
        now: Duration,
        node: &NodeName,
        Resume {
            epoch,
            is_new,
            confirmed,
            taken,
            heard,
        }: Resume,
    ) {
        let goes_on = |link: &&mut Link| {
            link.epoch == epoch && confirmed <= link.applied && link.unheard.can_resume(heard)
        };
        if let Some(link) = self.links.get_mut(node).filter(goes_on) {
            link.detached_at = None;
            link.backlog = taken;
            return self.release_cupy_barrier();
        }
        self.forget(now, node);
        if is_new && *node != self.spec.home {
            let link = Link {
                epoch,
                applied: 0,
                backlog: taken,
                unheard: Outbox::default(),
                detached_at: None,
            };
            self.links.insert(node.clone(), link);
        }
    }

    pub(super) fn detach(&mut self, now: Duration, node: &NodeName) {
        if let Some(link) = self.links.get_mut(node) {
            link.detached_at = Some(now);
        }
    }

    /// Handles a start of the home's agent: every link is detached, and the home's own clients are
    /// gone.
    pub(super) fn restart(&mut self, now: Duration) {
        for link in self.links.values_mut() {
            link.detached_at = Some(now);
        }
        self.forget(now, &self.spec.home.clone());
        self.local.clear();
    }

    /// Applies an endpoint's requests, and skips those applied before. Returns whether the state
    /// changed.
    pub(super) fn take_batch(
        &mut self,
        now: Duration,
        node: &NodeName,
        (first, heard): (u64, u64),
        requests: &[(ClientNo, Request)],
    ) -> bool {
        let Some(link) = self
            .links
            .get_mut(node)
            .filter(|link| first <= link.applied)
        else {
            return false;
        };
        let has_heard = link.unheard.confirm(heard).len() > 0;
        let new_items = requests
            .get((link.applied - first) as usize..)
            .unwrap_or_default();
        for (client, request) in new_items {
            self.take(now, &ClientId(node.clone(), *client), request);
        }
        if let Some(link) = self.links.get_mut(node).filter(|_| !new_items.is_empty()) {
            link.applied += new_items.len() as u64;
            self.release_cupy_barrier();
        }
        has_heard || !new_items.is_empty()
    }

    /// Drops the endpoints that have been away for longer than the store's patience, and returns
    /// whether there were any.
    pub(super) fn drop_lost_endpoints(&mut self, now: Duration) -> bool {
        let is_lost = |link: &Link| {
            link.detached_at
                .is_some_and(|at| now - at > self.spec.patience)
        };
        let lost: Vec<_> = self
            .links
            .iter()
            .filter(|(_, link)| is_lost(link))
            .map(|(node, _)| node.clone())
            .collect();
        for node in &lost {
            self.forget(now, node);
        }
        !lost.is_empty()
    }

    /// Drops an endpoint's link and its clients.
    fn forget(&mut self, now: Duration, node: &NodeName) {
        let clients: Vec<_> = self
            .clients
            .keys()
            .filter(|id| id.0 == *node)
            .cloned()
            .collect();
        for client in &clients {
            self.cut_off(now, client);
        }
        self.links.remove(node);
    }
}
