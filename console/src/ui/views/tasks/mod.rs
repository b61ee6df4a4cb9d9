//! The Tasks view: every task on each of its nodes, and the selected one's trainers and output.
//!
//! Start at `TasksView::draw`.

mod keys;
mod output;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{NodeName, TaskName};
use zwerm_core::diagnosis::{ClusterState, Finding, FindingKind, Remedy, TaskPart};
use zwerm_core::tasks::TaskState;
use zwerm_proto::console::ReplyPart;

use self::output::Output;
use crate::show;
use crate::theme::Tone;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{
    KeyHint, KeyResult, Outcome, Reply, StreamChange, Subject, View, ViewContext,
};
use crate::ui::widgets::{
    Table, Text, lines, list_panel, panel, paragraph, plain, severity_mark, wrap_toned,
};

const HOW_TO_START: &str = "There is no task. Start one with: zwerm launch --name NAME -- COMMAND";
/// The most trainers of the selected task that get a line.
const MAX_TRAINERS: usize = 3;

/// A task on one of its nodes.
type Key = (TaskName, NodeName);

#[derive(Default)]
pub struct TasksView {
    selected: Option<Key>,
    output: Output,
    /// The arrow keys scroll the output, and do not select a task.
    is_output_focused: bool,
}

impl View for TasksView {
    fn title(&self) -> &'static str {
        "Tasks"
    }

    fn help(&self) -> &'static [&'static str] {
        &["r/R restart here/all, s stop, e evict, b stacks, Enter scroll"]
    }

    fn key_hints(&self, context: &ViewContext) -> &'static [KeyHint] {
        if context.planner().is_err() {
            return &[("/", "filter"), ("j/k", "select")];
        }
        &[
            ("r/R", "restart"),
            ("s", "stop"),
            ("e", "evict"),
            ("b", "stacks"),
            ("Enter", "scroll"),
            ("/", "filter"),
            ("j/k", "select"),
        ]
    }

    fn sort_columns(&self) -> Vec<&'static str> {
        show::TASK_COLUMNS.into()
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, cluster_state: &ClusterState) {
        let keys: Vec<_> = shown_parts(context, cluster_state)
            .iter()
            .map(key_of)
            .collect();
        if self.is_output_focused {
            self.output.scroll(by);
        }
        move_selection(
            &mut self.selected,
            keys.iter(),
            if self.is_output_focused { 0 } else { by },
        );
    }

    fn select(&mut self, subject: &Subject, context: &ViewContext) -> bool {
        let finding = match subject {
            Subject::Tasks => return true,
            Subject::Finding(finding) => finding,
            _ => return false,
        };
        let parts = context.cluster_state.iter().flat_map(ClusterState::tasks);
        let Some(part) = parts.into_iter().find(|part| is_about(finding, part)) else {
            return false;
        };
        self.selected = Some(key_of(&part));
        true
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Enter => self.is_output_focused = !self.is_output_focused,
            KeyCode::Esc if self.is_output_focused => self.is_output_focused = false,
            KeyCode::Char(letter) => return keys::command(letter, self.selected.as_ref(), context),
            _ => return Ok(Outcome::Ignored),
        }
        self.output.scroll(isize::MAX);
        Ok(Outcome::Handled)
    }

    fn poll_stream(&mut self, is_shown: bool, context: &ViewContext) -> Option<StreamChange> {
        self.output
            .poll_stream(self.selected.as_ref().filter(|_| is_shown), context)
    }

    fn on_reply(&mut self, reply: Reply, context: &ViewContext) {
        match reply {
            Ok(Some(ReplyPart::TaskLog(lines))) => self.output.add(lines),
            Ok(Some(_)) => {}
            Ok(None) => self.output.end(None, context.now),
            Err(failure) => self.output.end(Some(failure.message), context.now),
        }
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let theme = context.theme;
        let parts = shown_parts(context, cluster_state);
        let Some(selected) = parts
            .iter()
            .position(|part| Some(key_of(part)) == self.selected)
        else {
            let inside = panel(frame, area, theme, "Tasks");
            let text = if cluster_state.tasks().is_empty() {
                HOW_TO_START
            } else {
                "The filter hides them all."
            };
            return paragraph(frame, inside, theme, text, Tone::Faint);
        };
        let part = &parts[selected];
        let details = wrap_toned(
            details(part, context),
            area.width.saturating_sub(4).into(),
            "  ",
        );
        let height =
            |wanted: usize, most: u16| Constraint::Length((wanted.min(1_000) as u16).min(most));
        let [top, middle, bottom] = Layout::vertical([
            height(parts.len() + 3, (area.height / 3).max(4)),
            height(details.len() + 2, area.height / 3),
            Constraint::Fill(1),
        ])
        .areas(area);

        let inside = list_panel(frame, top, theme, !self.is_output_focused, "Tasks");
        let table = Table {
            columns: show::TASK_COLUMNS.map(|heading| (heading, 0)),
            items: &parts,
            selected: Some(selected),
        };
        table.draw(frame, inside, theme, |part| row(part, context));
        let inside = panel(
            frame,
            middle,
            theme,
            &format!("{} on {}", part.status.name, part.node.name),
        );
        lines(frame, inside, theme, &details);
        let inside = list_panel(frame, bottom, theme, self.is_output_focused, "Output");
        self.output.draw(frame, inside, theme);
    }
}

