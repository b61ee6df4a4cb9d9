//! From a picture to what needs an operator's attention, gravest first.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{NodePicture, Picture, Run, RunMember, links, serving, sharing, training};
use crate::averaging::{FaultKind, Outcome, StepStatus, Wait, WaitKind};
use crate::cluster::{MemberName, NodeName, NodeState, RunName, Span, clean, list, shell_word};

/// A wait is a finding from here on. One for a trigger is a note from its start.
pub(super) const LONG_WAIT: Span = Span::secs(5);
pub(super) const GRAVE_WAIT: Span = Span::secs(120);
/// From this many failed attempts on, a step is going round in circles rather than waiting.
const MANY_RETRIES: u32 = 4;
/// How long a failed step stays a finding if its member does not step again.
const RECENT: Span = Span::secs(60);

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

/// Causes stand before their symptoms, which orders findings of one severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    NodeDown,
    NodeSuspect,
    NodeFlapping,
    LinkCut,
    TrainerFrozen,
    NotFinite,
    GraphSplit,
    GpuUnusable,
    WorkerFailed,
    ServerFailed,
    BlocksMissing,
    EndpointClosed,
    StoreUnavailable,
    StoreRefused,
    StoreLeftovers,
    CatchingUp,
    StepFailed,
    MemberBehind,
    VertexVacant,
    EdgeOneSided,
    Retrying,
    AwaitingTrigger,
    LongWait,
    RequestWaiting,
    StoreWait,
    JobStalled,
    JobInterrupted,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// Stays the same for as long as the cause lasts.
    pub id: String,
    pub kind: FindingKind,
    pub severity: Severity,
    pub nodes: Vec<NodeName>,
    pub run: Option<RunName>,
    pub text: String,
    pub remedy: String,
}

pub fn diagnose(picture: &Picture) -> Vec<Finding> {
    let mut findings: Vec<_> = picture
        .nodes
        .iter()
        .filter_map(|node| node_health(picture, node))
        .collect();
    for run in picture.runs() {
        findings.extend(retrying(&run).or_else(|| long_wait(picture, &run)));
        findings.extend(run.live().filter_map(behind));
        findings.extend(run.live().filter_map(frozen));
    }
    findings.extend(links::cuts(picture));
    findings.extend(training::findings(picture));
    findings.extend(sharing::findings(picture));
    findings.extend(serving::findings(picture));
    findings.extend(super::jobs::findings(picture));
    findings.extend(super::stores::findings(picture));
    findings.extend(failed_steps(picture));
    findings.sort_by_key(|finding| (finding.severity, finding.kind));
    findings
}

pub fn is_healthy(findings: &[Finding]) -> bool {
    findings
        .iter()
        .all(|finding| finding.severity != Severity::Grave)
}

fn node_health(picture: &Picture, node: &NodePicture) -> Option<Finding> {
    let name = &node.name;
    let silence = node
        .silent_for
        .map_or("yet".to_owned(), |span| format!("for {span}"));
    let witnesses = links::witnesses(picture, node);
    let (kind, severity, text, remedy) = match node.state {
        NodeState::Up => return None,
        NodeState::Suspect => (
            FindingKind::NodeSuspect,
            Severity::Warning,
            format!("{name} has not been heard from {silence}"),
            "if it stays silent it is counted down, and runs go on without it".to_owned(),
        ),
        NodeState::Down if !witnesses.is_empty() => (
            FindingKind::NodeDown,
            Severity::Grave,
            format!(
                "{name} is down to {}, but {} can still reach it",
                picture.via,
                list(witnesses)
            ),
            format!(
                "check the route and the firewall between {name} and {}",
                picture.via
            ),
        ),
        NodeState::Down => {
            let reason = clean(node.reason.as_deref().unwrap_or("it does not answer"));
            let since = node
                .silent_for
                .map_or(String::new(), |span| format!(" (silent for {span})"));
            let remedy =
                format!("check that machine and start zwermd there: {name} rejoins by itself");
            (
                FindingKind::NodeDown,
                Severity::Grave,
                format!("{name} is down: {reason}{since}"),
                remedy,
            )
        }
    };
    let id = format!("node:{name}");
    Some(Finding {
        id,
        kind,
        severity,
        nodes: vec![name.clone()],
        run: None,
        text,
        remedy,
    })
}

