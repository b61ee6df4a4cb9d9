//! Builds the [`ClusterState`] from the announcements: whole, or as a patch to what was last sent.
//!
//! `current` returns the state once. A watching console has a `SentState`, which makes its patches.

use std::collections::BTreeMap;

use zwerm_core::cluster::{Duration, Moment, NodeName, NodeState, Version};
use zwerm_core::diagnosis::{ClusterState, NodeInfo, NodePatch, Part, Patch};
use zwerm_proto::peer::topic;

use super::Api;
use crate::cluster::Cluster;
use crate::node::clock;

/// The part of a node's state that each topic fills.
const TOPICS: [(&str, Part); 13] = [
    (topic::SUMMARY, Part::Summary),
    (topic::AVERAGING, Part::Members),
    (topic::SHARING, Part::Members),
    (topic::JOBS, Part::Jobs),
    (topic::TRAINING, Part::Training),
    (topic::CHECKPOINTS, Part::Checkpoints),
    (topic::CURVES, Part::Curves),
    (topic::SERVING, Part::Serving),
    (topic::STORES, Part::Store),
    (topic::MEMBER_LOG, Part::MemberLog),
    (topic::LINKS, Part::Links),
    (topic::TASKS, Part::Tasks),
    (topic::TRAINERS, Part::Trainers),
];
/// A console's figure for a node's silence may be too high by this much before it is corrected.
const SILENCE_TOLERANCE: Duration = Duration::from_millis(100);

pub fn current(api: &Api) -> ClusterState {
    let (_, state) = SentState::start(api);
    state
}

/// What one console has been sent, so that the next update can hold only the changes.
pub struct SentState {
    sent_at: Moment,
    /// The state without its nodes.
    cluster_wide: ClusterState,
    nodes: BTreeMap<NodeName, NodeOutline>,
}

/// Enough of a node to tell what has changed, without decoding its announcements.
struct NodeOutline {
    /// Only the health is filled in.
    info: NodeInfo,
    versions: [Option<Version>; TOPICS.len()],
}

impl SentState {
    /// Starts tracking for a new console. Returns the whole state too, which the caller must send.
    pub fn start(api: &Api) -> (Self, ClusterState) {
        let cluster = &api.cluster;
        let cluster_wide = cluster_wide(api);
        let names = cluster.roster.nodes().into_iter();
        let nodes: BTreeMap<_, _> = names
            .map(|name| (name.clone(), outline(cluster, name)))
            .collect();
        let whole = ClusterState {
            nodes: nodes
                .values()
                .map(|node| fill(cluster, node.info.clone(), &Part::ALL))
                .collect(),
            unix_ms: wall_clock(),
            ..cluster_wide.clone()
        };
        let sent_at = clock::now();
        (
            Self {
                sent_at,
                cluster_wide,
                nodes,
            },
            whole,
        )
    }

    /// Returns what has changed since the last call. `None` means that the roster has changed, and
    /// the console needs the whole state again.
    pub fn patch(&mut self, api: &Api) -> Option<Patch> {
        let cluster = &api.cluster;
        if !cluster.roster.nodes().iter().eq(self.nodes.keys()) {
            return None;
        }
        let now = clock::now();
        let mut patch = Patch {
            elapsed: now - self.sent_at,
            unix_ms: wall_clock(),
            ..Patch::default()
        };
        self.sent_at = now;

        for (name, sent) in &mut self.nodes {
            // The console ages its copy in the same way.
            sent.info.silent_for = sent.info.silent_for.map(|silence| silence + patch.elapsed);
            let latest = outline(cluster, name.clone());
            let parts = latest.parts_changed_since(sent);
            let has_new_health =
                (latest.info.state, &latest.info.reason) != (sent.info.state, &sent.info.reason);
            if !parts.is_empty() || has_new_health {
                let node = fill(cluster, latest.info.clone(), &parts);
                patch.nodes.push(NodePatch { node, parts });
                *sent = latest;
            } else if let Some(silence) = latest.info.silent_for
                && Some(silence + SILENCE_TOLERANCE) < sent.info.silent_for
            {
                sent.info.silent_for = Some(silence);
                patch.heard.insert(name.clone(), silence);
            }
        }

        let cluster_wide = cluster_wide(api);
        if cluster_wide != self.cluster_wide {
            patch.rest = Some(cluster_wide.clone().into());
            self.cluster_wide = cluster_wide;
        }
        Some(patch)
    }
}

