//! When this node measures its link, and with whom. The driver does the measuring.
//!
//! A round cannot show how fast a link is, since every flow in it waits for the slowest. It does
//! show that something has changed, and then the link is measured again.

use crate::cluster::{Duration, Moment, NodeId};

/// Smaller tensors are not worth a measurement.
pub(super) const WORTH_MEASURING: u64 = 4 << 20;
/// The longest that a measurement takes, its wait for a turn included.
pub const MEASUREMENT_LIMIT: Duration = Duration::from_secs(10);
/// A figure is not doubted before it is this old.
const FRESH: Duration = Duration::from_secs(3);
const AFTER_FAILURE: Duration = Duration::from_secs(30);

pub(super) struct Measurement {
    /// Bytes a second.
    pub rate: u64,
    pub at: Moment,
    pub took: Duration,
    pub helpers: usize,
}

#[derive(Default)]
pub(super) struct LinkEstimator {
    pub latest: Option<Measurement>,
    pub doubted: bool,
    /// Its helpers, and when it began.
    pub under_way: Option<(Vec<NodeId>, Moment)>,
    pub not_before: Moment,
}

impl LinkEstimator {
    pub fn rate(&self) -> Option<u64> {
        self.latest.as_ref().map(|latest| latest.rate)
    }

    pub fn is_measuring(&self) -> bool {
        self.under_way.is_some()
    }

    pub fn doubt(&mut self, now: Moment) {
        self.doubted |= self.latest.as_ref().is_some_and(|f| now - f.at >= FRESH);
    }

    /// Doubts the figure if a round took much more or less time than the one before.
    pub fn compare(&mut self, now: Moment, before: Duration, after: Duration) {
        let (short, long) = (before.min(after), before.max(after));
        if long > short * 1.5 && long - short > Duration::from_millis(500) {
            self.doubt(now);
        }
    }

    pub fn measured(&mut self, now: Moment, rate: Option<u64>) {
        match (self.under_way.take(), rate) {
            (Some((helpers, began)), Some(rate)) => {
                self.latest = Some(Measurement {
                    rate,
                    at: now,
                    took: now - began,
                    helpers: helpers.len(),
                });
                self.doubted = false;
            }
            (Some(_), None) => self.not_before = now + AFTER_FAILURE,
            (None, _) => {}
        }
    }
}
