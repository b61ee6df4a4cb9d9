//! The jobs of a cluster state, and findings about stalled or interrupted jobs.
//!
//! [`ClusterState::shares`] lists the jobs, and [`findings`] diagnoses them. A *share* is one
//! node's part of a job.

use super::{ClusterState, Finding, FindingKind, Remedy, Severity};
use crate::cluster::{Duration, NodeState};
use crate::jobs::{JobState, JobStatus};

/// A job that has made no progress for this long is a finding.
const LONG_STANDSTILL: Duration = Duration::from_secs(10);

impl ClusterState {
    /// Every node's share of every job: unfinished shares first, and then the newest first. The
    /// flag says that the share's node is down, in which case an unfinished share is out of date.
    pub fn shares(&self) -> Vec<(&JobStatus, bool)> {
        let nodes = self.nodes.iter().map(|n| (n, n.state == NodeState::Down));
        let all =
            nodes.flat_map(|(node, is_down)| node.jobs.iter().rev().map(move |j| (j, is_down)));
        let mut all: Vec<_> = all.collect();
        all.sort_by_key(|(job, _)| (job.state.has_ended(), std::cmp::Reverse(job.unix_ms)));
        all
    }
}

/// A finding for each share that has stalled, and for a node's newest share if it was interrupted.
pub(super) fn findings(cluster: &ClusterState) -> impl Iterator<Item = Finding> {
    let finding = |job: &JobStatus, is_newest: bool| {
        let id = &job.id;
        let node = &job.node;
        let stalled = job.progress.as_ref().filter(|p| p.still >= LONG_STANDSTILL);
        let (kind, severity, text, remedy) = match (stalled, job.state) {
            (Some(progress), _) => (
                FindingKind::JobStalled,
                Severity::Warning,
                format!(
                    "has waited {} for {}, while {}",
                    progress.still, progress.place, progress.phase
                ),
                format!("see whether that is slow or hung; `zwerm job cancel {id}` ends the wait"),
            ),
            (_, JobState::Interrupted) if is_newest => (
                FindingKind::JobInterrupted,
                Severity::Note,
                format!("was interrupted: {}", job.title),
                "run it again".to_owned(),
            ),
            _ => return None,
        };
        let text = format!("job {id} on {node} {text}");
        let finding = Finding::new(format!("job:{id}:{node}"), kind, text, remedy);
        let cancel = stalled.map(|_| Remedy::CancelJob(id.clone()));
        let finding = finding
            .with_remedies([Remedy::ShowJobs])
            .with_remedies(cancel);
        Some(finding.with_severity(severity).on([node.clone()]))
    };
    let newest_first = cluster
        .live()
        .flat_map(|node| node.jobs.iter().rev().enumerate());
    newest_first.filter_map(move |(index, job)| finding(job, index == 0))
}
