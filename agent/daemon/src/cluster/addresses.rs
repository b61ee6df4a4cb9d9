//! Where the other nodes are, and how dialling them has gone.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, Moment, NodeName};
use zwerm_proto::handshake::Refusal;
use zwerm_proto::units::parse_address;

use crate::clock;
use crate::state::StateFile;

pub const PEERS: &str = "peers.json";
/// For each node, the newest are kept.
pub const MAX_ADDRESSES: usize = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(3);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PeersFile {
    peers: BTreeMap<NodeName, Vec<String>>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// An address from the invitation, until it is known who is there.
    Seed(String),
    Node(NodeName),
    /// Through its relays.
    Relayed(NodeName),
}

#[derive(Default)]
pub struct Tries {
    failures: u32,
    pub not_before: Moment,
    pub under_way: bool,
    /// Why the last one failed.
    pub cause: Option<String>,
    pub refusal: Option<Refusal>,
}

impl Tries {
    pub fn fail(&mut self) {
        let pause = FIRST_PAUSE * f64::from(1 << self.failures.min(8));
        self.not_before = clock::now() + pause.min(LONGEST_PAUSE);
        (self.failures, self.under_way) = (self.failures.saturating_add(1), false);
    }
}

pub struct AddressBook {
    known: PeersFile,
    pub seeds: Vec<String>,
    /// One of the seeds is this agent itself.
    pub is_seed: bool,
    pub tries: BTreeMap<Target, Tries>,
}

impl AddressBook {
    pub fn load(file: &StateFile, seeds: &[String]) -> Result<Self> {
        let known = file.load()?;
        Ok(Self {
            known,
            seeds: seeds.to_vec(),
            is_seed: false,
            tries: BTreeMap::new(),
        })
    }

    pub fn to_file(&self) -> PeersFile {
        self.known.clone()
    }

    /// Says whether the address is new.
    pub fn add(&mut self, node: &NodeName, address: &str) -> bool {
        let Ok(address) = parse_address(address) else {
            return false;
        };
        let addresses = self.known.peers.entry(node.clone()).or_default();
        let new = !addresses.contains(&address);
        if new {
            addresses.insert(0, address);
            addresses.truncate(MAX_ADDRESSES);
            self.hurry(node);
        }
        new
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.known.peers.remove(node);
        self.tries.remove(&Target::Node(node.clone()));
        self.tries.remove(&Target::Relayed(node.clone()));
    }

    pub fn of(&self, node: &NodeName) -> Vec<String> {
        self.known.peers.get(node).cloned().unwrap_or_default()
    }

    /// Lets the node be dialled without the pause that its last failure earned.
    pub fn hurry(&mut self, node: &NodeName) {
        for target in [Target::Node(node.clone()), Target::Relayed(node.clone())] {
            if let Some(tries) = self.tries.get_mut(&target) {
                (tries.failures, tries.not_before) = (0, Moment::START);
            }
        }
    }

    pub fn reached(&mut self, target: &Target) {
        // The pause lets the new connection be noticed before the node is found absent again.
        let tries = Tries {
            not_before: clock::now() + FIRST_PAUSE,
            ..Tries::default()
        };
        self.tries.insert(target.clone(), tries);
        (self.seeds).retain(|seed| Target::Seed(seed.clone()) != *target);
    }

    /// Why the node could not be dialled, if that was tried.
    pub fn trouble(&self, node: &NodeName) -> Option<String> {
        self.tries.get(&Target::Node(node.clone()))?.cause.clone()
    }

    /// Whether nothing more is to be hoped for from these nodes, nor from a newcomer's seeds.
    pub fn has_tried_in_vain<'a>(
        &self,
        nodes: impl Iterator<Item = &'a NodeName>,
        newcomer: bool,
    ) -> bool {
        let failed = |target| {
            self.tries
                .get(&target)
                .is_some_and(|t| t.cause.is_some() && t.refusal.is_none())
        };
        let mut seeds = self
            .seeds
            .iter()
            .filter(|_| newcomer)
            .cloned()
            .map(Target::Seed);
        // A seed that was just reached has yet to show up in the roster.
        let arriving = newcomer && !self.known.peers.is_empty();
        !arriving && seeds.all(failed) && nodes.cloned().map(Target::Node).all(failed)
    }

    /// Whether every address that this agent was given leads to another cluster.
    pub fn is_lost(&self) -> bool {
        let refused = |seed: &String| {
            self.tries
                .get(&Target::Seed(seed.clone()))
                .is_some_and(|t| t.refusal.is_some())
        };
        !self.is_seed && self.seeds.iter().all(refused)
    }
}