fn key_of(part: &TaskPart) -> Key {
    (part.status.name.clone(), part.node.name.clone())
}

/// Those that have ended come last.
fn shown_parts<'a>(context: &ViewContext, cluster_state: &'a ClusterState) -> Vec<TaskPart<'a>> {
    let mut parts = cluster_state.tasks();
    parts.sort_by_key(|part| matches!(part.status.state, TaskState::Done | TaskState::Stopped));
    context.filter.apply(parts, |part| row(part, context))
}

/// Whether the finding is about that task on that node.
fn is_about(finding: &Finding, part: &TaskPart) -> bool {
    let names_task = |action: &Remedy| match action {
        Remedy::RestartTask(name, _) | Remedy::RetryTask(name, _) | Remedy::StopTask(name) => {
            *name == part.status.name
        }
        _ => false,
    };
    let is_on_node =
        finding.kind == FindingKind::GangIncomplete || finding.nodes.contains(&part.node.name);
    is_on_node && finding.actions.iter().any(names_task)
}

fn row(part: &TaskPart, shared: &Shared) -> [Text; show::TASK_COLUMNS.len()] {
    let tone = match part.status.state {
        TaskState::Done | TaskState::Stopped => Tone::Faint,
        TaskState::Failed => Tone::Bad,
        _ if part.is_lost() => Tone::Bad,
        _ if shared
            .serious_findings()
            .any(|finding| is_about(finding, part)) =>
        {
            Tone::Warning
        }
        TaskState::Starting => Tone::Busy,
        TaskState::Running => Tone::Plain,
    };
    show::task_row(part).map(|text| (text, tone))
}

/// The findings about it, its trainers, and how it was launched.
fn details(part: &TaskPart, shared: &Shared) -> Vec<Text> {
    let status = part.status;
    let findings = shared
        .findings
        .iter()
        .filter(|finding| is_about(finding, part));
    let mut texts: Vec<_> = findings
        .map(|finding| severity_mark(finding.severity, &finding.text))
        .collect();
    let trainers = part
        .node
        .trainers
        .iter()
        .filter(|it| it.task.as_ref() == Some(&status.name) && !part.is_lost());
    for trainer in trainers.take(MAX_TRAINERS) {
        texts.push(plain(format!(
            "member {} of run {}: pid {}, memory {}, a step takes {}",
            trainer.member,
            trainer.run,
            trainer.pid,
            show::or_dash(trainer.memory.map(show::size)),
            show::or_dash(trainer.usual_step),
        )));
    }
    let launch = format!(
        "launched by {} with --restart {}, in {}",
        status.by,
        status.restart.as_str(),
        status.folder
    );
    texts.push((launch, Tone::Faint));
    texts
}
