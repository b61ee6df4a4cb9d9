//! Writes and merges the cluster's records, spreads them, and reacts when they change.
//!
//! A *record* is a signed key-value entry that every agent stores, such as a roster entry, a graph
//! or a drain. `Roster` holds the records. Services call `Records::write`.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use zwerm_core::cluster::{NodeName, RecordKey};
use zwerm_net::Peer;
use zwerm_proto::Failure;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::Signed;
use zwerm_proto::peer::Facts;

use super::announcements::Announcements;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::roster::{CLOSED, REVOKED, node_key};
use super::watchlist::Watchlist;

pub struct Records {
    local: Arc<LocalNode>,
    health: Arc<HealthMonitor>,
    watchlist: Arc<Watchlist>,
    announcements: Arc<Announcements>,
    /// Each node's key, as of the last change.
    keys: Mutex<BTreeMap<NodeName, String>>,
}

impl Records {
    pub fn new(
        local: &Arc<LocalNode>,
        health: &Arc<HealthMonitor>,
        watchlist: &Arc<Watchlist>,
        announcements: &Arc<Announcements>,
    ) -> Self {
        Self {
            local: local.clone(),
            health: health.clone(),
            watchlist: watchlist.clone(),
            announcements: announcements.clone(),
            keys: Mutex::new(local.roster.keys()),
        }
    }

    /// Signs a record, stores it, and sends it to every node that is up. With no value, it writes
    /// a tombstone. It blocks until the record is on disk. If that fails, nothing has changed.
    pub fn write(&self, key: RecordKey, value: Option<Vec<u8>>) -> Result<(), Failure> {
        let facts = self.gossip(self.local.roster.write_durably(key, value)?);
        let announcements = self.announcements.clone();
        tokio::spawn(async move { announcements.push(facts).await });
        self.after_change();
        Ok(())
    }

    /// Adds a key that has passed admission to the roster, if it is new.
    pub fn enrol(&self, peer: &Peer) {
        if let Some(record) = self.local.roster.enrol(peer) {
            self.gossip(record);
            self.after_change();
        }
    }

    /// Takes a node off the roster, which frees its name. It blocks, as `write` does.
    pub fn remove_node(&self, node: &NodeName) -> Result<(), Failure> {
        let tombstone = None;
        self.write(node_key(node), tombstone)
    }

    /// Revokes a key, and closes its invitation. `command` is the operator's, as it was signed.
    /// It blocks, as `write` does.
    pub fn revoke(&self, key: &str, command: &Signed) -> Result<(), Failure> {
        let holders = self.local.roster.holders();
        if let Some(holder) = holders.entries.iter().find(|entry| entry.key == key) {
            self.write(format!("{CLOSED}{}", holder.invitation), Some(Vec::new()))?;
        }
        self.write(format!("{REVOKED}{key}"), Some(Cbor.encode(command)))
    }

    /// Takes in signed records from a peer.
    pub fn merge(&self, records: &[ByteBuf]) {
        let mut has_news = false;
        for record in records {
            has_news |= self.local.roster.merge(record);
        }
        if has_news {
            self.after_change();
        }
    }

    /// Blocks until the records are on disk.
    pub fn save(&self) -> Result<(), Failure> {
        let versions = self.local.roster.versions();
        self.local.roster.save()?;
        self.local
            .observers
            .each(|observer| observer.records_saved(&versions));
        Ok(())
    }

    pub async fn keep_saved(self: Arc<Self>) {
        let file = self.local.roster.file.clone();
        file.keep_saved(move || self.save()).await;
    }

    fn gossip(&self, record: ByteBuf) -> Facts {
        let facts = Facts {
            records: vec![record],
            ..Facts::default()
        };
        self.local.endpoint.publish(&facts);
        facts
    }

    /// Acts on new records: it disconnects nodes that are no longer welcome, tells the observers,
    /// and has the file saved.
    fn after_change(&self) {
        let local = &self.local;
        for node in local.roster.unwelcome() {
            local.endpoint.disconnect(&node);
        }
        self.forget_replaced_nodes();
        self.watchlist.update();
        local.observers.each(|observer| observer.records_changed());
        local.roster.file.save_soon();
        local.observers.notify_subscribers();
    }

    /// Forgets each node whose key has left the roster. Keys are compared, since an agent that was
    /// away may never see the tombstone between two holders of one name.
    fn forget_replaced_nodes(&self) {
        let local = &self.local;
        let keys = local.roster.keys();
        let before = std::mem::replace(&mut *self.keys.lock(), keys.clone());
        for (node, key) in before {
            if keys.get(&node) != Some(&key) && node != local.id.name {
                self.health
                    .feed_detector(|detector| detector.gone(&node, "it was taken off the roster"));
                local.roster.release_name(&node);
                local.endpoint.disconnect(&node);
                local.observers.each(|observer| observer.forget(&node));
            }
        }
    }
}
