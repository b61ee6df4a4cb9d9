//! Which members are attached where, as far as this agent knows, and who makes each run's groups.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::cluster::{MemberId, MemberName, NodeId, NodeName, RunName};
use crate::tensor::Fingerprint;

/// What an agent announces about one of its members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberCard {
    pub id: MemberId,
    pub name: MemberName,
    pub run: RunName,
    pub fingerprint: Fingerprint,
    /// The last round that it committed, or 0.
    pub round: u64,
    /// The turn that its next step takes. Every step uses one up, whatever its outcome, and
    /// groupmates take the highest among them.
    pub turn: u64,
    /// Its last step ended without a result. Those still on that turn do not wait for it.
    pub passed: bool,
}

struct Entry {
    node: NodeId,
    /// Why it is down.
    down: Option<String>,
    cards: Vec<MemberCard>,
}

#[derive(Default)]
pub(super) struct Directory {
    nodes: BTreeMap<NodeName, Entry>,
}

impl Directory {
    pub fn set_health(&mut self, node: &NodeId, down: Option<String>) {
        if let Some(entry) = self.entry(node) {
            entry.down = down;
        }
    }

    pub fn set_cards(&mut self, node: &NodeId, mut cards: Vec<MemberCard>) {
        cards.retain(|card| card.id.node == *node);
        if let Some(entry) = self.entry(node) {
            entry.cards = cards;
        }
    }

    /// Adds or replaces one card.
    pub fn set_card(&mut self, card: MemberCard) {
        if let Some(entry) = self.entry(&card.id.node) {
            entry.cards.retain(|held| held.id != card.id);
            entry.cards.push(card);
        }
    }

    pub fn remove_card(&mut self, member: &MemberId) {
        if let Some(entry) = self.entry(&member.node) {
            entry.cards.retain(|held| held.id != *member);
        }
    }

    /// The members of a run on nodes that are not down.
    pub fn live<'a>(&'a self, run: &'a RunName) -> impl Iterator<Item = &'a MemberCard> {
        let nodes = self.nodes.values().filter(|entry| entry.down.is_none());
        nodes
            .flat_map(|entry| &entry.cards)
            .filter(move |card| card.run == *run)
    }

    /// Why that life of a node is known to be over. A node never heard of is not lost.
    pub fn loss(&self, node: &NodeId) -> Option<&str> {
        let entry = self.nodes.get(&node.name)?;
        match entry.node.incarnation.cmp(&node.incarnation) {
            std::cmp::Ordering::Greater => Some("its agent restarted"),
            std::cmp::Ordering::Equal => entry.down.as_deref(),
            std::cmp::Ordering::Less => None,
        }
    }

    /// One of the run's own live nodes, by rendezvous hashing: agents that see the same members
    /// pick the same one without a word, and the next in line when it is lost.
    pub fn matchmaker(&self, run: &RunName) -> Option<NodeId> {
        let score = |node: &&NodeId| xxh3_64(format!("{} {run}", node.name).as_bytes());
        self.live(run)
            .map(|card| &card.id.node)
            .max_by_key(score)
            .cloned()
    }

    /// `None` for a life of the node that a later one has replaced.
    fn entry(&mut self, node: &NodeId) -> Option<&mut Entry> {
        let fresh = || Entry {
            node: node.clone(),
            down: None,
            cards: Vec::new(),
        };
        let entry = self.nodes.entry(node.name.clone()).or_insert_with(fresh);
        if entry.node.incarnation < node.incarnation {
            *entry = fresh();
        }
        (entry.node == *node).then_some(entry)
    }
}
