//! Jobs and datasets as words.

use zwerm_core::cluster::{Duration, count};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::jobs::{JobState, JobStatus, Progress};
use zwerm_proto::data::{FileInfo, Info};

use super::{rate, size};

/// After this, a job says what it waits for.
const STILL: Duration = Duration::from_secs(2);

pub fn progress(progress: &Progress) -> String {
    let Progress {
        phase,
        place,
        still,
        ..
    } = progress;
    if *still >= STILL {
        return format!("{phase}: has waited {still} for {place}");
    }
    let done = (progress.done > 0).then(|| match progress.total {
        Some(total) => format!("{} of {}", size(progress.done), size(total)),
        None => size(progress.done),
    });
    let left = progress
        .left
        .map(|left| format!("{} left", Duration::from(left.as_secs_f64().ceil())));
    let parts = [Some(phase.clone()), left, progress.rate.map(rate), done];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn job_state(share: &JobStatus, is_down: bool) -> &'static str {
    match is_down && !share.state.has_ended() {
        true => "node down",
        false => share.state.as_str(),
    }
}

pub fn job_text(share: &JobStatus) -> String {
    share.progress.as_ref().map_or(share.text.clone(), progress)
}

/// Of its present phase.
pub fn job_fraction(cluster_state: &ClusterState, share: &JobStatus) -> Option<f64> {
    if share.state != JobState::Running || !share.is_allreduce() {
        return share.progress.as_ref()?.fraction();
    }
    let steps = cluster_state
        .steps()
        .filter(|step| step.run.as_str() == share.id.as_str());
    let (moved, expected) = steps.fold((0, 0), |sum, step| {
        (sum.0 + step.bytes_moved, sum.1 + step.bytes_expected)
    });
    (expected > 0).then(|| moved as f64 / expected as f64)
}

/// The share that says most about its job.
pub fn telling<'a>(shares: impl Iterator<Item = &'a JobStatus>) -> Option<&'a JobStatus> {
    let is_running = |share: &JobStatus| share.state == JobState::Running;
    shares.max_by_key(|s| {
        (
            s.has_failed(),
            !s.state.has_ended(),
            is_running(s),
            s.blames.is_none(),
        )
    })
}

pub fn dataset(info: &Info) -> String {
    let kind = info
        .serializer
        .map_or("record".to_owned(), |kind| format!("{kind} record"));
    let (records, blocks) = (
        count(info.records as usize, &kind),
        count(info.blocks as usize, "block"),
    );
    format!("{records} ({}) in {blocks}", size(info.payload_bytes))
}

pub fn file_state(file: &FileInfo) -> &'static str {
    match file {
        FileInfo { missing: true, .. } => "missing",
        FileInfo { masked: true, .. } => "masked",
        FileInfo {
            trouble: Some(_), ..
        } => "damaged",
        _ => "in use",
    }
}
