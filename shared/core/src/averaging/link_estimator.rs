//! The estimate of this node's bandwidth, which decides the size of its slices.
//!
//! A round cannot show how fast a link is, since every flow in it waits for the slowest. A round
//! does show that something has changed. The estimate is then *doubted*, and measured again.

use crate::cluster::{Duration, Moment, NodeId};

/// The smallest tensors, in bytes, for which the link is measured.
pub(super) const MIN_MEASURED_BYTES: u64 = 4 << 20;
/// The longest that a measurement takes, including its wait for other measurements.
pub const MEASUREMENT_LIMIT: Duration = Duration::from_secs(10);
/// A measurement is not doubted before it is this old.
const MIN_AGE_TO_DOUBT: Duration = Duration::from_secs(3);
/// How long to wait after a failed measurement.
const FAILURE_BACKOFF: Duration = Duration::from_secs(30);

/// One finished measurement of the link.
pub(super) struct Measurement {
    /// The bandwidth, in bytes a second.
    pub rate: u64,
    pub at: Moment,
    pub took: Duration,
    /// How many other nodes took part.
    pub helpers: usize,
}

/// The latest measurement, and any measurement under way.
#[derive(Default)]
pub(super) struct LinkEstimator {
    pub latest: Option<Measurement>,
    /// The link may have changed since `latest`, which therefore expires early.
    pub doubted: bool,
    /// The nodes that help with the measurement under way, and when it began.
    pub under_way: Option<(Vec<NodeId>, Moment)>,
    /// The end of the backoff after a failed measurement.
    pub not_before: Moment,
}

impl LinkEstimator {
    pub fn rate(&self) -> Option<u64> {
        self.latest.as_ref().map(|latest| latest.rate)
    }

    pub fn is_measuring(&self) -> bool {
        self.under_way.is_some()
    }

    /// Marks the estimate as due for another measurement, unless it is fresh.
    pub fn doubt(&mut self, now: Moment) {
        self.doubted |= self
            .latest
            .as_ref()
            .is_some_and(|f| now - f.at >= MIN_AGE_TO_DOUBT);
    }

    /// Doubts the estimate if a round took much more or much less time than the previous round.
    pub fn compare(&mut self, now: Moment, before: Duration, after: Duration) {
        let (short, long) = (before.min(after), before.max(after));
        if long > short * 1.5 && long - short > Duration::from_millis(500) {
            self.doubt(now);
        }
    }

    /// Ends the measurement under way. `rate` is `None` if it failed.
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
            (Some(_), None) => self.not_before = now + FAILURE_BACKOFF,
            (None, _) => {}
        }
    }
}
