//! Findings about steps: those that wait, retry or fail, and members that are left behind.
//!
//! Start at [`findings`]. Most of the file serves [`long_wait`].

use std::collections::{BTreeMap, BTreeSet};

use super::findings::{GRAVE_WAIT, LONG_WAIT};
use super::hangs::Doubt;
use super::{ClusterState, Finding, FindingKind, Pacing, Remedy, Run, RunMember, Severity, hangs};
use crate::averaging::{Fault, FaultKind, Outcome, StepStatus, Wait, WaitKind};
use crate::cluster::{Duration, IncidentKind, MemberName, RunName, list, shell_word};

/// From this many failed attempts on, a step is reported as retrying rather than waiting.
const MANY_RETRIES: u32 = 4;
/// How long a failed step stays a finding.
const RECENT: Duration = Duration::from_secs(60);
/// A straggler is taken to be hung once it has taken this many times as long as usual.
const OVERDUE: f64 = 3.0;

/// The findings for failed steps, for each run's retries or longest wait, and for each member that
/// is behind, frozen or evicted.
pub(super) fn findings(cluster: &ClusterState, runs: &[Run]) -> Vec<Finding> {
    let mut findings = failed_steps(cluster);
    for run in runs {
        findings.extend(retrying(run).or_else(|| long_wait(cluster, run)));
        findings.extend(run.live().filter_map(outcome_unknown));
        findings.extend(
            run.live()
                .filter_map(|member| frozen_or_evicted(run, member)),
        );
    }
    findings
}

/// The finding for a run in which a step has failed many attempts.
fn retrying(run: &Run) -> Option<Finding> {
    let step = run
        .steps()
        .filter(|step| step.retries >= MANY_RETRIES)
        .max_by_key(|step| step.retries)?;
    let name = run.name;
    let fault = step.last_fault.as_ref()?;
    let text = format!(
        "run {name} has failed {} attempts in {}: {}",
        step.retries, step.elapsed, fault.text
    );
    let remedy = fault.hint().unwrap_or("`zwerm events` has each attempt");
    let severity = match step.elapsed >= GRAVE_WAIT {
        true => Severity::Grave,
        false => Severity::Warning,
    };
    let finding = Finding::new(format!("wait:{name}"), FindingKind::Retrying, text, remedy);
    let nodes = fault.member.iter().map(MemberName::node);
    Some(finding.with_severity(severity).in_run(name).on(nodes))
}

/// Whether a step waits for its own trigger or trainer.
fn is_for_own_trainer(wait: &Wait) -> bool {
    matches!(wait.kind, WaitKind::Trigger | WaitKind::Trainer)
}

/// The single finding for a run's waits, if any has lasted long enough.
fn long_wait(cluster: &ClusterState, run: &Run) -> Option<Finding> {
    let waits: Vec<(&StepStatus, &Wait)> = run
        .steps()
        .filter_map(|step| Some((step, step.wait.as_ref()?)))
        .filter(|(step, _)| !step.is_ahead_of_time())
        .collect();
    let (wait, culprits) = wait_nearest_to_cause(run, &waits)?;
    let name = run.name;
    let waited = wait.seconds;
    // A member that said when it would be ready is not late before then.
    let is_early = (waits.iter()).any(|(step, _)| step.scheduled_in > Some(Duration::ZERO));
    let severity = wait_severity(wait, is_early)?;
    if wait.kind != WaitKind::Trigger && are_only_slow(run, &culprits, waited) {
        return None;
    }
    let (what, remedy) = describe(cluster, run, wait, &culprits);
    let time_left = waits.iter().filter_map(|(step, _)| step.time_left).min();
    let limit = time_left.map_or(String::new(), |left| format!(" (times out in {left})"));
    let kind = match wait.kind {
        WaitKind::Trigger => FindingKind::AwaitingTrigger,
        WaitKind::Quorum => FindingKind::NoQuorum,
        _ => FindingKind::LongWait,
    };
    let text = format!("run {name} has waited {waited} for {what}{limit}");
    let nodes = BTreeSet::from_iter(culprits.iter().map(|member| member.node()));
    let finding = Finding::new(format!("wait:{name}"), kind, text, remedy);
    let mut finding = finding.with_remedies(actions(cluster, run, wait, &culprits));
    let is_paused = |member: &&RunMember| {
        culprits.contains(&&member.status.name) && hangs::whereabouts(member).is_some()
    };
    let paused: Vec<_> = run.trainers().filter(is_paused).copied().collect();
    if !paused.is_empty() {
        let names = paused
            .iter()
            .map(|member| member.status.name.clone())
            .collect();
        finding = finding
            .with_evidence(paused.iter().filter_map(hangs::whereabouts).take(3))
            .with_remedies([Remedy::ShowStacks(name.clone(), names)])
            .with_remedies(hangs::restart_of(&paused, Doubt::MayBeHealthy));
    }
    Some(finding.with_severity(severity).in_run(name).on(nodes))
}

