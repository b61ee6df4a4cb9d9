//! Records a node's loss and samples over a whole run, in a bounded number of points.
//!
//! Each node's [`Recorder`] builds a [`Curve`], and [`resample`] merges the nodes' curves for a
//! chart.

use serde::{Deserialize, Serialize};

use crate::cluster::{Duration, Moment, RunName};

/// The most points of a curve. At that number, neighbours are merged, and each covers twice the
/// time.
const MAX_POINTS: usize = 128;
/// The time that a point covers at first.
const NARROWEST: Duration = Duration::from_secs(1);

/// The samples and the loss of one interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub samples: f32,
    /// The mean of the losses that were reported.
    pub loss: Option<f32>,
}

/// One node's curve for one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    pub run: RunName,
    /// The time that each point covers.
    pub width: Duration,
    /// The points, oldest first.
    pub points: Vec<Point>,
    /// The time since the last point ended.
    pub ended_ago: Duration,
    /// The loss over the last few seconds, however wide the points have grown.
    pub loss: Option<f32>,
    /// The samples a second over the last few seconds.
    pub rate: Option<f32>,
}

/// The running totals behind one point.
#[derive(Clone, Copy, Default)]
struct Sums {
    samples: f64,
    /// The sum of the reported losses.
    loss: f64,
    /// How many losses are in `loss`. A report that spans several points counts in part for each.
    losses: f64,
}

impl Sums {
    fn plus(self, other: Self) -> Self {
        Self {
            samples: self.samples + other.samples,
            loss: self.loss + other.loss,
            losses: self.losses + other.losses,
        }
    }

    fn loss(&self) -> Option<f32> {
        let mean = (self.loss / self.losses) as f32;
        mean.is_finite().then_some(mean)
    }
}

/// Builds a curve from a trainer's reports.
pub struct Recorder {
    began: Moment,
    /// The time that each bucket covers.
    width: Duration,
    /// The totals behind each point, oldest first.
    buckets: Vec<Sums>,
    /// The totals since the latest loss and rate were computed, and when that was.
    fresh: (Sums, Moment),
    loss: Option<f32>,
    rate: Option<f32>,
    /// When the latest samples came.
    pub last: Moment,
    /// How long the latest samples took to compute.
    took: Duration,
}

impl Recorder {
    /// How often the latest loss and rate are computed anew.
    const LATEST_EVERY: Duration = Duration::from_secs(2);

    pub fn new(now: Moment) -> Self {
        Self {
            began: now,
            width: NARROWEST,
            buckets: Vec::new(),
            fresh: (Sums::default(), now),
            loss: None,
            rate: None,
            last: now,
            took: Duration::ZERO,
        }
    }

    /// Adds `samples` that were computed over the last `took`. A figure that is not finite is left
    /// out.
    pub fn record(&mut self, now: Moment, took: Duration, samples: f64, loss: Option<f64>) {
        while self.position(now) >= MAX_POINTS as f64 {
            let merge = |pair: &[Sums]| pair.iter().copied().fold(Sums::default(), Sums::plus);
            self.buckets = self.buckets.chunks(2).map(merge).collect();
            self.width = self.width * 2.0;
        }
        let samples = if samples.is_finite() {
            samples.clamp(0.0, 1e18)
        } else {
            0.0
        };
        let loss = loss.filter(|loss| loss.is_finite());
        let new = |share: f64| Sums {
            samples: samples * share,
            loss: loss.unwrap_or(0.0) * share,
            losses: loss.map_or(0.0, |_| share),
        };
        let end = self.position(now);
        let start = (end - took.as_secs_f64() / self.width.as_secs_f64()).max(0.0);
        self.buckets.resize(end as usize + 1, Sums::default());
        for (bucket, index) in self.buckets.iter_mut().zip(0u32..).skip(start as usize) {
            let overlap = end.min(f64::from(index + 1)) - start.max(index.into());
            *bucket = bucket.plus(new(if end > start {
                overlap / (end - start)
            } else {
                1.0
            }));
        }
        let (earlier, since) = self.fresh;
        let fresh = earlier.plus(new(1.0));
        self.fresh = (fresh, since);
        if now - since >= Self::LATEST_EVERY {
            self.rate = Some((fresh.samples / (now - since).as_secs_f64()) as f32);
            self.loss = fresh.loss().or(self.loss);
            self.fresh = (Sums::default(), now);
        }
        if samples > 0.0 {
            self.last = now;
            self.took = took;
        }
    }

    /// The curve, without the point that is still filling.
    pub fn curve(&self, now: Moment, run: RunName) -> Curve {
        self.curve_of(
            &self.buckets[..self.buckets.len().saturating_sub(1)],
            now,
            run,
        )
    }

    /// The curve with all its points, for a run that may have ended. The last point may hold too
    /// few samples.
    pub fn whole_curve(&self, now: Moment, run: RunName) -> Curve {
        self.curve_of(&self.buckets, now, run)
    }

    fn curve_of(&self, whole: &[Sums], now: Moment, run: RunName) -> Curve {
        let is_still = now - self.last > (self.took + Self::LATEST_EVERY) * 3.0;
        let point = |sums: &Sums| Point {
            samples: sums.samples as f32,
            loss: sums.loss(),
        };
        Curve {
            run,
            width: self.width,
            points: whole.iter().map(point).collect(),
            ended_ago: now - (self.began + self.width * whole.len() as f64),
            loss: self.loss,
            rate: self.rate.map(|rate| if is_still { 0.0 } else { rate }),
        }
    }

