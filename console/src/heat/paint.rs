//! A map as lines of text, with its axes and its legend.

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::{Cell, Grid, Kind, Map};
use crate::ui::{Theme, Tone, fit};

const WIDEST_LABEL: usize = 14;
const WIDEST_CELL: usize = 18;
const TALLEST_CELL: usize = 3;
/// A cell this wide has its value written in it.
const READABLE: usize = 11;
/// Fills the cell of a probe that failed.
const FAILED: &str = "!";

pub struct Canvas<'a> {
    map: &'a Map,
    pub grid: Grid,
    theme: Theme,
    /// In characters.
    label: usize,
    room: usize,
    tallness: usize,
}

impl<'a> Canvas<'a> {
    /// The size is that of the rows with their labels. The heading and the legend add a line each.
    pub fn new(map: &'a Map, theme: Theme, (width, height): (usize, usize)) -> Self {
        let widest = map.rows.iter().map(|(label, _)| label.width()).max();
        let is_binned = map.rows.len() > height;
        let label = (widest.unwrap_or(0) + usize::from(is_binned)).min(WIDEST_LABEL) + 1;
        let room = width.saturating_sub(label);
        let grid = Grid::new(map, (room, height));
        let room = room.clamp(grid.columns.len(), WIDEST_CELL * grid.columns.len());
        let tallness = (height / grid.rows.len().max(1)).clamp(1, TALLEST_CELL);
        Self {
            map,
            grid,
            theme,
            label,
            room,
            tallness,
        }
    }

    pub fn flat(mut self) -> Self {
        self.tallness = 1;
        self
    }

    /// Where a column starts. The columns share out the whole width.
    fn start(&self, column: usize) -> usize {
        self.label + column * self.room / self.grid.columns.len().max(1)
    }

    fn narrowest(&self) -> usize {
        self.start(1) - self.start(0)
    }

    pub fn lines(&self, cursor: Option<(usize, usize)>) -> Vec<Line<'static>> {
        let rows = (0..self.grid.rows.len())
            .flat_map(|row| (0..self.tallness).map(move |line| self.line(row, line, cursor)));
        [self.heading()].into_iter().chain(rows).collect()
    }

    /// As many of the columns' names as fit.
    fn heading(&self) -> Line<'static> {
        let (mut text, width) = (String::new(), self.narrowest());
        for (index, bin) in self.grid.columns.iter().enumerate() {
            let most = WIDEST_LABEL.min(width.max(READABLE) - 1);
            let name = fit(&self.map.columns[bin.start], most, self.theme);
            let inset = if width >= READABLE {
                (width - name.width()) / 2
            } else {
                0
            };
            let (start, gap) = (self.start(index) + inset, if width < 5 { 3 } else { 1 });
            let is_clear = text.is_empty() || text.width() + gap <= start;
            if is_clear && start + name.width() <= self.label + self.room {
                text += &(" ".repeat(start - text.width()) + &name);
            }
        }
        Line::styled(text, self.theme.style(Tone::Faint))
    }

    fn line(&self, row: usize, line: usize, cursor: Option<(usize, usize)>) -> Line<'static> {
        let (bin, is_middle) = (&self.grid.rows[row], line == (self.tallness - 1) / 2);
        let more = if bin.len() > 1 { "+" } else { "" };
        let name = fit(
            &self.map.rows[bin.start].0,
            self.label - 1 - more.len(),
            self.theme,
        ) + more;
        let name = if is_middle { name } else { String::new() };
        let padding = " ".repeat(self.label.saturating_sub(name.width()));
        let is_cursors = cursor.is_some_and(|(own, _)| own == row);
        let name = match is_cursors {
            true => Span::raw(name).bold().reversed(),
            false => Span::raw(name),
        };
        let cells = (0..self.grid.columns.len())
            .flat_map(|column| self.spans((row, column), is_middle, cursor == Some((row, column))));
        [name, Span::raw(padding)]
            .into_iter()
            .chain(cells)
            .collect()
    }

    fn spans(
        &self,
        place: (usize, usize),
        is_middle: bool,
        has_cursor: bool,
    ) -> Vec<Span<'static>> {
        let (cell, width) = (
            self.grid.get(place),
            self.start(place.1 + 1) - self.start(place.1),
        );
        let bad = self.theme.style(Tone::Bad);
        let (shade, fill, ink) = match cell {
            Some(cell) if cell.has_failed() => (FAILED, bad, bad),
            Some(cell) => self.theme.heat(cell.value / self.grid.top),
            None => (" ", Style::new(), Style::new()),
        };
        let value = cell.filter(|_| is_middle && self.narrowest() >= READABLE);
        let value = value.map(|cell| match cell.has_failed() {
            true => "failed".to_owned(),
            false => self.map.show(cell.value),
        });
        let text = match (value, has_cursor && is_middle) {
            (Some(value), true) => format!("[{value}]"),
            (Some(value), false) => format!(" {value} "),
            (None, true) => "X".to_owned(),
            (None, false) => return vec![Span::styled(shade.repeat(width), fill)],
        };
        let spare = width.saturating_sub(text.width());
        let side = |count| Span::styled(shade.repeat(count), fill);
        let text = Span::styled(text, if has_cursor { ink.bold() } else { ink });
        vec![side(spare / 2), text, side(spare - spare / 2)]
    }

    pub fn legend(&self) -> Line<'static> {
        const SWATCHES: usize = 10;
        let swatch = |index| {
            let (shade, fill, _) = self.theme.heat((index as f64 + 0.5) / SWATCHES as f64);
            Span::styled(shade, fill)
        };
        let blank = match self.map.kind {
            Kind::Traffic => "none",
            _ => "unknown",
        };
        let pick = if self.map.kind == Kind::Links {
            "lowest"
        } else {
            "highest"
        };
        let bins = match self.grid.bin_size() {
            (1, 1) => String::new(),
            (rows, columns) => format!("; each is the {pick} of {rows} by {columns}"),
        };
        let failed = match self.map.cells.iter().any(Cell::has_failed) {
            true => format!("   {FAILED}: failed"),
            false => String::new(),
        };
        let after = format!(
            " {}{failed}   blank: {blank}{bins}",
            self.map.show(self.grid.top)
        );
        let swatches = (0..SWATCHES).map(swatch);
        [Span::raw("0 ")]
            .into_iter()
            .chain(swatches)
            .chain([Span::raw(after)])
            .collect()
    }
}
