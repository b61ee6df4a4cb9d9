//! Anti-entropy: takes in the facts of other nodes, and reconciles with a peer so that both hold
//! the same.
//!
//! *Facts* are announcements and records. An *inventory* lists the versions of the facts that an
//! agent holds, so that a peer can tell which it lacks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use parking_lot::Mutex;
use zwerm_core::cluster::{AnnouncementTable, Duration, NodeName, NodeSummary};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, Call, Facts, Inventory, Reply, topic};

use super::addresses::AddressBook;
use super::announcements::Announcements;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::records::Records;
use super::summaries::Summaries;
use super::watchlist::Watchlist;
use crate::node::clock;

const RECONCILE_TIMEOUT: StdDuration = StdDuration::from_secs(10);
/// The longest wait for the first reconciliations. It is long enough for a dial to time out.
const INITIAL_SYNC_TIMEOUT: Duration = Duration::from_secs(6);

pub struct FactSync {
    pub(super) local: Arc<LocalNode>,
    pub(super) health: Arc<HealthMonitor>,
    pub(super) addresses: Arc<AddressBook>,
    pub(super) summaries: Arc<Summaries>,
    pub(super) watchlist: Arc<Watchlist>,
    pub(super) announcements: Arc<Announcements>,
    pub(super) records: Arc<Records>,
    /// The peers whose facts this agent has fetched since it started.
    pub(super) reconciled: Mutex<BTreeSet<NodeName>>,
}

impl FactSync {
    /// Merges facts from gossip or a call. Facts that are already known are ignored.
    pub fn learn(&self, facts: Facts) {
        self.records.merge(&facts.records);
        for announcement in facts.announcements {
            let author = &announcement.node;
            if *author == self.local.id.name || self.local.roster.is_forgotten(author) {
                continue;
            }
            let merge =
                |table: &mut AnnouncementTable<_>| table.merge(clock::now(), announcement.clone());
            if self.announcements.with_table(merge) {
                self.dispatch(&announcement);
            }
        }
    }

    /// Returns once a starting agent has the facts of every peer that it can reach. Until then, a
    /// run may look empty only because its members have not been heard of.
    pub async fn initial_sync(&self) {
        while clock::uptime() < INITIAL_SYNC_TIMEOUT && !self.has_synced_with_all() {
            clock::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Fetches what the peer has and this agent lacks, and then sends what the peer lacks.
    pub async fn reconcile(&self, peer: &NodeName) {
        let endpoint = &self.local.endpoint;
        let inventory = self.inventory();
        let reply = endpoint.call(peer, Call::Reconcile { inventory }, RECONCILE_TIMEOUT);
        let Ok(Reply::Facts {
            facts,
            inventory: Some(theirs),
        }) = reply.await
        else {
            return;
        };
        self.learn(facts);
        self.reconciled.lock().insert(peer.clone());
        self.local.roster.end_rebuilding();

        let facts = self.missing_from(&theirs);
        if !facts.is_empty() {
            endpoint
                .call(peer, Call::Tell { facts }, RECONCILE_TIMEOUT)
                .await
                .ok();
        }
    }

    pub fn answer_reconcile(&self, theirs: &Inventory) -> Reply {
        Reply::Facts {
            facts: self.missing_from(theirs),
            inventory: Some(self.inventory()),
        }
    }

    /// Whether every watched node has either been reconciled with, or been found unreachable.
    fn has_synced_with_all(&self) -> bool {
        self.watchlist.update();
        let is_newcomer = self.local.roster.is_newcomer();
        // A seed that was just reached has an address here, but is not in the roster yet.
        if is_newcomer && !self.addresses.is_empty() {
            return false;
        }
        let watched = self.watchlist.nodes();
        let unsynced = watched
            .difference(&self.reconciled.lock())
            .cloned()
            .collect();
        self.addresses
            .attempts
            .all_unreachable(unsynced, is_newcomer)
    }

    fn inventory(&self) -> Inventory {
        let records = self.local.roster.versions();
        let announcements = self.announcements.with_table(|table| {
            table
                .nodes()
                .map(|node| (node.clone(), table.versions_of(node)))
                .collect()
        });
        Inventory {
            announcements,
            records,
        }
    }

    /// The facts that this agent has, and a peer with that inventory lacks.
    fn missing_from(&self, theirs: &Inventory) -> Facts {
        let now = clock::now();
        let records = self.local.roster.newer_than(&theirs.records);
        let announcements = self.announcements.with_table(|table| {
            let newer = |node| table.missing_from(now, node, theirs.announcements.get(node));
            table.nodes().flat_map(newer).collect()
        });
        Facts {
            announcements,
            records,
            ..Facts::default()
        }
    }

    /// Passes a new announcement to the parts and services that act on it.
    fn dispatch(&self, announcement: &Announcement) {
        let author = announcement.author();
        if announcement.topic == topic::SUMMARY
            && let Ok(summary) = Cbor.decode::<NodeSummary>(&announcement.body)
        {
            self.summaries.record(&author, &summary);
            self.addresses.learn_from(&author.name, &summary);
            self.watchlist.take_report(&author.name, summary.unheard);
        }
        if !self.watchlist.contains(&author.name) {
            self.health.feed_detector(|detector| {
                detector.heard_of(clock::now(), &author, announcement.age)
            });
        }
        let observers = &self.local.observers;
        observers.each(|observer| observer.announced(announcement));
        observers.notify_subscribers();
    }
}
