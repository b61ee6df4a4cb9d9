//! The cluster as one agent sees it. The UI, `--json` and the diagnosis all read this.
//!
//! Start at [`ClusterState`], which has a [`NodeInfo`] for each node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::averaging::{self, StepStatus};
use crate::cluster::{
    Duration, Incarnation, JobId, Links, MemberLog, NodeId, NodeName, NodeState, NodeSummary,
    Readings, RunName, Throughput,
};
use crate::inspection::Trainer;
use crate::jobs::JobStatus;
use crate::serving;
use crate::sharing::{self, Spread, StoredGraph};
use crate::store::{self, StoreRecord};
use crate::tasks::TaskStatus;
use crate::training::{self, Curve};

/// All that one agent knows of the cluster at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterState {
    /// The cluster's name.
    pub cluster: String,
    /// The agent whose view this is.
    pub via: NodeName,
    /// Every node of the roster.
    pub nodes: Vec<NodeInfo>,
    /// The graphs that operators have set for sharing runs.
    #[serde(default)]
    pub graphs: Vec<StoredGraph>,
    /// Each sharing run's spread, as far back as the viewing agent has seen.
    #[serde(default)]
    pub spreads: BTreeMap<RunName, Spread>,
    #[serde(default)]
    pub stores: Vec<StoreRecord>,
    /// The drained nodes, and who drained each.
    #[serde(default)]
    pub drains: BTreeMap<NodeName, String>,
    /// The time, by the viewing agent's wall clock.
    #[serde(default)]
    pub unix_ms: Option<i64>,
}

/// One node's health, and its latest announcements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: NodeName,
    pub state: NodeState,
    /// Why the node is down.
    pub reason: Option<String>,
    /// The time since the node was last heard, or `None` if it has not been since the viewing agent
    /// started.
    pub silent_for: Option<Duration>,
    /// The latest start of the node's agent that the viewing agent knows of.
    pub incarnation: Option<Incarnation>,
    pub summary: Option<NodeSummary>,
    /// How long ago `summary` was true.
    pub summary_age: Option<Duration>,
    #[serde(default)]
    pub averaging: averaging::Status,
    /// How long ago `averaging` was true.
    #[serde(default)]
    pub averaging_age: Duration,
    #[serde(default)]
    pub jobs: Vec<JobStatus>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskStatus>,
    /// The processes of the node's members.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trainers: Vec<Trainer>,
    #[serde(default)]
    pub training: training::Status,
    #[serde(default)]
    pub checkpoints: training::Checkpoints,
    #[serde(default)]
    pub curves: Vec<Curve>,
    /// How long ago `curves` were true.
    #[serde(default)]
    pub curves_age: Duration,
    #[serde(default)]
    pub sharing: sharing::Status,
    /// How long ago `sharing` was true.
    #[serde(default)]
    pub sharing_age: Duration,
    #[serde(default)]
    pub serving: serving::Status,
    #[serde(default)]
    pub store: store::Status,
    /// How long ago `store` was true.
    #[serde(default)]
    pub store_age: Duration,
    #[serde(default)]
    #[serde(rename = "logbook")]
    pub member_log: MemberLog,
    /// The results of the node's latest link probes.
    #[serde(default)]
    pub links: Links,
    /// The history of the traffic in `summary`, as far back as the viewing agent has seen.
    #[serde(default)]
    pub throughput: Throughput,
}

/// The probed speed of one direction of a link.
pub struct Probed {
    /// The sender, as an index into the cluster state's `nodes`.
    pub from: usize,
    pub to: usize,
    /// The bytes a second, or `None` if the probe failed.
    pub rate: Option<u64>,
    pub age: Duration,
}

impl NodeInfo {
    /// A node that has announced nothing.
    pub fn new(name: NodeName, state: NodeState) -> Self {
        Self {
            name,
            state,
            reason: None,
            silent_for: None,
            incarnation: None,
            summary: None,
            summary_age: None,
            averaging: Default::default(),
            averaging_age: Duration::ZERO,
            jobs: Vec::new(),
            tasks: Vec::new(),
            trainers: Vec::new(),
            training: Default::default(),
            checkpoints: Default::default(),
            curves: Vec::new(),
            curves_age: Duration::ZERO,
            sharing: Default::default(),
            sharing_age: Duration::ZERO,
            serving: Default::default(),
            store: Default::default(),
            store_age: Duration::ZERO,
            member_log: MemberLog::default(),
            links: Links::default(),
            throughput: Throughput::default(),
        }
    }

