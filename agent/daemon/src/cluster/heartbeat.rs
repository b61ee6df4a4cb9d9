//! Heartbeats: who gets them, and sending them. Each one also repairs what gossip has missed of
//! the peer's own announcements.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use rand::seq::IndexedRandom;
use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::{Duration, Moment, NodeName, Silence};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Call, Facts, Reply, Versions};

use super::Cluster;
use crate::clock;

/// In a cluster too large for all to watch all, a node watches this many on each side of it in
/// the roster, beside those that it works with.
const RING_REACH: usize = 8;
/// Silence is judged this many times between two heartbeats, so that a verdict is not late.
const TICKS: u32 = 4;
const RECONCILE_EVERY: Duration = Duration::from_secs(10);
/// How long a console's first cluster state waits for the slowest node.
const POLL_LIMIT: StdDuration = StdDuration::from_millis(500);

impl Cluster {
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

    pub(super) async fn keep_beating(self: Arc<Self>) {
        let mut reconciled = clock::now();
        loop {
            self.choose_watched();
            let (watched, behind) = {
                let state = &mut *self.state.lock();
                (state.watched.clone(), std::mem::take(&mut state.behind))
            };
            let is_large = watched.len() > RING_REACH;
            for node in watched
                .into_iter()
                .filter(|node| self.roster.is_connected(node))
            {
                let (cluster, is_full) = (self.clone(), !is_large || behind.contains(&node));
                if is_full || !self.is_its_turn(&node) {
                    tokio::spawn(async move {
                        let limit = cluster.config.down_after.into();
                        if is_full || cluster.pulse(&node, limit).await == Some(false) {
                            cluster.beat(&node, false, limit).await
                        }
                    });
                }
            }
            if clock::now() - reconciled >= RECONCILE_EVERY.max(self.summary_interval() * 4.0) {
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

    pub(super) fn answer_pulse(&self, from: &NodeName, digest: u64) -> Reply {
        self.state.lock().pulsed.insert(from.clone(), clock::now());
        if digest != self.digest(from) {
            self.state.lock().behind.insert(from.clone());
        }
        let digest = self.digest(&self.node.name);
        Reply::Pulse { digest }
    }

    /// A node has said whom it cannot reach. One that this agent does not watch is counted down when
    /// half of its watchers have, which is much sooner than its own silence would show.
    pub(super) fn take_reports(&self, from: &NodeName, unheard: Vec<NodeName>) {
        let lost: Vec<_> = {
            let state = &mut *self.state.lock();
            let before = state.unheard.remove(from).unwrap_or_default();
            let reports = |node| {
                state
                    .unheard
                    .values()
                    .filter(|all| all.contains(node))
                    .count()
            };
            let new = unheard.iter().filter(|node| !before.contains(node));
            let decided = new.filter(|node| reports(node) + 1 == RING_REACH);
            let lost = decided
                .filter(|node| !state.watched.contains(node))
                .cloned()
                .collect();
            state
                .unheard
                .extend((!unheard.is_empty()).then(|| (from.clone(), unheard)));
            lost
        };
        for node in lost {
            self.judge(|detector| detector.gone(&node, Silence::Unexplained.reason()));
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

        let interval = self.summary_interval();
        let mut state = self.state.lock();
        // A relay that has failed must be left before its circuits' ends give each other up.
        let relays = watched
            .iter()
            .flat_map(|node| state.routing.relays_of(node));
        let relays: Vec<_> = relays
            .filter(|relay| nodes.contains(relay))
            .cloned()
            .collect();
        watched.extend(relays);
        watched.remove(&self.node.name);
        state
            .detector
            .watch(clock::now(), |node| watched.contains(node), interval);
        if state.watched != watched {
            state.watched = watched;
            self.redial.notify_one();
        }
    }

    /// One call tells both ends that the other lives, so one of a pair leaves it to the other for
    /// as long as that calls in time.
    fn is_its_turn(&self, node: &NodeName) -> bool {
        let parity = |name: &NodeName| xxh3_64(name.as_str().as_bytes()) % 2;
        let is_recent = |at: &Moment| clock::now() - *at < self.config.heartbeat * 1.2;
        let own = &self.node.name;
        (node < own) == (parity(node) == parity(own))
            && self.state.lock().pulsed.get(node).is_some_and(is_recent)
    }

    fn digest(&self, node: &NodeName) -> u64 {
        xxh3_64(&Cbor.encode(&self.state.lock().board.versions_of(node)))
    }

    /// Says whether this agent has all of the node's announcements, if it answers.
    async fn pulse(&self, node: &NodeName, limit: StdDuration) -> Option<bool> {
        let (id, digest) = (
            self.roster.connection(node)?.node()?,
            self.digest(&self.node.name),
        );
        let reply = self
            .endpoint
            .call(node, Call::Pulse { digest }, limit)
            .await
            .ok()?;
        self.heard(&id);
        Some(
            reply
                == Reply::Pulse {
                    digest: self.digest(node),
                },
        )
    }

    async fn beat(&self, node: &NodeName, refresh: bool, limit: StdDuration) {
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
