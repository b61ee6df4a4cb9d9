//! Finds a good layout by simulated annealing. The energy is the weighted squared shortfall of each
//! block, and the weight of a block that stays weak keeps growing.
//!
//! Start at [`layout`]. A *piece* is a server to be placed, and a block's *weight* is its factor in
//! the energy.

use super::Problem;
use crate::cluster::StableRng;
use crate::serving::petals::min_capacity;

/// How many moves are tried for each pair of pieces.
const TRIES: usize = 100;
const MAX_TRIES: usize = 1_000_000;
/// How many times the weights and the temperature change.
const STAGES: usize = 1_000;
/// The first temperature, in squares of a typical throughput.
const FIRST_TEMPERATURE: f64 = 0.3;
/// The last temperature, as a share of the first.
const COOLING: f64 = 0.003;
/// How much the weight of a weak block grows in each stage.
const WEIGHT_GROWTH: f64 = 0.05;

/// The state of the annealing.
struct Layout<'a> {
    problem: Problem<'a>,
    /// The first block of each piece.
    starts: Vec<usize>,
    capacities: Vec<f64>,
    weights: Vec<f64>,
    /// The capacity that a block's shortfall is measured from: the upper bound on the bottleneck.
    goal: f64,
}

/// The best start for each piece that the annealing finds.
pub fn layout(problem: Problem) -> Vec<usize> {
    let count = problem.pieces.len();
    let starts = end_to_end(problem);
    let mut best = (problem.bottleneck(&starts), starts.clone());
    let mut layout = Layout {
        problem,
        capacities: problem.capacities(&starts),
        starts,
        weights: vec![1.0; problem.base.len()],
        goal: problem.bound(),
    };
    let typical = problem.pieces.iter().map(|p| p.throughput).sum::<f64>() / count as f64;
    let tries = (TRIES * count * count).min(MAX_TRIES);
    let mut rng = StableRng::new(0, 0);
    let mut temperature = FIRST_TEMPERATURE * typical * typical;
    for _ in 0..STAGES {
        for _ in 0..tries / STAGES {
            // The count of leading zeros is geometrically distributed, which stands in for the
            // usual logarithm.
            let allowance = temperature * f64::from(rng.bits().leading_zeros());
            if layout.try_move(&mut rng, allowance) && min_capacity(&layout.capacities) > best.0 {
                best = (min_capacity(&layout.capacities), layout.starts.clone());
            }
        }
        temperature *= COOLING.powf(1.0 / STAGES as f64);
        layout.reweigh();
    }
    best.1
}

/// The first layout: the pieces lie end to end, fastest first, and turn round at each end of the
/// model.
fn end_to_end(Problem { base, pieces }: Problem) -> Vec<usize> {
    let mut order: Vec<_> = (0..pieces.len()).collect();
    order.sort_by(|&a, &b| pieces[b].throughput.total_cmp(&pieces[a].throughput));
    let mut starts = vec![0; pieces.len()];
    let mut at = 0;
    let mut is_back = false;
    for index in order {
        let last = base.len() - pieces[index].length;
        starts[index] = if is_back {
            last - at.min(last)
        } else {
            at.min(last)
        };
        at += pieces[index].length;
        if at >= base.len() {
            at = 0;
            is_back = !is_back;
        }
    }
    starts
}

impl Layout<'_> {
    /// Makes a random move, and undoes it if it raises the energy by more than `allowance`. Returns
    /// whether it was kept.
    fn try_move(&mut self, rng: &mut StableRng, allowance: f64) -> bool {
        let pieces = self.problem.pieces;
        let blocks = self.capacities.len();
        let (a, b) = (rng.below(pieces.len()), rng.below(pieces.len()));
        let (from_a, from_b) = (self.starts[a], self.starts[b]);
        let (long_a, long_b) = (pieces[a].length, pieces[b].length);
        let (to_a, to_b) = match rng.below(8) {
            0 => (rng.below(blocks), from_b),
            1 => (from_a + 1, from_b),
            2 => (from_a.saturating_sub(1), from_b),
            3..6 => (from_b, from_a),
            _ => (
                (from_b + long_b).saturating_sub(long_a),
                (from_a + long_a).saturating_sub(long_b),
            ),
        };
        let mut change = self.shift(b, to_b.min(blocks - long_b));
        change += self.shift(a, to_a.min(blocks - long_a));
        if change > allowance {
            self.shift(a, from_a);
            self.shift(b, from_b);
        }
        change <= allowance
    }

    /// Moves one piece, and returns the change in energy.
    fn shift(&mut self, index: usize, to: usize) -> f64 {
        let from = self.starts[index];
        let piece = self.problem.pieces[index];
        let moved = from.abs_diff(to).min(piece.length);
        let (left, gained) = match from < to {
            true => (from, to + piece.length - moved),
            false => (from + piece.length - moved, to),
        };
        self.starts[index] = to;
        self.raise(left, moved, -piece.throughput) + self.raise(gained, moved, piece.throughput)
    }

    /// Adds `by` to the capacity of some blocks, and returns the change in energy.
    fn raise(&mut self, start: usize, length: usize, by: f64) -> f64 {
        let blocks = self.capacities[start..][..length].iter_mut();
        let change = |(capacity, weight): (&mut f64, &f64)| {
            let before = (self.goal - *capacity).max(0.0);
            *capacity += by;
            let after = (self.goal - *capacity).max(0.0);
            weight * (after * after - before * before)
        };
        blocks.zip(&self.weights[start..]).map(change).sum()
    }

    /// Gives the weakest blocks more weight.
    fn reweigh(&mut self) {
        let worst = self.goal - min_capacity(&self.capacities);
        for (weight, capacity) in self.weights.iter_mut().zip(&self.capacities) {
            if self.goal - capacity >= 0.8 * worst {
                *weight *= 1.0 + WEIGHT_GROWTH;
            }
        }
        let mean = self.weights.iter().sum::<f64>() / self.weights.len() as f64;
        self.weights.iter_mut().for_each(|weight| *weight /= mean);
    }
}
