//! The steps that have finished on one agent, kept for late queries and for the console.

use std::collections::VecDeque;

use super::{LastStep, Outcome, StepStatus};
use crate::cluster::{Duration, Moment};

/// The oldest steps are forgotten beyond this many.
const MAX_STEPS: usize = 256;
/// The oldest steps are also forgotten beyond this many bytes of gathered data in all.
const MAX_GATHERED: usize = 8 << 20;
/// The most finished steps that are announced.
const MAX_RECENT: usize = 8;
/// How long a finished step is announced.
const RECENT: Duration = Duration::from_secs(600);

/// The finished steps, oldest first, each with the time that it ended.
#[derive(Default)]
pub(super) struct History {
    steps: VecDeque<(StepStatus, Moment)>,
    /// The bytes of gathered data in `steps`.
    gathered: usize,
}

impl History {
    pub fn record(&mut self, now: Moment, step: StepStatus) {
        self.gathered += gathered(&step);
        self.steps.push_back((step, now));
        while self.is_over_limit()
            && let Some((oldest, _)) = self.steps.pop_front()
        {
            self.gathered -= gathered(&oldest);
        }
    }

    fn is_over_limit(&self) -> bool {
        self.steps.len() > MAX_STEPS || self.gathered > MAX_GATHERED
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &StepStatus> {
        self.steps.iter().rev().map(|(step, _)| step)
    }

    /// The finished steps to announce, oldest first.
    pub fn recent(&self, now: Moment) -> Vec<LastStep> {
        let latest = self
            .steps
            .iter()
            .skip(self.steps.len().saturating_sub(MAX_RECENT));
        latest
            .filter(|(_, ended)| now - *ended < RECENT)
            .map(|last| last_step(now, last))
            .collect()
    }
}

pub(super) fn last_step(now: Moment, (step, ended): &(StepStatus, Moment)) -> LastStep {
    LastStep {
        step: step.without_gathered(),
        ended_ago: now - *ended,
    }
}

/// The bytes of gathered data that a step holds.
fn gathered(step: &StepStatus) -> usize {
    match &step.outcome {
        Some(Outcome::Done(round)) => round.gathered.iter().map(|bytes| bytes.len()).sum(),
        _ => 0,
    }
}
