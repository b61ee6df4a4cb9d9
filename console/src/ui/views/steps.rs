//! The Steps view: every member's stage, and whom it waits for.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::averaging::{MemberRole, MemberStatus, Outcome, Stage, StepStatus, WaitKind};
use zwerm_core::cluster::{Duration, MemberName, count};
use zwerm_core::diagnosis::RunMember;

use super::widgets::{Table, Text, panel, prose};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::{Theme, Tone};

pub const COLUMNS: [(&str, usize); 8] = [
    ("RUN", 6),
    ("MEMBER", 6),
    ("STAGE", 17),
    ("WEIGHT", 6),
    ("LEFT", 6),
    ("MOVED", 6),
    ("RATE", 8),
    ("WAITING FOR", 0),
];

pub fn members(model: &Model) -> Vec<RunMember<'_>> {
    model.arrangement().apply(model.members(), row)
}

pub fn tone(stage: Stage) -> Tone {
    match stage {
        Stage::LookingForGroup => Tone::Busy,
        Stage::AwaitingTrigger | Stage::Unknown => Tone::Warning,
        Stage::RunningAllreduce => Tone::Good,
        Stage::Idle | Stage::Finished => Tone::Faint,
    }
}

pub fn names<'a>(members: impl IntoIterator<Item = &'a MemberName>) -> String {
    let names: Vec<_> = members
        .into_iter()
        .take(32)
        .map(MemberName::as_str)
        .collect();
    show::or_dash((!names.is_empty()).then(|| names.join(" ")))
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model) {
    let (theme, members) = (model.theme, members(model));
    let selected = members
        .iter()
        .position(|member| Some(&member.status.id) == model.member.as_ref());
    let below = if selected.is_some() && area.height >= 14 {
        7
    } else {
        0
    };
    let [top, bottom] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(below)]).areas(area);
    let inside = panel(
        frame,
        top,
        theme,
        &format!("Steps of {}", count(members.len(), "member")),
    );
    if members.is_empty() && !model.arrangement().hides_rows() {
        return prose(
            frame,
            inside,
            theme,
            &[("No trainer is attached.".to_owned(), Tone::Faint)],
        );
    }
    Table {
        columns: COLUMNS,
        items: &members,
        selected,
    }
    .draw(frame, inside, theme, row);
    if let Some(member) = selected.map(|index| &members[index]) {
        let inside = panel(
            frame,
            bottom,
            theme,
            &format!("{} in run {}", member.status.name, member.status.run),
        );
        prose(frame, inside, theme, &details(member, theme));
    }
}

/// An idle member's row shows the figures of its last step, faintly.
fn row(member: &RunMember) -> [Text; 8] {
    let status = member.status;
    let (stage, step, figures) = match member.step() {
        Some(step) => (
            (show::stage(step.stage), tone(step.stage)),
            Some(step),
            Tone::Plain,
        ),
        None if member.is_lost() => (("node down".to_owned(), Tone::Bad), None, Tone::Faint),
        None if member.is_catching_up() => {
            (("catching up".to_owned(), Tone::Warning), None, Tone::Faint)
        }
        None if member.is_evicted() => (("evicted".to_owned(), Tone::Warning), None, Tone::Faint),
        None if status.frozen => (("trainer frozen".to_owned(), Tone::Bad), None, Tone::Faint),
        None => (
            ("idle".to_owned(), Tone::Faint),
            status.last.as_ref().map(|last| &last.step),
            Tone::Faint,
        ),
    };
    let awaited = member
        .step()
        .map(|step| match step.wait.as_ref().map(|wait| wait.kind) {
            Some(WaitKind::Trigger) => "its trigger".to_owned(),
            Some(WaitKind::Trainer | WaitKind::Compute) => "its trainer".to_owned(),
            Some(WaitKind::Members) if step.waiting_for.is_empty() => "more members".to_owned(),
            Some(WaitKind::Links) if status.role == MemberRole::Auxiliary => "a group".to_owned(),
            Some(WaitKind::Links) if step.waiting_for.is_empty() => "links".to_owned(),
            _ => names(&step.waiting_for),
        });
    [
        (status.run.to_string(), Tone::Plain),
        (status.name.to_string(), Tone::Plain),
        stage,
        (
            show::or_dash(step.map(|step| show::weight(step.weight))),
            figures,
        ),
        (show::or_dash(step.and_then(|step| step.time_left)), figures),
        (show::or_dash(step.map(show::moved)), figures),
        (
            show::or_dash(step.and_then(|step| step.rate).map(show::rate)),
            figures,
        ),
        (show::or_dash(awaited), figures),
    ]
}

