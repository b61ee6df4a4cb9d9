//! Works out who is in a run and on which vertex. All nodes reach the same result from the same
//! announcements.
//!
//! A node is in the run while any node of the run reaches it. So a cut between two nodes costs the
//! edges between them, and does not give them different graphs.
//!
//! Start at [`Membership::of`], which reads the announcements in a [`Directory`].

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::announcement::{MemberInfo, Occupant, RunInfo, TrainerToken};
use super::{Absence, EdgeState, Vertex};
use crate::cluster::{HealthChange, Incarnation, MemberId, NodeId, NodeName, NodeState, RunName};
use crate::tensor::Fingerprint;

/// The other nodes' announcements, and their health.
#[derive(Default)]
pub struct Directory {
    /// Each node's incarnation, and what that has announced for each run.
    sites: BTreeMap<NodeName, (Incarnation, BTreeMap<RunName, RunInfo>)>,
    health: BTreeMap<NodeName, (Incarnation, NodeState)>,
}

impl Directory {
    /// Replaces a node's announcements, and returns the runs for which they have changed.
    pub fn set_infos(&mut self, node: &NodeId, infos: Vec<RunInfo>) -> BTreeSet<RunName> {
        let own = |info: &RunInfo| {
            info.members
                .iter()
                .all(|info| info.occupant.id.node == *node)
        };
        let new = infos.into_iter().filter(own);
        let new: BTreeMap<_, _> = new.map(|info| (info.run.clone(), info)).collect();
        let site = self.sites.entry(node.name.clone()).or_default();
        if site.0 > node.incarnation {
            return BTreeSet::new();
        }
        let (_, old) = std::mem::replace(site, (node.incarnation, new));
        let runs = old.keys().chain(site.1.keys());
        runs.filter(|run| old.get(run) != site.1.get(run))
            .cloned()
            .collect()
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.sites.remove(node);
        self.health.remove(node);
    }

    pub fn set_health(&mut self, change: &HealthChange) {
        let health = (change.node.incarnation, change.state);
        self.health.insert(change.node.name.clone(), health);
    }

    /// A node's announcement for a run, unless the node has restarted since.
    pub fn info(&self, node: &NodeName, run: &RunName) -> Option<&RunInfo> {
        let (incarnation, runs) = self.sites.get(node)?;
        let is_outlived = self
            .health
            .get(node)
            .is_some_and(|(now, _)| now > incarnation);
        runs.get(run).filter(|_| !is_outlived)
    }

    pub fn nodes(&self, run: &RunName) -> impl Iterator<Item = &NodeName> {
        self.sites
            .keys()
            .filter(|node| self.info(node, run).is_some())
    }

    /// Whether the agent that the member was attached to says that it no longer is.
    pub fn has_left(&self, run: &RunName, id: &MemberId) -> bool {
        self.sites
            .get(&id.node.name)
            .is_some_and(|(incarnation, runs)| {
                let mut infos = runs.get(run).into_iter().flat_map(|info| &info.members);
                *incarnation == id.node.incarnation && infos.all(|info| info.occupant.id != *id)
            })
    }

    /// A node's health, or `None` if its current incarnation has not been judged yet.
    fn state(&self, node: &NodeName) -> Option<NodeState> {
        let (incarnation, state) = self.health.get(node)?;
        (*incarnation >= self.sites.get(node)?.0).then_some(*state)
    }

    /// The run's other nodes that are not down.
    pub fn reaches(&self, run: &RunName) -> Vec<NodeName> {
        let is_live = |node: &&NodeName| self.state(node).is_some_and(|s| s != NodeState::Down);
        self.nodes(run).filter(is_live).cloned().collect()
    }
}

/// The members of one run, as this node sees them.
#[derive(Default)]
pub struct Membership {
    /// Every announced member, with whether this node counts its node as down.
    infos: BTreeMap<MemberId, (MemberInfo, bool)>,
    /// The id under which each trainer is attached.
    tokens: BTreeMap<TrainerToken, MemberId>,
    /// The nodes that are in the run: this node, and the nodes that it reaches directly or through
    /// others.
    nodes: BTreeSet<NodeName>,
    /// The members that mix, whether or not the graph has their vertices.
    pub occupants: BTreeMap<Vertex, Occupant>,
    /// The run's schema. A member with another schema does not mix.
    pub schema: Option<Fingerprint>,
    /// The epochs in which the run is known to have begun: the key of the latest promise of each
    /// node that has started it.
    pub started: BTreeSet<u64>,
}

