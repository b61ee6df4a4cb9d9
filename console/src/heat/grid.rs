//! Fitting a map into the cells that there is room for.

use std::ops::Range;

use super::{Cell, Kind, Map};

pub struct Grid {
    /// The map's rows and columns that each of these stands for.
    pub rows: Vec<Range<usize>>,
    pub columns: Vec<Range<usize>>,
    /// A bin shows its most telling cell: a mean would hide the one slow link among a thousand.
    bins: Vec<Option<Cell>>,
    /// The top of the scale.
    pub top: f64,
}

fn split(count: usize, room: usize) -> (usize, Vec<Range<usize>>) {
    let each = count.div_ceil(room.max(1)).max(1);
    let bin = |start: usize| start..(start + each).min(count);
    (each, (0..count).step_by(each).map(bin).collect())
}

impl Grid {
    pub fn new(map: &Map, (width, height): (usize, usize)) -> Self {
        let (tall, rows) = split(map.rows.len(), height);
        let (wide, columns) = split(map.columns.len(), width);
        let mut bins = vec![None::<Cell>; rows.len() * columns.len()];
        for cell in &map.cells {
            let bin = &mut bins[cell.row / tall * columns.len() + cell.column / wide];
            let tells_more = |held: Cell| (cell.value < held.value) == (map.kind == Kind::Links);
            if bin.is_none_or(tells_more) {
                *bin = Some(*cell);
            }
        }
        let values = bins.iter().flatten().map(|cell| cell.value);
        let top = values.fold(map.least_top.max(f64::MIN_POSITIVE), f64::max);
        Self {
            rows,
            columns,
            bins,
            top,
        }
    }

    pub fn get(&self, (row, column): (usize, usize)) -> Option<&Cell> {
        let index = (column < self.columns.len()).then(|| row * self.columns.len() + column);
        self.bins.get(index?)?.as_ref()
    }

    /// How many of the map's rows and columns go into one bin.
    pub fn bin_size(&self) -> (usize, usize) {
        let first = |bins: &[Range<usize>]| bins.first().map_or(1, Range::len);
        (first(&self.rows), first(&self.columns))
    }
}