fn details(member: &RunMember, theme: Theme) -> Vec<Text> {
    let status = member.status;
    let mut texts = member
        .step()
        .map_or(Vec::new(), |step| under_way(step, theme));
    if member.is_lost() {
        texts.push((
            format!(
                "Its node is down. This was true {} ago:",
                member.node.averaging_age
            ),
            Tone::Bad,
        ));
    }
    if status.requested {
        texts.push((
            "It has been asked to average at its next safe point.".to_owned(),
            Tone::Busy,
        ));
    }
    let behind = if status.behind {
        ", and may be behind"
    } else {
        ""
    };
    texts.push((
        format!(
            "{}, and is at round {}{behind}.{}",
            holdings(status),
            status.round,
            duties(status)
        ),
        Tone::Plain,
    ));
    for (node, cut) in status.cuts.iter().take(3) {
        texts.push((format!("To it, {node} {}.", cut.as_str()), Tone::Warning));
    }
    if let Some((last, outcome)) = status
        .last
        .as_ref()
        .and_then(|last| Some((last, last.step.outcome.as_ref()?)))
    {
        let tone = if matches!(outcome, Outcome::Done(_)) {
            Tone::Faint
        } else {
            Tone::Warning
        };
        texts.push((
            format!(
                "Last step, {} ago: {outcome}.",
                last.ended_ago + member.node.averaging_age
            ),
            tone,
        ));
    }
    texts
}

fn holdings(status: &MemberStatus) -> String {
    let size = show::size(status.bytes);
    let codec = match show::codec(status).as_str() {
        "none" => String::new(),
        codec => format!(", sent as {codec}"),
    };
    match status.role {
        MemberRole::Auxiliary => "It is an auxiliary with no tensors".to_owned(),
        MemberRole::Client => format!("It is a client with {size} of tensors{codec}"),
        MemberRole::Full => format!("It has {size} of tensors{codec}"),
    }
}

fn duties(status: &MemberStatus) -> String {
    let link = show::link(status).map(|link| format!(" Its link is {link}."));
    let share = show::share(status).map(|share| format!(" It reduces {share}."));
    link.into_iter().chain(share).collect()
}

fn under_way(step: &StepStatus, theme: Theme) -> Vec<Text> {
    let mut texts = Vec::new();
    if let Some(wait) = &step.wait {
        texts.push((
            format!(
                "Step {} has waited {} for {}.",
                step.id, wait.seconds, wait.text
            ),
            tone(step.stage),
        ));
    }
    let mut facts = match (step.has_deadline, show::or_dash(step.time_left)) {
        (true, left) => format!("Its deadline is in {left}."),
        (false, _) if step.time_left.is_none() => "It has no time limit.".to_owned(),
        (false, left) => format!("It gives up after {left} more without progress."),
    };
    if let Some(span) = step.scheduled_in.filter(|span| *span > Duration::ZERO) {
        facts += &format!(" It expects to be ready in {span}.");
    }
    if step.retries > 0 {
        facts += &format!(
            " It has had {}.",
            count(step.retries as usize, "failed attempt")
        );
    }
    texts.push((facts, Tone::Plain));
    texts.extend(
        step.last_fault
            .iter()
            .map(|fault| (format!("The last: {}.", fault.text), Tone::Warning)),
    );
    if step.stage == Stage::RunningAllreduce && step.bytes_expected > 0 {
        let bar = theme.bar(step.bytes_moved as f64 / step.bytes_expected as f64, 24);
        let (moved, expected) = (
            show::size(step.bytes_moved),
            show::size(step.bytes_expected),
        );
        texts.push((format!("{bar} {moved} of {expected}"), Tone::Good));
    }
    texts.extend(
        step.warnings
            .iter()
            .map(|warning| (format!("Warning: {warning}."), Tone::Warning)),
    );
    texts
}
