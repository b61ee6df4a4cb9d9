//! A graph that is too large to draw, as a matrix: a row and a column for each few vertices, with
//! their marks, and in each cell the traffic between those two groups.

use std::collections::BTreeMap;

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use zwerm_core::sharing::Vertex;

use super::marks::Scene;
use crate::show;
use crate::ui::theme::Tone;

/// The number of a row's first vertex.
const LABEL: usize = 4;
/// In a row with more vertices, a mark is the worst of several.
const MAX_MARKS: usize = 8;
const WIDEST_CELL: usize = 4;

struct Grid {
    vertices: Vec<Vertex>,
    /// Vertices to a row.
    group: usize,
    cell_width: usize,
    /// By row and column, for those that have an edge.
    rates: BTreeMap<(usize, usize), u64>,
}

impl Grid {
    fn new(scene: &Scene, room: Rect) -> Self {
        let vertices: Vec<_> = scene.graph.vertices().collect();
        let across = usize::from(room.width).saturating_sub(LABEL + MAX_MARKS + 1);
        let rows = usize::from(room.height)
            .saturating_sub(1)
            .min(across)
            .max(1);
        let group = vertices.len().div_ceil(rows).next_power_of_two();
        let across = across + MAX_MARKS.saturating_sub(group);
        let mut grid = Self {
            cell_width: (across / vertices.len().div_ceil(group).max(1)).clamp(1, WIDEST_CELL),
            vertices,
            group,
            rates: BTreeMap::new(),
        };
        for (a, b) in scene.graph.edges() {
            let (low, high) = (grid.row_of(a), grid.row_of(b));
            let rate = grid.rates.entry((low, high)).or_default();
            *rate = rate.saturating_add(scene.rate(a, b));
        }
        grid
    }

    fn row_of(&self, vertex: Vertex) -> usize {
        self.vertices.partition_point(|&lower| lower < vertex) / self.group
    }

    fn top(&self) -> u64 {
        self.rates.values().max().copied().unwrap_or(0)
    }
}

fn shades(scene: &Scene) -> [&'static str; 5] {
    match scene.theme.unicode {
        true => ["·", "░", "▒", "▓", "█"],
        false => [".", ":", "+", "=", "#"],
    }
}

pub fn title(scene: &Scene, room: Rect) -> String {
    let (grid, shades) = (Grid::new(scene, room), shades(scene));
    let traffic = match grid.top() {
        0 => format!("{} edges, no traffic", shades[0]),
        top => format!("{} up to {}", shades[1..].concat(), show::rate(top)),
    };
    format!("Matrix, {} a row: {traffic}", grid.group)
}

pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene) {
    let (grid, theme, shades) = (Grid::new(scene, area), scene.theme, shades(scene));
    let (top, faint) = (grid.top(), theme.style(Tone::Faint));
    let groups: Vec<_> = grid.vertices.chunks(grid.group).collect();
    let marks = grid.group.min(MAX_MARKS);
    let digits = grid
        .vertices
        .last()
        .map_or(1, |last| last.to_string().len());
    let every = (digits + 1).div_ceil(grid.cell_width);
    let heading = |group: &&[Vertex]| format!("{:<1$}", group[0], every * grid.cell_width);
    let headings: String = groups.iter().step_by(every).map(heading).collect();
    let mut lines = vec![Line::styled(
        " ".repeat(LABEL + marks + 1) + &headings,
        faint,
    )];
    let own_edges: Vec<_> = (scene.selected.iter())
        .flat_map(|&at| scene.graph.neighbours(at).iter().map(move |&to| (at, to)))
        .map(|(at, to)| (grid.row_of(at), grid.row_of(to)))
        .collect();
    for (row, group) in groups.iter().enumerate() {
        let mut spans = vec![Span::styled(format!("{:<LABEL$}", group[0]), faint)];
        for few in group.chunks(grid.group / marks) {
            let worst = few.iter().map(|&vertex| scene.mark(vertex)).max();
            spans.extend(worst.map(|mark| {
                let sign = Span::styled(mark.sign(theme), theme.style(mark.tone()));
                match few.iter().any(|&vertex| scene.selected == Some(vertex)) {
                    true => sign.reversed(),
                    false if few.iter().any(|&v| scene.is_neighbour(v)) => sign.underlined(),
                    false => sign,
                }
            }));
        }
        spans.push(Span::raw(" ".repeat(marks + 2 - spans.len())));
        for column in 0..groups.len() {
            let shade =
                |&rate: &u64| shades[(4.0 * rate as f64 / top.max(1) as f64).ceil() as usize];
            let shade = grid
                .rates
                .get(&(row.min(column), row.max(column)))
                .map_or(" ", shade);
            let tone = if own_edges.contains(&(row, column)) {
                Tone::Busy
            } else {
                Tone::Plain
            };
            let filled = (grid.cell_width - 1).max(grid.cell_width.min(2));
            let cell = shade.repeat(filled) + &" ".repeat(grid.cell_width - filled);
            spans.push(Span::styled(cell, theme.style(tone)));
        }
        lines.push(Line::from(spans));
    }
    frame.render_widget(Paragraph::new(lines), area);
}
