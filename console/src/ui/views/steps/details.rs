//! The Steps view's lower panel: the selected member and its step, in sentences.

use zwerm_core::averaging::{MemberRole, MemberStatus, Outcome, Stage, StepStatus};
use zwerm_core::cluster::{Duration, count};
use zwerm_core::diagnosis::RunMember;

use super::stage_tone;
use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::widgets::{Text, plain};

/// Describes the member's present step if it has one, then the member itself, and then its last
/// step.
pub fn describe(member: &RunMember, theme: Theme) -> Vec<Text> {
    let status = member.status;
    let age = member.node.averaging_age;
    let mut texts = match member.step() {
        Some(step) => describe_step(step, theme),
        None => Vec::new(),
    };
    if member.is_lost() {
        let text = format!("Its node is down. This was true {age} ago:");
        texts.push((text, Tone::Bad));
    }
    if status.requested {
        let text = "It has been asked to average at its next safe point.";
        texts.push((text.to_owned(), Tone::Busy));
    }
    texts.push(plain(describe_member(status)));
    for (node, cut) in status.cuts.iter().take(3) {
        texts.push((format!("To it, {node} {}.", cut.as_str()), Tone::Warning));
    }
    if let Some(last) = &status.last
        && let Some(outcome) = &last.step.outcome
    {
        let tone = match outcome {
            Outcome::Done(_) => Tone::Faint,
            _ => Tone::Warning,
        };
        let ago = last.ended_ago + age;
        texts.push((format!("Last step, {ago} ago: {outcome}."), tone));
    }
    texts
}

/// Describes the member's tensors, round, link, and share of the reducing.
fn describe_member(status: &MemberStatus) -> String {
    let size = show::size(status.bytes);
    let codec = match show::codec(status).as_str() {
        "none" => String::new(),
        codec => format!(", sent as {codec}"),
    };
    let mut text = match status.role {
        MemberRole::Auxiliary => "It is an auxiliary with no tensors".to_owned(),
        MemberRole::Client => format!("It is a client with {size} of tensors{codec}"),
        MemberRole::Full => format!("It has {size} of tensors{codec}"),
    };
    text += &format!(", and is at round {}", status.round);
    text += if status.is_outcome_unknown {
        ", and may be behind."
    } else {
        "."
    };
    if let Some(bandwidth) = show::bandwidth(status) {
        text += &format!(" Its link is {bandwidth}.");
    }
    if let Some(share) = show::reduced_share(status) {
        text += &format!(" It reduces {share}.");
    }
    text
}

fn describe_step(step: &StepStatus, theme: Theme) -> Vec<Text> {
    let mut texts = Vec::new();
    if let Some(wait) = &step.wait {
        let text = format!(
            "Step {} has waited {} for {}.",
            step.id, wait.seconds, wait.text
        );
        texts.push((text, stage_tone(step.stage)));
    }
    texts.push(plain(describe_limits(step)));
    if let Some(fault) = &step.last_fault {
        texts.push((format!("The last: {}.", fault.text), Tone::Warning));
    }
    if step.stage == Stage::RunningAllreduce && step.bytes_expected > 0 {
        let bar = theme.bar(step.bytes_moved as f64 / step.bytes_expected as f64, 24);
        let [moved, expected] = [step.bytes_moved, step.bytes_expected].map(show::size);
        texts.push((format!("{bar} {moved} of {expected}"), Tone::Good));
    }
    for warning in &step.warnings {
        texts.push((format!("Warning: {warning}."), Tone::Warning));
    }
    texts
}

/// Describes the step's time limit, when it expects to be ready, and its failed attempts.
fn describe_limits(step: &StepStatus) -> String {
    let mut text = match step.time_left {
        left if step.has_deadline => format!("Its deadline is in {}.", show::or_dash(left)),
        Some(left) => format!("It gives up after {left} more without progress."),
        None => "It has no time limit.".to_owned(),
    };
    if let Some(delay) = step.scheduled_in.filter(|delay| *delay > Duration::ZERO) {
        text += &format!(" It expects to be ready in {delay}.");
    }
    if step.retries > 0 {
        let attempts = count(step.retries as usize, "failed attempt");
        text += &format!(" It has had {attempts}.");
    }
    text
}