    /// The hardware readings, unless the node is down, when they no longer hold.
    pub fn readings(&self) -> Option<&Readings> {
        let summary = self.summary.as_ref()?;
        (summary.readings.as_ref()).filter(|_| self.state != NodeState::Down)
    }

    /// The uptime of the node's agent, as of this cluster state.
    pub fn uptime(&self) -> Duration {
        let reported = self.summary.as_ref().map(|summary| summary.uptime);
        reported.unwrap_or_default() + self.summary_age.unwrap_or_default()
    }

    /// The time since a reading of the node's own wall clock, as of this cluster state.
    pub fn time_since(&self, unix_ms: i64) -> Duration {
        let stamped = self.summary.as_ref().and_then(|summary| summary.unix_ms);
        let before_summary = stamped.unwrap_or(unix_ms).saturating_sub(unix_ms) as f64 / 1e3;
        (before_summary + self.summary_age.unwrap_or_default().as_secs_f64()).into()
    }

    pub fn id(&self) -> Option<NodeId> {
        Some(NodeId {
            name: self.name.clone(),
            incarnation: self.incarnation?,
        })
    }
}

impl ClusterState {
    pub fn node(&self, name: &NodeName) -> Option<&NodeInfo> {
        match self.nodes.binary_search_by(|node| node.name.cmp(name)) {
            Ok(index) => self.nodes.get(index),
            // An agent lists its nodes in order, but a reader must not count on that.
            Err(_) => self.nodes.iter().find(|node| node.name == *name),
        }
    }

    pub(super) fn is_up(&self, name: &NodeName) -> bool {
        (self.node(name)).is_some_and(|node| node.state == NodeState::Up)
    }

    /// How many seconds the node's clock is ahead of the viewing agent's.
    pub fn clock_offset(&self, node: &NodeInfo) -> Option<f64> {
        let ahead = node.summary.as_ref()?.unix_ms? as f64 - self.unix_ms? as f64;
        Some(ahead / 1e3 + node.summary_age?.as_secs_f64())
    }

    /// The speed of each direction of each link. If both ends have probed a link, the newer probe
    /// counts.
    pub fn link_rates(&self) -> Vec<Probed> {
        #[expect(
            clippy::disallowed_types,
            reason = "it is looked up, and never gone through"
        )]
        let places: std::collections::HashMap<_, _> =
            self.nodes.iter().map(|n| &n.name).zip(0..).collect();
        let mut rates = Vec::new();
        let is_live = |node: &NodeInfo| node.state != NodeState::Down;
        for (own, node) in self.nodes.iter().enumerate().filter(|(_, n)| is_live(n)) {
            for (name, link) in &node.links.0 {
                let (Some(&other), age) = (places.get(name), node.uptime() - link.at) else {
                    continue;
                };
                let peer: &NodeInfo = &self.nodes[other];
                let theirs = peer.links.0.get(&node.name).filter(|_| is_live(peer));
                if theirs.is_none_or(|theirs| (age, own) < (peer.uptime() - theirs.at, other)) {
                    let ways = [(own, other, link.to), (other, own, link.from)];
                    rates.extend(ways.map(|(from, to, rate)| Probed {
                        from,
                        to,
                        rate: (rate > 0).then_some(rate),
                        age,
                    }));
                }
            }
        }
        rates
    }

    /// The nodes that are up or suspect. Down nodes are left out, since their last announcements no
    /// longer hold.
    pub fn live(&self) -> impl Iterator<Item = &NodeInfo> {
        self.nodes
            .iter()
            .filter(|node| node.state != NodeState::Down)
    }

    /// The nodes that are up. Unlike [`Self::live`], this leaves out suspect nodes.
    pub fn up(&self) -> impl Iterator<Item = &NodeInfo> {
        self.nodes.iter().filter(|node| node.state == NodeState::Up)
    }

    /// The steps under way.
    pub fn steps(&self) -> impl Iterator<Item = &StepStatus> {
        self.live()
            .flat_map(|node| &node.averaging.members)
            .filter_map(|member| member.step.as_ref())
    }

    /// Every live node's share of one job.
    pub fn job<'a>(&'a self, id: &'a JobId) -> impl Iterator<Item = &'a JobStatus> {
        self.live()
            .flat_map(|node| &node.jobs)
            .filter(move |job| job.id == *id)
    }
}
