//! The cursor on a heatmap. It keeps its place when the map changes, or is binned anew.

use crate::heatmap::{Grid, MapKind};

#[derive(Default)]
pub struct Cursor {
    row: usize,
    /// Counted from the left. On a map over time it is counted from the right, so that the cursor
    /// starts on the newest column.
    column: usize,
}

impl Cursor {
    /// The grid's row and column that the cursor is on.
    pub fn position(&self, kind: MapKind, grid: &Grid) -> (usize, usize) {
        let row = step(self.row, 0, grid.rows.len());
        let column = step(self.column, 0, grid.columns.len());
        let last_column = grid.columns.len().saturating_sub(1);
        if is_over_time(kind) {
            (row, last_column - column)
        } else if !is_own_link(grid, row, column) {
            (row, column)
        } else if column < last_column {
            (row, column + 1)
        } else {
            (row, column.saturating_sub(1))
        }
    }

    /// Moves the cursor down and to the right, or back if negative. It steps over a node's link to
    /// itself.
    pub fn shift(&mut self, down: isize, right: isize, kind: MapKind, grid: &Grid) {
        let columns = grid.columns.len();
        let row = step(self.row, down, grid.rows.len());
        if is_over_time(kind) || right == 0 {
            self.column = step(self.column, -right, columns);
        } else {
            let (_, shown_column) = self.position(kind, grid);
            self.column = step(shown_column, right, columns);
            if is_own_link(grid, row, self.column) {
                self.column = step(self.column, right, columns);
            }
        }
        self.row = row;
    }
}

fn is_over_time(kind: MapKind) -> bool {
    matches!(kind, MapKind::Time | MapKind::Rounds)
}

/// On a node-by-node map: whether that cell is from a node to itself. The cursor skips such cells.
fn is_own_link(grid: &Grid, row: usize, column: usize) -> bool {
    row == column && grid.bin_size() == (1, 1)
}

/// Moves an index, and keeps it below `length`.
fn step(index: usize, by: isize, length: usize) -> usize {
    let last = length.saturating_sub(1);
    index.min(last).saturating_add_signed(by).min(last)
}
