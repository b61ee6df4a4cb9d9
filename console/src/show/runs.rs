//! Runs, their members and their steps as text.

use zwerm_core::averaging::{MemberStatus, Stage, StepStatus};
use zwerm_core::cluster::count;
use zwerm_core::diagnosis::Run;
use zwerm_proto::units::show_bandwidth;

use super::values::{or_dash, size};

pub fn stage(stage: Stage) -> String {
    stage.as_str().replace('_', " ")
}

pub fn bytes_moved(step: &StepStatus) -> String {
    or_dash((step.bytes_moved > 0).then(|| size(step.bytes_moved)))
}

/// The furthest stage of a run's members, and how many are in it: `awaiting trigger 3/4`.
pub fn run_stage(run: &Run) -> String {
    let total = run.live().count();
    match run.stage() {
        (Stage::Idle, 0) => "no live member".to_owned(),
        (Stage::Idle, _) if run.trains() => "computing".to_owned(),
        (Stage::LookingForGroup, members) if run.shares() => format!("waiting {members}/{total}"),
        (Stage::RunningAllreduce, members) if run.shares() => format!("mixing {members}/{total}"),
        _ if run.trains() && run.steps().all(StepStatus::is_ahead_of_time) => {
            "computing".to_owned()
        }
        (Stage::Idle, _) => "idle".to_owned(),
        (furthest, members) => format!("{} {members}/{total}", stage(furthest)),
    }
}

/// Such as `43s ago, took 1.3s`.
pub fn last_round(run: &Run) -> String {
    or_dash(
        run.last_round()
            .map(|(ago, took)| format!("{ago} ago, took {took}")),
    )
}

/// A run's line in `zwerm status`.
pub fn run_line(run: &Run) -> String {
    let last = run
        .last_round()
        .map_or(String::new(), |_| format!(" ({})", last_round(run)));
    let members = count(run.live().count(), "member");
    format!(
        "run {}: {members}, round {}{last}, {}",
        run.name,
        run.round(),
        run_stage(run)
    )
}

/// How a member's tensors are compressed, whether it averages or shares with neighbours.
pub fn codec(member: &MemberStatus) -> String {
    (member.shares.clone()).unwrap_or_else(|| member.codec.to_string())
}

/// The speed of a member's link, as measured or declared.
pub fn bandwidth(member: &MemberStatus) -> Option<String> {
    let source = if member.bandwidth_declared {
        " (declared)"
    } else {
        ""
    };
    Some(format!("{}{source}", show_bandwidth(member.bandwidth?)))
}

/// The part of the tensors that a member reduces in an all-reduce.
pub fn reduced_share(member: &MemberStatus) -> Option<String> {
    Some(format!("{:.0}%", 100.0 * member.share?))
}
