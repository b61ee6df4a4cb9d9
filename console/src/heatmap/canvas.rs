//! Draws a heatmap as lines of text, with its axes and its legend.
//!
//! `Canvas::new` lays it out, and `lines` and `legend` draw it.

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::grid::Grid;
use super::{Cell, Heatmap, MapKind};
use crate::theme::{HeatStyle, Theme, Tone, fit};

const MAX_LABEL_WIDTH: usize = 14;
const MAX_CELL_WIDTH: usize = 18;
const MAX_CELL_HEIGHT: usize = 3;
/// A cell this wide has its value written in it.
const WIDTH_FOR_VALUE: usize = 11;
/// Fills the cell of a probe that failed.
const FAILED: &str = "!";

/// A heatmap, laid out for a given area. All sizes are in characters.
pub struct Canvas<'a> {
    map: &'a Heatmap,
    pub grid: Grid,
    theme: Theme,
    label_width: usize,
    /// The width of all columns together, without the labels.
    cells_width: usize,
    cell_height: usize,
}

impl<'a> Canvas<'a> {
    /// Lays the map out in that width and height, which are for the rows with their labels. The
    /// heading and the legend add a line each.
    pub fn new(map: &'a Heatmap, theme: Theme, (width, height): (usize, usize)) -> Self {
        let widest = map.rows.iter().map(|(label, _)| label.width()).max();
        let is_binned = map.rows.len() > height;
        let label_width = (widest.unwrap_or(0) + usize::from(is_binned)).min(MAX_LABEL_WIDTH) + 1;
        let room = width.saturating_sub(label_width);
        let grid = Grid::new(map, (room, height));
        Self {
            map,
            theme,
            label_width,
            cells_width: room.clamp(grid.columns.len(), MAX_CELL_WIDTH * grid.columns.len()),
            cell_height: (height / grid.rows.len().max(1)).clamp(1, MAX_CELL_HEIGHT),
            grid,
        }
    }

    pub fn with_one_line_a_row(mut self) -> Self {
        self.cell_height = 1;
        self
    }

    /// The heading and the rows. `cursor` is a row and a column of the grid.
    pub fn lines(&self, cursor: Option<(usize, usize)>) -> Vec<Line<'static>> {
        let mut lines = vec![self.heading()];
        for row in 0..self.grid.rows.len() {
            for line in 0..self.cell_height {
                let is_middle = line == (self.cell_height - 1) / 2;
                lines.push(self.row_line(row, is_middle, cursor));
            }
        }
        lines
    }

    /// The colour scale, and what blank, failed and binned cells mean.
    pub fn legend(&self) -> Line<'static> {
        const SWATCHES: usize = 10;
        let mut spans = vec![Span::raw("0 ")];
        for index in 0..SWATCHES {
            let style = self.theme.heat((index as f64 + 0.5) / SWATCHES as f64);
            spans.push(Span::styled(style.shade, style.fill));
        }
        let mut text = format!(" {}", self.map.format_value(self.grid.scale));
        if self.map.cells.iter().any(Cell::has_failed) {
            text += &format!("   {FAILED}: failed");
        }
        text += match self.map.kind {
            MapKind::Traffic => "   blank: none",
            _ => "   blank: unknown",
        };
        let (rows, columns) = self.grid.bin_size();
        if rows * columns > 1 {
            let worst = match self.map.kind {
                MapKind::Links => "lowest",
                _ => "highest",
            };
            text += &format!("; each is the {worst} of {rows} by {columns}");
        }
        spans.push(Span::raw(text));
        spans.into()
    }

    /// The x position at which a column starts. The columns divide the whole width, so some are one
    /// character wider than others.
    fn column_start(&self, column: usize) -> usize {
        self.label_width + column * self.cells_width / self.grid.columns.len().max(1)
    }

    fn min_cell_width(&self) -> usize {
        self.column_start(1) - self.column_start(0)
    }

    /// As many of the columns' names as fit.
    fn heading(&self) -> Line<'static> {
        let width = self.min_cell_width();
        let longest_name = MAX_LABEL_WIDTH.min(width.max(WIDTH_FOR_VALUE) - 1);
        let gap = if width < 5 { 3 } else { 1 };
        let mut text = String::new();
        for (index, bin) in self.grid.columns.iter().enumerate() {
            let name = fit(&self.map.columns[bin.start], longest_name, self.theme);
            let mut start = self.column_start(index);
            if width >= WIDTH_FOR_VALUE {
                start += (width - name.width()) / 2;
            }
            let has_gap = text.is_empty() || text.width() + gap <= start;
            if has_gap && start + name.width() <= self.label_width + self.cells_width {
                text += &(" ".repeat(start - text.width()) + &name);
            }
        }
        Line::styled(text, self.theme.style(Tone::Faint))
    }

    /// One text line of a row. Only the row's middle line has the label and the values.
    fn row_line(
        &self,
        row: usize,
        is_middle: bool,
        cursor: Option<(usize, usize)>,
    ) -> Line<'static> {
        let bin = &self.grid.rows[row];
        let mut label = String::new();
        if is_middle {
            let suffix = if bin.len() > 1 { "+" } else { "" };
            let (name, _) = &self.map.rows[bin.start];
            label = fit(name, self.label_width - 1 - suffix.len(), self.theme) + suffix;
        }
        let padding = " ".repeat(self.label_width.saturating_sub(label.width()));
        let label = match cursor {
            Some((cursor_row, _)) if cursor_row == row => Span::raw(label).bold().reversed(),
            _ => Span::raw(label),
        };
        let mut spans = vec![label, Span::raw(padding)];
        for column in 0..self.grid.columns.len() {
            let has_cursor = cursor == Some((row, column));
            spans.extend(self.cell_spans((row, column), is_middle, has_cursor));
        }
        spans.into()
    }

    /// One line of one cell: its fill, around its value or the cursor if it shows either.
    fn cell_spans(
        &self,
        (row, column): (usize, usize),
        is_middle: bool,
        has_cursor: bool,
    ) -> Vec<Span<'static>> {
        let cell = self.grid.get((row, column));
        let width = self.column_start(column + 1) - self.column_start(column);
        let one_style = |shade, style| HeatStyle {
            shade,
            fill: style,
            text: style,
        };
        let style = match cell {
            Some(cell) if cell.has_failed() => one_style(FAILED, self.theme.style(Tone::Bad)),
            Some(cell) => self.theme.heat(cell.value / self.grid.scale),
            None => one_style(" ", Style::new()),
        };
        let fill = |width| Span::styled(style.shade.repeat(width), style.fill);
        let value = cell
            .filter(|_| is_middle && self.min_cell_width() >= WIDTH_FOR_VALUE)
            .map(|cell| match cell.has_failed() {
                true => "failed".to_owned(),
                false => self.map.format_value(cell.value),
            });
        let text = match (value, has_cursor && is_middle) {
            (Some(value), true) => format!("[{value}]"),
            (Some(value), false) => format!(" {value} "),
            (None, true) => "X".to_owned(),
            (None, false) => return vec![fill(width)],
        };
        let spare = width.saturating_sub(text.width());
        let text_style = if has_cursor {
            style.text.bold()
        } else {
            style.text
        };
        vec![
            fill(spare / 2),
            Span::styled(text, text_style),
            fill(spare - spare / 2),
        ]
    }
}
