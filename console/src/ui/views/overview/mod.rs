//! The Overview: what needs attention, and a line for each run, model, store and recent job.
//!
//! Start at `OverviewView::draw`, which stacks the panels.

mod attention;
mod services;

use std::collections::BTreeSet;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::averaging::WaitKind;
use zwerm_core::cluster::RunName;
use zwerm_core::diagnosis::{ClusterState, Finding, Run};

use self::attention::Attention;
use super::{log, steps, training};
use crate::show;
use crate::theme::Tone;
use crate::ui::actions;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{Column, Table, Text, headings, lines, panel, paragraph, plain};

const COLUMNS: [Column; 5] = [
    ("RUN", 6),
    ("ROUND", 0),
    ("STAGE", 21),
    ("WAITING FOR", 11),
    ("LAST ROUND", 20),
];

#[derive(Default)]
pub struct OverviewView {
    selected: Option<Row>,
    /// Until the user has moved the selection, it stays on the top row.
    has_moved: bool,
}

/// What can be selected. The findings come first, and then the runs.
#[derive(Clone, PartialEq)]
enum Row {
    /// By its id.
    Finding(String),
    Run(RunName),
}

impl OverviewView {
    fn selected_finding<'a>(&self, shared: &'a Shared) -> Option<&'a Finding> {
        let Some(Row::Finding(id)) = &self.selected else {
            return None;
        };
        shared.findings.iter().find(|finding| finding.id == *id)
    }

    fn draw_runs(&self, frame: &mut Frame, area: Rect, context: &ViewContext, runs: &[Run]) {
        let inside = panel(frame, area, context.theme, "Runs");
        if runs.is_empty() && !context.filter.hides_rows() {
            let text = "No trainer is attached. Press a to try an all-reduce of generated data.";
            return paragraph(frame, inside, context.theme, text, Tone::Faint);
        }
        let is_selected =
            |run: &Run| matches!(&self.selected, Some(Row::Run(name)) if name == run.name);
        let table = Table {
            columns: COLUMNS,
            items: runs,
            selected: runs.iter().position(is_selected),
        };
        table.draw(frame, inside, context.theme, run_row);
    }
}

impl View for OverviewView {
    fn title(&self) -> &'static str {
        "Overview"
    }

    fn help(&self) -> &'static [&'static str] {
        &["x puts the selected finding's remedy at the prompt"]
    }

    fn key_hints(&self, context: &ViewContext) -> &'static [KeyHint] {
        match context.demo {
            Some(_) => &[
                ("Enter", "details"),
                ("t", "trigger"),
                ("K", "kill a node"),
                ("c", "cancel"),
                ("a", "all-reduce"),
                ("x", "remedy"),
            ],
            None => &[
                ("Enter", "details"),
                ("t", "trigger"),
                ("c", "cancel"),
                ("a", "all-reduce"),
                ("x", "remedy"),
                ("s", "shuffle"),
                ("/", "filter"),
            ],
        }
    }

    fn sort_columns(&self) -> Vec<&'static str> {
        headings(&COLUMNS)
    }

    fn lists_runs(&self) -> bool {
        true
    }

    fn selected_run(&self, context: &ViewContext) -> Option<RunName> {
        match self.selected.as_ref()? {
            Row::Run(run) => Some(run.clone()),
            Row::Finding(_) => self.selected_finding(context)?.run.clone(),
        }
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, cluster_state: &ClusterState) {
        let findings = attention::shown_findings(context)
            .into_iter()
            .map(|finding| Row::Finding(finding.id.clone()));
        let runs = shown_runs(context, cluster_state)
            .into_iter()
            .map(|run| Row::Run(run.name.clone()));
        let rows: Vec<_> = findings.chain(runs).collect();
        if !self.has_moved {
            self.selected = None;
        }
        self.has_moved |= by != 0;
        move_selection(&mut self.selected, &rows, by);
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        Ok(match (key, self.selected_finding(context)) {
            (KeyCode::Enter, Some(finding)) => Outcome::ShowFinding(finding.clone().into()),
            (KeyCode::Enter, None) => Outcome::Open(Subject::Member {
                run: self.selected_run(context),
                node: None,
            }),
            (KeyCode::Char('x'), Some(finding)) => actions::suggest_remedy(finding),
            _ => Outcome::Ignored,
        })
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let theme = context.theme;
        let height = usize::from(area.height);
        let runs = shown_runs(context, cluster_state);
        let services = services::summary_lines(cluster_state, theme);
        let attention = Attention::new(
            context,
            self.selected_finding(context),
            actions::run_to_trigger(context, self.selected_run(context)),
            usize::from(area.width).saturating_sub(4),
            (height / 2).saturating_sub(2).max(2),
        );
        // `take` gives each panel, from the top, room for its `lines` and its frame while any room
        // is left. A panel is hidden if it has no lines, or no room for `min_lines`.
        let mut rows_left = height;
        let mut take = |lines: usize, min_lines: usize| {
            let is_shown = lines > 0 && rows_left >= min_lines + 2;
            let rows = if is_shown {
                (lines + 2).min(rows_left)
            } else {
                0
            };
            rows_left -= rows;
            Constraint::Length(rows as u16)
        };
        let heights = [
            take(attention.height(), 0),
            take(runs.len().clamp(1, (height / 4).max(1)) + 1, 1),
            take(
                training::summary_height(context, cluster_state, area.width),
                1,
            ),
            take(services.len(), 1),
            take(height, 1),
        ];
        let [
            attention_area,
            runs_area,
            training_area,
            services_area,
            events_area,
        ] = Layout::vertical(heights).areas(area);
        attention.draw(frame, attention_area, theme);
        self.draw_runs(frame, runs_area, context, &runs);
        let inside = panel(frame, training_area, theme, "Training");
        training::draw_summary(frame, inside, context, cluster_state);
        let inside = panel(
            frame,
            services_area,
            theme,
            "Tasks, models, stores and jobs",
        );
        lines(frame, inside, theme, &services);
        let inside = panel(frame, events_area, theme, "Latest events");
        log::draw_latest_events(frame, inside, context);
    }
}

fn shown_runs<'a>(context: &ViewContext, cluster_state: &'a ClusterState) -> Vec<Run<'a>> {
    context.filter.apply(cluster_state.runs(), run_row)
}

fn run_row(run: &Run) -> [Text; 5] {
    let mut waits = run.steps().filter_map(|step| step.wait.as_ref());
    let waiting_for = if waits.any(|wait| wait.kind == WaitKind::Trigger) {
        "a trigger".to_owned()
    } else {
        let due = run.steps().filter(|step| !step.is_ahead_of_time());
        let members: BTreeSet<_> = due.flat_map(|step| &step.waiting_for).collect();
        steps::member_names(members)
    };
    let (stage, _) = run.stage();
    [
        plain(run.name),
        plain(run.round()),
        (show::run_stage(run), steps::stage_tone(stage)),
        plain(waiting_for),
        plain(show::last_round(run)),
    ]
}
