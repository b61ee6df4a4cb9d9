//! Which members are attached where, as far as this agent knows, and who makes each run's groups.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::lineage::Claim;
use super::{Cut, Cuts, Lineage, MemberRole, RunRecord, Stored};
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
    #[serde(default)]
    pub role: MemberRole,
    /// The size of its tensors.
    #[serde(default)]
    pub bytes: u64,
    /// Its trainer is stopped, and nobody waits for it.
    #[serde(default)]
    pub frozen: bool,
    #[serde(default)]
    pub cuts: Cuts,
    /// Of a training member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
}

impl MemberCard {
    pub fn follows(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.follows)
    }

    pub(super) fn claim(&self) -> Option<Claim<'_>> {
        Some(Claim {
            id: &self.id,
            name: &self.name,
            role: self.role,
            lineage: self.lineage.as_ref().filter(|lineage| !lineage.follows)?,
        })
    }
}

/// All that an agent announces for matchmaking. The parts come together, so that a member is never
/// seen to be gone before what it left behind is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roll {
    pub cards: Vec<MemberCard>,
    /// The serial of the last member that has attached.
    pub issued: u64,
    pub records: Vec<RunRecord>,
    pub stored: Vec<Stored>,
}

pub(super) const RESTARTED: &str = "its agent restarted";

struct Entry {
    node: NodeId,
    /// Why it is down.
    down: Option<String>,
    /// No list is empty.
    cards: BTreeMap<RunName, Vec<MemberCard>>,
    /// The rest of its roll, once it has announced one.
    rest: Option<Roll>,
}

/// What has changed in the cards of one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    /// Only rounds, turns and the like, as happens in every round.
    Progress,
    /// Who the members are, or whom they are cut from.
    Membership,
}

#[derive(Default)]
pub(super) struct Directory {
    nodes: BTreeMap<NodeName, Entry>,
    down: BTreeSet<NodeName>,
    /// Those worked out since the last change.
    matchmakers: BTreeMap<RunName, Option<NodeId>>,
    /// The runs whose cards have changed since the machine last looked.
    pub changes: BTreeMap<RunName, Change>,
    /// Counts the changes to nodes' health and lives, which concern every run.
    pub health_version: u64,
}

impl Directory {
    /// Returns the members that are lost by this.
    pub fn set_health(&mut self, node: &NodeId, down: Option<String>) -> Vec<MemberCard> {
        let ends = |entry: &&Entry| match entry.node == *node {
            true => down.is_some(),
            false => entry.node.incarnation < node.incarnation,
        };
        let live = self
            .nodes
            .get(&node.name)
            .filter(|entry| entry.down.is_none());
        let lost = live.filter(ends).into_iter();
        let lost = lost.flat_map(|entry| entry.cards.values().flatten());
        let lost = lost.cloned().collect();
        let is_down = down.is_some();
        self.health_version += 1;
        self.matchmakers.clear();
        if let Some(entry) = self.entry(node) {
            entry.down = down;
            match is_down {
                true => self.down.insert(node.name.clone()),
                false => self.down.remove(&node.name),
            };
        }
        lost
    }

    pub fn down(&self) -> impl Iterator<Item = &NodeName> {
        self.down.iter()
    }

    /// Whether a node had a member of that run when it was last heard of.
    pub fn takes_part(&self, node: &NodeName, run: &RunName) -> bool {
        (self.nodes.get(node)).is_some_and(|entry| entry.cards.contains_key(run))
    }

    pub fn cards_of(&self, node: &NodeName) -> impl Iterator<Item = &MemberCard> {
        let entry = self.nodes.get(node).into_iter();
        entry.flat_map(|entry| entry.cards.values().flatten())
    }

