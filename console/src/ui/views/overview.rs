//! The Overview: what needs attention, and a line for each run, model, store and recent job.

use std::collections::BTreeSet;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::averaging::WaitKind;
use zwerm_core::cluster::count;
use zwerm_core::diagnosis::{ClusterState, Run, ServedModel, StoreInfo};
use zwerm_core::jobs::JobStatus;

use super::attention::Attention;
use super::widgets::{Table, Text, lines, panel, prose};
use super::{log, steps, training};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::{Theme, Tone};

pub const COLUMNS: [(&str, usize); 5] = [
    ("RUN", 6),
    ("ROUND", 0),
    ("STAGE", 21),
    ("WAITING FOR", 11),
    ("LAST ROUND", 20),
];
/// Of models, of stores and of jobs.
const MOST: usize = 2;
const BAR: usize = 10;

pub fn runs<'a>(model: &Model, cluster_state: &'a ClusterState) -> Vec<Run<'a>> {
    model.arrangement().apply(cluster_state.runs(), run_row)
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (theme, runs, height) = (
        model.theme,
        runs(model, cluster_state),
        usize::from(area.height),
    );
    let room = (height / 2).saturating_sub(2).max(2);
    let attention = Attention::new(model, usize::from(area.width).saturating_sub(4), room);
    let services = services(cluster_state, theme);
    // Each panel takes what it needs of what those above it have left.
    let mut left = height;
    let mut take = |lines: usize, least: usize| {
        let own = if lines > 0 && left >= least + 2 {
            (lines + 2).min(left)
        } else {
            0
        };
        left -= own;
        Constraint::Length(own as u16)
    };
    let [top, middle, plots, others, bottom] = Layout::vertical([
        take(attention.height(), 0),
        take(runs.len().clamp(1, (height / 4).max(1)) + 1, 1),
        take(training::summary_height(model, area.width), 1),
        take(services.len(), 1),
        take(height, 1),
    ])
    .areas(area);

    attention.draw(frame, top, model);
    let inside = panel(frame, middle, theme, "Runs");
    if runs.is_empty() && !model.arrangement().hides_rows() {
        let text = "No trainer is attached. Press a to try an all-reduce of generated data.";
        prose(frame, inside, theme, &[(text.to_owned(), Tone::Faint)]);
    } else {
        let selected = runs.iter().position(|r| Some(r.name) == model.run.as_ref());
        let (columns, items) = (COLUMNS, &runs[..]);
        Table {
            columns,
            items,
            selected,
        }
        .draw(frame, inside, theme, run_row);
    }
    let inside = panel(frame, plots, theme, "Training");
    training::summary(frame, inside, model, cluster_state);
    let inside = panel(frame, others, theme, "Models, stores and jobs");
    lines(frame, inside, theme, &services);
    let inside = panel(frame, bottom, theme, "Latest events");
    log::latest(frame, inside, model);
}

fn run_row(run: &Run) -> [Text; 5] {
    let waits = run.steps().filter(|step| !step.is_ahead_of_time());
    let awaited: BTreeSet<_> = waits.flat_map(|step| &step.waiting_for).collect();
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

fn services(cluster_state: &ClusterState, theme: Theme) -> Vec<Text> {
    let (models, stores) = (cluster_state.models(), cluster_state.all_stores());
    let mut seen = BTreeSet::new();
    let jobs = cluster_state.shares().into_iter();
    let jobs = jobs.filter(|(job, is_down)| !is_down && seen.insert(&job.id));
    (models.iter().take(MOST).map(|model| served(model, theme)))
        .chain(stores.iter().take(MOST).map(store))
        .chain(
            jobs.take(MOST)
                .map(|(own, _)| job(cluster_state, own, theme)),
        )
        .collect()
}

fn served(model: &ServedModel, theme: Theme) -> Text {
    let capacities = model.capacities();
    let (held, all) = (
        capacities.iter().filter(|c| **c > 0.0).count(),
        capacities.len(),
    );
    let name = model.name.as_str().rsplit('/').next().unwrap_or_default();
    let text = format!(
        "model {name} {} {held}/{all} blocks on {}, {} tokens/s",
        theme.bar(held as f64 / all.max(1) as f64, BAR),
        count(model.servers.len(), "server"),
        show::figure(model.rate),
    );
    (
        text,
        if model.is_complete() {
            Tone::Plain
        } else {
            Tone::Warning
        },
    )
}

fn store(store: &StoreInfo) -> Text {
    let state = match (store.trouble(), store.contents()) {
        (None, Some(own)) => {
            let (keys, clients) = (count(own.keys, "key"), count(own.clients, "client"));
            format!("{keys}, {clients}, {} waiting", own.waiting)
        }
        (trouble, _) => trouble.unwrap_or_default(),
    };
    let text = format!("store {}: {state}", store.record.spec.name);
    (text, super::stores::tone(store))
}

/// From the share that says most about it.
fn job(cluster_state: &ClusterState, job: &JobStatus, theme: Theme) -> Text {
    let share = show::telling(cluster_state.job(&job.id)).unwrap_or(job);
    let bar = show::job_fraction(cluster_state, share).map(|done| theme.bar(done, BAR) + " ");
    let text = format!(
        "job {} {} on {}: {}{}",
        job.id,
        share.state.as_str(),
        count(job.nodes.len(), "node"),
        bar.unwrap_or_default(),
        show::job_text(share)
    );
    (text, super::jobs::tone(share.state))
}
