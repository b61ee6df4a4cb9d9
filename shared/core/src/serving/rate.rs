//! How much has happened each second, of late.

use crate::cluster::Moment;

/// In seconds: what is this old counts for 1/e.
const MEMORY: f64 = 1.5;
/// Anything less is shown as nothing.
const FAINT: f64 = 0.05;

#[derive(Default)]
pub struct Rate {
    rate: f64,
    at: Moment,
}

impl Rate {
    pub fn add(&mut self, now: Moment, amount: f64) {
        (self.rate, self.at) = (self.at(now) + amount / MEMORY, now);
    }

    pub fn at(&self, now: Moment) -> f64 {
        let rate = self.rate * (-(now - self.at).as_secs_f64() / MEMORY).exp();
        if rate < FAINT { 0.0 } else { rate }
    }
}
