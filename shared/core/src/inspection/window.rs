//! The samples of one thread's stack during a pause, and what they have in common.

use std::collections::VecDeque;

use super::{Frame, Origin, shared_depth};
use crate::cluster::push_bounded;

/// How many of the latest samples are kept.
const SAMPLES: usize = 5;
/// A thread that has been seen to move stands still only after this many samples in one call. Busy
/// code may well be caught in its costliest call a few times in a row.
const STILL_AFTER_MOVING: usize = 12;
/// Further calls are not remembered as visited.
const MAX_VISITED: usize = 48;
/// How many calls into a library are remembered. A library may have the training loop too.
const LIBRARY_DEPTH: usize = 5;

#[derive(Default)]
pub struct StackWindow {
    samples: VecDeque<Vec<Frame>>,
    /// How many samples in a row have been in the same call.
    streak: usize,
    has_moved: bool,
    visited: Vec<Frame>,
}

impl StackWindow {
    pub fn push(&mut self, frames: Vec<Frame>) {
        let latest = self.latest();
        if !latest.is_empty()
            && (latest.len() != frames.len() || shared_depth(latest, &frames) < frames.len())
        {
            self.has_moved = true;
            self.streak = 0;
        }
        self.streak += 1;
        self.visit(&frames);
        push_bounded(&mut self.samples, frames, SAMPLES);
    }

    pub fn latest(&self) -> &[Frame] {
        self.samples.back().map_or(&[], Vec::as_slice)
    }

    pub fn is_full(&self) -> bool {
        self.samples.len() == SAMPLES
    }

    /// The calls that the thread was within in each of the latest samples, with their last lines.
    pub fn common_frames(&self) -> &[Frame] {
        let latest = self.latest();
        let depths = self
            .samples
            .iter()
            .map(|sample| shared_depth(sample, latest));
        &latest[..depths.min().unwrap_or(0)]
    }

    /// Whether the thread has stayed in one call.
    pub fn is_still(&self) -> bool {
        self.streak
            >= if self.has_moved {
                STILL_AFTER_MOVING
            } else {
                SAMPLES
            }
    }

    /// Each line of the script, and each function of a library, that any sample was within.
    pub fn visited(&self) -> &[Frame] {
        &self.visited
    }

    fn visit(&mut self, frames: &[Frame]) {
        let is_script = |frame: &Frame| frame.origin() == Origin::Script;
        let calls = frames.iter().enumerate().filter(|(at, frame)| {
            let mut callers = frames[..*at].iter().rev().take(LIBRARY_DEPTH);
            is_script(frame) || callers.any(is_script)
        });
        for (_, frame) in calls {
            let is_same = |seen: &Frame| {
                seen.is_same_function(frame) && (!is_script(frame) || seen.line == frame.line)
            };
            if self.visited.len() < MAX_VISITED && !self.visited.iter().any(is_same) {
                self.visited.push(frame.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_has_moved_takes_longer_to_count_as_still() {
        let frame = |function: &str| Frame {
            function: function.to_owned(),
            file: "a.py".to_owned(),
            line: 1,
        };
        let samples_until_still = |earlier: &[&str]| {
            let mut window = StackWindow::default();
            earlier
                .iter()
                .for_each(|function| window.push(vec![frame("main"), frame(function)]));
            let count = (1..).find(|_| {
                window.push(vec![frame("main"), frame("forward")]);
                window.is_still()
            });
            (count, window.visited().len())
        };
        assert_eq!(samples_until_still(&[]), (Some(SAMPLES), 2));
        assert_eq!(
            samples_until_still(&["load"]),
            (Some(STILL_AFTER_MOVING), 3)
        );
    }
}
