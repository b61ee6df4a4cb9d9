//! Findings about training: members that are catching up or are left out, workers that fail, and
//! unusable GPUs.

use super::{ClusterState, Finding, FindingKind, NodeInfo, Remedy, Run, RunMember, Severity};
use crate::cluster::{Duration, IncidentKind, list, sanitize, shell_word};
use crate::training::{Builtin, BuiltinState, Loading};

/// How long a contribution that was left out stays a finding.
const LEFT_OUT: Duration = Duration::from_secs(3_600);

/// The findings for each member that is catching up, and for each live node's built-in trainers,
/// GPUs and contributions that were left out.
pub(super) fn findings(cluster: &ClusterState, runs: &[Run]) -> Vec<Finding> {
    let members = runs.iter().flat_map(|run| run.live());
    let workers = cluster.live().flat_map(|node| {
        let trainers = node.training.builtin.iter();
        let failing = trainers.filter_map(move |trainer| failing_worker(node, trainer));
        failing.chain(unusable_gpu(node)).chain(left_out(node))
    });
    members.filter_map(catching_up).chain(workers).collect()
}

/// How far a member that is catching up has come.
pub fn describe_loading(loading: Option<&Loading>) -> String {
    let Some(loading) = loading else {
        return "taking on the state".to_owned();
    };
    let from = list(&loading.from);
    let text = match (loading.fraction(), loading.from.is_empty()) {
        (Some(fraction), _) => format!("{:.0}% loaded from {from}", (100.0 * fraction).floor()),
        (None, false) => format!("waiting for a snapshot from {from}"),
        (None, true) => "looking for a donor".to_owned(),
    };
    match &loading.trouble {
        Some(trouble) => sanitize(&format!("{text}; {trouble}")),
        None => text,
    }
}

fn catching_up(member: &RunMember) -> Option<Finding> {
    let name = &member.status.name;
    let run = &member.status.run;
    let loading = member.loading();
    let stuck = loading.is_some_and(|loading| loading.trouble.is_some() && loading.total.is_none());
    member.is_catching_up().then(|| {
        let text = format!(
            "{name} is catching up with run {run}: {}",
            describe_loading(loading)
        );
        let remedy = match loading.is_some_and(|loading| loading.total.is_none()) {
            true => "a donor takes its snapshot in its next optimizer step",
            false => "it trains with the others once it has the state",
        };
        let severity = if stuck {
            Severity::Warning
        } else {
            Severity::Note
        };
        let id = format!("catching_up:{run}:{name}");
        let kind = FindingKind::CatchingUp;
        Finding::new(id, kind, text, remedy)
            .with_severity(severity)
            .with_remedies([Remedy::ShowTraining(run.clone())])
            .in_run(run)
            .on([name.node()])
    })
}

fn left_out(node: &NodeInfo) -> impl Iterator<Item = Finding> {
    let incidents = node.member_log.incidents.iter();
    let left_out = incidents.filter(|incident| incident.kind == IncidentKind::LeftOut);
    left_out.filter_map(|incident| {
        let run = &incident.run;
        let ago = node.uptime() - incident.at;
        let finding = Finding::new(
            format!("left_out:{run}:{}", incident.member),
            FindingKind::ContributionLeftOut,
            format!("run {run}, {ago} ago: {}", incident.text),
            "the run is unharmed; if it recurs, check that member's learning rate, data and GPU",
        );
        (ago < LEFT_OUT).then(|| finding.in_run(run).on([node.name.clone()]))
    })
}

fn failing_worker(node: &NodeInfo, trainer: &Builtin) -> Option<Finding> {
    let name = &node.name;
    let run = &trainer.run;
    let verb = match trainer.state {
        BuiltinState::Restarting => "is being restarted",
        BuiltinState::Failed => "has failed",
        _ => return None,
    };
    let text = format!(
        "the trainer of run {run} on {name} {verb}: {}",
        trainer.text
    );
    let remedy = format!(
        "`zwerm events` has the details; `zwerm train stop --run {}` gives it up",
        shell_word(run.as_str())
    );
    let id = format!("worker:{run}:{name}:{}", trainer.device);
    Some(
        Finding::new(id, FindingKind::WorkerFailed, text, remedy)
            .with_remedies([Remedy::StopTraining(run.clone(), name.clone())])
            .in_run(run)
            .on([name.clone()]),
    )
}

fn unusable_gpu(node: &NodeInfo) -> Option<Finding> {
    let name = &node.name;
    let devices = node.training.devices.as_ref()?;
    let usable = list(&devices.usable);
    let trouble = devices.trouble.as_ref()?;
    let text = format!("{name} has a GPU that it cannot use, and works on {usable}: {trouble}");
    let remedy = "see to that GPU; `zwerm doctor` checks it again";
    Some(
        Finding::new(
            format!("gpu:{name}"),
            FindingKind::GpuUnusable,
            text,
            remedy,
        )
        .with_remedies([Remedy::Doctor])
        .on([name.clone()]),
    )
}
