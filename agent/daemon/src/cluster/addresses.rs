//! The address book: where each node can be dialled. It is kept on disk, in `peers.json`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{NodeName, NodeSummary};
use zwerm_proto::Failure;
use zwerm_proto::units::parse_address;

use super::dial_attempts::DialAttempts;
use super::observer::Observer;
use super::reachability::Reachability;
use crate::node::state::{StateDir, StateFile};

/// The most addresses that are kept for one node. The oldest is dropped.
pub const MAX_ADDRESSES: usize = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
struct PeersFile {
    /// Each node's addresses, newest first.
    peers: BTreeMap<NodeName, Vec<String>>,
}

/// How to reach each node: its addresses, whether it is behind NAT, and how dialling it has gone.
pub struct AddressBook {
    pub attempts: Arc<DialAttempts>,
    pub reachability: Reachability,
    known: Mutex<PeersFile>,
    file: Arc<StateFile>,
}

impl AddressBook {
    pub fn load(state_dir: &Arc<StateDir>, attempts: &Arc<DialAttempts>) -> Result<Self> {
        let loss = "the other nodes' addresses, which it learns again as it meets them";
        let file = StateFile::new(state_dir, "peers.json", loss);
        Ok(Self {
            attempts: attempts.clone(),
            reachability: Reachability::default(),
            known: Mutex::new(file.load()?),
            file,
        })
    }

    /// Adds an address if it is valid and new. The node is then dialled without backoff.
    pub fn add(&self, node: &NodeName, address: &str) {
        let Ok(address) = parse_address(address) else {
            return;
        };
        let mut known = self.known.lock();
        let addresses = known.peers.entry(node.clone()).or_default();
        if !addresses.contains(&address) {
            addresses.insert(0, address);
            addresses.truncate(MAX_ADDRESSES);
            self.file.save_soon();
            self.attempts.retry_now(node);
        }
    }

    /// Takes in the addresses and relays that a node has announced for itself.
    pub fn learn_from(&self, node: &NodeName, summary: &NodeSummary) {
        for address in summary.addresses.iter().take(MAX_ADDRESSES - 1) {
            self.add(node, address);
        }
        if self.reachability.set_relays(node, summary.relays.clone()) {
            self.attempts.retry_now(node);
        }
    }

    pub fn of(&self, node: &NodeName) -> Vec<String> {
        self.known
            .lock()
            .peers
            .get(node)
            .cloned()
            .unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.known.lock().peers.is_empty()
    }

    /// Blocks until the file is on disk.
    pub fn save(&self) -> Result<(), Failure> {
        self.file.save(|| self.known.lock().clone())
    }

    pub async fn keep_saved(self: Arc<Self>) {
        self.file.clone().keep_saved(move || self.save()).await;
    }
}

impl Observer for AddressBook {
    fn forget(&self, node: &NodeName) {
        self.known.lock().peers.remove(node);
        self.attempts.forget(node);
        self.reachability.forget(node);
        self.file.save_soon();
    }
}