/// Picks the wait that is nearest to the cause, and the members to blame for it: first a step that
/// waits for its own trigger or trainer, then a step that waits for a member that is not stepping,
/// then the longest wait.
fn wait_nearest_to_cause<'a>(
    run: &Run,
    waits: &[(&'a StepStatus, &'a Wait)],
) -> Option<(&'a Wait, Vec<&'a MemberName>)> {
    // In a graph, most members wait for a neighbour that is itself waiting.
    let stepping = run.shares().then(|| run.steps().map(|step| &step.member));
    let stepping: Option<BTreeSet<_>> = stepping.map(Iterator::collect);
    let is_idle = |name: &MemberName| stepping.as_ref().is_some_and(|all| !all.contains(name));
    let awaits_idle = |step: &StepStatus| step.waiting_for.iter().any(is_idle);
    let &(step, wait) = (waits.iter())
        .max_by_key(|(step, wait)| (is_for_own_trainer(wait), awaits_idle(step), wait.seconds))?;
    let alike = waits.iter().filter(|(_, other)| other.kind == wait.kind);
    let awaited = step.waiting_for.iter();
    let culprits = match is_for_own_trainer(wait) {
        true => alike.map(|(step, _)| &step.member).collect(),
        false if awaits_idle(step) => awaited.filter(|name| is_idle(name)).collect(),
        false => awaited.collect(),
    };
    Some((wait, culprits))
}

/// How serious a wait is, or `None` if it is not worth a finding.
fn wait_severity(wait: &Wait, is_early: bool) -> Option<Severity> {
    let waited = wait.seconds;
    match waited {
        _ if waited >= GRAVE_WAIT && !is_early => Some(Severity::Grave),
        _ if waited >= LONG_WAIT && !is_early => Some(Severity::Warning),
        _ if waited >= LONG_WAIT || wait.kind == WaitKind::Trigger => Some(Severity::Note),
        _ => None,
    }
}

fn is_any_catching_up(run: &Run, who: &[&MemberName]) -> bool {
    (run.live()).any(|member| member.is_catching_up() && who.contains(&&member.status.name))
}

/// Whether the wait is for the trainers of `who`, whose agents still answer.
fn are_hung(cluster: &ClusterState, run: &Run, wait: &Wait, who: &[&MemberName]) -> bool {
    let is_for_trainers = matches!(
        wait.kind,
        WaitKind::Trainer | WaitKind::Members | WaitKind::Peers
    );
    let are_agents_up = !who.is_empty() && who.iter().all(|member| cluster.is_up(&member.node()));
    is_for_trainers && are_agents_up && !is_any_catching_up(run, who)
}

/// The commands that may end a run's wait for `who`.
fn actions(cluster: &ClusterState, run: &Run, wait: &Wait, who: &[&MemberName]) -> Vec<Remedy> {
    let name = || run.name.clone();
    let mut actions = vec![Remedy::ShowMembers(name())];
    if wait.kind == WaitKind::Trigger {
        actions.push(Remedy::Trigger(name()));
    } else if wait.kind == WaitKind::Quorum {
        actions.push(Remedy::EvictMany(
            name(),
            who.iter().copied().cloned().collect(),
        ));
        return actions;
    } else if are_hung(cluster, run, wait, who) && run.goes_on_without(who) {
        let members = who.iter().map(|&member| member.clone()).collect();
        // When most are late, it may be the others that are early.
        actions.push(match 2 * who.len() < run.trainers().count() {
            true => Remedy::Evict(name(), members),
            false => Remedy::EvictMany(name(), members),
        });
    }
    actions.push(Remedy::CancelSteps(name()));
    actions
}

