//! The cluster as one agent sees it. The UI, `--json` and the diagnosis all read this.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::averaging::{self, StepStatus};
use crate::cluster::{Incarnation, JobId, NodeId, NodeName, NodeState, NodeSummary, RunName, Span};
use crate::jobs::JobStatus;
use crate::serving;
use crate::sharing::{self, Spread, StoredGraph};
use crate::store::{self, StoreRecord};
use crate::training::{self, Curve};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    pub cluster: String,
    /// The agent whose view this is.
    pub via: NodeName,
    /// Every node of the roster.
    pub nodes: Vec<NodePicture>,
    #[serde(default)]
    pub graphs: Vec<StoredGraph>,
    /// As far back as the viewing agent has seen.
    #[serde(default)]
    pub spreads: BTreeMap<RunName, Spread>,
    #[serde(default)]
    pub stores: Vec<StoreRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodePicture {
    pub name: NodeName,
    pub state: NodeState,
    /// Why it is down.
    pub reason: Option<String>,
    /// `None` if it has not been heard from since the viewing agent started.
    pub silent_for: Option<Span>,
    pub incarnation: Option<Incarnation>,
    pub summary: Option<NodeSummary>,
    pub summary_age: Option<Span>,
    #[serde(default)]
    pub averaging: averaging::Status,
    /// How long ago `averaging` was true.
    #[serde(default)]
    pub averaging_age: Span,
    #[serde(default)]
    pub jobs: Vec<JobStatus>,
    #[serde(default)]
    pub training: training::Status,
    #[serde(default)]
    pub curves: Vec<Curve>,
    /// How long ago `curves` were true.
    #[serde(default)]
    pub curves_age: Span,
    #[serde(default)]
    pub sharing: sharing::Status,
    /// How long ago `sharing` was true.
    #[serde(default)]
    pub sharing_age: Span,
    #[serde(default)]
    pub serving: serving::Status,
    #[serde(default)]
    pub store: store::Status,
    /// How long ago `store` was true.
    #[serde(default)]
    pub store_age: Span,
}

impl NodePicture {
    pub fn id(&self) -> Option<NodeId> {
        Some(NodeId {
            name: self.name.clone(),
            incarnation: self.incarnation?,
        })
    }
}

impl Picture {
    pub fn node(&self, name: &NodeName) -> Option<&NodePicture> {
        self.nodes.iter().find(|node| node.name == *name)
    }

    /// The nodes that are not down. What the others last said no longer holds.
    pub fn live(&self) -> impl Iterator<Item = &NodePicture> {
        self.nodes
            .iter()
            .filter(|node| node.state != NodeState::Down)
    }

    pub fn up(&self) -> impl Iterator<Item = &NodePicture> {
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
