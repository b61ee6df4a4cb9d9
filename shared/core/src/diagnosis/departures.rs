//! Findings about trainers that went without closing their members.

use std::collections::BTreeMap;

use super::{Finding, FindingKind, Picture, Run, Severity};
use crate::cluster::{Departure, RunName, Span, list};

/// A run that vanished is a warning for this long, and then a note for that long.
const URGENT: Span = Span::secs(3_600);
const REMEMBERED: Span = Span::secs(86_400);
/// How long one trainer is missed by a run that goes on.
const MISSED: Span = Span::secs(600);

pub(super) fn findings(picture: &Picture, runs: &[Run]) -> Vec<Finding> {
    let mut by_run = BTreeMap::<_, Vec<_>>::new();
    for node in picture.live() {
        for left in &node.logbook.departures {
            let ago = node.uptime() - left.at;
            by_run.entry(&left.run).or_default().push((ago, left));
        }
    }
    let of_run = |(name, mut departures): (&RunName, Vec<(Span, &Departure)>)| {
        departures.sort_by_key(|(ago, _)| *ago);
        let run = runs.iter().find(|run| run.name == name);
        let goes_on = run.is_some_and(|run| run.trainers().next().is_some());
        finding(name, goes_on, departures)
    };
    by_run.into_iter().filter_map(of_run).collect()
}

/// The latest departure comes first.
fn finding(run: &RunName, goes_on: bool, mut all: Vec<(Span, &Departure)>) -> Option<Finding> {
    let &(last_ago, last) = all.first()?;
    let has_vanished = !goes_on && last.vanished;
    let limit = match has_vanished {
        true => REMEMBERED.min(last_ago + MISSED),
        false => MISSED,
    };
    all.retain(|(ago, left)| left.vanished && *ago <= limit);
    let ago = all.first()?.0;
    all.sort_by_key(|(_, left)| &left.member);
    let who = list(all.iter().map(|(_, left)| &left.member));
    let look = "look in its output and in dmesg for a crash or an out-of-memory kill";
    let id = format!("gone:{run}");
    let finding = match has_vanished {
        true => Finding::new(
            id,
            FindingKind::RunVanished,
            format!("run {run} has no trainer left: {who} vanished without closing, {ago} ago"),
            format!("{look}, and start the run again"),
        ),
        false => Finding::new(
            id,
            FindingKind::TrainerGone,
            format!("run {run} lost {who} {ago} ago: the trainer vanished without closing"),
            format!("{look}; started again, it rejoins"),
        ),
    };
    let severity = match has_vanished && ago < URGENT {
        true => Severity::Warning,
        false => Severity::Note,
    };
    let each = (all.iter().take(3)).map(|(ago, left)| format!("{} went {ago} ago", left.member));
    let nodes = all.iter().map(|(_, left)| left.member.node());
    Some(finding.rated(severity).in_run(run).on(nodes).shown_by(each))
}