impl Membership {
    /// Works out the membership from this node's announcement `own` and from the others'.
    pub fn of(node: &NodeName, own: &RunInfo, directory: &Directory) -> Self {
        let info_of = |of: &NodeName| match of == node {
            true => Some(own),
            false => directory.info(of, &own.run),
        };
        let mut membership = Self::default();
        for node in directory.nodes(&own.run).chain([node]) {
            let is_down = directory.state(node) == Some(NodeState::Down);
            for info in info_of(node).iter().flat_map(|info| &info.members) {
                let Occupant { id, token, .. } = &info.occupant;
                membership.tokens.insert(*token, id.clone());
                membership.infos.insert(id.clone(), (info.clone(), is_down));
            }
        }
        let mut unvisited = vec![node];
        while let Some(node) = unvisited.pop() {
            if let Some(info) = info_of(node)
                && membership.nodes.insert(node.clone())
            {
                let latest = info.promises.last().filter(|_| info.started);
                membership.started.extend(latest.map(|promise| promise.key));
                unvisited.extend(
                    info.reaches
                        .iter()
                        .filter(|n| !membership.nodes.contains(n)),
                );
            }
        }
        membership.schema = membership.leading_schema();
        let mut fitting: Vec<_> = membership.present().collect();
        fitting.retain(|info| Some(info.schema) == membership.schema);
        fitting.sort_by_key(|info| (info.ranked, info.claim, Reverse(&info.occupant.id)));
        let occupant = |info: &MemberInfo| (info.occupant.vertex, info.occupant.clone());
        membership.occupants = fitting.into_iter().map(occupant).collect();
        membership
    }

    /// The schema with the most members that have had a round. Ties go to the schema with the most
    /// members in all, and then to the first member's.
    fn leading_schema(&self) -> Option<Fingerprint> {
        let mut votes = BTreeMap::new();
        for (place, info) in self.within().enumerate() {
            let (with_rounds, members, _) =
                votes.entry(info.schema).or_insert((0, 0, Reverse(place)));
            *with_rounds += usize::from(info.has_had_round);
            *members += 1;
        }
        let leading = votes.into_iter().max_by_key(|(_, vote)| *vote);
        leading.map(|(schema, _)| schema)
    }

    /// The members on the nodes that are in the run.
    pub fn within(&self) -> impl Iterator<Item = &MemberInfo> {
        let infos = self.infos.values().map(|(info, _)| info);
        infos.filter(|info| self.nodes.contains(&info.occupant.id.node.name))
    }

    /// The members of the run that are not frozen, and whose tensors are finite.
    pub fn present(&self) -> impl Iterator<Item = &MemberInfo> {
        self.within().filter(|info| info.absence.is_none())
    }

    /// The lowest vertex that no present member claims.
    pub fn free_vertex(&self) -> Vertex {
        let claimed: BTreeSet<_> = self.present().map(|info| info.occupant.vertex).collect();
        (0..).find(|vertex| !claimed.contains(vertex)).unwrap_or(0)
    }

    /// A claim to `vertex` that beats all known claims.
    pub fn next_claim(&self, vertex: Vertex) -> u64 {
        let infos = self.infos.values().map(|(info, _)| info);
        let claims = infos.filter(|info| info.occupant.vertex == vertex);
        claims
            .map(|info| info.claim.saturating_add(1))
            .max()
            .unwrap_or(0)
    }

    /// Finds a member. The error says why this node cannot exchange with it now.
    pub fn presence(&self, id: &MemberId) -> Result<&Occupant, EdgeState> {
        match self.infos.get(id) {
            None => Err(EdgeState::Left),
            Some((_, true)) => Err(EdgeState::Lost),
            Some((info, false)) => match info.absence {
                None => Ok(&info.occupant),
                Some(Absence::NotFinite) => Err(EdgeState::NotFinite),
                Some(Absence::Frozen) => Err(EdgeState::Frozen),
            },
        }
    }

    /// A member that would occupy `vertex` if it were not lost, frozen or not finite.
    pub fn absentee(&self, vertex: Vertex) -> Option<&Occupant> {
        let mut occupants = self.infos.values().map(|(info, _)| &info.occupant);
        occupants.find(|occupant| occupant.vertex == vertex && self.presence(&occupant.id).is_err())
    }

    /// Finds a trainer's member, if it is present.
    pub fn find(&self, token: TrainerToken) -> Option<&Occupant> {
        self.presence(self.tokens.get(&token)?).ok()
    }

    /// Whether any node announces a member of that trainer, present or not.
    pub fn knows(&self, token: TrainerToken) -> bool {
        self.tokens.contains_key(&token)
    }
}
