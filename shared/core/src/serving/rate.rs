//! An exponentially weighted rate of events.

use crate::cluster::Moment;

/// The time constant, in seconds.
const TIME_CONSTANT: f64 = 1.5;
/// A rate below this reads as 0.
const MIN_RATE: f64 = 0.05;

/// The recent amount per second.
#[derive(Default)]
pub struct Rate {
    rate: f64,
    at: Moment,
}

impl Rate {
    /// Counts `amount` as having happened at `now`.
    pub fn add(&mut self, now: Moment, amount: f64) {
        self.rate = self.at(now) + amount / TIME_CONSTANT;
        self.at = now;
    }

    /// The amount per second, decayed to `now`.
    pub fn at(&self, now: Moment) -> f64 {
        let rate = self.rate * (-(now - self.at).as_secs_f64() / TIME_CONSTANT).exp();
        if rate < MIN_RATE { 0.0 } else { rate }
    }
}
