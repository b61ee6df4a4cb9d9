//! A view of one sharing run in the cluster state: its graph, and who occupies each vertex.
//!
//! Start at [`RunGraph`], which [`ClusterState::run_graph`] builds.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterState, NodeInfo};
use crate::cluster::{Duration, MemberName, NodeState, RunName};
use crate::sharing::{
    Absence, EdgeStatus, Ending, Graph, MAX_VERTICES, MemberStatus, RunStatus, SpreadPoint,
    StoredGraph, Topology, Vertex, Wait,
};

/// A wait shorter than this is not shown.
const SHORT_WAIT: Duration = Duration::from_millis(500);

/// One member of a sharing run.
#[derive(Clone, Copy)]
pub struct GraphMember<'a> {
    pub node: &'a NodeInfo,
    /// The run's status on the member's node.
    pub run: &'a RunStatus,
    pub status: &'a MemberStatus,
}

impl<'a> GraphMember<'a> {
    pub fn is_lost(&self) -> bool {
        self.node.state == NodeState::Down
    }

    /// The member's vertex, if it mixes.
    pub fn active_vertex(&self) -> Option<Vertex> {
        let is_there = !self.is_lost() && self.status.absence.is_none();
        self.status
            .vertex
            .filter(|&at| is_there && at < MAX_VERTICES)
    }

    pub fn edge_to(&self, vertex: Vertex) -> Option<&'a EdgeStatus> {
        self.status.edges.iter().find(|edge| edge.vertex == vertex)
    }

    pub fn state(&self) -> &'static str {
        match (self.status.absence, &self.status.step) {
            _ if self.is_lost() => "lost",
            (Some(Absence::Frozen), _) => "frozen",
            _ if self.is_not_finite() => "not finite",
            _ if self.status.vertex.is_none() => "unplaced",
            (_, Some(_)) => "stepping",
            (_, None) => "computing",
        }
    }

    /// What the member waits for, if it has waited for more than a moment.
    pub fn wait(&self) -> Option<&'a Wait> {
        let step = self.status.step.as_ref().filter(|_| !self.is_lost())?;
        step.wait.as_ref().filter(|_| step.still_for >= SHORT_WAIT)
    }

    pub fn is_not_finite(&self) -> bool {
        let ending = self.status.last.as_ref().map(|last| &last.ending);
        matches!(ending, Some(Ending::NotFinite { .. }))
    }
}

/// One sharing run.
pub struct RunGraph<'a> {
    pub name: &'a RunName,
    /// The graph that an operator has set, or `None` if the run has the default graph.
    pub stored: Option<&'a StoredGraph>,
    /// The members, sorted by vertex, with unplaced members last. Members on nodes that are down
    /// are included.
    pub members: Vec<GraphMember<'a>>,
    pub spread: &'a [SpreadPoint],
    nodes_up: usize,
}

