//! Time as one node sees it. Moments never leave a node; messages carry spans.

use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A length of time. It is written as seconds, and reading one clamps it to `0..=MAX`, so sums of
/// spans that a peer supplied cannot overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Span {
    micros: u64,
}

impl Span {
    pub const ZERO: Self = Self { micros: 0 };
    /// A hundred years.
    pub const MAX: Self = Self::secs(100 * 365 * 86_400);

    pub const fn secs(seconds: u64) -> Self {
        Self::millis(seconds * 1_000)
    }

    pub const fn millis(millis: u64) -> Self {
        Self {
            micros: millis * 1_000,
        }
    }

    pub fn as_secs(self) -> f64 {
        self.micros as f64 / 1e6
    }
}

impl From<f64> for Span {
    fn from(seconds: f64) -> Self {
        // The cast takes NaN and negative numbers to 0.
        Self {
            micros: (seconds * 1e6).round() as u64,
        }
        .min(Self::MAX)
    }
}

impl From<Span> for f64 {
    fn from(span: Span) -> Self {
        span.as_secs()
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        duration.as_secs_f64().into()
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Self::from_micros(span.micros)
    }
}

impl Add for Span {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            micros: self.micros + other.micros,
        }
        .min(Self::MAX)
    }
}

/// Saturates at zero.
impl Sub for Span {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            micros: self.micros.saturating_sub(other.micros),
        }
    }
}

impl Mul<f64> for Span {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        (self.as_secs() * factor).into()
    }
}

/// As people write it: `12ms`, `1.3s`, `41s`, `9m58s`, `3h04m`, `2d07h`.
impl fmt::Display for Span {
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

impl Add<Span> for Moment {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self {
            micros: self.micros + span.micros,
        }
    }
}

/// Saturates at zero.
impl Sub for Moment {
    type Output = Span;

    fn sub(self, earlier: Self) -> Span {
        Span {
            micros: self.micros.saturating_sub(earlier.micros),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_read_as_people_write_them() {
        let shown = [0.0, 0.012, 1.34, 1.999, 41.2, 598.0, 11_040.0, 198_000.0]
            .map(|seconds| Span::from(seconds).to_string());
        assert_eq!(
            shown,
            ["0s", "12ms", "1.3s", "2s", "41s", "9m58s", "3h04m", "2d07h"]
        );
    }

    #[test]
    fn absurd_spans_are_clamped() {
        assert_eq!(Span::from(f64::NAN), Span::ZERO);
        assert_eq!(Span::from(-3.0), Span::ZERO);
        assert_eq!(Span::from(f64::INFINITY) + Span::MAX, Span::MAX);
    }
}
