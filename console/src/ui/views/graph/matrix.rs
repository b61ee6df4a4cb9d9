//! Draws a graph that is too large for a drawing as an adjacency matrix. Each row and column stands
//! for a group of vertices, and each cell shows the traffic between two groups.

use std::collections::BTreeMap;

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use zwerm_core::sharing::Vertex;

use super::scene::Scene;
use crate::show;
use crate::theme::Tone;

/// The width of a row's label, which is the number of its first vertex.
const LABEL_WIDTH: usize = 4;
/// The most marks before a row. In a larger group, each mark shows the worst of several vertices.
const MAX_MARKS: usize = 8;
const MAX_CELL_WIDTH: usize = 4;

/// The graph's vertices in groups, sized so that a row for each group fits the room.
struct Matrix {
    vertices: Vec<Vertex>,
    /// The number of vertices in a group.
    group_size: usize,
    cell_width: usize,
    /// The total rate between two groups that have an edge, by the lower and the higher index.
    rates: BTreeMap<(usize, usize), u64>,
}

impl Matrix {
    fn new(scene: &Scene, room: Rect) -> Self {
        let vertices: Vec<_> = scene.graph.vertices().collect();
        let min_cells_width = usize::from(room.width).saturating_sub(LABEL_WIDTH + MAX_MARKS + 1);
        let max_rows = usize::from(room.height)
            .saturating_sub(1)
            .min(min_cells_width)
            .max(1);
        let group_size = vertices.len().div_ceil(max_rows).next_power_of_two();
        let groups = vertices.len().div_ceil(group_size).max(1);
        let cells_width = min_cells_width + MAX_MARKS.saturating_sub(group_size);
        let mut matrix = Self {
            vertices,
            group_size,
            cell_width: (cells_width / groups).clamp(1, MAX_CELL_WIDTH),
            rates: BTreeMap::new(),
        };
        for (a, b) in scene.graph.edges() {
            let cell = (matrix.group_of(a), matrix.group_of(b));
            let rate = matrix.rates.entry(cell).or_default();
            *rate = rate.saturating_add(scene.rate(a, b));
        }
        matrix
    }

    fn group_of(&self, vertex: Vertex) -> usize {
        self.vertices.partition_point(|&lower| lower < vertex) / self.group_size
    }

    fn highest_rate(&self) -> u64 {
        self.rates.values().max().copied().unwrap_or(0)
    }

    fn marks_a_row(&self) -> usize {
        self.group_size.min(MAX_MARKS)
    }

    /// The first vertex of as many columns as there is room to name.
    fn heading(&self) -> String {
        let digits = self
            .vertices
            .last()
            .map_or(1, |last| last.to_string().len());
        let columns_a_name = (digits + 1).div_ceil(self.cell_width);
        let width = columns_a_name * self.cell_width;
        let mut heading = " ".repeat(LABEL_WIDTH + self.marks_a_row() + 1);
        for vertex in self
            .vertices
            .iter()
            .step_by(self.group_size * columns_a_name)
        {
            heading += &format!("{vertex:<width$}");
        }
        heading
    }
}

/// The characters of a cell: for edges with no traffic, and then for each quarter of the highest
/// rate.
fn shades(scene: &Scene) -> [&'static str; 5] {
    match scene.theme.unicode {
        true => ["·", "░", "▒", "▓", "█"],
        false => [".", ":", "+", "=", "#"],
    }
}

/// The panel's title, which says what a row and the shades mean.
pub fn title(scene: &Scene, room: Rect) -> String {
    let matrix = Matrix::new(scene, room);
    let [idle, busy @ ..] = shades(scene);
    let traffic = match matrix.highest_rate() {
        0 => format!("{idle} edges, no traffic"),
        highest => format!("{} up to {}", busy.concat(), show::rate(highest)),
    };
    format!("Matrix, {} a row: {traffic}", matrix.group_size)
}

/// Draws the heading, and for each group its label, its vertices' marks and its row of cells.
pub fn draw(frame: &mut Frame, area: Rect, scene: &Scene) {
    let matrix = Matrix::new(scene, area);
    let theme = scene.theme;
    let faint = theme.style(Tone::Faint);
    let highest = matrix.highest_rate().max(1);
    let shade = |&rate: &u64| shades(scene)[(4.0 * rate as f64 / highest as f64).ceil() as usize];
    // A cell that is wide enough ends in a gap.
    let filled = (matrix.cell_width - 1).max(matrix.cell_width.min(2));
    let gap = " ".repeat(matrix.cell_width - filled);
    let mut selected_cells = Vec::new();
    if let Some(selected) = scene.selected {
        for &neighbour in scene.graph.neighbours(selected) {
            selected_cells.push((matrix.group_of(selected), matrix.group_of(neighbour)));
        }
    }
    let groups: Vec<_> = matrix.vertices.chunks(matrix.group_size).collect();
    let mut lines = vec![Line::styled(matrix.heading(), faint)];
    for (row, group) in groups.iter().enumerate() {
        let marks: Vec<_> = group
            .chunks(matrix.group_size / matrix.marks_a_row())
            .filter_map(|vertices| worst_mark(scene, vertices))
            .collect();
        let padding = " ".repeat(matrix.marks_a_row() + 1 - marks.len());
        let mut spans = vec![Span::styled(format!("{:<LABEL_WIDTH$}", group[0]), faint)];
        spans.extend(marks);
        spans.push(Span::raw(padding));
        for column in 0..groups.len() {
            let rate = matrix.rates.get(&(row.min(column), row.max(column)));
            let cell = rate.map_or(" ", shade).repeat(filled) + &gap;
            let tone = match selected_cells.contains(&(row, column)) {
                true => Tone::Busy,
                false => Tone::Plain,
            };
            spans.push(Span::styled(cell, theme.style(tone)));
        }
        lines.push(Line::from(spans));
    }
    frame.render_widget(Paragraph::new(lines), area);
}

/// The sign of the worst mark among `vertices`. It is reversed if they include the selected vertex,
/// and underlined if they include a neighbour of it.
fn worst_mark(scene: &Scene, vertices: &[Vertex]) -> Option<Span<'static>> {
    let worst = vertices.iter().map(|&vertex| scene.mark(vertex)).max()?;
    let sign = worst.span(scene.theme);
    let is_selected = |&vertex: &Vertex| scene.selected == Some(vertex);
    let is_neighbour = |&vertex: &Vertex| scene.is_neighbour_of_selected(vertex);
    Some(if vertices.iter().any(is_selected) {
        sign.reversed()
    } else if vertices.iter().any(is_neighbour) {
        sign.underlined()
    } else {
        sign
    })
}
