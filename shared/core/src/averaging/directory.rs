//! The directory: this agent's view of which members are attached where, and of which node is each
//! run's matchmaker.
//!
//! Start at [`Directory`]. Each agent fills it from the [`MemberList`]s that the others announce.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::lineage::StateClaim;
use super::{Cut, Cuts, Lineage, MemberRole, RunRecord, StoredCheckpoint};
use crate::cluster::{MemberId, MemberName, NodeId, NodeName, RunName};
use crate::tensor::Fingerprint;

/// What an agent announces about one of its members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberInfo {
    pub id: MemberId,
    pub name: MemberName,
    pub run: RunName,
    /// A hash of the member's schema: its tensors' layout and its codec.
    pub fingerprint: Fingerprint,
    /// The last round that the member committed, or 0.
    pub round: u64,
    /// The sequence number of the member's next step. Every step increments it, whatever its
    /// outcome, and the members of a group adopt the highest among them.
    pub sequence: u64,
    /// The member's last step ended without a result, so members still at that sequence number do
    /// not wait for it.
    pub skipped: bool,
    #[serde(default)]
    pub role: MemberRole,
    /// The size of the member's tensors, in bytes.
    #[serde(default)]
    pub bytes: u64,
    /// The member's trainer is stopped, and nobody waits for it.
    #[serde(default)]
    pub frozen: bool,
    /// The run's nodes that this member's node does not exchange with.
    #[serde(default)]
    pub cuts: Cuts,
    /// The state that the member holds, if it is a training member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
}

impl MemberInfo {
    /// Whether this is a training member that is catching up.
    pub fn follows(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.follows)
    }

    /// The training state that the member holds, unless it is catching up.
    pub(super) fn claim(&self) -> Option<StateClaim<'_>> {
        Some(StateClaim {
            id: &self.id,
            name: &self.name,
            role: self.role,
            lineage: self.lineage.as_ref().filter(|lineage| !lineage.follows)?,
        })
    }
}

/// All that an agent announces for matchmaking. The parts travel together, so that a member is
/// never seen to be gone before its run's record says so.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberList {
    pub infos: Vec<MemberInfo>,
    /// The serial of the last member that has attached to this agent. A member whose serial is no
    /// higher, and that is missing from `infos`, has left.
    pub issued: u64,
    /// The records of the training runs that this node has had a member in.
    pub records: Vec<RunRecord>,
    /// The newest checkpoint of each run that this node keeps.
    pub stored: Vec<StoredCheckpoint>,
}

/// The reason given for losing the members of an agent's earlier incarnation.
pub(super) const RESTARTED: &str = "its agent restarted";

/// What the directory knows of one node's latest incarnation.
struct NodeEntry {
    node: NodeId,
    /// Why the node is down, or `None` while it is not.
    down: Option<String>,
    /// The node's members, by run. No list is empty.
    infos: BTreeMap<RunName, Vec<MemberInfo>>,
    /// The rest of the node's announcement, once it has made one.
    rest: Option<MemberList>,
}

/// What has changed in the announcements of one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    /// Only rounds, sequence numbers and the like have changed, as happens in every round.
    Progress,
    /// The set of members has changed, or the nodes that they are cut from.
    Membership,
}

/// The members of all nodes, this one included, and those nodes' health.
#[derive(Default)]
pub(super) struct Directory {
    nodes: BTreeMap<NodeName, NodeEntry>,
    down: BTreeSet<NodeName>,
    /// A cache of each run's matchmaker.
    matchmakers: BTreeMap<RunName, Option<NodeId>>,
    /// The runs whose announcements have changed since the machine last looked.
    pub changes: BTreeMap<RunName, Change>,
    /// Counts the changes to nodes' health and incarnations, which concern every run.
    pub health_version: u64,
}

impl Directory {
    /// Marks a node as down for that reason, or as not down. Returns the members that are lost as a
    /// result.
    pub fn set_health(&mut self, node: &NodeId, down: Option<String>) -> Vec<MemberInfo> {
        let ends = |entry: &&NodeEntry| match entry.node == *node {
            true => down.is_some(),
            false => entry.node.incarnation < node.incarnation,
        };
        let live = self
            .nodes
            .get(&node.name)
            .filter(|entry| entry.down.is_none());
        let lost = live.filter(ends).into_iter();
        let lost = lost.flat_map(|entry| entry.infos.values().flatten());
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
        (self.nodes.get(node)).is_some_and(|entry| entry.infos.contains_key(run))
    }

