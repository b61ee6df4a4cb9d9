//! The Jobs view: the jobs with their progress, one node's datasets with their files and first
//! records, and a form that starts a job. Each row of the jobs is one node's *share* of a job.
//!
//! Start at `JobsView::draw`. `poll_stream` and `on_reply` fetch what the `browser` and the `form`
//! ask of nodes.

mod browser;
mod form;
mod query_cache;
#[cfg(test)]
mod tests;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{JobId, NodeName};
use zwerm_core::diagnosis::{ClusterState, FindingKind};
use zwerm_core::jobs::{JobState, JobStatus};

use self::browser::Browser;
use self::form::{Form, Submitted};
use self::query_cache::NodeQuery;
use crate::client::StreamRequest;
use crate::commands::data::{Mask, Unmask, address_query};
use crate::commands::job::Cancel;
use crate::operation::{Planner, target_names};
use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::actions;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{
    KeyHint, KeyResult, Outcome, Reply, StreamChange, Subject, View, ViewContext,
};
use crate::ui::widgets::{
    Column, Table, Text, headings, list_panel, panel, paragraph, plain, prose,
};

const COLUMNS: [Column; 4] = [("JOB", 16), ("NODE", 4), ("STATE", 7), ("LATEST", 0)];
const BAR_WIDTH: usize = 8;

#[derive(Default)]
pub struct JobsView {
    focus: Pane,
    /// A job, and the node whose share of it is selected.
    selected: Option<(JobId, NodeName)>,
    /// The job that the form has just started. It is selected when it appears.
    just_started: Option<JobId>,
    browser: Browser,
    form: Form,
}

/// One of the view's lists. The arrow keys move in the list that has the focus.
#[derive(Clone, Copy, Default, PartialEq)]
enum Pane {
    #[default]
    Jobs,
    Datasets,
    Files,
}

impl JobsView {
    /// Puts every selection back on a row that exists.
    fn refresh_selections(&mut self, context: &ViewContext) {
        if let Some(cluster_state) = &context.cluster_state {
            self.move_selection(0, context, cluster_state);
        }
    }

    fn open_form(&mut self) {
        let Browser { node, dataset, .. } = &self.browser;
        self.form.open(node.as_ref(), dataset.as_deref());
    }

    fn cancel(&self, shared: &Shared) -> KeyResult {
        let (Pane::Jobs, Some((id, _))) = (self.focus, &self.selected) else {
            return Err(actions::cannot("select a job: Enter changes the list"));
        };
        let plan = shared.plan(&Cancel::new(id.clone()))?;
        let question = format!("Cancel job {id}, on {}?", target_names(&plan.requests));
        Ok(Outcome::Confirm(vec![question], plan))
    }

    fn set_masked(&self, masked: bool, shared: &Shared) -> KeyResult {
        let (Pane::Files, Some(file)) = (self.focus, self.browser.selected_file()) else {
            return Err(actions::cannot("select a file: Enter changes the list"));
        };
        Ok(Outcome::Send(match masked {
            true => shared.plan(&Mask { file })?,
            false => shared.plan(&Unmask { file })?,
        }))
    }

    fn draw_jobs(
        &self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
        table: Table<Share, 4>,
    ) {
        let theme = context.theme;
        let inside = list_panel(frame, area, theme, self.focus == Pane::Jobs, "Jobs");
        if table.items.is_empty() && !context.filter.hides_rows() {
            let text = "There are no jobs yet. s starts one.";
            return paragraph(frame, inside, theme, text, Tone::Faint);
        }
        table.draw(frame, inside, theme, |share| {
            row(cluster_state, theme, share)
        });
    }
}

