//! The cluster's cluster state as this agent has it: whole, or as what has changed since the last.

use std::collections::BTreeMap;

use zwerm_core::cluster::{Duration, Moment, NodeName, NodeState, Version};
use zwerm_core::diagnosis::{ClusterState, NodeInfo, NodePatch, Part, Patch};
use zwerm_proto::peer::topic;

use crate::agent::Agent;
use crate::clock;
use crate::cluster::Cluster;

const SOURCES: [(&str, Part); 11] = [
    (topic::SUMMARY, Part::Summary),
    (topic::AVERAGING, Part::Members),
    (topic::SHARING, Part::Members),
    (topic::JOBS, Part::Jobs),
    (topic::TRAINING, Part::Training),
    (topic::CHECKPOINTS, Part::Checkpoints),
    (topic::CURVES, Part::Curves),
    (topic::SERVING, Part::Serving),
    (topic::STORES, Part::Store),
    (topic::LOGBOOK, Part::Logbook),
    (topic::LINKS, Part::Links),
];
/// A console's idea of a node's silence may be off by this much.
const SLACK: Duration = Duration::from_millis(100);

type Versions = [Option<Version>; SOURCES.len()];

pub fn whole(agent: &Agent) -> ClusterState {
    Told::start(agent).1
}

/// What one console has been sent.
pub struct Told {
    at: Moment,
    rest: ClusterState,
    /// Of each cluster state, only the health is filled in.
    nodes: BTreeMap<NodeName, (NodeInfo, Versions)>,
}

impl Told {
    pub fn start(agent: &Agent) -> (Self, ClusterState) {
        let (cluster, rest) = (&agent.cluster, rest(agent));
        let names = cluster.roster.nodes().into_iter();
        let nodes: BTreeMap<_, _> = names.map(|n| (n.clone(), glance(cluster, n))).collect();
        let full = (nodes.values()).map(|(node, _)| fill(cluster, node.clone(), &Part::ALL));
        let cluster_state = ClusterState {
            nodes: full.collect(),
            unix_ms: wall_clock(),
            ..rest.clone()
        };
        let at = clock::now();
        (Self { at, rest, nodes }, cluster_state)
    }

    /// `None` if the roster has changed, which takes a whole cluster state.
    pub fn patch(&mut self, agent: &Agent) -> Option<Patch> {
        let (cluster, now) = (&agent.cluster, clock::now());
        if !cluster.roster.nodes().iter().eq(self.nodes.keys()) {
            return None;
        }
        let mut patch = Patch {
            elapsed: now - std::mem::replace(&mut self.at, now),
            unix_ms: wall_clock(),
            ..Patch::default()
        };
        for (name, (told, versions)) in &mut self.nodes {
            let (node, latest) = glance(cluster, name.clone());
            let is_new_life = node.incarnation != told.incarnation;
            let changed = (SOURCES.iter().zip(versions.iter().zip(&latest)))
                .filter(|(_, (before, now))| is_new_life || before != now);
            let mut parts: Vec<_> = changed.map(|((_, part), _)| *part).collect();
            parts.dedup();
            told.silent_for = told.silent_for.map(|span| span + patch.elapsed);
            if !parts.is_empty() || (node.state, &node.reason) != (told.state, &told.reason) {
                (*told, *versions) = (node.clone(), latest);
                let node = fill(cluster, node, &parts);
                patch.nodes.push(NodePatch { node, parts });
            } else if let Some(silence) = node.silent_for
                && Some(silence + SLACK) < told.silent_for
            {
                told.silent_for = Some(silence);
                patch.heard.insert(name.clone(), silence);
            }
        }
        let rest = rest(agent);
        if rest != self.rest {
            (patch.rest, self.rest) = (Some(rest.clone().into()), rest);
        }
        Some(patch)
    }
}

fn wall_clock() -> Option<i64> {
    Some(jiff::Timestamp::now().as_millisecond())
}

fn rest(agent: &Agent) -> ClusterState {
    let cluster = &agent.cluster;
    ClusterState {
        cluster: cluster.credential.identity().cluster.clone(),
        via: cluster.node.name.clone(),
        nodes: Vec::new(),
        graphs: agent.sharing.graphs.all(),
        spreads: agent.sharing.spreads(),
        stores: agent.stores.all(),
        drains: cluster.drains(),
        unix_ms: None,
    }
}

/// A node's health, and the versions of what it has said.
fn glance(cluster: &Cluster, name: NodeName) -> (NodeInfo, Versions) {
    let (health, versions) = (
        cluster.health(&name),
        cluster.versions(&name, SOURCES.map(|(topic, _)| topic)),
    );
    let (state, reason) = match &health {
        Some(health) => (health.state, health.reason.clone()),
        None => match cluster.absence(&name) {
            Some(reason) => (NodeState::Down, Some(reason)),
            None => (NodeState::Suspect, None),
        },
    };
    let mut node = NodeInfo::new(name, state);
    (node.silent_for, node.incarnation) = health.map(|h| (h.silent_for, h.incarnation)).unzip();
    (NodeInfo { reason, ..node }, versions)
}

fn fill(cluster: &Cluster, mut node: NodeInfo, parts: &[Part]) -> NodeInfo {
    let name = &node.name.clone();
    for part in parts {
        match part {
            Part::Summary => {
                (node.summary, node.summary_age) = cluster.read(name, topic::SUMMARY).unzip();
                node.throughput = cluster.throughput(name);
            }
            Part::Members => {
                (node.averaging, node.averaging_age) = cluster.said(name, topic::AVERAGING);
                (node.sharing, node.sharing_age) = cluster.said(name, topic::SHARING);
            }
            Part::Jobs => (node.jobs, _) = cluster.said(name, topic::JOBS),
            Part::Training => (node.training, _) = cluster.said(name, topic::TRAINING),
            Part::Checkpoints => (node.checkpoints, _) = cluster.said(name, topic::CHECKPOINTS),
            Part::Curves => (node.curves, node.curves_age) = cluster.said(name, topic::CURVES),
            Part::Serving => (node.serving, _) = cluster.said(name, topic::SERVING),
            Part::Store => (node.store, node.store_age) = cluster.said(name, topic::STORES),
            Part::Logbook => (node.logbook, _) = cluster.said(name, topic::LOGBOOK),
            Part::Links => (node.links, _) = cluster.said(name, topic::LINKS),
            Part::Unknown => {}
        }
    }
    node.with_sharing_listed()
}
