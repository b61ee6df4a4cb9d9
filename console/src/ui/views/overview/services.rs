//! The Overview's line for each of the first few tasks, models, stores and jobs.

use std::collections::BTreeSet;

use zwerm_core::cluster::count;
use zwerm_core::diagnosis::{ClusterState, ServedModel, StoreInfo, TaskPart};
use zwerm_core::jobs::JobStatus;
use zwerm_core::tasks::TaskState;

use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::views::{jobs, stores};
use crate::ui::widgets::Text;

/// The most lines for each kind.
const MAX_LINES: usize = 2;
const BAR_WIDTH: usize = 10;

/// Returns the lines: the tasks that have not ended, and then the models, stores and jobs.
pub fn summary_lines(cluster_state: &ClusterState, theme: Theme) -> Vec<Text> {
    let parts = cluster_state.tasks();
    let tasks = parts.chunk_by(|a, b| a.status.name == b.status.name);
    let active = tasks.filter(|parts| parts.iter().any(|part| !part.status.state.has_ended()));
    let mut lines: Vec<_> = active.take(MAX_LINES).map(task_line).collect();
    for model in cluster_state.models().iter().take(MAX_LINES) {
        lines.push(model_line(model, theme));
    }
    lines.extend(
        cluster_state
            .all_stores()
            .iter()
            .take(MAX_LINES)
            .map(store_line),
    );
    // A job has a share on each of its nodes, and gets one line.
    let mut seen = BTreeSet::new();
    let jobs = cluster_state
        .shares()
        .into_iter()
        .filter(|(share, is_down)| !is_down && seen.insert(&share.id));
    for (share, _) in jobs.take(MAX_LINES) {
        lines.push(job_line(cluster_state, share, theme));
    }
    lines
}

/// `parts` are those of one task.
fn task_line(parts: &[TaskPart]) -> Text {
    let is_running = |part: &&TaskPart| part.status.state == TaskState::Running && !part.is_lost();
    let running = parts.iter().filter(is_running).count();
    let restarts = parts.iter().map(|part| part.status.restarts as usize).sum();
    let text = format!(
        "task {} runs on {running} of {}, after {}",
        parts[0].status.name,
        count(parts.len(), "node"),
        count(restarts, "restart")
    );
    (
        text,
        if running == parts.len() {
            Tone::Plain
        } else {
            Tone::Warning
        },
    )
}

fn model_line(model: &ServedModel, theme: Theme) -> Text {
    let capacities = model.capacities();
    let blocks = capacities.len();
    let served = capacities
        .iter()
        .filter(|capacity| **capacity > 0.0)
        .count();
    let name = model.name.as_str().rsplit('/').next().unwrap_or_default();
    let text = format!(
        "model {name} {} {served}/{blocks} blocks on {}, {} tokens/s",
        theme.bar(served as f64 / blocks.max(1) as f64, BAR_WIDTH),
        count(model.servers.len(), "server"),
        show::figure(model.rate)
    );
    match model.is_complete() {
        true => (text, Tone::Plain),
        false => (text, Tone::Warning),
    }
}

fn store_line(store: &StoreInfo) -> Text {
    let state = match (store.trouble(), store.contents()) {
        (None, Some(contents)) => format!(
            "{}, {}, {} waiting",
            count(contents.keys, "key"),
            count(contents.clients, "client"),
            contents.waiting
        ),
        (trouble, _) => trouble.unwrap_or_default(),
    };
    let text = format!("store {}: {state}", store.record.spec.name);
    (text, stores::store_tone(store))
}

fn job_line(cluster_state: &ClusterState, any_share: &JobStatus, theme: Theme) -> Text {
    let id = &any_share.id;
    let share = show::most_informative(cluster_state.job(id)).unwrap_or(any_share);
    let bar = show::job_fraction(cluster_state, share).map(|done| theme.bar(done, BAR_WIDTH) + " ");
    let text = format!(
        "job {id} {} on {}: {}{}",
        share.state.as_str(),
        count(any_share.nodes.len(), "node"),
        bar.unwrap_or_default(),
        show::job_text(share)
    );
    (text, jobs::state_tone(share.state))
}
