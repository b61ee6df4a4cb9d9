//! The tasks of a cluster state, and findings about those that have crashed.

use std::collections::BTreeMap;

use super::findings::LONG_WAIT;
use super::{ClusterState, Finding, FindingKind, NodeInfo, Remedy, Severity};
use crate::cluster::{Duration, NodeName, NodeState, TaskName, count, list, shell_word};
use crate::tasks::{Crash, TaskState, TaskStatus};

/// How long a crash that was followed by a restart stays a warning, and then a note.
const RECENT: Duration = Duration::from_secs(600);
/// How long a task that has failed needs attention, before it becomes a note.
const URGENT: Duration = Duration::from_secs(3_600);
/// How long a task that has failed stays a finding.
const REMEMBERED: Duration = Duration::from_secs(86_400);

/// One node's part of a task.
#[derive(Clone, Copy)]
pub struct TaskPart<'a> {
    pub node: &'a NodeInfo,
    pub status: &'a TaskStatus,
}

impl<'a> TaskPart<'a> {
    /// Whether the node is down, so that `status` may be out of date.
    pub fn is_lost(&self) -> bool {
        self.node.state == NodeState::Down
    }

    /// How long it has been in its state.
    pub fn age(&self) -> Duration {
        self.node.time_since(self.status.since_unix_ms)
    }

    /// The last crash, with its age.
    fn crash(&self) -> Option<(Duration, &'a Crash)> {
        let crash = self.status.last_crash.as_ref()?;
        Some((self.node.time_since(crash.unix_ms), crash))
    }
}

impl ClusterState {
    /// Every node's part of every task, by name and then by node.
    pub fn tasks(&self) -> Vec<TaskPart<'_>> {
        let mut parts = Vec::new();
        for node in &self.nodes {
            parts.extend(node.tasks.iter().map(|status| TaskPart { node, status }));
        }
        parts.sort_by_key(|part| &part.status.name);
        parts
    }
}

/// For each task, a finding for the nodes on which it has failed, and one for those on which it was
/// restarted after a crash.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for part in cluster.tasks().into_iter().filter(|part| !part.is_lost()) {
        let Some((ago, crash)) = part.crash() else {
            continue;
        };
        let kind = match part.status.state {
            TaskState::Failed if ago < REMEMBERED => FindingKind::TaskFailed,
            TaskState::Starting | TaskState::Running if ago < URGENT => FindingKind::TaskRestarted,
            _ => continue,
        };
        let group = groups.entry((&part.status.name, kind)).or_default();
        group.push(Crashed { part, ago, crash });
    }
    let findings = groups.into_iter();
    let mut findings: Vec<_> = findings
        .filter_map(|((name, kind), crashes)| finding(name, kind, crashes))
        .collect();
    findings.extend(stuck_gangs(cluster));
    findings
}

struct Crashed<'a> {
    part: TaskPart<'a>,
    ago: Duration,
    crash: &'a Crash,
}

/// Names the latest crash. The evidence has those of other nodes.
fn finding(name: &TaskName, kind: FindingKind, mut crashes: Vec<Crashed>) -> Option<Finding> {
    crashes.sort_by_key(|crashed| crashed.ago);
    let Crashed { part, ago, crash } = crashes.first()?;
    let nodes: Vec<NodeName> = crashes.iter().map(|it| it.part.node.name.clone()).collect();
    let logs = Remedy::ShowTaskLogs(name.clone(), vec![part.node.name.clone()]);
    let word = shell_word(name.as_str());
    let cause = &crash.cause;
    let finding = if kind == FindingKind::TaskFailed {
        let text = format!("task {name} failed on {} {ago} ago: {cause}", list(&nodes));
        let remedy = format!(
            "`zwerm {}` shows why; launch it again with the mended code, or `zwerm task stop {word}` clears this",
            logs.line()
        );
        let severity = if *ago < URGENT {
            Severity::Warning
        } else {
            Severity::Note
        };
        Finding::new(format!("task:{name}:failed"), kind, text, remedy)
            .with_severity(severity)
            .with_remedies([Remedy::RetryTask(name.clone(), nodes.clone())])
    } else {
        let text = format!(
            "task {name} crashed on {} {ago} ago, and is restarted: {cause}",
            part.node.name
        );
        let remedy = format!("`zwerm {}` shows its last output", logs.line());
        let severity = if *ago < RECENT {
            Severity::Warning
        } else {
            Severity::Note
        };
        Finding::new(format!("task:{name}:restarted"), kind, text, remedy).with_severity(severity)
    };
    let evidence = crashes.iter().take(3).map(|Crashed { part, ago, crash }| {
        let restarts = count(part.status.restarts as usize, "restart");
        format!(
            "{}, with {restarts}, {ago} ago: {}",
            part.node.name, crash.cause
        )
    });
    let mut departures = part.node.member_log.departures.iter();
    let lost = departures.rfind(|left| left.vanished && left.task.as_ref() == Some(name));
    let finding = Finding {
        run: lost.map(|left| left.run.clone()),
        ..finding
    };
    let stop = Remedy::StopTask(name.clone());
    Some(
        finding
            .on(nodes)
            .with_evidence(evidence)
            .with_remedies([logs, stop]),
    )
}

/// A finding for each gang that cannot start, since one of its nodes is away or has stopped its part.
fn stuck_gangs(cluster: &ClusterState) -> Vec<Finding> {
    let mut findings = BTreeMap::new();
    let parts = cluster.tasks();
    for part in &parts {
        let TaskStatus {
            name,
            state,
            gang,
            launch,
            ..
        } = part.status;
        let is_away = |node: &NodeName| {
            let is_down = cluster
                .node(node)
                .is_none_or(|it| it.state == NodeState::Down);
            is_down || cluster.drains.contains_key(node)
        };
        let has_dropped_out = |node: &NodeName| {
            let theirs = parts
                .iter()
                .find(|it| it.node.name == *node && it.status.launch == *launch);
            let has_ended = |it: &TaskPart| it.status.state.has_ended() && it.age() >= LONG_WAIT;
            part.status.is_ready && part.age() >= LONG_WAIT && theirs.is_none_or(has_ended)
        };
        let lacking: Vec<_> = gang
            .iter()
            .filter(|node| is_away(node) || has_dropped_out(node))
            .cloned()
            .collect();
        if *state != TaskState::Starting || part.is_lost() || lacking.is_empty() {
            continue;
        }
        let text = format!(
            "task {name} is a gang, and cannot start without {}",
            list(&lacking)
        );
        let restart =
            (!lacking.iter().any(is_away)).then(|| Remedy::RetryTask(name.clone(), gang.clone()));
        let remedy = match &restart {
            Some(restart) => format!("`zwerm {}` starts it there too", restart.line()),
            None => "bring those nodes back, or stop the task and launch it on others".to_owned(),
        };
        let finding = Finding::new(
            format!("task:{name}:gang"),
            FindingKind::GangIncomplete,
            text,
            remedy,
        )
        .with_severity(Severity::Grave)
        .on(lacking)
        .with_remedies(restart)
        .with_remedies([Remedy::ShowTasks, Remedy::StopTask(name.clone())]);
        findings.insert(name, finding);
    }
    findings.into_values().collect()
}
