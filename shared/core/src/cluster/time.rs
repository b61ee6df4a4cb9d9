//! Time as one node sees it. Moments never leave a node; messages carry durations.
//!
//! A [`Moment`] is a reading of the clock, and a [`Duration`] the time between two.

use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::time::Duration as StdDuration;

use serde::{Deserialize, Serialize};

/// A length of time that, unlike the standard library's, never panics: arithmetic saturates, and
/// deserializing clamps to `0..=MAX`, so a value from a peer is safe to compute with. It is
/// serialized as seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Duration {
    micros: u64,
}

impl Duration {
    pub const ZERO: Self = Self { micros: 0 };
    /// A hundred years.
    pub const MAX: Self = Self::from_secs(100 * 365 * 86_400);

    pub const fn from_secs(seconds: u64) -> Self {
        Self::from_millis(seconds * 1_000)
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self {
            micros: millis * 1_000,
        }
    }

    pub fn as_secs_f64(self) -> f64 {
        self.micros as f64 / 1e6
    }
}

impl From<f64> for Duration {
    fn from(seconds: f64) -> Self {
        // The cast takes NaN and negative numbers to 0.
        Self {
            micros: (seconds * 1e6).round() as u64,
        }
        .min(Self::MAX)
    }
}

impl From<Duration> for f64 {
    fn from(duration: Duration) -> Self {
        duration.as_secs_f64()
    }
}

impl From<StdDuration> for Duration {
    fn from(duration: StdDuration) -> Self {
        duration.as_secs_f64().into()
    }
}

impl From<Duration> for StdDuration {
    fn from(duration: Duration) -> Self {
        Self::from_micros(duration.micros)
    }
}

impl Add for Duration {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            micros: self.micros + other.micros,
        }
        .min(Self::MAX)
    }
}

/// Saturates at zero.
impl Sub for Duration {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            micros: self.micros.saturating_sub(other.micros),
        }
    }
}

impl Mul<f64> for Duration {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        (self.as_secs_f64() * factor).into()
    }
}

/// Shows a duration as people write it: `12ms`, `1.3s`, `41s`, `9m58s`, `3h04m`, `2d07h`.
impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [millis, tenths, secs] =
            [1_000, 100_000, 1_000_000].map(|unit| (self.micros + unit / 2) / unit);
        match secs {
            _ if self.micros == 0 => write!(f, "0s"),
            _ if millis < 1_000 => write!(f, "{}ms", millis.max(1)),
            _ if tenths < 100 && tenths % 10 != 0 => write!(f, "{}.{}s", tenths / 10, tenths % 10),
            0..120 => write!(f, "{secs}s"),
            120..3_600 => write!(f, "{}m{:02}s", secs / 60, secs % 60),
            3_600..86_400 => write!(f, "{}h{:02}m", secs / 3_600, secs / 60 % 60),
            _ => write!(f, "{}d{:02}h", secs / 86_400, secs / 3_600 % 24),
        }
    }
}

/// A reading of one node's monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    micros: u64,
}

impl Moment {
    pub const START: Self = Self { micros: 0 };
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self {
            micros: self.micros + duration.micros,
        }
    }
}

/// Saturates at zero.
impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration {
            micros: self.micros.saturating_sub(earlier.micros),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        let shown = [0.0, 0.012, 1.34, 1.999, 41.2, 598.0, 11_040.0, 198_000.0]
            .map(|seconds| Duration::from(seconds).to_string());
        assert_eq!(
            shown,
            ["0s", "12ms", "1.3s", "2s", "41s", "9m58s", "3h04m", "2d07h"]
        );
    }

    #[test]
    fn absurd_durations_are_clamped() {
        assert_eq!(Duration::from(f64::NAN), Duration::ZERO);
        assert_eq!(Duration::from(-3.0), Duration::ZERO);
        assert_eq!(Duration::from(f64::INFINITY) + Duration::MAX, Duration::MAX);
    }
}