    pub fn infos_of(&self, node: &NodeName) -> impl Iterator<Item = &MemberInfo> {
        let entry = self.nodes.get(node).into_iter();
        entry.flat_map(|entry| entry.infos.values().flatten())
    }

    /// Replaces all that is known of a node's members, and notes which runs have changed.
    pub fn set_member_list(&mut self, node: &NodeId, mut member_list: MemberList) {
        let Some(entry) = self.entry(node) else {
            return;
        };
        let infos = std::mem::take(&mut member_list.infos);
        let former = entry.rest.take().unwrap_or_default();
        let records = member_list
            .records
            .iter()
            .filter(|own| !former.records.contains(own));
        let stored = member_list
            .stored
            .iter()
            .filter(|own| !former.stored.contains(own));
        let dropped = former
            .stored
            .iter()
            .filter(|own| !member_list.stored.contains(own));
        let remembered = records.map(|record| &record.run);
        let remembered = remembered.chain(stored.chain(dropped).map(|stored| &stored.run));
        let remembered: Vec<_> = remembered
            .map(|run| (run.clone(), Change::Progress))
            .collect();
        entry.rest = Some(member_list);
        let mut after = BTreeMap::<_, Vec<_>>::new();
        for info in infos.into_iter().filter(|info| info.id.node == *node) {
            after.entry(info.run.clone()).or_default().push(info);
        }
        let before = std::mem::replace(&mut entry.infos, after);
        let runs: BTreeSet<_> = before.keys().chain(entry.infos.keys()).collect();
        let change = |run: &RunName| {
            let [old, new] = [&before, &entry.infos].map(|all| all.get(run));
            let [old, new] = [old, new].map(|infos| infos.map_or(&[][..], Vec::as_slice));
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

    /// Adds or replaces one member.
    pub fn set_info(&mut self, info: MemberInfo) {
        let run = info.run.clone();
        let Some(entry) = self.entry(&info.id.node) else {
            return;
        };
        let infos = entry.infos.entry(run.clone()).or_default();
        let serial = info.id.serial;
        let change = match infos.iter_mut().find(|held| held.id.serial == serial) {
            Some(held) => {
                let before = std::mem::replace(held, info);
                difference(&[before], std::slice::from_ref(held))
            }
            None => {
                infos.push(info);
                Some(Change::Membership)
            }
        };
        if let Some(change) = change {
            self.note(run, change);
        }
    }

    pub fn remove_info(&mut self, run: &RunName, member: &MemberId) {
        if let Some(entry) = self.entry(&member.node)
            && let Some(infos) = entry.infos.get_mut(run)
        {
            infos.retain(|held| held.id != *member);
            if infos.is_empty() {
                entry.infos.remove(run);
            }
            self.note(run.clone(), Change::Membership);
        }
    }

    /// The members of a run on nodes that are not down.
    pub fn live<'a>(&'a self, run: &'a RunName) -> impl Iterator<Item = &'a MemberInfo> + Clone {
        let nodes = self.nodes.values().filter(|entry| entry.down.is_none());
        nodes.filter_map(|entry| entry.infos.get(run)).flatten()
    }

    /// The members of a run, including those on nodes that are down.
    pub fn all<'a>(&'a self, run: &'a RunName) -> impl Iterator<Item = &'a MemberInfo> {
        let nodes = self.nodes.values();
        nodes.filter_map(|entry| entry.infos.get(run)).flatten()
    }

    /// The run records that other nodes have announced, including nodes that are down.
    pub fn records(&self) -> impl Iterator<Item = &RunRecord> + Clone {
        let member_lists = self.nodes.values().filter_map(|entry| entry.rest.as_ref());
        member_lists.flat_map(|member_list| &member_list.records)
    }

    /// The checkpoints on other nodes that are not down.
    pub fn stored(&self) -> impl Iterator<Item = (&NodeName, &StoredCheckpoint)> + Clone {
        let nodes = self.nodes.iter().filter(|(_, entry)| entry.down.is_none());
        nodes.flat_map(|(node, entry)| {
            let stored = entry
                .rest
                .iter()
                .flat_map(|member_list| &member_list.stored);
            stored.map(move |stored| (node, stored))
        })
    }

    /// Whether that member's node is not down, and has announced its member list since the member
    /// attached.
    pub fn has_announced_since(&self, member: &MemberId) -> bool {
        let entry = self.nodes.get(&member.node.name);
        entry
            .filter(|entry| entry.down.is_none())
            .is_some_and(|entry| {
                let version =
                    |member_list: &MemberList| (entry.node.incarnation, member_list.issued);
                entry.rest.as_ref().map(version) >= Some((member.node.incarnation, member.serial))
            })
    }

    /// Why that incarnation of a node is known to be lost, if it is. An unknown node is not lost.
    pub fn why_lost(&self, node: &NodeId) -> Option<&str> {
        let entry = self.nodes.get(&node.name)?;
        match entry.node.incarnation.cmp(&node.incarnation) {
            std::cmp::Ordering::Greater => Some(RESTARTED),
            std::cmp::Ordering::Equal => entry.down.as_deref(),
            std::cmp::Ordering::Less => None,
        }
    }

    /// The run's matchmaker: one of its own live nodes, chosen by rendezvous hashing. Agents that
    /// see the same members pick the same node with no election, and the same successor when it is
    /// lost.
    pub fn matchmaker(&mut self, run: &RunName) -> Option<NodeId> {
        if !self.matchmakers.contains_key(run) {
            self.matchmakers.insert(run.clone(), self.best_placed(run));
        }
        self.matchmakers[run].clone()
    }

    /// Whether some live members of a run could not make up a group of that size: they are cut
    /// from each other, or are all clients.
    pub fn has_incompatible_members(&self, run: &RunName, size: usize) -> bool {
        let number = |role| self.live(run).filter(|info| info.role == role).count();
        if number(MemberRole::Client) >= size && number(MemberRole::Auxiliary) == 0 {
            return true;
        }
        let is_live = |node| !self.down.contains(node) && self.takes_part(node, run);
        let dialled = self
            .live(run)
            .filter(|info| info.role != MemberRole::Client);
        dialled.flat_map(|info| info.cuts.keys()).any(is_live)
    }

    /// The nodes of a run that several others avoid, and that groups therefore leave out.
    pub fn avoided_nodes(&self, run: &RunName) -> Cuts {
        let mut first_to_avoid = BTreeMap::new();
        let mut avoided_nodes = Cuts::new();
        for info in self.live(run) {
            for (node, &cut) in info.cuts.iter().filter(|(_, cut)| **cut != Cut::Silent) {
                if *first_to_avoid.entry(node).or_insert(&info.id.node) != &info.id.node {
                    avoided_nodes.insert(node.clone(), cut);
                }
            }
        }
        avoided_nodes
    }

    /// Chooses the matchmaker. Nodes that accept connections come first, and then the nodes with
    /// the fewest cuts, so that two nodes that are cut from each other agree on a third. A hash
    /// breaks ties.
    fn best_placed(&self, run: &RunName) -> Option<NodeId> {
        let mut cuts = BTreeMap::<_, BTreeSet<_>>::new();
        for info in self.live(run) {
            let own = &info.id.node.name;
            for (one, other) in info.cuts.keys().flat_map(|node| [(own, node), (node, own)]) {
                cuts.entry(one).or_default().insert(other);
            }
        }
        let merit = |info: &&MemberInfo| {
            let node = &info.id.node.name;
            let cuts = cuts.get(node).map_or(0, BTreeSet::len);
            let score = xxh3_64(format!("{node} {run}").as_bytes());
            let place = (info.role != MemberRole::Client, Reverse(cuts));
            (place, score)
        };
        let best = self.live(run).max_by_key(merit)?;
        Some(best.id.node.clone())
    }

    /// Records that a run has changed.
    pub fn note(&mut self, run: RunName, change: Change) {
        // The matchmaker of a large run is slow to work out, and progress does not move it.
        if change == Change::Membership {
            self.matchmakers.remove(&run);
        }
        let noted = self.changes.entry(run).or_insert(change);
        *noted = change.max(*noted);
    }

    /// The entry of that incarnation, created if need be. Returns `None` if a later incarnation has
    /// replaced it.
    fn entry(&mut self, node: &NodeId) -> Option<&mut NodeEntry> {
        let fresh = || NodeEntry {
            node: node.clone(),
            down: None,
            infos: BTreeMap::new(),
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

/// How two lists of one node's members differ, if they do.
fn difference(before: &[MemberInfo], after: &[MemberInfo]) -> Option<Change> {
    let placed_alike = |(a, b): (&MemberInfo, &MemberInfo)| a.id == b.id && a.cuts == b.cuts;
    if before.len() != after.len() || !before.iter().zip(after).all(placed_alike) {
        return Some(Change::Membership);
    }
    (before != after).then_some(Change::Progress)
}
