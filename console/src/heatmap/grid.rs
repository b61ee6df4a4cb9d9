//! Bins a heatmap's rows and columns, so that it fits the screen.

use std::ops::Range;

use super::{Cell, Heatmap, MapKind};

/// A heatmap reduced to bins, each of which covers a rectangle of its cells.
pub struct Grid {
    /// For each row of bins, the map's rows that it covers.
    pub rows: Vec<Range<usize>>,
    pub columns: Vec<Range<usize>>,
    /// Row by row. A bin shows its worst cell, since a mean would hide one slow link among many.
    bins: Vec<Option<Cell>>,
    /// The value at the top of the colour scale.
    pub scale: f64,
}

impl Grid {
    /// Bins the map into at most `width` columns and `height` rows.
    pub fn new(map: &Heatmap, (width, height): (usize, usize)) -> Self {
        let (rows_per_bin, rows) = split(map.rows.len(), height);
        let (columns_per_bin, columns) = split(map.columns.len(), width);
        let mut bins = vec![None::<Cell>; rows.len() * columns.len()];
        for cell in &map.cells {
            let (row, column) = (cell.row / rows_per_bin, cell.column / columns_per_bin);
            let bin = &mut bins[row * columns.len() + column];
            let is_worse = |held: Cell| match map.kind {
                // A link's value is its bandwidth, so lower is worse.
                MapKind::Links => cell.value < held.value,
                _ => cell.value >= held.value,
            };
            if bin.is_none_or(is_worse) {
                *bin = Some(*cell);
            }
        }
        let values = bins.iter().flatten().map(|cell| cell.value);
        let scale = values.fold(map.min_scale.max(f64::MIN_POSITIVE), f64::max);
        Self {
            rows,
            columns,
            bins,
            scale,
        }
    }

    /// The worst cell in that bin, if it has any.
    pub fn get(&self, (row, column): (usize, usize)) -> Option<&Cell> {
        if column >= self.columns.len() {
            return None;
        }
        self.bins.get(row * self.columns.len() + column)?.as_ref()
    }

    /// How many of the map's rows and columns go into one bin.
    pub fn bin_size(&self) -> (usize, usize) {
        let first = |bins: &[Range<usize>]| bins.first().map_or(1, Range::len);
        (first(&self.rows), first(&self.columns))
    }
}

/// Splits `0..count` into at most `room` ranges of equal length, of which the last may be shorter.
/// Returns that length, and the ranges.
fn split(count: usize, room: usize) -> (usize, Vec<Range<usize>>) {
    let length = count.div_ceil(room.max(1)).max(1);
    let bin = |start: usize| start..(start + length).min(count);
    (length, (0..count).step_by(length).map(bin).collect())
}
