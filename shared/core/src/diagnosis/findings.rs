//! The finding: one diagnosed problem, with its evidence and its remedies.
//!
//! Start at [`Finding`].

use serde::Serialize;

use super::remedies::{Effect, Remedy};
use crate::cluster::{Duration, NodeName, RunName, sanitize};

/// A wait this long is a finding. A wait for a trigger is a note from its start.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(5);
/// A wait this long is grave.
pub(super) const GRAVE_WAIT: Duration = Duration::from_secs(120);
/// The most nodes whose events one action shows.
const MAX_NAMED: usize = 8;

/// How urgent a finding is, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Grave,
    Warning,
    Note,
}

impl Severity {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Grave => "grave",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }
}

/// The classes of finding. Causes stand before their symptoms, which orders findings of one
/// severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    NodeDown,
    NodeSuspect,
    NodeFlapping,
    LinkCut,
    GpuFault,
    DiskHung,
    DiskFull,
    StateUnsaved,
    StateDamaged,
    DescriptorsLow,
    TrainerFrozen,
    TrainerHung,
    TaskFailed,
    TaskRestarted,
    GangIncomplete,
    NotFinite,
    GraphSplit,
    GpuUnusable,
    WorkerFailed,
    ServerFailed,
    BlocksMissing,
    RequestsFailing,
    EndpointClosed,
    StoreUnavailable,
    StoreRefused,
    StoreLeftovers,
    CatchingUp,
    StepFailed,
    ContributionLeftOut,
    ReplicaDrifted,
    MemberBehind,
    VertexVacant,
    EdgeOneSided,
    Retrying,
    AwaitingTrigger,
    GpuThrottled,
    FastPathOff,
    SlowLink,
    SlowCompute,
    NoQuorum,
    LongWait,
    RequestWaiting,
    StoreWait,
    JobStalled,
    RunVanished,
    TrainerGone,
    CheckpointFailed,
    StateSetAside,
    RunStalled,
    RunSlowed,
    JobInterrupted,
    MemoryLow,
    MemberEvicted,
    NodeDrained,
    NodeDiffers,
}

/// One diagnosed problem.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// An id that stays the same for as long as the cause lasts.
    pub id: String,
    pub kind: FindingKind,
    /// The gravest of the finding's own severity and its effects'.
    pub severity: Severity,
    /// The nodes concerned, the one most to blame first.
    pub nodes: Vec<NodeName>,
    pub run: Option<RunName>,
    pub text: String,
    /// What was measured.
    pub evidence: Vec<String>,
    /// What to do, as a sentence for people. `actions` has the commands.
    pub remedy: String,
    /// The commands that may help, its effects' included, the least harmful first.
    pub actions: Vec<Remedy>,
    /// The findings that follow from this one. They are not listed by themselves.
    pub effects: Vec<Finding>,
}

impl Finding {
    /// A warning that concerns no node and no run. The builder methods below add those.
    pub(super) fn new(
        id: String,
        kind: FindingKind,
        text: impl AsRef<str>,
        remedy: impl AsRef<str>,
    ) -> Self {
        Self {
            id: sanitize(&id),
            kind,
            severity: Severity::Warning,
            nodes: Vec::new(),
            run: None,
            text: sanitize(text.as_ref()),
            evidence: Vec::new(),
            remedy: sanitize(remedy.as_ref()),
            actions: Vec::new(),
            effects: Vec::new(),
        }
    }

    /// Sets the severity.
    pub(super) fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Adds nodes that the finding concerns.
    pub(super) fn on(mut self, nodes: impl IntoIterator<Item = NodeName>) -> Self {
        let mut named: std::collections::BTreeSet<_> = self.nodes.iter().cloned().collect();
        let new = nodes.into_iter().filter(|node| named.insert(node.clone()));
        self.nodes.extend(new);
        self
    }

    pub(super) fn in_run(mut self, run: &RunName) -> Self {
        self.run = Some(run.clone());
        self
    }

    /// Adds evidence.
    pub(super) fn with_evidence(mut self, facts: impl IntoIterator<Item = String>) -> Self {
        (self.evidence).extend(facts.into_iter().map(|fact| sanitize(&fact)));
        self
    }

    /// Adds remedies.
    pub(super) fn with_remedies(mut self, actions: impl IntoIterator<Item = Remedy>) -> Self {
        self.actions.extend(actions);
        self
    }

    /// Adds the effects' actions, and sorts all actions by how harmful they are. A UI key or a
    /// script runs the first action, so a harmless action is added if there is none.
    pub(super) fn rank_actions(&mut self) {
        for effect in &mut self.effects {
            effect.rank_actions();
        }
        let inherited = self.effects.iter().flat_map(|effect| &effect.actions);
        for action in inherited {
            if self
                .actions
                .iter()
                .all(|own| own.command() != action.command())
            {
                self.actions.push(action.clone());
            }
        }
        if self.actions.iter().all(|own| own.effect() > Effect::Shows) {
            let nodes = self.nodes.iter().take(MAX_NAMED).cloned();
            self.actions.push(Remedy::ShowEvents(nodes.collect()));
        }
        self.actions.sort_by_key(Remedy::effect);
    }
}

/// Whether no finding is grave.
pub fn is_healthy(findings: &[Finding]) -> bool {
    findings
        .iter()
        .all(|finding| finding.severity != Severity::Grave)
}