fn retrying(run: &Run) -> Option<Finding> {
    let step = run
        .steps()
        .filter(|step| step.retries >= MANY_RETRIES)
        .max_by_key(|step| step.retries)?;
    let (name, fault) = (run.name, step.last_fault.as_ref()?);
    Some(Finding {
        id: format!("wait:{name}"),
        kind: FindingKind::Retrying,
        severity: if step.elapsed >= GRAVE_WAIT {
            Severity::Grave
        } else {
            Severity::Warning
        },
        nodes: fault.member.iter().map(MemberName::node).collect(),
        run: Some(name.clone()),
        text: clean(&format!(
            "run {name} has failed {} attempts in {}: {}",
            step.retries, step.elapsed, fault.text
        )),
        remedy: fault
            .hint()
            .unwrap_or("`zwerm events` has each attempt")
            .to_owned(),
    })
}

/// One finding for a run, from the wait that is nearest to the cause.
fn long_wait(picture: &Picture, run: &Run) -> Option<Finding> {
    let waits: Vec<(&StepStatus, &Wait)> = run
        .steps()
        .filter_map(|step| Some((step, step.wait.as_ref()?)))
        .filter(|(step, _)| !step.is_ahead_of_time())
        .collect();
    let own = |wait: &Wait| matches!(wait.kind, WaitKind::Trigger | WaitKind::Trainer);
    // In a graph, most wait for a neighbour that is itself waiting.
    let is_root = |name: &MemberName| run.shares() && run.steps().all(|step| step.member != *name);
    let &(step, wait) = waits.iter().max_by_key(|(step, wait)| {
        (
            own(wait),
            step.waiting_for.iter().any(is_root),
            wait.seconds,
        )
    })?;
    let (name, waited) = (run.name, wait.seconds);
    // A member that said when it would be ready is not late before then.
    let early = waits
        .iter()
        .any(|(step, _)| step.scheduled_in > Some(Span::ZERO));
    let severity = match waited {
        _ if waited >= GRAVE_WAIT && !early => Severity::Grave,
        _ if waited >= LONG_WAIT && !early => Severity::Warning,
        _ if waited >= LONG_WAIT || wait.kind == WaitKind::Trigger => Severity::Note,
        _ => return None,
    };
    let culprits: Vec<&MemberName> = match own(wait) {
        true => waits
            .iter()
            .filter(|(_, w)| w.kind == wait.kind)
            .map(|(s, _)| &s.member)
            .collect(),
        false if step.waiting_for.iter().any(is_root) => step
            .waiting_for
            .iter()
            .filter(|name| is_root(name))
            .collect(),
        false => step.waiting_for.iter().collect(),
    };
    let nodes: Vec<_> = BTreeSet::from_iter(culprits.iter().map(|member| member.node()))
        .into_iter()
        .collect();
    let all_up = nodes
        .iter()
        .all(|node| picture.node(node).is_some_and(|n| n.state == NodeState::Up));
    let (who, flag) = (
        list(&culprits),
        format!("--run {}", shell_word(name.as_str())),
    );
    let cancel = format!("`zwerm step cancel {flag}` ends the wait");
    let is_loading = |m: &RunMember| m.is_catching_up() && culprits.contains(&&m.status.name);
    let (what, remedy) = match wait.kind {
        WaitKind::Trigger => (
            format!("a trigger on {who}"),
            format!("`zwerm step trigger {flag}` starts it"),
        ),
        WaitKind::Trainer => (
            format!("the trainer of {who} to hand over its tensors"),
            format!("it does so when it calls result(); {cancel}"),
        ),
        WaitKind::Members if culprits.is_empty() => (
            clean(&wait.text),
            format!("start the missing trainers under this run's name; {cancel}"),
        ),
        WaitKind::Links if run.shares() => (
            clean(&wait.text),
            format!("`zwerm graph show {flag}` lists the vertices; {cancel}"),
        ),
        WaitKind::Links => (
            clean(&wait.text),
            format!("`zwerm members` shows roles, links and cuts; {cancel}"),
        ),
        WaitKind::Members | WaitKind::Mates if run.live().any(is_loading) => (
            format!("{who}, of whom some are catching up"),
            "the run goes on when they have; `zwerm train list` says how far they are".to_owned(),
        ),
        WaitKind::Members | WaitKind::Mates
            if all_up && (run.trains() || wait.kind == WaitKind::Members) =>
        {
            (
                format!("{who}: the agent is up, the trainer has not stepped"),
                format!("see whether that trainer is slow or hung; {cancel}"),
            )
        }
        _ => (
            clean(&wait.text),
            format!("look at {} and its links; {cancel}", list(&nodes)),
        ),
    };
    let time_left = waits.iter().filter_map(|(step, _)| step.time_left).min();
    let limit = time_left.map_or(String::new(), |left| format!(" (times out in {left})"));
    Some(Finding {
        id: format!("wait:{name}"),
        kind: match wait.kind {
            WaitKind::Trigger => FindingKind::AwaitingTrigger,
            _ => FindingKind::LongWait,
        },
        severity,
        nodes,
        run: Some(name.clone()),
        text: format!("run {name} has waited {waited} for {what}{limit}"),
        remedy,
    })
}