impl View for JobsView {
    fn title(&self) -> &'static str {
        "Jobs"
    }

    fn help(&self) -> &'static [&'static str] {
        &["s start, c cancel, m and u mask, n the next node, r look again"]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        match self.form.is_open {
            true => &[
                ("Enter", "start"),
                ("Tab", "complete"),
                ("Up/Down", "move"),
                ("Esc", "leave"),
            ],
            false => &[
                ("s", "start"),
                ("c", "cancel"),
                ("m/u", "mask"),
                ("n", "node"),
                ("Enter", "list"),
                ("/", "filter"),
                ("o", "sort"),
            ],
        }
    }

    fn sort_columns(&self) -> Vec<&'static str> {
        headings(&COLUMNS)
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, cluster_state: &ClusterState) {
        let by_in = |pane| if pane == self.focus { by } else { 0 };
        let ids: Vec<_> = shown_shares(context, cluster_state)
            .iter()
            .map(|(share, _)| (share.id.clone(), share.node.clone()))
            .collect();
        if let Some(new) = ids
            .iter()
            .find(|(job, _)| Some(job) == self.just_started.as_ref())
        {
            self.selected = Some(new.clone());
            self.just_started = None;
        }
        move_selection(&mut self.selected, &ids, by_in(Pane::Jobs));
        self.browser
            .move_selections(by_in(Pane::Datasets), by_in(Pane::Files), cluster_state);
    }

    fn select(&mut self, subject: &Subject, context: &ViewContext) -> bool {
        match subject {
            Subject::NewJob => {
                self.refresh_selections(context);
                self.open_form();
                true
            }
            Subject::Finding(finding) => matches!(
                finding.kind,
                FindingKind::JobStalled | FindingKind::JobInterrupted
            ),
            _ => false,
        }
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Char('s') => self.open_form(),
            KeyCode::Char('r') => self.browser.cache.expire_all(),
            KeyCode::Char('n') => self.browser.next_node(context),
            KeyCode::Char('c') => return self.cancel(context),
            KeyCode::Char('m') => return self.set_masked(true, context),
            KeyCode::Char('u') => return self.set_masked(false, context),
            KeyCode::Enter => {
                self.focus = match self.focus {
                    Pane::Jobs => Pane::Datasets,
                    Pane::Datasets => Pane::Files,
                    Pane::Files => Pane::Jobs,
                }
            }
            _ => return Ok(Outcome::Ignored),
        }
        Ok(Outcome::Handled)
    }

    fn is_typing(&self) -> bool {
        self.form.is_open
    }

    fn on_typed_key(&mut self, key: KeyEvent, context: &ViewContext) -> KeyResult {
        let Some(Submitted { id, plan }) =
            self.form.on_key(key, self.browser.node.as_ref(), context)
        else {
            return Ok(Outcome::Handled);
        };
        self.focus = Pane::Jobs;
        self.just_started = Some(id);
        Ok(Outcome::Send(plan))
    }

    /// Sends one query at a time: the form's query if there is one, or else the browser's next.
    fn poll_stream(&mut self, is_shown: bool, context: &ViewContext) -> Option<StreamChange> {
        let cluster_state = context.live_cluster_state().ok().filter(|_| is_shown)?;
        let node = cluster_state.node(self.browser.node.as_ref()?)?;
        self.browser.expire_if_a_job_ended(node);
        let wanted = self
            .form
            .query
            .clone()
            .or_else(|| self.browser.next_query(context.now))?;
        if !self.browser.cache.begin(&wanted) {
            return None;
        }
        let NodeQuery { node, query } = wanted;
        let requests = Planner::for_query(cluster_state, context.permission)
            .and_then(|planner| address_query(&planner, query, &[node]));
        match requests {
            Ok(mut requests) => {
                let request = StreamRequest::command(cluster_state, requests.pop()?);
                Some(StreamChange::Open(request.into()))
            }
            Err(failure) => {
                self.on_reply(Err(failure), context);
                None
            }
        }
    }

    fn on_reply(&mut self, reply: Reply, context: &ViewContext) {
        let Some((query, result)) = self.browser.cache.on_reply(reply) else {
            return;
        };
        if self.form.query.as_ref() == Some(&query) {
            self.form.on_answer(result);
        } else {
            self.browser.cache.insert(query, result, context.now);
            self.refresh_selections(context);
        }
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let shares = shown_shares(context, cluster_state);
        let is_selected = |(share, _): &Share| match &self.selected {
            Some((id, node)) => *id == share.id && *node == share.node,
            None => false,
        };
        let selected = shares
            .iter()
            .position(is_selected)
            .filter(|_| self.focus == Pane::Jobs);
        let table_height = |rows: usize| {
            let wanted = rows.min(1_000) as u16 + 3;
            Constraint::Length(wanted.min(area.height / 3).max(4))
        };
        let details_height = selected.map_or(0, |_| 4 + area.height / 30);
        let [jobs_area, details_area, lists_area, preview_area] = Layout::vertical([
            table_height(shares.len()),
            Constraint::Length(details_height),
            table_height(self.browser.longest_list()),
            Constraint::Fill(1),
        ])
        .areas(area);
        let table = Table {
            columns: COLUMNS,
            items: &shares,
            selected,
        };
        self.draw_jobs(frame, jobs_area, context, cluster_state, table);
        if let Some((share, _)) = selected.map(|index| shares[index]) {
            draw_details(frame, details_area, context.theme, share);
        }
        let [left, right] = Layout::horizontal([Constraint::Fill(1); 2]).areas(lists_area);
        let browser = &self.browser;
        browser.draw_datasets(frame, left, context, self.focus == Pane::Datasets);
        browser.draw_files(frame, right, context, self.focus == Pane::Files);
        browser.draw_preview(frame, preview_area, context);
    }

    fn draw_popup(&self, frame: &mut Frame, area: Rect, context: &ViewContext) {
        if self.form.is_open {
            self.form.draw(frame, area, context.theme);
        }
    }
}

/// One node's share of a job, and whether that node is down.
type Share<'a> = (&'a JobStatus, bool);

fn shown_shares<'a>(context: &ViewContext, cluster_state: &'a ClusterState) -> Vec<Share<'a>> {
    let row = |share: &Share| row(cluster_state, context.theme, share);
    context.filter.apply(cluster_state.shares(), row)
}

fn row(cluster_state: &ClusterState, theme: Theme, &(share, is_down): &Share) -> [Text; 4] {
    let tone = match is_down && !share.state.has_ended() {
        true => Tone::Bad,
        false => state_tone(share.state),
    };
    let text = show::job_text(share);
    let latest = match show::job_fraction(cluster_state, share) {
        Some(done) => {
            let bar = theme.bar(done, BAR_WIDTH);
            (format!("{bar} {:>2.0}% {text}", 100.0 * done), tone)
        }
        None => plain(text),
    };
    let state = show::job_state(share, is_down).to_owned();
    [plain(&share.id), plain(&share.node), (state, tone), latest]
}

pub fn state_tone(state: JobState) -> Tone {
    match state {
        JobState::Queued => Tone::Plain,
        JobState::Running => Tone::Busy,
        JobState::Done => Tone::Good,
        JobState::Cancelled | JobState::Interrupted => Tone::Warning,
        JobState::Failed => Tone::Bad,
    }
}

fn draw_details(frame: &mut Frame, area: Rect, theme: Theme, share: &JobStatus) {
    let inside = panel(frame, area, theme, &share.title);
    let mut texts = vec![plain(show::job_text(share))];
    if let Some(hint) = &share.hint {
        texts.push((format!("hint: {hint}"), Tone::Faint));
    }
    prose(frame, inside, theme, &texts);
}
