//! Jobs and datasets as text. Each node of a job reports its own *share* of it, as a `JobStatus`.

use zwerm_core::cluster::{Duration, count};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::jobs::{JobState, JobStatus, Progress};
use zwerm_proto::data::{FileInfo, Info};

use super::values::{rate, size};

/// After this long without progress, a job says what it waits for.
const STALL_TIME: Duration = Duration::from_secs(2);

/// Such as `writing, 2s left, 310 MB/s, 620 MB of 1.0 GB`.
pub fn progress(progress: &Progress) -> String {
    let Progress {
        phase,
        place,
        still,
        ..
    } = progress;
    if *still >= STALL_TIME {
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

/// A share's state. `is_down` says that its node is down.
pub fn job_state(share: &JobStatus, is_down: bool) -> &'static str {
    match is_down && !share.state.has_ended() {
        true => "node down",
        false => share.state.as_str(),
    }
}

/// A share's progress, or else its last line of status.
pub fn job_text(share: &JobStatus) -> String {
    share.progress.as_ref().map_or(share.text.clone(), progress)
}

/// How much of a share's present phase is done, from 0 to 1.
pub fn job_fraction(cluster_state: &ClusterState, share: &JobStatus) -> Option<f64> {
    if share.state != JobState::Running || !share.is_allreduce() {
        return share.progress.as_ref()?.fraction();
    }
    // An all-reduce job is a run that has the job's id as its name.
    let steps = || {
        cluster_state
            .steps()
            .filter(|step| step.run.as_str() == share.id.as_str())
    };
    let moved: u64 = steps().map(|step| step.bytes_moved).sum();
    let expected: u64 = steps().map(|step| step.bytes_expected).sum();
    (expected > 0).then(|| moved as f64 / expected as f64)
}

/// The share that best represents its whole job: a failed share if there is any, or else an
/// unfinished share.
pub fn most_informative<'a>(shares: impl Iterator<Item = &'a JobStatus>) -> Option<&'a JobStatus> {
    shares.max_by_key(|share| {
        (
            share.has_failed(),
            !share.state.has_ended(),
            share.state == JobState::Running,
            share.blames.is_none(),
        )
    })
}

/// Such as `480000 pickle records (1.0 GB) in 60 blocks`.
pub fn dataset(info: &Info) -> String {
    let noun = match info.serializer {
        Some(serializer) => format!("{serializer} record"),
        None => "record".to_owned(),
    };
    let records = count(info.records as usize, &noun);
    let blocks = count(info.blocks as usize, "block");
    format!("{records} ({}) in {blocks}", size(info.payload_bytes))
}

/// Whether readers use a dataset's file, and if not, why.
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
