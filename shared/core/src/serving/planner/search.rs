//! A branch-and-bound search for a layout that beats a given one.
//!
//! The first block that is too weak needs another piece, and that piece does most good if it starts
//! there. So only the order of the pieces has to be tried.
//!
//! Start at [`improve`].

use super::{Piece, Problem, TIE};
use crate::serving::petals::{best_window, min_capacity};

/// The most placements tried in one search. Seven pieces have 13,699 at most.
const EFFORT: usize = 15_000;
/// With more than `EXACT` pieces, the search stops after this many improvements.
const GAINS: usize = 16;
/// The most pieces for which the search is exhaustive.
const EXACT: usize = 7;

/// The state of one depth-first search for a layout above `target`.
struct Search<'a> {
    pieces: &'a [Piece],
    /// The capacity that every block must exceed.
    target: f64,
    /// The first block of each piece that has been placed so far.
    starts: Vec<Option<usize>>,
    /// How many more placements may be tried.
    effort: usize,
}

/// Improves the layout `best` for as long as the search finds a better one.
pub fn improve(problem: Problem, mut best: Vec<usize>) -> Vec<usize> {
    let gains = match problem.pieces.len() {
        ..=EXACT => usize::MAX,
        _ => GAINS,
    };
    for _ in 0..gains {
        let mut search = Search {
            pieces: problem.pieces,
            target: problem.bottleneck(&best) * (1.0 + TIE),
            starts: vec![None; best.len()],
            effort: EFFORT,
        };
        let area = problem.pieces.iter().map(Piece::area).sum();
        let Some(mut capacities) = search.extend(problem.base.to_vec(), area) else {
            break;
        };
        for (index, piece) in problem.pieces.iter().enumerate() {
            best[index] = search.starts[index].unwrap_or_else(|| {
                let start = best_window(&capacities, piece.length);
                piece.add(&mut capacities, start, 1.0);
                start
            });
        }
        debug_assert!(min_capacity(&capacities) > search.target);
    }
    best
}

impl Search<'_> {
    /// Places further pieces until every block exceeds the target, and returns the capacities.
    /// `area` is that of the pieces that are left.
    fn extend(&mut self, capacities: Vec<f64>, area: f64) -> Option<Vec<f64>> {
        let Some(weak) = capacities.iter().position(|&c| c <= self.target) else {
            return Some(capacities);
        };
        let lack = capacities.iter().map(|c| (self.target - c).max(0.0));
        if lack.sum::<f64>() > area {
            return None;
        }
        for (index, piece) in self.pieces.iter().enumerate() {
            let is_twin =
                |other: usize| self.starts[other].is_none() && self.pieces[other] == *piece;
            if self.starts[index].is_some() || (0..index).any(is_twin) {
                continue;
            }
            self.effort = self.effort.checked_sub(1)?;
            let start = weak.min(capacities.len() - piece.length);
            let mut raised = capacities.clone();
            piece.add(&mut raised, start, 1.0);
            self.starts[index] = Some(start);
            if let Some(found) = self.extend(raised, area - piece.area()) {
                return Some(found);
            }
            self.starts[index] = None;
        }
        None
    }
}