/// Whether all culprits are known stragglers that are not overdue. A straggler has a lasting
/// finding of its own, whereas a finding for the wait would come and go with each round.
fn are_only_slow(run: &Run, culprits: &[&MemberName], waited: Duration) -> bool {
    let pacing = Pacing::of(run);
    let is_in_time = |name: &&MemberName| {
        let member = run.live().find(|member| member.status.name == **name);
        let usual = member.and_then(|member| pacing.straggling(member));
        usual.is_some_and(|usual| waited < usual * OVERDUE)
    };
    !culprits.is_empty() && culprits.iter().all(is_in_time)
}

/// Returns two texts: what the run waits for, and the remedy.
fn describe(
    cluster: &ClusterState,
    run: &Run,
    wait: &Wait,
    who: &[&MemberName],
) -> (String, String) {
    let nodes = BTreeSet::from_iter(who.iter().map(|member| member.node()));
    let are_agents_up = nodes.iter().all(|node| cluster.is_up(node));
    let awaits_a_step = run.trains() || wait.kind == WaitKind::Members;
    let is_awaited = |member: &RunMember| who.contains(&&member.status.name);
    let named = list(who);
    let flag = format!("--run {}", shell_word(run.name.as_str()));
    let text = wait.text.clone();
    let cancel = match are_hung(cluster, run, wait, who) && run.goes_on_without(who) {
        true => {
            let members = who.iter().map(|member| shell_word(member.as_str()));
            let members = members.collect::<Vec<_>>().join(" ");
            format!("`zwerm evict {flag} {members}` lets the others go on")
        }
        false => format!("`zwerm step cancel {flag}` ends the wait with an error in every script"),
    };
    match wait.kind {
        WaitKind::Trigger => (
            format!("a trigger on {named}"),
            format!("`zwerm step trigger {flag}` starts it"),
        ),
        WaitKind::Quorum => {
            let members: Vec<_> = who.iter().map(|name| shell_word(name.as_str())).collect();
            let remedy = format!(
                "they may be going on without this side, which rejoins when it reaches them; if they are gone for good, `zwerm evict {flag} {}` lets it go on",
                members.join(" ")
            );
            (text, remedy)
        }
        WaitKind::Trainer => (
            format!("the trainer of {named} to hand over its tensors"),
            format!("it does so when it calls result(); {cancel}"),
        ),
        WaitKind::Members if are_agents_up && !run.live().any(is_awaited) => (
            text,
            format!("start the missing trainers under this run's name; {cancel}"),
        ),
        WaitKind::Links if run.shares() => (
            text,
            format!("`zwerm graph show {flag}` lists the vertices; {cancel}"),
        ),
        WaitKind::Links => (
            text,
            format!("`zwerm members` shows roles, links and cuts; {cancel}"),
        ),
        WaitKind::Members | WaitKind::Peers if is_any_catching_up(run, who) => (
            format!("{named}, of whom some are catching up"),
            "the run goes on when they have; `zwerm train list` says how far they are".to_owned(),
        ),
        WaitKind::Members | WaitKind::Peers if are_agents_up && awaits_a_step => (
            format!("{named}: the agent is up, the trainer has not stepped"),
            format!("see whether that trainer is slow or hung; {cancel}"),
        ),
        _ => (
            text,
            format!("look at {} and its links; {cancel}", list(&nodes)),
        ),
    }
}

