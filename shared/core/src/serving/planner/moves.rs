//! Reaches a good enough layout with few moves, since each move makes a server load blocks.
//!
//! [`Problem::climb`] improves the present layout, and [`Problem::restore_starts`] undoes the moves
//! that a layout does not need.

use super::Problem;
use crate::serving::petals::{best_window, min_capacity};

impl Problem<'_> {
    /// Hill climbing: repeats the move that does most for the blocks below `floor`, until no move
    /// helps.
    pub fn climb(self, mut starts: Vec<usize>, floor: f64) -> Vec<usize> {
        let lack = |all: &[f64]| {
            all.iter()
                .map(|c| (floor - c).max(0.0).powi(2))
                .sum::<f64>()
        };
        for _ in 0..starts.len() {
            let capacities = self.capacities(&starts);
            let moves = self.pieces.iter().enumerate().map(|(index, piece)| {
                let mut tried = capacities.clone();
                piece.add(&mut tried, starts[index], -1.0);
                let to = best_window(&tried, piece.length);
                piece.add(&mut tried, to, 1.0);
                (lack(&tried), index, to)
            });
            match moves.min_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((left, index, to)) if left < 0.999 * lack(&capacities) => starts[index] = to,
                _ => break,
            }
        }
        starts
    }

    /// Returns each piece to its start in `original_starts`, alone or in exchange for a piece that
    /// is there, as long as the bottleneck stays at `floor` or above.
    pub fn restore_starts(
        self,
        mut starts: Vec<usize>,
        original_starts: &[usize],
        floor: f64,
    ) -> Vec<usize> {
        let last = |index: usize| self.base.len() - self.pieces[index].length;
        for own in (0..starts.len()).chain(0..starts.len()) {
            let home = original_starts[own];
            let capacities = self.capacities(&starts);
            let is_guest =
                |other: &usize| starts[*other] == home && original_starts[*other] != home;
            let guests = (0..starts.len()).filter(is_guest);
            let exchanges = guests.map(|guest| vec![(guest, starts[own].min(last(guest)))]);
            let holds = |moves: &Vec<(usize, usize)>| {
                let mut tried = capacities.clone();
                for &(index, to) in moves {
                    self.pieces[index].add(&mut tried, starts[index], -1.0);
                    self.pieces[index].add(&mut tried, to, 1.0);
                }
                min_capacity(&tried) >= floor
            };
            let options = std::iter::once(Vec::new()).chain(exchanges);
            let mut options = options.map(|others| [others, vec![(own, home)]].concat());
            for (index, to) in options.find(holds).unwrap_or_default() {
                starts[index] = to;
            }
        }
        starts
    }
}
