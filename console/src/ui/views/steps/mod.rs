//! The Steps view: each member's stage in its present step, and whom it waits for.

mod details;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::averaging::{MemberRole, MemberStatus, Stage, StepStatus, WaitKind};
use zwerm_core::cluster::{MemberId, MemberName, RunName, count};
use zwerm_core::diagnosis::{ClusterState, RunMember};

use crate::commands::step::Cancel;
use crate::show;
use crate::theme::Tone;
use crate::ui::actions;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{Column, Table, Text, headings, panel, paragraph, plain, prose};

const COLUMNS: [Column; 8] = [
    ("RUN", 6),
    ("MEMBER", 6),
    ("STAGE", 17),
    ("WEIGHT", 6),
    ("LEFT", 6),
    ("MOVED", 6),
    ("RATE", 8),
    ("WAITING FOR", 0),
];

#[derive(Default)]
pub struct StepsView {
    selected: Option<MemberId>,
}

impl StepsView {
    fn is_selected(&self, member: &RunMember) -> bool {
        Some(&member.status.id) == self.selected.as_ref()
    }

    fn selected_member<'a>(&self, shared: &'a Shared) -> Option<RunMember<'a>> {
        all_members(shared).find(|member| self.is_selected(member))
    }
}

impl View for StepsView {
    fn title(&self) -> &'static str {
        "Steps"
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        &[
            ("t", "trigger"),
            ("c", "cancel"),
            ("a", "all-reduce"),
            ("/", "filter"),
            ("o", "sort"),
            ("Enter", "node"),
        ]
    }

    fn sort_columns(&self) -> Vec<&'static str> {
        headings(&COLUMNS)
    }

    fn lists_runs(&self) -> bool {
        true
    }

    fn selected_run(&self, context: &ViewContext) -> Option<RunName> {
        Some(self.selected_member(context)?.status.run.clone())
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, _: &ClusterState) {
        let members = shown_members(context);
        let ids = members.iter().map(|member| &member.status.id);
        move_selection(&mut self.selected, ids, by);
    }

    fn select(&mut self, subject: &Subject, context: &ViewContext) -> bool {
        let Subject::Member { run, node } = subject else {
            return false;
        };
        // Prefer the run's member on that node, and otherwise take its first.
        let best = all_members(context)
            .filter(|member| Some(&member.status.run) == run.as_ref())
            .min_by_key(|member| Some(&member.node.name) != node.as_ref());
        self.selected = best.map(|member| member.status.id.clone());
        true
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        if key == KeyCode::Enter
            && let Some(member) = self.selected_member(context)
        {
            return Ok(Outcome::Open(Subject::Node(Some(member.node.name.clone()))));
        }
        // Here `c` cancels only this member's step. Elsewhere it cancels the whole run's.
        if key == KeyCode::Char('c')
            && let Some(member) = self.selected_member(context)
        {
            let step = member
                .step()
                .ok_or_else(|| actions::cannot("that member has no step under way"))?;
            let cancel = Cancel::of_step(step.id.clone());
            return actions::confirm_cancel(context, &member.status.run, &cancel);
        }
        Ok(Outcome::Ignored)
    }

    fn draw(&mut self, frame: &mut Frame, area: Rect, context: &ViewContext, _: &ClusterState) {
        let theme = context.theme;
        let members = shown_members(context);
        let selected = members.iter().position(|member| self.is_selected(member));
        let has_details = selected.is_some() && area.height >= 14;
        let details_height = Constraint::Length(if has_details { 7 } else { 0 });
        let [top, bottom] = Layout::vertical([Constraint::Fill(1), details_height]).areas(area);
        let title = format!("Steps of {}", count(members.len(), "member"));
        let inside = panel(frame, top, theme, &title);
        if members.is_empty() && !context.filter.hides_rows() {
            return paragraph(frame, inside, theme, "No trainer is attached.", Tone::Faint);
        }
        let table = Table {
            columns: COLUMNS,
            items: &members,
            selected,
        };
        table.draw(frame, inside, theme, row);
        if let Some(member) = selected.map(|index| &members[index]) {
            let title = format!("{} in run {}", member.status.name, member.status.run);
            let inside = panel(frame, bottom, theme, &title);
            prose(frame, inside, theme, &details::describe(member, theme));
        }
    }
}

fn all_members(shared: &Shared) -> impl Iterator<Item = RunMember<'_>> {
    let runs = shared.cluster_state.iter().flat_map(ClusterState::runs);
    runs.flat_map(|run| run.members)
}

fn shown_members<'a>(context: &ViewContext<'a>) -> Vec<RunMember<'a>> {
    context
        .filter
        .apply(all_members(context.shared).collect(), row)
}

pub fn stage_tone(stage: Stage) -> Tone {
    match stage {
        Stage::LookingForGroup => Tone::Busy,
        Stage::AwaitingTrigger => Tone::Warning,
        Stage::RunningAllreduce => Tone::Good,
        Stage::Idle | Stage::Finished => Tone::Faint,
    }
}

/// Up to 32 names, for a table's cell.
pub fn member_names<'a>(members: impl IntoIterator<Item = &'a MemberName>) -> String {
    let names: Vec<_> = members
        .into_iter()
        .take(32)
        .map(MemberName::as_str)
        .collect();
    show::or_dash((!names.is_empty()).then(|| names.join(" ")))
}

/// A member's cells under `COLUMNS`. An idle member shows the figures of its last step, faintly.
fn row(member: &RunMember) -> [Text; 8] {
    let status = member.status;
    let (stage_cell, step, figures_tone) = match (member.step(), why_not_stepping(member)) {
        (Some(step), _) => (
            (show::stage(step.stage), stage_tone(step.stage)),
            Some(step),
            Tone::Plain,
        ),
        (None, Some((reason, tone))) => ((reason.to_owned(), tone), None, Tone::Faint),
        (None, None) => {
            let last = status.last.as_ref().map(|last| &last.step);
            (("idle".to_owned(), Tone::Faint), last, Tone::Faint)
        }
    };
    let figure = |text: Option<String>| (show::or_dash(text), figures_tone);
    [
        plain(&status.run),
        plain(&status.name),
        stage_cell,
        figure(step.map(|step| show::weight(step.weight))),
        figure(step.and_then(|step| Some(step.time_left?.to_string()))),
        figure(step.map(show::bytes_moved)),
        figure(step.and_then(|step| step.rate).map(show::rate)),
        figure(member.step().map(|step| waiting_for(status, step))),
    ]
}

fn why_not_stepping(member: &RunMember) -> Option<(&'static str, Tone)> {
    if member.is_lost() {
        Some(("node down", Tone::Bad))
    } else if member.is_catching_up() {
        Some(("catching up", Tone::Warning))
    } else if member.is_evicted() {
        Some(("evicted", Tone::Warning))
    } else if member.status.frozen {
        Some(("trainer frozen", Tone::Bad))
    } else {
        None
    }
}

fn waiting_for(member: &MemberStatus, step: &StepStatus) -> String {
    match step.wait.as_ref().map(|wait| wait.kind) {
        Some(WaitKind::Trigger) => "its trigger".to_owned(),
        Some(WaitKind::Trainer | WaitKind::Compute) => "its trainer".to_owned(),
        Some(WaitKind::Members) if step.waiting_for.is_empty() => "more members".to_owned(),
        Some(WaitKind::Links) if member.role == MemberRole::Auxiliary => "a group".to_owned(),
        Some(WaitKind::Links) if step.waiting_for.is_empty() => "links".to_owned(),
        _ => member_names(&step.waiting_for),
    }
}
