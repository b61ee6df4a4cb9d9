//! Which heatmap is shown, and where its cursor is.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use clap::ValueEnum;
use zwerm_core::cluster::{NodeName, RunName};
use zwerm_core::diagnosis::{ClusterState, Run};

use super::model::Model;
use super::theme::Tone;
use crate::heat::{Canvas, Kind, Map, Share};

pub struct Lens {
    pub kind: Kind,
    pub share: Share,
    run: Option<RunName>,
    /// The row, and how many columns from the edge: the newest for times, or else the first.
    cursor: (usize, usize),
    /// What the last frame had for the map, which decides its bins.
    pub room: Cell<(usize, usize)>,
    /// Kept while only the cursor moves: of a large cluster, it takes long to make.
    map: OnceCell<Rc<Map>>,
}

impl Default for Lens {
    fn default() -> Self {
        Self {
            // The one map that always has something to show.
            kind: Kind::Time,
            share: Share::default(),
            run: None,
            cursor: (0, 0),
            room: Cell::new((76, 15)),
            map: OnceCell::new(),
        }
    }
}

pub fn following<T: ValueEnum + PartialEq + Copy>(now: T) -> T {
    let mut later = T::value_variants()
        .iter()
        .cycle()
        .skip_while(|one| **one != now);
    later.nth(1).copied().unwrap_or(now)
}

impl Lens {
    pub fn outdate(&mut self) {
        self.map.take();
    }

    fn is_timed(&self) -> bool {
        matches!(self.kind, Kind::Time | Kind::Rounds)
    }

    /// A node has no link to itself, so the cursor is never there.
    fn is_diagonal(&self, canvas: &Canvas, (row, column): (usize, usize)) -> bool {
        !self.is_timed() && row == column && canvas.grid.bin_size() == (1, 1)
    }

    /// The row and the column of the grid that the cursor is on.
    pub fn place(&self, canvas: &Canvas) -> (usize, usize) {
        let last = |bins: &[_]| bins.len().saturating_sub(1);
        let (rows, columns) = (last(&canvas.grid.rows), last(&canvas.grid.columns));
        let (row, column) = (self.cursor.0.min(rows), self.cursor.1.min(columns));
        match self.is_diagonal(canvas, (row, column)) {
            true if column < columns => (row, column + 1),
            true => (row, column.saturating_sub(1)),
            false if self.is_timed() => (row, columns - column),
            false => (row, column),
        }
    }

    pub fn next_run(&mut self, cluster_state: &ClusterState) {
        let runs = timed_runs(cluster_state);
        let now = runs
            .iter()
            .position(|run| Some(run.name) == self.run.as_ref());
        self.run = runs.get(now.unwrap_or(0) + 1).map(|run| run.name.clone());
    }

    pub fn show_run(&mut self, run: Option<RunName>) {
        (self.kind, self.run) = (Kind::Rounds, run);
    }
}

fn timed_runs(cluster_state: &ClusterState) -> Vec<Run<'_>> {
    let mut runs = cluster_state.runs();
    runs.retain(|run| run.members.iter().any(|m| m.laps().next().is_some()));
    runs
}

pub fn map(model: &Model, cluster_state: &ClusterState) -> Rc<Map> {
    (model
        .lens
        .map
        .get_or_init(|| make(model, cluster_state).into()))
    .clone()
}

fn make(model: &Model, cluster_state: &ClusterState) -> Map {
    let (lens, arrangement) = (&model.lens, model.arrangement());
    let mut nodes: Vec<_> = cluster_state.nodes.iter().collect();
    if arrangement.hides_rows() {
        let blamed = model.blamed();
        let tone = |name| {
            if blamed.contains(name) {
                Tone::Bad
            } else {
                Tone::Plain
            }
        };
        nodes.retain(|&node| arrangement.admits(&[(node.name.to_string(), tone(&node.name))]));
    }
    match lens.kind {
        Kind::Links => Map::links(cluster_state, &nodes),
        Kind::Traffic => Map::traffic(&nodes),
        Kind::Time => Map::time(&nodes),
        Kind::Rounds => {
            let runs = timed_runs(cluster_state);
            let chosen = runs.iter().find(|run| Some(run.name) == lens.run.as_ref());
            Map::rounds(chosen.or(runs.first()), &nodes, lens.share)
        }
    }
}

/// Moves the cursor down and to the right, and returns the node that it is then on.
pub fn shift(model: &mut Model, (down, right): (isize, isize)) -> Option<NodeName> {
    let map = map(model, model.cluster_state.as_ref()?);
    let lens = &mut model.lens;
    let canvas = Canvas::new(&map, model.theme, lens.room.get());
    let within = |at: usize, by: isize, bins: &[_]| {
        let last = bins.len().saturating_sub(1);
        at.min(last).saturating_add_signed(by).min(last)
    };
    let (rows, columns) = (&canvas.grid.rows, &canvas.grid.columns);
    let row = within(lens.cursor.0, down, rows);
    let column = match lens.is_timed() || right == 0 {
        true => within(lens.cursor.1, -right, columns),
        false => {
            let next = within(lens.place(&canvas).1, right, columns);
            let onwards = right * isize::from(lens.is_diagonal(&canvas, (row, next)));
            within(next, onwards, columns)
        }
    };
    lens.cursor = (row, column);
    let place = lens.place(&canvas);
    let first = canvas.grid.rows.get(place.0)?.start;
    let row = canvas.grid.get(place).map_or(first, |cell| cell.row);
    Some(map.rows[row].1.clone())
}
