//! What is known of a node's network: its byte counters ([`Traffic`]), their history as another
//! node has heard it ([`Throughput`]), and its probed link speeds ([`Links`]).

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Duration, NodeName};

/// How far back a history of throughput reaches.
pub const HISTORY: Duration = Duration::from_secs(300);
/// The most intervals in a history. The oldest go first.
const MAX_INTERVALS: usize = 150;
/// The shortest interval in a history.
const SHORTEST: Duration = Duration::from_secs(1);

/// A node's byte counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// The bytes sent since the agent started.
    pub sent: u64,
    pub received: u64,
    /// The recent bytes a second to the node's busiest peers.
    pub to: BTreeMap<NodeName, u64>,
    /// The agent's uptime when this was counted.
    pub at: Duration,
}

/// A history of throughput, the newest interval last. Each has its seconds, and its bytes a second
/// in both directions together. An interval in which the agent restarted has no rate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Throughput(VecDeque<(f32, Option<f32>)>);

impl Throughput {
    /// Adds the interval between two readings, unless it is too short. Returns whether it did.
    pub fn extend(&mut self, before: &Traffic, now: &Traffic) -> bool {
        let seconds = now.at - before.at;
        if seconds < SHORTEST {
            return false;
        }
        let total = |traffic: &Traffic| traffic.sent.saturating_add(traffic.received);
        let bytes = total(now).saturating_sub(total(before));
        self.push(seconds, Some((bytes as f64 / seconds.as_secs_f64()) as f32));
        true
    }

    /// Adds an interval of unknown traffic.
    pub fn interrupt(&mut self, gap: Duration) {
        self.push(gap, None);
    }

    fn push(&mut self, seconds: Duration, rate: Option<f32>) {
        self.0.push_back((seconds.as_secs_f64() as f32, rate));
        let beyond_first = |all: &VecDeque<_>| all.iter().skip(1).map(|(s, _)| *s).sum::<f32>();
        while self.0.len() > MAX_INTERVALS
            || f64::from(beyond_first(&self.0)) > HISTORY.as_secs_f64()
        {
            self.0.pop_front();
        }
    }

    /// The time that the history covers.
    pub fn length(&self) -> Duration {
        let seconds = self.0.iter().map(|(seconds, _)| f64::from(*seconds));
        seconds.sum::<f64>().into()
    }

    /// The bytes a second in the newest interval, if they are known.
    pub fn latest(&self) -> Option<f64> {
        self.0.back()?.1.map(f64::from)
    }

    /// The mean rate in each of `columns` intervals of `width`, the newest last, if the history
    /// ended `age` ago.
    pub fn resample(&self, age: Duration, width: Duration, columns: usize) -> Vec<Option<f64>> {
        let width = width.as_secs_f64();
        let mut from = age.as_secs_f64();
        let mut sums = vec![(0.0, 0.0); columns];
        for &(seconds, rate) in self.0.iter().rev() {
            let to = from + Duration::from(f64::from(seconds)).as_secs_f64();
            let touched = sums.iter_mut().enumerate().skip((from / width) as usize);
            for (column, (bytes, known)) in touched {
                let overlap = to.min((column + 1) as f64 * width) - from.max(column as f64 * width);
                let Some(rate) = rate.filter(|rate| overlap > 0.0 && rate.is_finite()) else {
                    break;
                };
                *bytes += overlap * f64::from(rate);
                *known += overlap;
            }
            from = to;
        }
        let mean = |(bytes, known): (f64, f64)| (known > 0.0).then(|| bytes / known);
        sums.into_iter().rev().map(mean).collect()
    }
}

/// What a node's latest probes have found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Links(pub BTreeMap<NodeName, LinkRate>);

/// The result of probing the link to one node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkRate {
    /// The bytes a second to that node, or 0 if no lane could be opened.
    pub to: u64,
    /// The bytes a second from that node, or 0 if no lane could be opened.
    pub from: u64,
    /// The uptime of the probing agent when it probed.
    pub at: Duration,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counted(seconds: u64, sent: u64) -> Traffic {
        Traffic {
            sent,
            at: Duration::from_secs(seconds),
            ..Traffic::default()
        }
    }

    #[test]
    fn a_column_has_the_mean_of_what_is_known_of_it() {
        let mut history = Throughput::default();
        history.extend(&counted(0, 0), &counted(4, 400));
        history.interrupt(Duration::from_secs(4));
        history.extend(&counted(0, 0), &counted(1, 10));
        history.extend(&counted(1, 10), &counted(2, 40));
        assert_eq!(
            history.resample(Duration::from_secs(2), Duration::from_secs(2), 7),
            [None, Some(100.0), Some(100.0), None, None, Some(20.0), None]
        );
    }

    #[test]
    fn a_history_is_bounded() {
        let mut history = Throughput::default();
        for second in (0..9_000).step_by(10) {
            history.extend(&counted(second, 0), &counted(second + 10, 0));
        }
        assert_eq!(history.length(), HISTORY + Duration::from_secs(10));
    }
}
