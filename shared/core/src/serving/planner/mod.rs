//! The planner: chooses where servers of given lengths start, so that the weakest block has as much
//! capacity as possible.
//!
//! Annealing finds a good layout of any size. A branch-and-bound search then looks for a better
//! one, and is exact for up to seven servers.
//!
//! Start at [`Problem::solve`]. A *layout* here is the first block of each piece.

mod anneal;
mod moves;
mod search;

use super::petals::{best_window, min_capacity};

/// Capacities within this share of one another count as equal.
const TIE: f64 = 1e-9;

/// A server that has yet to be placed. Its length is from 1 to the model's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub length: usize,
    pub throughput: f64,
}

/// The pieces to place on top of `base`, which is each block's capacity from the servers that stay
/// where they are.
#[derive(Clone, Copy)]
pub struct Problem<'a> {
    pub base: &'a [f64],
    pub pieces: &'a [Piece],
}

impl Problem<'_> {
    /// Finds a start for each piece. The same problem always has the same answer.
    pub fn solve(self) -> Vec<usize> {
        search::improve(self, anneal::layout(self))
    }

    /// The greedy layout: each piece takes the weakest window, the fastest first.
    pub fn fill_weakest(self) -> Vec<usize> {
        let pieces = self.pieces;
        let mut raised = self.base.to_vec();
        let mut starts = vec![0; pieces.len()];
        let mut order = Vec::from_iter(0..pieces.len());
        // Equal servers lie in the order of their names, whatever the noise in their speeds.
        if pieces.iter().map(|piece| piece.length).sum::<usize>() > self.base.len() {
            order.sort_by(|&a, &b| pieces[b].throughput.total_cmp(&pieces[a].throughput));
        }
        for index in order {
            starts[index] = best_window(&raised, pieces[index].length);
            pieces[index].add(&mut raised, starts[index], 1.0);
        }
        starts
    }

    /// Places new servers greedily, unless `solve` finds a higher bottleneck. Greedy placement
    /// narrows a hole that no layout can close.
    pub fn join(self) -> Vec<usize> {
        let simple = self.fill_weakest();
        let planned = self.solve();
        let is_better = self.bottleneck(&planned) > self.bottleneck(&simple) * (1.0 + TIE);
        if is_better { planned } else { simple }
    }

    pub fn capacities(self, starts: &[usize]) -> Vec<f64> {
        let mut capacities = self.base.to_vec();
        for (piece, &start) in self.pieces.iter().zip(starts) {
            piece.add(&mut capacities, start, 1.0);
        }
        capacities
    }

    pub fn bottleneck(self, starts: &[usize]) -> f64 {
        min_capacity(&self.capacities(starts))
    }

    /// An upper bound on any layout's bottleneck.
    pub fn bound(self) -> f64 {
        let area: f64 = self.pieces.iter().map(Piece::area).sum();
        (area + self.base.iter().sum::<f64>()) / self.base.len() as f64
    }
}

impl Piece {
    fn area(&self) -> f64 {
        self.length as f64 * self.throughput
    }

    /// Adds the piece's throughput to its blocks, or with a `sign` of -1 removes it.
    pub(super) fn add(&self, capacities: &mut [f64], start: usize, sign: f64) {
        for capacity in &mut capacities[start..start + self.length] {
            *capacity += sign * self.throughput;
        }
    }
}