    pub fn set_roll(&mut self, node: &NodeId, mut roll: Roll) {
        let Some(entry) = self.entry(node) else {
            return;
        };
        let cards = std::mem::take(&mut roll.cards);
        let former = entry.rest.take().unwrap_or_default();
        let records = roll
            .records
            .iter()
            .filter(|own| !former.records.contains(own));
        let stored = roll
            .stored
            .iter()
            .filter(|own| !former.stored.contains(own));
        let dropped = former
            .stored
            .iter()
            .filter(|own| !roll.stored.contains(own));
        let remembered = records.map(|record| &record.run);
        let remembered = remembered.chain(stored.chain(dropped).map(|stored| &stored.run));
        let remembered: Vec<_> = remembered
            .map(|run| (run.clone(), Change::Progress))
            .collect();
        entry.rest = Some(roll);
        let mut after = BTreeMap::<_, Vec<_>>::new();
        for card in cards.into_iter().filter(|card| card.id.node == *node) {
            after.entry(card.run.clone()).or_default().push(card);
        }
        let before = std::mem::replace(&mut entry.cards, after);
        let runs: BTreeSet<_> = before.keys().chain(entry.cards.keys()).collect();
        let change = |run: &RunName| {
            let [old, new] = [&before, &entry.cards].map(|all| all.get(run));
            let [old, new] = [old, new].map(|cards| cards.map_or(&[][..], Vec::as_slice));
            Some((run.clone(), difference(old, new)?))
        };
        let changes: Vec<_> = runs.into_iter().filter_map(change).collect();
        for (run, change) in changes.into_iter().chain(remembered) {
            self.note(run, change);
        }
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.nodes.remove(node);
        self.down.remove(node);
        self.matchmakers.clear();
        self.health_version += 1;
    }

    /// Adds or replaces one card.
    pub fn set_card(&mut self, card: MemberCard) {
        let run = card.run.clone();
        let Some(entry) = self.entry(&card.id.node) else {
            return;
        };
        let cards = entry.cards.entry(run.clone()).or_default();
        let serial = card.id.serial;
        let change = match cards.iter_mut().find(|held| held.id.serial == serial) {
            Some(held) => {
                let before = std::mem::replace(held, card);
                difference(&[before], std::slice::from_ref(held))
            }
            None => {
                cards.push(card);
                Some(Change::Membership)
            }
        };
        if let Some(change) = change {
            self.note(run, change);
        }
    }

    pub fn remove_card(&mut self, run: &RunName, member: &MemberId) {
        if let Some(entry) = self.entry(&member.node)
            && let Some(cards) = entry.cards.get_mut(run)
        {
            cards.retain(|held| held.id != *member);
            if cards.is_empty() {
                entry.cards.remove(run);
            }
            self.note(run.clone(), Change::Membership);
        }
    }

    /// The members of a run on nodes that are not down.
    pub fn live<'a>(&'a self, run: &'a RunName) -> impl Iterator<Item = &'a MemberCard> + Clone {
        let nodes = self.nodes.values().filter(|entry| entry.down.is_none());
        nodes.filter_map(|entry| entry.cards.get(run)).flatten()
    }

    /// Those on nodes that are down too.
    pub fn all<'a>(&'a self, run: &'a RunName) -> impl Iterator<Item = &'a MemberCard> {
        let nodes = self.nodes.values();
        nodes.filter_map(|entry| entry.cards.get(run)).flatten()
    }

    /// What other nodes remember, those that are down included.
    pub fn records(&self) -> impl Iterator<Item = &RunRecord> + Clone {
        let rolls = self.nodes.values().filter_map(|entry| entry.rest.as_ref());
        rolls.flat_map(|roll| &roll.records)
    }

    /// What other nodes that are not down keep.
    pub fn stored(&self) -> impl Iterator<Item = (&NodeName, &Stored)> + Clone {
        let nodes = self.nodes.iter().filter(|(_, entry)| entry.down.is_none());
        nodes.flat_map(|(node, entry)| {
            let stored = entry.rest.iter().flat_map(|roll| &roll.stored);
            stored.map(move |stored| (node, stored))
        })
    }

    /// Whether that member's node is not down, and has announced its roll since the member attached.
    pub fn has_news_since(&self, member: &MemberId) -> bool {
        let entry = self.nodes.get(&member.node.name);
        entry
            .filter(|entry| entry.down.is_none())
            .is_some_and(|entry| {
                let said = |roll: &Roll| (entry.node.incarnation, roll.issued);
                entry.rest.as_ref().map(said) >= Some((member.node.incarnation, member.serial))
            })
    }

