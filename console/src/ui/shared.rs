//! The state that every view may read: the cluster, its findings and events, and this console's
//! settings.

use std::collections::BTreeSet;

use jiff::tz::TimeZone;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_core::diagnosis::{ClusterState, Finding, Severity};
use zwerm_proto::{Failure, FailureKind};

use super::playback::Playback;
use super::timeline::Timeline;
use crate::operation::{AgentRequest, Operation, Permission, Planner};
use crate::theme::Theme;

/// The app updates this, and views only read it.
pub struct Shared {
    pub permission: Permission,
    pub theme: Theme,
    pub zone: TimeZone,
    /// The time since the console started.
    pub now: Duration,
    /// The time of day, for the header.
    pub clock: String,
    /// `None` until the first state has arrived. The last state is kept when the agent is lost.
    pub cluster_state: Option<ClusterState>,
    /// The value of `now` when `cluster_state` last changed.
    pub updated_at: Duration,
    /// Counts the changes of `cluster_state`, so that a view can tell whether its cache is stale.
    pub revision: u64,
    /// The diagnosis of `cluster_state`.
    pub findings: Vec<Finding>,
    /// Why there is no agent at the moment.
    pub lost: Option<String>,
    /// The events of all nodes.
    pub timeline: Timeline,
    /// `Some` while a recording is played.
    pub playback: Option<Playback>,
    pub demo: Option<DemoInfo>,
    /// Only one screen is drawn, so no stream should wait for more.
    pub is_snapshot: bool,
}

/// What the views show only in `zwerm demo`.
pub struct DemoInfo {
    /// Why no model is being trained, if none is.
    pub no_training: Option<String>,
    pub suggested_prompt: &'static str,
    /// How long a node that is killed stays down.
    pub downtime: Duration,
}

/// An operation whose targets have been chosen.
pub struct Plan {
    /// With none, `shell_line` is run as at the prompt.
    pub requests: Vec<AgentRequest>,
    /// The equivalent `zwerm` command.
    pub shell_line: String,
}

impl Plan {
    /// For a command that does more than send requests.
    pub fn command(shell_line: String) -> Self {
        Self {
            requests: Vec::new(),
            shell_line,
        }
    }
}

impl Shared {
    pub fn new(permission: Permission, theme: Theme, zone: TimeZone) -> Self {
        Self {
            permission,
            theme,
            zone,
            now: Duration::ZERO,
            clock: String::new(),
            cluster_state: None,
            updated_at: Duration::ZERO,
            revision: 0,
            findings: Vec::new(),
            lost: None,
            timeline: Timeline::default(),
            playback: None,
            demo: None,
            is_snapshot: false,
        }
    }

    /// The cluster's state, if there is an agent to send requests to.
    pub fn live_cluster_state(&self) -> Result<&ClusterState, Failure> {
        if self.playback.is_some() {
            return Err(FailureKind::Failed.because("this is a recording, and has no agent to ask"));
        }
        let cluster_state = self.cluster_state.as_ref().filter(|_| self.lost.is_none());
        cluster_state
            .ok_or_else(|| FailureKind::Failed.because("there is no agent to send that to"))
    }

    /// Returns a planner for the live cluster. Fails if there is no agent, or this console may not
    /// change anything.
    pub fn planner(&self) -> Result<Planner<'_>, Failure> {
        Planner::for_change(self.live_cluster_state()?, self.permission)
    }

    /// Chooses an operation's targets, without sending anything.
    pub fn plan(&self, operation: &impl Operation) -> Result<Plan, Failure> {
        Ok(Plan {
            requests: operation.requests(&self.planner()?)?,
            shell_line: operation.shell_line(),
        })
    }

    /// The findings that are warnings or worse.
    pub fn serious_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .filter(|finding| finding.severity != Severity::Note)
    }

    /// The nodes that the serious findings name.
    pub fn nodes_at_fault(&self) -> BTreeSet<&NodeName> {
        self.serious_findings()
            .flat_map(|finding| &finding.nodes)
            .collect()
    }
}
