//! Jobs with their progress, and one node's datasets with their files and first records.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::data::{Answer, FileInfo, Listed, Query};

use super::widgets::{Table, Text, lines, list_panel, panel, prose};
use crate::show::{self, size};
use crate::ui::desk::{Known, Pane};
use crate::ui::model::Model;
use crate::ui::theme::{Theme, Tone};

const BAR: usize = 8;
pub const COLUMNS: [(&str, usize); 4] = [("JOB", 16), ("NODE", 4), ("STATE", 7), ("LATEST", 0)];

pub fn shares<'a>(model: &Model, cluster_state: &'a ClusterState) -> Vec<(&'a JobStatus, bool)> {
    (model.arrangement()).apply(cluster_state.shares(), |share| {
        row(cluster_state, model.theme, share)
    })
}

fn row(
    cluster_state: &ClusterState,
    theme: Theme,
    &(job, is_down): &(&JobStatus, bool),
) -> [Text; 4] {
    let state = show::job_state(job, is_down);
    let tone = if state == job.state.as_str() {
        tone(job.state)
    } else {
        Tone::Bad
    };
    let latest = match show::job_fraction(cluster_state, job) {
        Some(done) => (
            format!(
                "{} {:>2.0}% {}",
                theme.bar(done, BAR),
                100.0 * done,
                show::job_text(job)
            ),
            tone,
        ),
        None => plain(show::job_text(job)),
    };
    [
        plain(&job.id),
        plain(&job.node),
        (state.to_owned(), tone),
        latest,
    ]
}

pub fn tone(state: JobState) -> Tone {
    match state {
        JobState::Queued => Tone::Plain,
        JobState::Running => Tone::Busy,
        JobState::Done => Tone::Good,
        JobState::Cancelled | JobState::Interrupted => Tone::Warning,
        JobState::Failed => Tone::Bad,
    }
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (shares, desk) = (shares(model, cluster_state), &model.desk);
    let is_chosen = |job: &JobStatus| {
        desk.share
            .as_ref()
            .is_some_and(|(id, node)| (id, node) == (&job.id, &job.node))
    };
    let chosen = shares
        .iter()
        .position(|(job, _)| is_chosen(job))
        .filter(|_| desk.pane == Pane::Jobs);
    let rows = |count: usize, most: u16| {
        Constraint::Length((count.min(1_000) as u16 + 3).min(area.height / most).max(4))
    };
    let files = desk.info().map_or(0, |info| info.files.len());
    let detail = Constraint::Length(if chosen.is_some() {
        4 + area.height / 30
    } else {
        0
    });
    let [top, detail, middle, bottom] = Layout::vertical([
        rows(shares.len(), 3),
        detail,
        rows(desk.datasets().len().max(files), 3),
        Constraint::Fill(1),
    ])
    .areas(area);
    jobs(frame, top, model, cluster_state, chosen);
    if let Some((job, _)) = chosen.map(|index| shares[index]) {
        let inside = panel(frame, detail, model.theme, &job.title);
        let hint = job
            .hint
            .iter()
            .map(|hint| (format!("hint: {hint}"), Tone::Faint));
        let texts: Vec<_> = [(show::job_text(job), Tone::Plain)]
            .into_iter()
            .chain(hint)
            .collect();
        prose(frame, inside, model.theme, &texts);
    }
    let [left, right] = Layout::horizontal([Constraint::Fill(1); 2]).areas(middle);
    datasets(frame, left, model);
    self::files(frame, right, model);
    preview(frame, bottom, model);
}

fn pane_panel(frame: &mut Frame, area: Rect, model: &Model, pane: Pane, title: &str) -> Rect {
    list_panel(frame, area, model.theme, model.desk.pane == pane, title)
}

fn plain(text: impl ToString) -> Text {
    (text.to_string(), Tone::Plain)
}

fn jobs(
    frame: &mut Frame,
    area: Rect,
    model: &Model,
    cluster_state: &ClusterState,
    selected: Option<usize>,
) {
    let (inside, theme) = (
        pane_panel(frame, area, model, Pane::Jobs, "Jobs"),
        model.theme,
    );
    let items = &shares(model, cluster_state);
    if items.is_empty() && !model.arrangement().hides_rows() {
        return prose(
            frame,
            inside,
            theme,
            &[(
                "There are no jobs yet. s starts one.".to_owned(),
                Tone::Faint,
            )],
        );
    }
    Table {
        columns: COLUMNS,
        items,
        selected,
    }
    .draw(frame, inside, theme, |share| {
        row(cluster_state, theme, share)
    });
}

