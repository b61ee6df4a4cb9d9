//! Findings about trainers that exited without closing their members.

use std::collections::BTreeMap;

use super::{ClusterState, Finding, FindingKind, Remedy, Run, Severity};
use crate::cluster::{Departure, Duration, RunName, list, shell_word};

/// How long a lost trainer needs attention, before it becomes a note.
const URGENT: Duration = Duration::from_secs(3_600);
/// How long a lost trainer stays a finding.
const REMEMBERED: Duration = Duration::from_secs(86_400);
/// Trainers that exited within this time of a run's last trainer are reported together with it.
const TOGETHER: Duration = Duration::from_secs(600);

/// At most one finding for each run, from the departures in the live nodes' member logs.
pub(super) fn findings(cluster: &ClusterState, runs: &[Run]) -> Vec<Finding> {
    let mut by_run = BTreeMap::<_, Vec<_>>::new();
    for node in cluster.live() {
        for left in &node.member_log.departures {
            let ago = node.uptime() - left.at;
            by_run.entry(&left.run).or_default().push((ago, left));
        }
    }
    let of_run = |(name, mut departures): (&RunName, Vec<(Duration, &Departure)>)| {
        departures.sort_by_key(|(ago, _)| *ago);
        let run = runs.iter().find(|run| run.name == name);
        finding(
            name,
            run.filter(|run| run.trainers().next().is_some()),
            departures,
        )
    };
    by_run.into_iter().filter_map(of_run).collect()
}

/// The finding for one run's departures, which come latest first. `rest` is the run, if it has a
/// trainer left.
fn finding(
    run: &RunName,
    rest: Option<&Run>,
    mut all: Vec<(Duration, &Departure)>,
) -> Option<Finding> {
    let &(last_ago, last) = all.first()?;
    let has_vanished = rest.is_none() && last.vanished;
    let limit = match rest {
        Some(_) => REMEMBERED,
        None if has_vanished => REMEMBERED.min(last_ago + TOGETHER),
        None => TOGETHER,
    };
    all.retain(|(ago, left)| left.vanished && *ago <= limit);
    let ago = all.first()?.0;
    all.sort_by_key(|(_, left)| &left.member);
    let members: Vec<_> = all.iter().map(|(_, left)| left.member.clone()).collect();
    let who = list(&members);
    let is_stuck = rest.is_some_and(|rest| !rest.goes_on_without(&[]));
    let raised = all
        .iter()
        .find_map(|(_, left)| Some((&left.member, left.exception.as_ref()?)));
    let (kind, mut text, then) = match has_vanished {
        true => (
            FindingKind::RunVanished,
            format!("run {run} has no trainer left: {who} vanished without closing, {ago} ago"),
            "start the run again",
        ),
        false => (
            FindingKind::TrainerGone,
            format!(
                "run {run} lost {who} {ago} ago: the trainer vanished without closing{}",
                if is_stuck {
                    ", and too few are left to go on"
                } else {
                    ""
                }
            ),
            "started again, it rejoins",
        ),
    };
    let advice = match raised {
        Some((member, exception)) => {
            text += &format!("; {member} raised {exception}");
            "its output has the traceback"
        }
        None => "look in its output and in dmesg for a crash or an out-of-memory kill",
    };
    let remedy = format!(
        "{advice}; {then}, or `zwerm evict --run {} MEMBER` accepts the loss",
        shell_word(run.as_str())
    );
    // A script that fails as it starts has lost nothing, and its user is still looking at it.
    let had_begun = all.iter().any(|(_, left)| left.had_rounds);
    let severity = match rest {
        Some(_) if is_stuck => Severity::Grave,
        _ if ago >= URGENT => Severity::Note,
        None if has_vanished && had_begun => Severity::Grave,
        None if !has_vanished => Severity::Note,
        _ => Severity::Warning,
    };
    let each = (all.iter().take(3)).map(|(ago, left)| format!("{} went {ago} ago", left.member));
    let finding = Finding::new(format!("gone:{run}"), kind, text, remedy)
        .with_severity(severity)
        .in_run(run)
        .on(members.iter().map(|member| member.node()))
        .with_evidence(each);
    Some(finding.with_remedies([Remedy::AcceptLoss(run.clone(), members)]))
}
