//! Being reached as a node that cannot be dialled: holding a reservation at some of the nodes that
//! have failed to, and announcing which.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, Level, NodeName};

use super::Cluster;
use crate::clock;

/// How many relays a node takes, so that it is not cut off by the loss of one.
pub const RELAYS: usize = 2;
const PAUSE: Duration = Duration::from_millis(500);

pub struct Reservations {
    /// The nodes that have failed to dial this one. While one is connected, a task holds a
    /// reservation there, or awaits its turn.
    offers: BTreeMap<NodeName, Option<AbortOnDropHandle<()>>>,
    turns: Arc<Semaphore>,
}

impl Default for Reservations {
    fn default() -> Self {
        Self {
            offers: BTreeMap::new(),
            turns: Arc::new(Semaphore::new(RELAYS)),
        }
    }
}

impl Reservations {
    pub fn has_offer(&self, node: &NodeName) -> bool {
        self.offers.contains_key(node)
    }

    pub fn disconnected(&mut self, node: &NodeName) {
        self.offers.get_mut(node).map(Option::take);
    }
}

impl Cluster {
    pub(super) fn take_offer(self: &Arc<Self>, relay: &NodeName) {
        let is_news = {
            let state = &mut *self.state.lock();
            let Reservations { offers, turns } = &mut state.reservations;
            offers
                .entry(relay.clone())
                .or_default()
                .get_or_insert_with(|| {
                    let keeping = self.clone().keep_reservation(relay.clone(), turns.clone());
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

    /// That node can dial this one after all.
    pub(super) fn drop_offer(&self, relay: &NodeName) {
        let state = &mut *self.state.lock();
        let offers = &mut state.reservations.offers;
        if offers.remove(relay).is_some() && offers.values().all(Option::is_none) {
            offers.clear();
            state.summary.relays = None;
            self.mark_stale();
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
        self.0.state.lock().summary.relays.as_mut().map(change);
        self.0.mark_stale();
    }
}

impl Drop for Announced<'_> {
    fn drop(&mut self) {
        self.change(|relays| relays.retain(|relay| relay != self.1));
    }
}