/// Says why there is no answer, if there is none.
fn answer<'a>(
    frame: &mut Frame,
    area: Rect,
    model: &'a Model,
    query: Option<Query>,
) -> Option<&'a Answer> {
    let excuse = match model.desk.known(Some(query?)) {
        Known::Answer(answer) => return Some(answer),
        Known::Failed(cause) => (cause.to_owned(), Tone::Bad),
        Known::NotYet(Some(place)) => (format!("Waiting for {place}."), Tone::Warning),
        Known::NotYet(None) if model.playback.is_some() => {
            ("A recording has no datasets.".to_owned(), Tone::Faint)
        }
        Known::NotYet(None) => ("Asking.".to_owned(), Tone::Faint),
    };
    prose(frame, area, model.theme, &[excuse]);
    None
}

fn datasets(frame: &mut Frame, area: Rect, model: &Model) {
    let desk = &model.desk;
    let is_part = matches!(
        desk.known(Some(Query::Datasets)),
        Known::Answer(Answer::Datasets {
            is_whole: false,
            ..
        })
    );
    let title = format!(
        "{} of {}",
        if is_part { "Some datasets" } else { "Datasets" },
        show::or_dash(desk.node.as_ref())
    );
    let inside = pane_panel(frame, area, model, Pane::Datasets, &title);
    let Some(Answer::Datasets {
        datasets: items, ..
    }) = answer(frame, inside, model, Some(Query::Datasets))
    else {
        return;
    };
    if items.is_empty() {
        return prose(
            frame,
            inside,
            model.theme,
            &[("None is under its data roots.".to_owned(), Tone::Faint)],
        );
    }
    let row = |dataset: &Listed| match dataset.trouble {
        None => [
            plain(&dataset.path),
            plain(dataset.records),
            plain(size(dataset.payload_bytes)),
        ],
        Some(_) => [
            plain(&dataset.path),
            plain("-"),
            ("unreadable".to_owned(), Tone::Bad),
        ],
    };
    let selected = items
        .iter()
        .position(|dataset| Some(&dataset.path) == desk.dataset.as_ref());
    let columns = [("DATASET", 0), ("RECORDS", 7), ("SIZE", 0)];
    Table {
        columns,
        items,
        selected,
    }
    .draw(frame, inside, model.theme, row);
}

fn files(frame: &mut Frame, area: Rect, model: &Model) {
    let (inside, desk) = (
        pane_panel(frame, area, model, Pane::Files, "Files"),
        &model.desk,
    );
    let Some(Answer::Info(info)) = answer(frame, inside, model, desk.info_query()) else {
        return;
    };
    let row = |file: &FileInfo| {
        let tone = match (file.masked, &file.trouble) {
            (true, _) => Tone::Warning,
            (_, Some(_)) => Tone::Bad,
            _ => Tone::Plain,
        };
        [
            plain(&file.name),
            plain(file.records),
            (show::file_state(file).to_owned(), tone),
        ]
    };
    let is_chosen =
        |file: &FileInfo| desk.pane == Pane::Files && Some(&file.name) == desk.file.as_ref();
    let (columns, items) = ([("FILE", 0), ("RECORDS", 7), ("STATE", 0)], &info.files);
    Table {
        columns,
        items,
        selected: items.iter().position(is_chosen),
    }
    .draw(frame, inside, model.theme, row);
}

fn preview(frame: &mut Frame, area: Rect, model: &Model) {
    let title = model.desk.info().map_or("Records".to_owned(), |info| {
        format!("The first of {}", show::dataset(info))
    });
    let inside = panel(frame, area, model.theme, &title);
    if let Some(Answer::Text { text }) = answer(frame, inside, model, model.desk.preview_query()) {
        lines(
            frame,
            inside,
            model.theme,
            &text.lines().map(plain).collect::<Vec<_>>(),
        );
    }
}
