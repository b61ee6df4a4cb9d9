//! The Overview: what needs attention, the runs, and the latest jobs and events.

use std::collections::BTreeSet;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::averaging::WaitKind;
use zwerm_core::cluster::{Role, count};
use zwerm_core::diagnosis::{Finding, FindingKind, Picture, Run, Severity};
use zwerm_core::jobs::JobStatus;

use super::widgets::{Table, Text, lines, panel, prose, wrap};
use super::{log, steps, training};
use crate::orders::Reach;
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::Tone;

const MAX_JOBS: usize = 3;

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, picture: &Picture) {
    let (theme, runs, jobs) = (model.theme, picture.runs(), jobs(picture));
    let mut attention = attention(model, usize::from(area.width).saturating_sub(4));
    let room = (usize::from(area.height) / 2).saturating_sub(2).max(2);
    if attention.len() > room {
        attention.truncate(room - 1);
        attention.push((
            format!("`zwerm why` lists all {}", model.findings.len()),
            Tone::Faint,
        ));
    }
    let framed = |lines: usize| Constraint::Length(lines.min(1_000) as u16 + 2);
    let for_jobs = if jobs.is_empty() {
        Constraint::Length(0)
    } else {
        framed(jobs.len())
    };
    let for_runs = framed(runs.len().clamp(1, (usize::from(area.height) / 3).max(1)) + 1);
    let for_training = match training::summary_height(model, area.width) {
        0 => Constraint::Length(0),
        height => framed(height),
    };
    let [top, middle, training_area, job_area, bottom] = Layout::vertical([
        framed(attention.len().max(2)),
        for_runs,
        for_training,
        for_jobs,
        Constraint::Fill(1),
    ])
    .areas(area);

    let inside = panel(frame, top, theme, "Needs attention");
    lines(frame, inside, theme, &attention);
    let inside = panel(frame, middle, theme, "Runs");
    if runs.is_empty() {
        let text = "No trainer is attached. Press a to try an all-reduce of generated data.";
        prose(frame, inside, theme, &[(text.to_owned(), Tone::Faint)]);
    } else {
        let columns = [
            ("RUN", 6),
            ("ROUND", 0),
            ("STAGE", 21),
            ("WAITING FOR", 11),
            ("LAST ROUND", 20),
        ];
        let selected = runs
            .iter()
            .position(|run| Some(run.name) == model.run.as_ref());
        Table {
            columns,
            items: &runs,
            selected,
        }
        .draw(frame, inside, theme, run_row);
    }
    let inside = panel(frame, training_area, theme, "Training");
    training::summary(frame, inside, model, picture);
    let inside = panel(frame, job_area, theme, "Jobs");
    lines(frame, inside, theme, &jobs);
    if bottom.height >= 3 {
        let inside = panel(frame, bottom, theme, "Latest events");
        log::latest(frame, inside, model);
    }
}

fn attention(model: &Model, width: usize) -> Vec<Text> {
    let describe = |finding: &Finding| {
        let (sign, tone) = match finding.severity {
            Severity::Grave => ('!', Tone::Bad),
            Severity::Warning => ('~', Tone::Warning),
            Severity::Note => ('-', Tone::Plain),
        };
        let may_command = matches!(model.reach, Reach::Role(Role::Operator) | Reach::OwnNode);
        let (remedy, remedy_tone) = match &finding.run {
            Some(run) if finding.kind == FindingKind::AwaitingTrigger && may_command => {
                let how = if model.run_to_trigger().as_ref() == Some(run) {
                    "Press"
                } else {
                    "Select it and press"
                };
                (format!("{how} t to trigger run {run}."), Tone::Busy)
            }
            _ => (finding.remedy.clone(), Tone::Faint),
        };
        let text = wrap(&format!("{sign} {}", finding.text), width, "  ")
            .into_iter()
            .map(move |line| (line, tone));
        text.chain(
            wrap(&format!("  {remedy}"), width, "  ")
                .into_iter()
                .map(move |line| (line, remedy_tone)),
        )
    };
    match (model.findings.is_empty(), &model.lost) {
        (true, None) => vec![(
            "Nothing: every node is up, and nobody is kept waiting.".to_owned(),
            Tone::Good,
        )],
        (true, Some(_)) => vec![(
            "Unknown: this console has lost its agent.".to_owned(),
            Tone::Bad,
        )],
        (false, _) => model.findings.iter().take(100).flat_map(describe).collect(),
    }
}

fn run_row(run: &Run) -> [Text; 5] {
    let awaited: BTreeSet<_> = run.steps().flat_map(|step| &step.waiting_for).collect();
    let awaited = match run
        .steps()
        .filter_map(|step| step.wait.as_ref())
        .any(|wait| wait.kind == WaitKind::Trigger)
    {
        true => "a trigger".to_owned(),
        false => steps::names(awaited),
    };
    [
        (run.name.to_string(), Tone::Plain),
        (run.round().to_string(), Tone::Plain),
        (show::run_stage(run), steps::tone(run.stage().0)),
        (awaited, Tone::Plain),
        (show::last_round(run), Tone::Plain),
    ]
}

/// One line for each of the latest jobs, from the share that says most about it.
fn jobs(picture: &Picture) -> Vec<Text> {
    let mut seen = BTreeSet::new();
    let newest_first = picture.live().flat_map(|node| node.jobs.iter().rev());
    let line = |job: &JobStatus| {
        let share = show::telling(picture.job(&job.id)).unwrap_or(job);
        let (word, tone) = (share.state.as_str(), super::jobs::tone(share.state));
        (
            format!(
                "{} {word} on {}: {}",
                job.id,
                count(job.nodes.len(), "node"),
                show::job_text(share)
            ),
            tone,
        )
    };
    newest_first
        .filter(|job| seen.insert(&job.id))
        .take(MAX_JOBS)
        .map(line)
        .collect()
}
