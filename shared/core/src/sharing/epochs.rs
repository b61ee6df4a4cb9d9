//! Reconfiguration: the nodes agree on the round from which a new graph, or a new set of members,
//! holds. Each such configuration is an *epoch*.
//!
//! A node that sees a change promises the first round that none of its members has begun, and holds
//! them back from it. When every node has promised, the epoch starts at the highest promised round.
//! There is no leader, and no trainer is asked.
//!
//! Start at [`Epochs::propose`] and [`Epochs::decide`]. A member asks [`Epochs::place`] which epoch
//! its next round is in.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3Default;

use super::announcement::{Occupant, Promise};
use super::{Graph, Topology, Vertex};
use crate::cluster::{Duration, MemberId, Moment, NodeName};

/// How long a node waits for all promises, before it decides by the promises that it has. Its edges
/// may then be out of step with the other nodes' for some rounds, in which both ends leave them
/// out.
const HOLD_LIMIT: Duration = Duration::from_secs(5);
/// The most promises, pending epochs and decided epochs that are kept. The oldest go first.
const MAX_KEPT: usize = 8;

/// A graph with its members, from one round on.
pub struct Epoch {
    /// A hash of the graph and its members, by which the nodes name this epoch.
    key: u64,
    /// The first round of the epoch.
    pub from: u64,
    /// The version of the stored graph, or 0 for the default graph.
    pub version: u64,
    pub topology: Arc<Topology>,
    pub occupants: BTreeMap<Vertex, Occupant>,
    /// A cache of one round's graph.
    drawn: Option<(u64, Graph)>,
}

impl Epoch {
    pub fn new(
        version: u64,
        topology: Arc<Topology>,
        occupants: &BTreeMap<Vertex, Occupant>,
    ) -> Self {
        let occupants = occupants.range(..topology.room());
        let occupants: BTreeMap<_, _> = occupants
            .map(|(at, occupant)| (*at, occupant.clone()))
            .collect();
        let mut hasher = Xxh3Default::new();
        hasher.update(format!("{version} {}", topology.digest()).as_bytes());
        for (vertex, occupant) in &occupants {
            hasher.update(format!(",{vertex} {}", occupant.id).as_bytes());
        }
        Self {
            key: hasher.digest(),
            from: 0,
            version,
            topology,
            occupants,
            drawn: None,
        }
    }

    /// The neighbours of `vertex` in `round`, each with its occupant if it has one.
    pub fn neighbours(&mut self, vertex: Vertex, round: u64) -> Vec<(Vertex, Option<Occupant>)> {
        let round = round * u64::from(self.topology.changes_each_round());
        self.drawn.take_if(|(of, _)| *of != round);
        let (_, graph) = self.drawn.get_or_insert_with(|| {
            let taken: Vec<_> = self.occupants.keys().copied().collect();
            (round, self.topology.graph(&taken, round))
        });
        let placed = |&vertex: &Vertex| (vertex, self.occupants.get(&vertex).cloned());
        graph.neighbours(vertex).iter().map(placed).collect()
    }

    fn has(&self, occupant: &Occupant) -> bool {
        self.occupants.get(&occupant.vertex) == Some(occupant)
    }

    fn nodes(&self) -> BTreeSet<&NodeName> {
        self.occupants
            .values()
            .map(|occupant| &occupant.id.node.name)
            .collect()
    }
}

/// One node's decided and pending epochs of a run.
#[derive(Default)]
pub struct Epochs {
    decided: VecDeque<Epoch>,
    /// The undecided epochs. The `from` of each is this node's promise.
    pending: VecDeque<Epoch>,
    /// Since when the members have been held back for a pending epoch.
    held_since: Moment,
    /// This node's latest promises, oldest first, for its announcement.
    pub promises: Vec<Promise>,
    /// The nodes that have not yet promised for the latest pending epoch.
    pub awaited: Vec<NodeName>,
}