    /// Why that life of a node is known to be over. A node never heard of is not lost.
    pub fn loss(&self, node: &NodeId) -> Option<&str> {
        let entry = self.nodes.get(&node.name)?;
        match entry.node.incarnation.cmp(&node.incarnation) {
            std::cmp::Ordering::Greater => Some(RESTARTED),
            std::cmp::Ordering::Equal => entry.down.as_deref(),
            std::cmp::Ordering::Less => None,
        }
    }

    /// One of the run's own live nodes, by rendezvous hashing: agents that see the same members
    /// pick the same one without a word, and the next in line when it is lost.
    pub fn matchmaker(&mut self, run: &RunName) -> Option<NodeId> {
        if !self.matchmakers.contains_key(run) {
            self.matchmakers.insert(run.clone(), self.best_placed(run));
        }
        self.matchmakers[run].clone()
    }

    /// Whether some live members of a run could not make up a group of that size: they are cut
    /// from each other, or are all clients.
    pub fn has_misfits(&self, run: &RunName, size: usize) -> bool {
        let number = |role| self.live(run).filter(|card| card.role == role).count();
        if number(MemberRole::Client) >= size && number(MemberRole::Auxiliary) == 0 {
            return true;
        }
        let is_live = |node| !self.down.contains(node) && self.takes_part(node, run);
        let dialled = self
            .live(run)
            .filter(|card| card.role != MemberRole::Client);
        dialled.flat_map(|card| card.cuts.keys()).any(is_live)
    }

    /// The nodes of a run that several others avoid, and that groups therefore leave out.
    pub fn outcasts(&self, run: &RunName) -> Cuts {
        let mut first_to_avoid = BTreeMap::new();
        let mut outcasts = Cuts::new();
        for card in self.live(run) {
            for (node, &cut) in card.cuts.iter().filter(|(_, cut)| **cut != Cut::Silent) {
                if *first_to_avoid.entry(node).or_insert(&card.id.node) != &card.id.node {
                    outcasts.insert(node.clone(), cut);
                }
            }
        }
        outcasts
    }

    /// Among those that accept connections, the nodes with the fewest cuts come first. So two
    /// nodes that are cut from each other agree on a third.
    fn best_placed(&self, run: &RunName) -> Option<NodeId> {
        let mut cuts = BTreeMap::<_, BTreeSet<_>>::new();
        for card in self.live(run) {
            let own = &card.id.node.name;
            for (one, other) in card.cuts.keys().flat_map(|node| [(own, node), (node, own)]) {
                cuts.entry(one).or_default().insert(other);
            }
        }
        let merit = |card: &&MemberCard| {
            let node = &card.id.node.name;
            let cuts = cuts.get(node).map_or(0, BTreeSet::len);
            let score = xxh3_64(format!("{node} {run}").as_bytes());
            let place = (card.role != MemberRole::Client, Reverse(cuts));
            (place, score)
        };
        let best = self.live(run).max_by_key(merit)?;
        Some(best.id.node.clone())
    }

    pub fn note(&mut self, run: RunName, change: Change) {
        // The matchmaker of a large run is slow to work out, and progress does not move it.
        if change == Change::Membership {
            self.matchmakers.remove(&run);
        }
        let noted = self.changes.entry(run).or_insert(change);
        *noted = change.max(*noted);
    }

    /// `None` for a life of the node that a later one has replaced.
    fn entry(&mut self, node: &NodeId) -> Option<&mut Entry> {
        let fresh = || Entry {
            node: node.clone(),
            down: None,
            cards: BTreeMap::new(),
            rest: None,
        };
        let entry = self.nodes.entry(node.name.clone()).or_insert_with(fresh);
        if entry.node.incarnation < node.incarnation {
            *entry = fresh();
            self.down.remove(&node.name);
            self.health_version += 1;
            self.matchmakers.clear();
        }
        (entry.node == *node).then_some(entry)
    }
}

fn difference(before: &[MemberCard], after: &[MemberCard]) -> Option<Change> {
    let placed_alike = |(a, b): (&MemberCard, &MemberCard)| a.id == b.id && a.cuts == b.cuts;
    if before.len() != after.len() || !before.iter().zip(after).all(placed_alike) {
        return Some(Change::Membership);
    }
    (before != after).then_some(Change::Progress)
}