fn frozen(member: &RunMember) -> Option<Finding> {
    let (name, run) = (&member.status.name, &member.status.run);
    member.status.frozen.then(|| Finding {
        id: format!("frozen:{run}:{name}"),
        kind: FindingKind::TrainerFrozen,
        severity: Severity::Warning,
        nodes: vec![name.node()],
        run: Some(run.clone()),
        text: format!("the trainer of {name} is frozen, and run {run} goes on without it"),
        remedy: "resume that process (`kill -CONT`), and it rejoins by itself".to_owned(),
    })
}

fn behind(member: &RunMember) -> Option<Finding> {
    let (name, run) = (&member.status.name, &member.status.run);
    member.status.behind.then(|| Finding {
        id: format!("behind:{run}:{name}"),
        kind: FindingKind::MemberBehind,
        severity: Severity::Warning,
        nodes: vec![name.node()],
        run: Some(run.clone()),
        text: format!("{name} could not learn how a round of run {run} ended, and may be behind"),
        remedy: "its next round brings it level with the others".to_owned(),
    })
}

/// The last steps of attached members that failed a moment ago. Each cause is given once.
fn failed_steps(picture: &Picture) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for node in picture.live() {
        for (last, shares) in node
            .averaging
            .members
            .iter()
            .filter_map(|member| Some((member.last.as_ref()?, member.shares.is_some())))
        {
            let Some(Outcome::Failed { fault, hint }) = &last.step.outcome else {
                continue;
            };
            let has_own_finding = fault.kind == FaultKind::NotFinite && shares;
            if matches!(fault.kind, FaultKind::Behind | FaultKind::Drifted) || has_own_finding {
                continue;
            }
            let (run, culprit) = (&last.step.run, fault.member.as_ref());
            let id = format!("failed:{run}:{}", culprit.map_or("", MemberName::as_str));
            if last.ended_ago + node.averaging_age < RECENT && findings.iter().all(|f| f.id != id) {
                findings.push(Finding {
                    id,
                    kind: FindingKind::StepFailed,
                    severity: Severity::Warning,
                    nodes: culprit.map(MemberName::node).into_iter().collect(),
                    run: Some(run.clone()),
                    text: clean(&format!("a step of run {run} failed: {}", fault.text)),
                    remedy: clean(hint.as_deref().unwrap_or("`zwerm events` has the details")),
                });
            }
        }
    }
    findings
}