impl<'a> RunGraph<'a> {
    pub fn topology(&self) -> Cow<'a, Topology> {
        self.stored
            .map_or_else(Cow::default, |stored| Cow::Borrowed(&stored.topology))
    }

    pub fn live(&self) -> impl Iterator<Item = &GraphMember<'a>> {
        self.members.iter().filter(|member| !member.is_lost())
    }

    /// Whether the run's wait for its first members is over.
    pub fn has_begun(&self) -> bool {
        self.live().any(|member| member.run.started)
    }

    /// The latest round that any live member has completed.
    pub fn round(&self) -> u64 {
        self.live()
            .map(|member| member.status.round)
            .max()
            .unwrap_or(0)
    }

    /// The member that mixes at `vertex`, or else a lost or absent member that did.
    pub fn at(&self, vertex: Vertex) -> Option<&GraphMember<'a>> {
        let there = self
            .members
            .iter()
            .filter(|m| m.status.vertex == Some(vertex));
        there.max_by_key(|member| member.active_vertex().is_some())
    }

    /// The vertices of the members that mix.
    pub fn active_vertices(&self) -> BTreeSet<Vertex> {
        self.members
            .iter()
            .filter_map(GraphMember::active_vertex)
            .collect()
    }

    /// The run's graph now, including any vacant vertices.
    pub fn graph(&self) -> Graph {
        self.drawn(&self.topology())
    }

    /// The graph that `topology` gives for these members. Until the run has begun, a generated
    /// graph has the size that it was given. With no size and no members, it has a vertex for each
    /// node that is up.
    pub fn drawn(&self, topology: &Topology) -> Graph {
        let active_vertices = self.active_vertices();
        let size = topology.size().filter(|_| !self.has_begun());
        let size = size.or(active_vertices.is_empty().then_some(self.nodes_up as u32));
        let taken: Vec<_> = match size {
            Some(size) => (0..size.min(MAX_VERTICES)).collect(),
            None => active_vertices.into_iter().collect(),
        };
        topology.graph(&taken, self.round().max(1))
    }

    /// The part of `graph` on which members mix now, or all of it until the run has begun.
    pub fn working(&self, graph: &Graph) -> Graph {
        let active_vertices = self.active_vertices();
        let has_begun = self.has_begun();
        graph.among(|vertex| !has_begun || active_vertices.contains(&vertex))
    }

    /// The round from which the stored graph holds, once all the run's nodes have agreed on it.
    pub fn agreed_from(&self) -> Option<u64> {
        let version = self.stored.map_or(0, |stored| stored.version);
        let from =
            |member: &GraphMember| (member.run.version == version).then_some(member.run.from);
        self.live().map(from).min()?
    }

    /// By how many rounds a member is behind the leading member. Members announce at different
    /// times, so a member that has only just had a round counts as in step.
    pub fn lag(&self, member: &GraphMember) -> u64 {
        match member.status.round_ago {
            Some(ago) if ago < SHORT_WAIT * 2.0 && !member.is_lost() => 0,
            _ => self.round().saturating_sub(member.status.round),
        }
    }

    /// The members that keep others waiting, and do not wait themselves.
    pub fn awaited(&self) -> BTreeSet<&'a MemberName> {
        let waits = self.members.iter().filter_map(GraphMember::wait);
        let mut awaited: BTreeSet<_> = waits.flat_map(|wait| &wait.who).collect();
        for member in self.members.iter().filter(|m| m.status.step.is_some()) {
            awaited.remove(&member.status.name);
        }
        awaited
    }

    /// The bytes a second on each edge that carries any, in both directions together.
    pub fn rates(&self) -> BTreeMap<(Vertex, Vertex), u64> {
        let mut rates = BTreeMap::<_, u64>::new();
        for (member, at) in self
            .members
            .iter()
            .filter_map(|m| Some((m, m.active_vertex()?)))
        {
            let is_live = |edge: &&EdgeStatus| edge.rate > 0 && !edge.state.is_fault();
            for edge in member.status.edges.iter().filter(is_live) {
                let rate = rates
                    .entry((at.min(edge.vertex), at.max(edge.vertex)))
                    .or_default();
                *rate = rate.saturating_add(edge.rate);
            }
        }
        rates
    }
}

impl ClusterState {
    /// All sharing runs: first the runs with members, and then the runs that only have a stored
    /// graph.
    pub fn run_graphs(&self) -> Vec<RunGraph<'_>> {
        let statuses = self.nodes.iter().flat_map(|node| &node.sharing.runs);
        let attached: BTreeSet<_> = statuses.map(|status| &status.run).collect();
        let stored = self.graphs.iter().map(|stored| &stored.run);
        let names = attached
            .iter()
            .copied()
            .chain(stored.filter(|run| !attached.contains(run)));
        names.map(|name| self.run_graph(name)).collect()
    }

    pub fn run_graph<'a>(&'a self, name: &'a RunName) -> RunGraph<'a> {
        let mut members = Vec::new();
        for node in &self.nodes {
            for run in node.sharing.runs.iter().filter(|run| run.run == *name) {
                members.extend((run.members.iter()).map(|status| GraphMember {
                    node,
                    run,
                    status,
                }));
            }
        }
        members.sort_by_key(|member| member.status.vertex.unwrap_or(Vertex::MAX));
        RunGraph {
            name,
            stored: self.graphs.iter().find(|stored| stored.run == *name),
            members,
            spread: self.spreads.get(name).map_or(&[], |spread| &spread.points),
            nodes_up: self.up().count(),
        }
    }
}