    /// The time from `began` to `now`, counted in points. This is not a training state's position.
    fn position(&self, now: Moment) -> f64 {
        (now - self.began).as_secs_f64() / self.width.as_secs_f64()
    }
}

/// A whole run's loss and speed at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ChartPoint {
    pub ago: Duration,
    /// The mean loss over the nodes, weighted by their samples.
    pub loss: Option<f64>,
    /// Samples a second, of all nodes.
    pub rate: f64,
}

/// One node's curve, as a console has received it.
pub struct NodeCurve<'a> {
    pub curve: &'a Curve,
    /// How long ago the node announced the curve.
    pub age: Duration,
    /// The node is still training in the run.
    pub is_growing: bool,
}

impl NodeCurve<'_> {
    fn ended_ago(&self) -> Duration {
        self.curve.ended_ago + self.age
    }

    fn began_ago(&self) -> Duration {
        self.ended_ago() + self.curve.width * self.curve.points.len() as f64
    }

    /// The node's samples a second and its loss at that time, if the curve covers it.
    fn rate_and_loss(&self, ago: Duration) -> Option<(f64, Option<f32>)> {
        if ago > self.began_ago() {
            return None;
        }
        let width = self.curve.width.max(NARROWEST).as_secs_f64();
        let index = (self.began_ago() - ago).as_secs_f64() / width;
        let point = self.curve.points.get(index as usize)?;
        Some((f64::from(point.samples) / width, point.loss))
    }
}

/// Merges the nodes' curves into `columns` points, oldest first. The result ends where the first
/// growing curve does, so that a late announcement does not look like a slump.
pub fn resample(curves: &[NodeCurve], columns: usize) -> Vec<ChartPoint> {
    let drawn = curves.iter().filter(|node| !node.curve.points.is_empty());
    let oldest = drawn.clone().map(NodeCurve::began_ago).max();
    let newest = drawn.clone().map(NodeCurve::ended_ago).min();
    let (Some(oldest), Some(newest)) = (oldest, newest) else {
        return Vec::new();
    };
    // A curve that is further behind than this does not hold the chart back.
    let max_lag = newest + (oldest - newest) * 0.2 + Duration::from_secs(5);
    let growing = drawn.clone().filter(|node| node.is_growing);
    let ends = growing.map(NodeCurve::ended_ago);
    let newest = ends.filter(|ago| *ago < max_lag).max().unwrap_or(newest);
    let point_at = |column: usize| {
        let ago = oldest - (oldest - newest) * ((column as f64 + 0.5) / columns as f64);
        let mut rate = 0.0;
        let mut weighted_loss = 0.0;
        let mut weights = 0.0;
        for (node_rate, loss) in drawn.clone().filter_map(|node| node.rate_and_loss(ago)) {
            rate += node_rate;
            if let Some(loss) = loss {
                weighted_loss += f64::from(loss) * node_rate.max(1e-9);
                weights += node_rate.max(1e-9);
            }
        }
        ChartPoint {
            ago,
            loss: Some(weighted_loss / weights).filter(|loss| loss.is_finite()),
            rate: if rate.is_finite() { rate } else { 0.0 },
        }
    };
    (0..columns).map(point_at).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step of 30 samples every 3 seconds, with a loss that falls from 1 to 0.
    fn steady(from: u64, until: u64, now: u64) -> Curve {
        let at = |second| Moment::START + Duration::from_secs(second);
        let mut recorder = Recorder::new(at(from));
        for second in (from + 3..=until).step_by(3) {
            let loss = 1.0 - second as f64 / now as f64;
            recorder.record(at(second), Duration::from_secs(3), 30.0, Some(loss));
        }
        recorder.curve(at(now), "r".parse().unwrap())
    }

    #[test]
    fn a_curve_stays_bounded_and_keeps_its_rate() {
        for seconds in [30, 90_000] {
            let curve = steady(0, seconds, seconds);
            assert!(
                (MAX_POINTS.min(seconds as usize) / 2..=MAX_POINTS).contains(&curve.points.len())
            );
            assert_eq!(curve.rate, Some(10.0));
            for point in &curve.points {
                assert!((f64::from(point.samples) / curve.width.as_secs_f64() - 10.0).abs() < 1e-3);
            }
        }
    }

    #[test]
    fn a_node_that_has_stopped_has_no_rate() {
        assert_eq!(steady(0, 30, 35).rate, Some(10.0));
        assert_eq!(steady(0, 30, 60).rate, Some(0.0));
    }

    #[test]
    fn the_rates_of_nodes_add_up_while_each_trains() {
        let all_along = steady(0, 900, 900);
        let late = steady(450, 900, 900);
        let growing = |curve| NodeCurve {
            curve,
            age: Duration::ZERO,
            is_growing: true,
        };
        let samples = resample(&[&all_along, &late].map(growing), 4);
        let rates: Vec<_> = samples.iter().map(|sample| sample.rate.round()).collect();
        assert_eq!(rates, [10.0, 10.0, 20.0, 20.0]);
        for (sample, loss) in samples.iter().zip([0.875, 0.625, 0.375, 0.125]) {
            assert!((sample.loss.unwrap() - loss).abs() < 0.02, "{samples:?}");
        }
    }
}
