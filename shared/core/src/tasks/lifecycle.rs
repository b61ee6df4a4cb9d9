//! Decides what follows when a task's process ends on one node: a restart after a backoff, or the
//! end of the task.
//!
//! Start at [`Lifecycle::failed`].

use serde::{Deserialize, Serialize};

use super::{RestartPolicy, TaskState};
use crate::cluster::Duration;

/// A command that fails this many times in a row without progress is not restarted.
pub const MAX_FAILURES: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
/// A command that joins no run has made progress once it has run this long.
const STABLE_AFTER: Duration = Duration::from_secs(600);

/// Numbers the processes of one launch on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt(u64);

/// How far one process got.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// It joined a run, and this is the last round that it committed.
    Round(u64),
    /// It joined no run, and ran this long.
    Uptime(Duration),
}

/// The part of a task's state that must outlast its agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lifecycle {
    /// How the task has ended, or is to end once its process has been stopped.
    pub outcome: Option<TaskState>,
    /// The process that should run. One of any other attempt must be stopped.
    pub attempt: Attempt,
    pub generation: u32,
    pub is_set_up: bool,
    pub restarts: u32,
    /// The failures since the last progress, the one that followed it included.
    failures: u32,
    best_round: u64,
}

impl Lifecycle {
    /// Whether the process of that attempt should run.
    pub fn wants(&self, attempt: Attempt) -> bool {
        self.outcome.is_none() && attempt == self.attempt
    }

    /// The setup, or else the command, has exited with status 0.
    pub fn succeeded(&mut self) {
        if self.is_set_up {
            self.outcome = Some(TaskState::Done);
        }
        self.is_set_up = true;
        self.attempt.0 += 1;
    }

    /// Whether a process that has got that far makes up for earlier failures.
    ///
    /// A script that starts from the same checkpoint and fails in the same round commits rounds each
    /// time. So only a round beyond all earlier ones is progress.
    pub fn is_redeemed_by(&self, progress: Progress) -> bool {
        let has_progressed = match progress {
            Progress::Round(round) => round > self.best_round,
            Progress::Uptime(uptime) => uptime >= STABLE_AFTER,
        };
        has_progressed && self.failures > 0
    }

    /// Records how far the process has got. A reboot would lose that if it were noted only at its end.
    pub fn progressed(&mut self, progress: Progress) {
        if self.is_redeemed_by(progress) {
            self.failures = 0;
        }
        if let Progress::Round(round) = progress {
            self.best_round = self.best_round.max(round);
        }
    }

    /// The command has failed. Returns the backoff before its restart, or `None` if the task has
    /// failed for good.
    pub fn failed(&mut self, policy: RestartPolicy, progress: Progress) -> Option<Duration> {
        self.progressed(progress);
        self.failures += 1;
        if policy == RestartPolicy::Never || self.failures >= MAX_FAILURES {
            self.give_up();
            return None;
        }
        self.restart(self.generation + 1);
        Some(FIRST_BACKOFF * f64::from(1 << (self.failures - 1)))
    }

    /// Ends the task after a failure that a restart would not mend. The generation rises as it does
    /// for a restart, so that a peer which has failed at the same time sees this in its generation.
    pub fn give_up(&mut self) {
        self.generation += 1;
        self.end(TaskState::Failed);
    }

    pub fn end(&mut self, outcome: TaskState) {
        self.outcome = Some(outcome);
        self.attempt.0 += 1;
    }

    /// Replaces the process, as one of that generation.
    pub fn restart(&mut self, generation: u32) {
        self.outcome = None;
        self.attempt.0 += 1;
        self.generation = generation;
        self.restarts += 1;
    }

    /// As [`Self::restart`], by an operator, who may have mended the cause of the failures.
    pub fn restart_afresh(&mut self, generation: u32) {
        self.failures = 0;
        self.best_round = 0;
        self.restart(generation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of backoff after each failure.
    fn backoffs(policy: RestartPolicy, failures: &[Progress]) -> Vec<Option<f64>> {
        let mut lifecycle = Lifecycle::default();
        let fail = |progress: &Progress| lifecycle.failed(policy, *progress);
        let pauses = failures.iter().map(fail);
        pauses
            .map(|pause| pause.map(Duration::as_secs_f64))
            .collect()
    }

    #[test]
    fn a_script_that_fails_in_the_same_round_each_time_is_given_up() {
        let failures = [Progress::Round(7); 4];
        let expected = [Some(1.0), Some(2.0), Some(4.0), None];
        assert_eq!(backoffs(RestartPolicy::Member, &failures), expected);
    }

    #[test]
    fn a_new_round_or_a_long_life_resets_the_count() {
        let rounds = [3, 3, 2, 4, 4].map(Progress::Round);
        let uptimes =
            [0, 0, 599, 600, 0].map(|seconds| Progress::Uptime(Duration::from_secs(seconds)));
        for failures in [rounds, uptimes] {
            let expected = [1.0, 2.0, 4.0, 1.0, 2.0].map(Some);
            assert_eq!(backoffs(RestartPolicy::Gang, &failures), expected);
        }
    }

    #[test]
    fn never_means_never() {
        assert_eq!(
            backoffs(RestartPolicy::Never, &[Progress::Round(9)]),
            [None]
        );
    }
}
