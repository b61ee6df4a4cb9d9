//! Estimates how far apart a run's models are, from their sketches of the same round.
//!
//! Each member's [`SketchSampler`] picks the sketches to announce, and [`Spread::observe`] compares
//! them.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::mixing::Sketch;
use crate::cluster::{Duration, MemberId, Moment, RunName};

/// How many *landmarks* a member announces beside its latest sketch. A landmark is the sketch of a
/// round that the other members are likely to pick too.
const LANDMARKS: usize = 4;
/// The most points of a run's history. When it is full, every second point is dropped.
const POINTS: usize = 128;

/// One member's sketches by round, as its node announces them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sketches {
    pub run: RunName,
    pub member: MemberId,
    pub rounds: BTreeMap<u64, Sketch>,
}

/// Picks the sketches of one member that are worth announcing.
#[derive(Default)]
pub struct SketchSampler {
    latest: Option<(Moment, u64, Sketch)>,
    /// The time that a round takes, smoothed.
    pace: Option<Duration>,
    landmarks: VecDeque<(u64, Sketch)>,
}

impl SketchSampler {
    /// Takes a round's sketch. Landmarks lie about `interval` apart. Their rounds are multiples of
    /// a power of two, so that members whose paces differ a little still have some in common.
    pub fn record(&mut self, now: Moment, round: u64, sketch: Sketch, interval: Duration) {
        if let Some((then, ..)) = self.latest.replace((now, round, sketch)) {
            let took = (now - then).min(interval);
            self.pace = Some(self.pace.map_or(took, |pace| pace * 0.9 + took * 0.1));
        }
        let rounds = interval.as_secs_f64() / self.pace.unwrap_or(interval).as_secs_f64().max(1e-5);
        if round.is_multiple_of((rounds as u64).next_power_of_two()) {
            self.landmarks.truncate(LANDMARKS - 1);
            self.landmarks.push_front((round, sketch));
        }
    }

    /// The sketches to announce, by round: the landmarks and the latest.
    pub fn rounds(&self) -> BTreeMap<u64, Sketch> {
        let latest = self.latest.map(|(_, round, sketch)| (round, sketch));
        self.landmarks.iter().rev().copied().chain(latest).collect()
    }
}

/// The spread at one round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpreadPoint {
    pub round: u64,
    /// The root mean square, over members and values, of the distance from the members' mean, as
    /// they entered that round.
    pub spread: f64,
}

/// A run's spread over time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    /// The points, oldest first.
    pub points: Vec<SpreadPoint>,
}

impl Spread {
    /// Adds a point for each new round of which all members have a sketch.
    pub fn observe(&mut self, members: &[&BTreeMap<u64, Sketch>]) {
        let [first, _, ..] = members else { return };
        let newest = members.iter().flat_map(|rounds| rounds.keys()).max();
        // The run has started again.
        if newest.is_some() && newest < self.points.last().map(|last| &last.round) {
            self.points.clear();
        }
        for &round in first.keys() {
            let all: Option<Vec<_>> = members.iter().map(|rounds| rounds.get(&round)).collect();
            let is_new = self.points.last().is_none_or(|last| last.round < round);
            let spread = all.filter(|_| is_new).map(|all| spread_of(&all));
            if let Some(spread) = spread.filter(|spread| spread.is_finite()) {
                self.add(SpreadPoint { round, spread });
            }
        }
    }

    /// Adds a point, and thins the others so that they stay evenly spaced over all rounds.
    fn add(&mut self, point: SpreadPoint) {
        if let [first, .., before, last] = self.points[..]
            && (last.round - before.round).saturating_mul(POINTS as u64) < last.round - first.round
        {
            self.points.pop();
        }
        if self.points.len() >= POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
        }
        self.points.push(point);
    }
}

/// The root mean square distance of the sketches from their mean.
fn spread_of(sketches: &[&Sketch]) -> f64 {
    let members = sketches.len() as f64;
    let variance = |lane: usize| {
        let values = || sketches.iter().map(|sketch| f64::from(sketch[lane]));
        let mean = values().sum::<f64>() / members;
        values().map(|value| (value - mean).powi(2)).sum::<f64>() / members
    };
    (0..sketches[0].len()).map(variance).sum::<f64>().sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sketch(first: f32) -> Sketch {
        std::array::from_fn(|lane| if lane == 0 { first } else { 1.0 })
    }

    #[test]
    fn members_that_announce_at_different_rounds_are_compared_at_one() {
        let trail = |last: u64, pace: u64, offset: f32| {
            let mut trail = SketchSampler::default();
            for round in 1..=last {
                let now = Moment::START + Duration::from_millis(round * pace);
                trail.record(
                    now,
                    round,
                    sketch(round as f32 + offset),
                    Duration::from_secs(1),
                );
            }
            trail.rounds()
        };
        let mut spread = Spread::default();
        spread.observe(&[&trail(1_000, 15, 0.0), &trail(1_090, 16, 2.0)]);
        let last = spread.points.last().unwrap();
        assert!(last.round >= 896 && last.spread == 1.0, "{spread:?}");
    }

    #[test]
    fn a_history_stays_small_and_reaches_back_to_the_start() {
        let mut spread = Spread::default();
        for round in 1..=10_000 {
            let [a, b] = [0.0, 1.0].map(|first| BTreeMap::from([(round, sketch(first))]));
            spread.observe(&[&a, &b]);
        }
        let rounds: Vec<_> = spread.points.iter().map(|point| point.round).collect();
        assert!(rounds.len() <= POINTS && rounds[0] == 1 && rounds.last() == Some(&10_000));
    }
}
