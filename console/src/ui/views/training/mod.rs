//! The Training view: a run's loss and samples a second, and the state of each member.

mod plot;
#[cfg(test)]
mod tests;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{RunName, count, list};
use zwerm_core::diagnosis::{ClusterState, Run, RunMember, describe_loading};

use self::plot::Metric;
use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{Column, Table, Text, lines, panel, paragraph, plain, wrap};

const COLUMNS: [Column; 5] = [
    ("MEMBER", 6),
    ("ROUND", 0),
    ("LOSS", 6),
    ("SAMPLES/S", 0),
    ("STATE", 0),
];
/// The most runs that the Overview plots.
const MAX_SUMMARISED: usize = 3;
const HOW_TO_START: &str = "No run is training. Wrap an optimizer in zwerm.Optimizer, or try the \
                      built-in trainer: zwerm train start --run sums";

#[derive(Default)]
pub struct TrainingView {
    selected: Option<RunName>,
}

impl View for TrainingView {
    fn title(&self) -> &'static str {
        "Training"
    }

    fn short_title(&self) -> &'static str {
        "Train"
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        &[
            ("a", "average now"),
            ("c", "cancel"),
            ("Enter", "rounds"),
            ("j/k", "select"),
        ]
    }

    fn lists_runs(&self) -> bool {
        true
    }

    fn selected_run(&self, _: &ViewContext) -> Option<RunName> {
        self.selected.clone()
    }

    fn move_selection(&mut self, by: isize, _: &ViewContext, cluster_state: &ClusterState) {
        let runs = training_runs(cluster_state);
        move_selection(&mut self.selected, runs.iter().map(|run| run.name), by);
    }

    fn on_key(&mut self, key: KeyCode, _: &ViewContext) -> KeyResult {
        Ok(match key {
            KeyCode::Enter => Outcome::Open(Subject::Rounds(self.selected.clone())),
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
        let runs = training_runs(cluster_state);
        let is_selected = |run: &Run| Some(run.name) == self.selected.as_ref();
        let Some(index) = runs.iter().position(is_selected) else {
            let inside = panel(frame, area, theme, "Training");
            let text = why_demo_does_not_train(context).unwrap_or(HOW_TO_START);
            return paragraph(frame, inside, theme, text, Tone::Faint);
        };
        let run = &runs[index];
        let mut members = run.members.clone();
        members.sort_by_key(|member| !member.is_catching_up());
        let rows = members.len().min(usize::from(area.height) / 3) as u16;
        let [loss_area, rate_area, members_area] = Layout::vertical([
            Constraint::Fill(3),
            Constraint::Fill(2),
            Constraint::Length(rows + 3),
        ])
        .areas(area);
        plot::draw_chart(frame, loss_area, theme, cluster_state, run, Metric::Loss);
        plot::draw_chart(frame, rate_area, theme, cluster_state, run, Metric::Rate);
        let mut title = format!(
            "{} at round {}",
            count(members.len(), "member"),
            run.round()
        );
        if runs.len() > 1 {
            title += &format!(
                " (run {} of {}: j and k show the others)",
                index + 1,
                runs.len()
            );
        }
        let inside = panel(frame, members_area, theme, &title);
        let table = Table {
            columns: COLUMNS,
            items: &members,
            selected: None,
        };
        table.draw(frame, inside, theme, |member| row(member, theme));
    }
}

/// The lines that [`draw_summary`] needs, in a panel of that width.
pub fn summary_height(shared: &Shared, cluster_state: &ClusterState, width: u16) -> usize {
    match (
        training_runs(cluster_state).len(),
        why_demo_does_not_train(shared),
    ) {
        (0, Some(reason)) => wrap(reason, width.saturating_sub(4).into(), "").len(),
        (runs, _) => runs.min(MAX_SUMMARISED),
    }
}

/// For the Overview: a line with two small plots for each run.
pub fn draw_summary(frame: &mut Frame, area: Rect, shared: &Shared, cluster_state: &ClusterState) {
    let theme = shared.theme;
    let runs = training_runs(cluster_state);
    if runs.is_empty()
        && let Some(reason) = why_demo_does_not_train(shared)
    {
        return paragraph(frame, area, theme, reason, Tone::Warning);
    }
    let columns = Layout::horizontal([
        Constraint::Length(10),
        Constraint::Length(12),
        Constraint::Fill(1),
        Constraint::Length(15),
        Constraint::Fill(1),
    ])
    .spacing(1);
    for (run, line) in runs.iter().zip(area.rows()) {
        let [name, loss_label, loss_plot, rate_label, rate_plot] = columns.areas(line);
        lines(frame, name, theme, &[plain(run.name)]);
        for (metric, label, room) in [
            (Metric::Loss, loss_label, loss_plot),
            (Metric::Rate, rate_label, rate_plot),
        ] {
            lines(frame, label, theme, &[plain(metric.latest(run))]);
            let history = cluster_state.history(run.name, room.width.into());
            plot::draw_columns(frame, room, theme, &history, metric);
        }
    }
}

fn training_runs(cluster_state: &ClusterState) -> Vec<Run<'_>> {
    let runs = cluster_state.runs().into_iter();
    runs.filter(Run::trains).collect()
}

fn why_demo_does_not_train(shared: &Shared) -> Option<&str> {
    shared.demo.as_ref()?.no_training.as_deref()
}

fn row(member: &RunMember, theme: Theme) -> [Text; 5] {
    let status = member.status;
    let due_step = member.step().filter(|step| !step.is_ahead_of_time());
    let state = match due_step.and_then(|step| step.wait.as_ref()) {
        _ if member.is_lost() => ("node down".to_owned(), Tone::Bad),
        _ if member.is_evicted() => ("evicted".to_owned(), Tone::Warning),
        _ if status.frozen => ("trainer frozen".to_owned(), Tone::Bad),
        _ if member.is_catching_up() => (catching_up(member, theme), Tone::Warning),
        Some(wait) => (format!("waiting for {}", wait.text), Tone::Busy),
        None => ("computing".to_owned(), Tone::Good),
    };
    let curve = member.curve().filter(|_| !member.is_lost());
    let figure = |value: Option<f32>| plain(show::or_dash(value.map(f64::from).map(show::figure)));
    [
        plain(&status.name),
        plain(status.round),
        figure(curve.and_then(|curve| curve.loss)),
        figure(curve.and_then(|curve| curve.rate)),
        state,
    ]
}

/// How far a joiner has come with loading the run's state.
fn catching_up(member: &RunMember, theme: Theme) -> String {
    if let Some(loading) = member.loading()
        && let (Some(fraction), Some(total), Some(rate)) =
            (loading.fraction(), loading.total, loading.rate)
    {
        return format!(
            "catching up {} {}% of {} from {}, {}",
            theme.bar(fraction, 8),
            (100.0 * fraction).floor(),
            show::size(total),
            list(&loading.from),
            show::rate(rate)
        );
    }
    format!("catching up: {}", describe_loading(member.loading()))
}