impl Epochs {
    /// Promises for `epoch`, unless it is the latest already. `unbegun` is the first round that no
    /// member of this node has begun.
    pub fn propose(&mut self, now: Moment, mut epoch: Epoch, unbegun: u64) {
        let latest = self.pending.back().or(self.decided.back());
        if latest.is_some_and(|latest| latest.key == epoch.key) {
            return;
        }
        epoch.from = unbegun.max(latest.map_or(0, |latest| latest.from));
        self.promises.retain(|promise| promise.key != epoch.key);
        self.promises
            .drain(..self.promises.len().saturating_sub(MAX_KEPT - 1));
        self.promises.push(Promise {
            key: epoch.key,
            from: epoch.from,
        });
        if self.pending.is_empty() {
            self.held_since = now;
        }
        // Keep the first pending epoch, since its promise is what holds the members back.
        if self.pending.len() == MAX_KEPT {
            self.pending.remove(1);
        }
        self.pending.push_back(epoch);
    }

    /// Decides the pending epochs once all nodes have promised for the latest, and returns whether
    /// it did. `promises` looks up another node's promises.
    pub fn decide<'a>(
        &mut self,
        now: Moment,
        own: &NodeName,
        promises: impl Fn(&NodeName) -> &'a [Promise],
    ) -> bool {
        let Some(latest) = self.pending.back() else {
            return false;
        };
        let lags = |node: &&NodeName| {
            *node != own && promises(node).last().map(|last| last.key) != Some(latest.key)
        };
        self.awaited = latest.nodes().into_iter().filter(lags).cloned().collect();
        if !self.awaited.is_empty() && now - self.held_since < HOLD_LIMIT {
            return false;
        }
        self.awaited.clear();
        while let Some(mut epoch) = self.pending.pop_front() {
            let promised = |node: &NodeName| match node == own {
                true => Some(epoch.from),
                false => (promises(node)
                    .iter()
                    .find(|promise| promise.key == epoch.key))
                .map(|promise| promise.from),
            };
            let all: Vec<_> = epoch.nodes().into_iter().map(promised).collect();
            // A superseded epoch still counts if all had promised, since some node may have decided
            // it.
            if self.pending.is_empty() || all.iter().all(Option::is_some) {
                epoch.from = all.into_iter().flatten().max().unwrap_or(epoch.from);
                self.decided.retain(|earlier| earlier.from < epoch.from);
                self.decided.push_back(epoch);
            }
        }
        self.decided
            .drain(..self.decided.len().saturating_sub(MAX_KEPT));
        true
    }

    pub fn latest(&self) -> Option<&Epoch> {
        self.decided.back()
    }

    /// The round that a member has next, and its epoch, or `None` while it must wait. The round is
    /// `round`, unless the member has missed some. A member that is `alone`, having had no
    /// neighbour in its last round, moves to the latest epoch at once.
    pub fn place(
        &mut self,
        occupant: &Occupant,
        mut round: u64,
        alone: bool,
    ) -> Option<(u64, &mut Epoch)> {
        let placed = self
            .decided
            .iter()
            .rev()
            .take_while(|e| e.has(occupant))
            .count();
        let first = self.decided.len() - placed;
        let latest = self.decided.back().filter(|_| placed > 0)?;
        // Members in step lie fewer rounds apart than there are members.
        let spread = self
            .decided
            .iter()
            .map(|epoch| epoch.occupants.len())
            .max()?;
        if alone || latest.from.saturating_sub(round) > spread as u64 {
            round = round.max(latest.from);
        }
        round = round.max(self.decided[first].from);
        if self
            .pending
            .front()
            .is_some_and(|held| round >= held.from || alone)
        {
            return None;
        }
        let epoch = self.decided.iter_mut().rfind(|epoch| epoch.from <= round)?;
        Some((round, epoch))
    }

    /// As `place`, for a member that the latest epoch leaves out. It finishes the rounds of its own
    /// epoch.
    pub fn place_leaver(&mut self, occupant: &Occupant, round: u64) -> Option<(u64, &mut Epoch)> {
        let is_held = self.pending.front().is_some_and(|held| round >= held.from);
        let epoch = self.decided.iter_mut().rfind(|epoch| epoch.from <= round)?;
        (epoch.has(occupant) && !is_held).then_some((round, epoch))
    }

    /// Whether the member has a vertex in the latest epoch.
    pub fn has_member(&self, id: &MemberId) -> bool {
        (self.latest())
            .is_some_and(|epoch| epoch.occupants.values().any(|occupant| occupant.id == *id))
    }
}
