//! The latest samples of one thread's stack, and what they have in common.

use std::collections::VecDeque;

use super::{Frame, shared_depth};
use crate::cluster::push_bounded;

const SAMPLES: usize = 5;

#[derive(Default)]
pub struct StackWindow {
    samples: VecDeque<Vec<Frame>>,
}

impl StackWindow {
    pub fn push(&mut self, frames: Vec<Frame>) {
        push_bounded(&mut self.samples, frames, SAMPLES);
    }

    pub fn latest(&self) -> &[Frame] {
        self.samples.back().map_or(&[], Vec::as_slice)
    }

    pub fn is_full(&self) -> bool {
        self.samples.len() == SAMPLES
    }

    /// The calls that the thread was within in every sample, with the lines of the latest.
    pub fn common_frames(&self) -> &[Frame] {
        let latest = self.latest();
        let depths = self
            .samples
            .iter()
            .map(|sample| shared_depth(sample, latest));
        &latest[..depths.min().unwrap_or(0)]
    }

    /// Whether the window is full, and the thread was in the same call in all of it.
    pub fn is_still(&self) -> bool {
        let depth = self.common_frames().len();
        self.is_full() && self.samples.iter().all(|sample| sample.len() == depth)
    }
}
