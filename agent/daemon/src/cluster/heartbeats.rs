//! Sends heartbeats to the watched nodes, and answers theirs. Start at `Heartbeats::run`.
//!
//! A full heartbeat also fetches the peer's announcements that gossip has missed. In a large
//! cluster, nodes send a *pulse* instead, which carries only a digest of their announcements. A
//! full heartbeat follows if the digests differ.
//!
//! Now and then a node also *reconciles* with a random peer: the two compare all of their
//! announcements and records, and each gets what it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::{AnnouncementTable, DetectorConfig, Duration, Moment, NodeId, NodeName};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Call, Facts, Reply, Versions};

use super::announcements::Announcements;
use super::announcer::Announcer;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::observer::Observer;
use super::sync::FactSync;
use super::watchlist::{RING_REACH, Watchlist};
use crate::node::clock;

/// The detector checks for silence this many times between two heartbeats.
const TICKS_PER_HEARTBEAT: u32 = 4;
/// The least time between two reconciliations with a random peer.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(10);
/// How long [`Heartbeats::poll_peers`] waits for the slowest node.
const POLL_TIMEOUT: StdDuration = StdDuration::from_millis(500);

/// In a large cluster, reconciliations are this many of the summaries' intervals apart.
const SUMMARIES_PER_RECONCILE: f64 = 4.0;
/// A peer's pulse counts as in time for this many heartbeat intervals.
const PULSE_GRACE: f64 = 1.2;
/// A node that watches more peers than this sends pulses.
const MAX_PEERS_WITHOUT_PULSES: usize = RING_REACH;

/// What came of sending a pulse.
#[derive(PartialEq)]
enum PulseResult {
    /// This agent has all of the peer's announcements.
    UpToDate,
    Outdated,
    NoAnswer,
}

pub struct Heartbeats {
    local: Arc<LocalNode>,
    health: Arc<HealthMonitor>,
    watchlist: Arc<Watchlist>,
    announcements: Arc<Announcements>,
    sync: Arc<FactSync>,
    announcer: Arc<Announcer>,
    config: DetectorConfig,
    /// The peers whose last pulse showed that this agent lacks some of their announcements.
    outdated: Mutex<BTreeSet<NodeName>>,
    /// When each peer's last pulse arrived.
    last_pulses: Mutex<BTreeMap<NodeName, Moment>>,
}

impl Heartbeats {
    pub fn new(sync: &Arc<FactSync>, announcer: &Arc<Announcer>, config: DetectorConfig) -> Self {
        Self {
            local: sync.local.clone(),
            health: sync.health.clone(),
            watchlist: sync.watchlist.clone(),
            announcements: sync.announcements.clone(),
            sync: sync.clone(),
            announcer: announcer.clone(),
            config,
            outdated: Mutex::default(),
            last_pulses: Mutex::default(),
        }
    }

    /// Sends heartbeats, lets the failure detector check for silence, and now and then reconciles
    /// with a random peer.
    pub async fn run(self: Arc<Self>) {
        let mut last_reconciled = clock::now();
        loop {
            self.send_to_watched();
            let interval =
                RECONCILE_INTERVAL.max(self.local.summary_interval() * SUMMARIES_PER_RECONCILE);
            if clock::now() - last_reconciled >= interval {
                last_reconciled = clock::now();
                self.announcements
                    .with_table(|table| table.expire(last_reconciled));
                if let Some(peer) = self.health.responsive().choose(&mut rand::rng()).cloned() {
                    let sync = self.sync.clone();
                    tokio::spawn(async move { sync.reconcile(&peer).await });
                }
            }
            for _ in 0..TICKS_PER_HEARTBEAT {
                self.health
                    .feed_detector(|detector| detector.tick(clock::now()));
                clock::sleep(self.config.heartbeat * (1.0 / f64::from(TICKS_PER_HEARTBEAT))).await;
            }
        }
    }

    /// Has every responsive peer bring its announcements up to date, and fetches them.
    pub async fn poll_peers(&self) {
        self.announcer.refresh();
        let peers = self.health.responsive();
        let refresh = true;
        join_all(
            peers
                .iter()
                .map(|peer| self.heartbeat(peer, refresh, POLL_TIMEOUT)),
        )
        .await;
    }