impl NodeOutline {
    fn parts_changed_since(&self, earlier: &Self) -> Vec<Part> {
        let has_restarted = self.info.incarnation != earlier.info.incarnation;
        let mut parts = Vec::new();
        for (index, (_, part)) in TOPICS.into_iter().enumerate() {
            if has_restarted || self.versions[index] != earlier.versions[index] {
                parts.push(part);
            }
        }
        parts.dedup();
        parts
    }
}

fn wall_clock() -> Option<i64> {
    Some(jiff::Timestamp::now().as_millisecond())
}

/// The part of the state that belongs to no single node.
fn cluster_wide(api: &Api) -> ClusterState {
    let cluster = &api.cluster;
    let mut state = ClusterState {
        cluster: cluster.credential.identity().cluster.clone(),
        via: cluster.node.name.clone(),
        nodes: Vec::new(),
        graphs: Vec::new(),
        spreads: BTreeMap::new(),
        stores: Vec::new(),
        drains: cluster.drains.all(),
        unix_ms: None,
    };
    api.services.status(&mut state);
    state
}

/// A node's health, and the versions of its announcements.
fn outline(cluster: &Cluster, name: NodeName) -> NodeOutline {
    let versions = cluster
        .announcements
        .versions(&name, TOPICS.map(|(topic, _)| topic));
    let info = match cluster.health.of(&name) {
        Some(health) => NodeInfo {
            reason: health.reason,
            silent_for: Some(health.silent_for),
            incarnation: Some(health.incarnation),
            ..NodeInfo::new(name, health.state)
        },
        None => match cluster.health.absence(&name) {
            None => NodeInfo::new(name, NodeState::Suspect),
            reason => NodeInfo {
                reason,
                ..NodeInfo::new(name, NodeState::Down)
            },
        },
    };
    NodeOutline { info, versions }
}

/// Fills in `parts` of the node's state from its announcements.
fn fill(cluster: &Cluster, mut node: NodeInfo, parts: &[Part]) -> NodeInfo {
    let name = &node.name.clone();
    let announcements = &cluster.announcements;
    for part in parts {
        match part {
            Part::Summary => {
                (node.summary, node.summary_age) = announcements.read(name, topic::SUMMARY).unzip();
                node.throughput = cluster.summaries.throughput(name);
            }
            Part::Members => {
                (node.averaging, node.averaging_age) =
                    announcements.read_or_default(name, topic::AVERAGING);
                (node.sharing, node.sharing_age) =
                    announcements.read_or_default(name, topic::SHARING);
            }
            Part::Jobs => (node.jobs, _) = announcements.read_or_default(name, topic::JOBS),
            Part::Training => {
                (node.training, _) = announcements.read_or_default(name, topic::TRAINING)
            }
            Part::Checkpoints => {
                (node.checkpoints, _) = announcements.read_or_default(name, topic::CHECKPOINTS)
            }
            Part::Curves => {
                (node.curves, node.curves_age) = announcements.read_or_default(name, topic::CURVES)
            }
            Part::Serving => {
                (node.serving, _) = announcements.read_or_default(name, topic::SERVING)
            }
            Part::Store => {
                (node.store, node.store_age) = announcements.read_or_default(name, topic::STORES)
            }
            Part::MemberLog => {
                (node.member_log, _) = announcements.read_or_default(name, topic::MEMBER_LOG)
            }
            Part::Tasks => (node.tasks, _) = announcements.read_or_default(name, topic::TASKS),
            Part::Trainers => {
                (node.trainers, _) = announcements.read_or_default(name, topic::TRAINERS)
            }
            Part::Links => (node.links, _) = announcements.read_or_default(name, topic::LINKS),
        }
    }
    node.with_sharing_listed()
}
