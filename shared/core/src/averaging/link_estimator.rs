//! The estimate of this node's bandwidth, which decides the size of its slices.
//!
//! A round cannot show how fast a link is, since every flow in it waits for the slowest. A round
//! does show that something has changed. The estimate is then *doubted*, and measured again.

use crate::cluster::{Duration, Moment, NodeId};

/// The smallest tensors, in bytes, for which the link is measured.
pub(super) const MIN_MEASURED_BYTES: u64 = 4 << 20;
/// The longest that a measurement takes, including its wait for other measurements.
pub const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A measurement is not doubted before it is this old.
const MIN_AGE_TO_DOUBT: Duration = Duration::from_secs(3);
/// How long a measurement that is not doubted stays valid.
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(600);
/// A doubted measurement stays valid for this many times as long as it took, so that measuring
/// takes about a tenth of the time at most.
const DOUBTED_LIFETIME_FACTOR: f64 = 10.0;
/// How long to wait after a failed measurement.
const FAILURE_BACKOFF: Duration = Duration::from_secs(30);

/// One finished measurement of the link.
pub(super) struct Measurement {
    /// The bandwidth, in bytes a second.
    pub rate: u64,
    pub at: Moment,
    pub took: Duration,
    /// How many other nodes took part.
    pub helper_count: usize,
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
    pub retry_after: Moment,
}

impl LinkEstimator {
    pub fn rate(&self) -> Option<u64> {
        self.latest.as_ref().map(|latest| latest.rate)
    }

    pub fn is_measuring(&self) -> bool {
        self.under_way.is_some()
    }

    /// How many helpers the measurement under way has, or else the latest one had. Zero if that has
    /// expired.
    pub fn helper_count(&self, now: Moment) -> usize {
        match (&self.under_way, &self.latest) {
            (Some((helpers, _)), _) => helpers.len(),
            (None, Some(latest)) if now - latest.at < self.lifetime(latest) => latest.helper_count,
            _ => 0,
        }
    }

    fn lifetime(&self, measurement: &Measurement) -> Duration {
        match self.doubted {
            true => measurement.took * DOUBTED_LIFETIME_FACTOR,
            false => MEASUREMENT_LIFETIME,
        }
    }

    /// Marks the estimate as due for another measurement, unless it is fresh.
    pub fn doubt(&mut self, now: Moment) {
        self.doubted |= self
            .latest
            .as_ref()
            .is_some_and(|latest| now - latest.at >= MIN_AGE_TO_DOUBT);
    }

    /// Doubts the estimate if a round took much more or much less time than the previous round.
    pub fn compare(&mut self, now: Moment, before: Duration, after: Duration) {
        let (short, long) = (before.min(after), before.max(after));
        if long > short * 1.5 && long - short > Duration::from_millis(500) {
            self.doubt(now);
        }
    }

    /// Ends the measurement under way with its result, in bytes a second.
    pub fn record_rate(&mut self, now: Moment, rate: u64) {
        if let Some((helpers, began)) = self.under_way.take() {
            self.latest = Some(Measurement {
                rate,
                at: now,
                took: now - began,
                helper_count: helpers.len(),
            });
            self.doubted = false;
        }
    }

    /// Ends the measurement under way with no result, and puts off the next.
    pub fn record_failure(&mut self, now: Moment) {
        if self.under_way.take().is_some() {
            self.retry_after = now + FAILURE_BACKOFF;
        }
    }
}
