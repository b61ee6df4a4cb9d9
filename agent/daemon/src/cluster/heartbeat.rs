//! Heartbeats: who gets them, and sending them. Each one also repairs what gossip has missed of
//! the peer's own announcements.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rand::seq::IndexedRandom;
use zwerm_core::cluster::{Health, NodeName, NodeState, Span};
use zwerm_proto::peer::{Call, Facts, Reply, Versions};

use super::Cluster;
use crate::clock;

/// In a cluster too large for all to watch all, a node watches this many on each side of it in
/// the roster, beside those that it works with.
const RING_REACH: usize = 8;
/// Silence is judged this many times between two heartbeats, so that a verdict is not late.
const TICKS: u32 = 4;
const RECONCILE_EVERY: Span = Span::secs(10);
/// How long a console's first picture waits for the slowest node.
const POLL_LIMIT: Duration = Duration::from_millis(500);

impl Cluster {
    /// `None` for a node that has not been heard from since this agent started.
    pub fn health(&self, node: &NodeName) -> Option<Health> {
        if *node == self.node.name {
            let incarnation = self.node.incarnation;
            return Some(Health {
                state: NodeState::Up,
                incarnation,
                silent_for: Span::ZERO,
                reason: None,
            });
        }
        self.state.lock().detector.health(clock::now(), node)
    }

    /// Why a node that has not been heard from counts as down. It is `None` in the first moments.
    pub fn absence(&self, node: &NodeName) -> Option<String> {
        let long_enough = clock::uptime() > self.config.down_after;
        let trouble = self.state.lock().addresses.trouble(node);
        trouble.or_else(|| long_enough.then(|| format!("{} has not heard from it", self.node.name)))
    }

    /// Asks every connected node that is up for its announcements as of now.
    pub async fn poll_peers(&self) {
        self.refresh();
        join_all(
            self.responsive()
                .iter()
                .map(|node| self.beat(node, true, POLL_LIMIT)),
        )
        .await;
    }

    pub(super) fn responsive(&self) -> Vec<NodeName> {
        let up = |node: &NodeName| self.health(node).is_some_and(|h| h.state == NodeState::Up);
        self.roster.connected().into_iter().filter(up).collect()
    }

    pub(super) async fn keep_beating(self: Arc<Self>) {
        let mut reconciled = clock::now();
        loop {
            self.choose_watched();
            let watched = self.state.lock().watched.clone();
            for node in watched
                .into_iter()
                .filter(|node| self.roster.is_connected(node))
            {
                let cluster = self.clone();
                tokio::spawn(async move {
                    cluster
                        .beat(&node, false, cluster.config.down_after.into())
                        .await
                });
            }
            if clock::now() - reconciled >= RECONCILE_EVERY {
                reconciled = clock::now();
                self.state.lock().board.expire(reconciled);
                if let Some(node) = self.responsive().choose(&mut rand::rng()) {
                    tokio::spawn(self.clone().reconcile(node.clone()));
                }
            }
            for _ in 0..TICKS {
                self.judge(|detector| detector.tick(clock::now()));
                clock::sleep(self.config.heartbeat * (1.0 / f64::from(TICKS))).await;
            }
        }
    }

    pub(super) fn answer_heartbeat(&self, known: &Versions, refresh: bool) -> Reply {
        if refresh {
            self.refresh();
        }
        let announcements =
            self.state
                .lock()
                .board
                .news_of(clock::now(), &self.node.name, Some(known));
        Reply::Facts {
            facts: Facts {
                announcements,
                ..Facts::default()
            },
            inventory: None,
        }
    }

    pub(super) fn choose_watched(&self) {
        let nodes = self.roster.nodes();
        let own = nodes
            .iter()
            .position(|node| *node == self.node.name)
            .unwrap_or_default();
        let near = |index: usize| {
            let apart = index.abs_diff(own);
            apart.min(nodes.len() - apart) <= RING_REACH
        };
        let ring = nodes
            .iter()
            .enumerate()
            .filter(|(index, _)| near(*index))
            .map(|(_, n)| n.clone());
        let mut watched: BTreeSet<_> = ring
            .chain(self.services().flat_map(|s| s.colleagues()))
            .collect();
        watched.remove(&self.node.name);

        let interval = self.summary_interval();
        let mut state = self.state.lock();
        state
            .detector
            .watch(clock::now(), |node| watched.contains(node), interval);
        if state.watched != watched {
            state.watched = watched;
            self.redial.notify_one();
        }
    }

    async fn beat(&self, node: &NodeName, refresh: bool, limit: Duration) {
        let Some(id) = self.roster.connection(node).and_then(|peer| peer.node()) else {
            return;
        };
        let known = self.state.lock().board.versions_of(node);
        if let Ok(reply) = self
            .endpoint
            .call(node, Call::Heartbeat { known, refresh }, limit)
            .await
        {
            self.heard(&id);
            if let Reply::Facts { facts, .. } = reply {
                self.learn(facts);
            }
        }
    }
}