/// The finding for a member that is frozen or evicted, and that its run therefore does not wait
/// for.
fn frozen_or_evicted(run: &Run, member: &RunMember) -> Option<Finding> {
    let name = &member.status.name;
    let goes_on = run.goes_on_without(&[]);
    let eviction = member.node.member_log.eviction(run.name, name);
    let (kind, severity, state, remedy) = match eviction {
        Some(eviction) => (
            FindingKind::MemberEvicted,
            Severity::Note,
            format!("{} evicted {name}", eviction.by),
            "end or restart that trainer; if it steps again, it rejoins",
        ),
        None if member.status.frozen => (
            FindingKind::TrainerFrozen,
            Severity::Warning,
            format!("the trainer of {name} is frozen"),
            "resume that process (`kill -CONT`), and it rejoins by itself",
        ),
        None => return None,
    };
    let run = run.name;
    let (severity, consequence) = match goes_on {
        true => (severity, "goes on"),
        false => (Severity::Grave, "cannot go on"),
    };
    let text = format!("{state}, and run {run} {consequence} without it");
    let finding = Finding::new(format!("frozen:{run}:{name}"), kind, text, remedy);
    // An evicted member may only be in a long evaluation.
    let doubt = if eviction.is_some() {
        Doubt::MayBeHealthy
    } else {
        Doubt::None
    };
    let restart = hangs::restart_of(&[*member], doubt);
    let finding = finding
        .with_remedies(restart)
        .with_remedies([Remedy::ShowMembers(run.clone())]);
    Some(
        finding
            .with_severity(severity)
            .in_run(run)
            .on([name.node()]),
    )
}

/// The finding for a member that could not learn how a round ended.
fn outcome_unknown(member: &RunMember) -> Option<Finding> {
    let name = &member.status.name;
    let run = &member.status.run;
    member.status.is_outcome_unknown.then(|| {
        let text =
            format!("{name} could not learn how a round of run {run} ended, and may be behind");
        let remedy = "its next round brings it level with the others";
        let id = format!("behind:{run}:{name}");
        let kind = FindingKind::MemberBehind;
        Finding::new(id, kind, text, remedy)
            .in_run(run)
            .on([name.node()])
    })
}

/// The findings for recently failed steps, including those of members that have since continued or
/// left. Each cause is given once.
fn failed_steps(cluster: &ClusterState) -> Vec<Finding> {
    let mut faults = BTreeMap::<(&RunName, Option<MemberName>), Fault>::new();
    for node in cluster.live() {
        for member in &node.averaging.members {
            let Some(last) = &member.last else { continue };
            let Some(Outcome::Failed { fault, .. }) = &last.step.outcome else {
                continue;
            };
            let is_recent = last.ended_ago + node.averaging_age < RECENT;
            let has_other_finding = match fault.kind {
                FaultKind::Behind | FaultKind::Drifted => true,
                FaultKind::NotFinite => member.shares.is_some(),
                _ => false,
            };
            if is_recent && !has_other_finding {
                let key = (&member.run, fault.member.clone());
                faults.entry(key).or_insert_with(|| fault.clone());
            }
        }
        for incident in (node.member_log.incidents.iter()).filter(|m| node.uptime() - m.at < RECENT)
        {
            let kind = match incident.kind {
                IncidentKind::NotFinite => FaultKind::NotFinite,
                IncidentKind::Mismatch => FaultKind::Mismatch,
                IncidentKind::Drifted => FaultKind::Drifted,
                IncidentKind::LeftOut => continue,
                IncidentKind::Other => FaultKind::Other,
            };
            let fault = || Fault::of(kind, &incident.member, incident.text.clone());
            let key = (&incident.run, Some(incident.member.clone()));
            faults.entry(key).or_insert_with(fault);
        }
    }
    let finding = |((run, culprit), fault): ((&RunName, Option<MemberName>), Fault)| {
        let id = format!(
            "failed:{run}:{}",
            culprit.as_ref().map_or("", MemberName::as_str)
        );
        let finding = match fault.kind {
            FaultKind::Drifted => Finding::new(
                id,
                FindingKind::ReplicaDrifted,
                format!("the replicas of run {run} disagreed: {}", fault.text),
                "it reloads the others' state; if that recurs, compare its GPU and its libraries",
            ),
            _ => Finding::new(
                id,
                FindingKind::StepFailed,
                format!("a step of run {run} failed: {}", fault.text),
                fault.hint().unwrap_or("`zwerm events` has the details"),
            ),
        };
        finding.in_run(run).on(culprit.map(|name| name.node()))
    };
    faults.into_iter().map(finding).collect()
}
