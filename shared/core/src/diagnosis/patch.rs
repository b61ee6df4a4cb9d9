//! The difference between two cluster states. A console that has the first is sent only the patch.
//!
//! Start at [`Patch`], and [`ClusterState::apply`] for its effect.

use std::collections::BTreeMap;
use std::mem::take;

use serde::{Deserialize, Serialize};

use super::{ClusterState, NodeInfo};
use crate::cluster::{Duration, NodeName};

/// The fields of a node's cluster state that change together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Summary,
    /// Averaging and sharing.
    Members,
    Jobs,
    Training,
    Checkpoints,
    Curves,
    Serving,
    Store,
    #[serde(rename = "logbook")]
    MemberLog,
    Links,
    Tasks,
    Trainers,
}

impl Part {
    pub const ALL: [Self; 12] = [
        Self::Summary,
        Self::Members,
        Self::Jobs,
        Self::Training,
        Self::Checkpoints,
        Self::Curves,
        Self::Serving,
        Self::Store,
        Self::MemberLog,
        Self::Links,
        Self::Tasks,
        Self::Trainers,
    ];
}

/// The changes to one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodePatch {
    /// The new values. Only the health and the fields of `parts` count.
    pub node: NodeInfo,
    pub parts: Vec<Part>,
}

/// The changes from one cluster state to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Patch {
    /// Whatever the patch does not mention has grown this much older.
    pub elapsed: Duration,
    pub unix_ms: Option<i64>,
    pub nodes: Vec<NodePatch>,
    /// The new `silent_for` of nodes that have been heard from, and have no other change.
    pub heard: BTreeMap<NodeName, Duration>,
    /// A cluster state with no nodes, if anything else has changed.
    pub rest: Option<Box<ClusterState>>,
}

impl ClusterState {
    /// Brings this cluster state up to date with the patch that follows it.
    pub fn apply(&mut self, patch: Patch) {
        if let Some(rest) = patch.rest {
            let nodes = take(&mut self.nodes);
            *self = Self { nodes, ..*rest };
        }
        self.unix_ms = patch.unix_ms;
        let changes = patch.nodes.into_iter();
        let mut changes: BTreeMap<_, _> = changes.map(|new| (new.node.name.clone(), new)).collect();
        for node in &mut self.nodes {
            node.add_age(patch.elapsed);
            node.silent_for = patch.heard.get(&node.name).copied().or(node.silent_for);
            if let Some(new) = changes.remove(&node.name) {
                node.apply_patch(new);
            }
        }
    }
}

impl NodeInfo {
    /// Adds `by` to every age.
    fn add_age(&mut self, by: Duration) {
        let always = [
            &mut self.averaging_age,
            &mut self.curves_age,
            &mut self.sharing_age,
            &mut self.store_age,
        ];
        let ages = always.into_iter().chain(&mut self.summary_age);
        for age in ages.chain(&mut self.silent_for) {
            *age = *age + by;
        }
    }

    /// Applies the patch of this node.
    fn apply_patch(&mut self, NodePatch { mut node, parts }: NodePatch) {
        self.state = node.state;
        self.reason = node.reason;
        self.silent_for = node.silent_for;
        self.incarnation = node.incarnation;
        for part in parts {
            match part {
                Part::Summary => {
                    self.summary = node.summary.take();
                    self.summary_age = node.summary_age;
                    self.throughput = take(&mut node.throughput);
                }
                Part::Members => {
                    self.averaging = take(&mut node.averaging);
                    self.sharing = take(&mut node.sharing);
                    self.averaging_age = node.averaging_age;
                    self.sharing_age = node.sharing_age;
                }
                Part::Jobs => self.jobs = take(&mut node.jobs),
                Part::Training => self.training = take(&mut node.training),
                Part::Checkpoints => self.checkpoints = take(&mut node.checkpoints),
                Part::Curves => {
                    (self.curves, self.curves_age) = (take(&mut node.curves), node.curves_age)
                }
                Part::Serving => self.serving = take(&mut node.serving),
                Part::Store => {
                    (self.store, self.store_age) = (take(&mut node.store), node.store_age)
                }
                Part::MemberLog => self.member_log = take(&mut node.member_log),
                Part::Tasks => self.tasks = take(&mut node.tasks),
                Part::Trainers => self.trainers = take(&mut node.trainers),
                Part::Links => self.links = take(&mut node.links),
            }
        }
    }
}