    /// Answers with this node's announcements that are newer than `known`.
    pub fn answer(&self, known: &Versions, refresh: bool) -> Reply {
        if refresh {
            self.announcer.refresh();
        }
        let this_node = &self.local.id.name;
        let newer = |table: &mut AnnouncementTable<_>| {
            table.missing_from(clock::now(), this_node, Some(known))
        };
        let facts = Facts {
            announcements: self.announcements.with_table(newer),
            ..Facts::default()
        };
        Reply::Facts {
            facts,
            inventory: None,
        }
    }

    /// Answers a pulse with this node's digest. If the sender's digest differs from this agent's
    /// copy, the sender is marked as outdated, and gets a full heartbeat next.
    pub fn answer_pulse(&self, from: &NodeName, digest: u64) -> Reply {
        self.last_pulses.lock().insert(from.clone(), clock::now());
        if digest != self.digest(from) {
            self.outdated.lock().insert(from.clone());
        }
        let digest = self.digest(&self.local.id.name);
        Reply::Pulse { digest }
    }

    /// Sends one heartbeat or pulse to each watched peer that is connected.
    fn send_to_watched(self: &Arc<Self>) {
        self.watchlist.update();
        let watched = self.watchlist.nodes();
        let outdated = std::mem::take(&mut *self.outdated.lock());
        let uses_pulses = watched.len() > MAX_PEERS_WITHOUT_PULSES;
        for peer in watched {
            if !self.local.roster.is_connected(&peer) {
                continue;
            }
            let is_full = !uses_pulses || outdated.contains(&peer);
            if !is_full && self.is_pulsed_by(&peer) {
                continue;
            }
            let heartbeats = self.clone();
            tokio::spawn(async move {
                let timeout = heartbeats.config.down_after.into();
                if is_full || heartbeats.pulse(&peer, timeout).await == PulseResult::Outdated {
                    let refresh = false;
                    heartbeats.heartbeat(&peer, refresh, timeout).await;
                }
            });
        }
    }

    /// Whether this node can skip its pulse, because the peer sends pulses to it.
    ///
    /// One call shows both ends that the other is alive. So only one node of each pair sends, for
    /// as long as its pulses arrive in time.
    fn is_pulsed_by(&self, peer: &NodeName) -> bool {
        let this_node = &self.local.id.name;
        let parity = |name: &NodeName| xxh3_64(name.as_str().as_bytes()) % 2;
        // Both ends reach the same choice. By order alone, the first name would send to everyone.
        // The parities reverse about half of the pairs, which spreads the sending evenly.
        let is_peers_turn = (peer < this_node) == (parity(peer) == parity(this_node));
        let is_recent = |at: &Moment| clock::now() - *at < self.config.heartbeat * PULSE_GRACE;
        is_peers_turn && self.last_pulses.lock().get(peer).is_some_and(is_recent)
    }

    /// A hash of the versions of that node's announcements, as this agent has them.
    fn digest(&self, node: &NodeName) -> u64 {
        xxh3_64(
            &Cbor.encode(
                &self
                    .announcements
                    .with_table(|table| table.versions_of(node)),
            ),
        )
    }

    /// Exchanges digests with the peer.
    async fn pulse(&self, peer: &NodeName, timeout: StdDuration) -> PulseResult {
        let Some(id) = self.connected_id(peer) else {
            return PulseResult::NoAnswer;
        };
        let digest = self.digest(&self.local.id.name);
        let reply = self
            .local
            .endpoint
            .call(peer, Call::Pulse { digest }, timeout);
        let Ok(reply) = reply.await else {
            return PulseResult::NoAnswer;
        };
        self.health.heard(&id);
        let digest = self.digest(peer);
        if reply == (Reply::Pulse { digest }) {
            PulseResult::UpToDate
        } else {
            PulseResult::Outdated
        }
    }

    fn connected_id(&self, peer: &NodeName) -> Option<NodeId> {
        self.local.roster.connection(peer)?.node()
    }

    /// Sends a full heartbeat, and takes in the announcements in its answer. With `refresh`, the
    /// peer first brings them up to date.
    async fn heartbeat(&self, peer: &NodeName, refresh: bool, timeout: StdDuration) {
        let Some(id) = self.connected_id(peer) else {
            return;
        };
        let known = self
            .announcements
            .with_table(|table| table.versions_of(peer));
        let call = Call::Heartbeat { known, refresh };
        if let Ok(reply) = self.local.endpoint.call(peer, call, timeout).await {
            self.health.heard(&id);
            if let Reply::Facts { facts, .. } = reply {
                self.sync.learn(facts);
            }
        }
    }
}

impl Observer for Heartbeats {
    fn forget(&self, node: &NodeName) {
        self.last_pulses.lock().remove(node);
    }
}
