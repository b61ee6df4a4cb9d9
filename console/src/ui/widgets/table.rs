//! A table that scrolls to its selected row, and fits its columns to the screen.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use unicode_width::UnicodeWidthStr;

use super::edge_note;
use super::text::Text;
use crate::theme::{Theme, Tone, fit};

/// No column but the last grows beyond this for a long name.
const MAX_COLUMN_WIDTH: usize = 24;
/// The last column keeps this width. The widest of the others shrink to make room for it.
const MIN_LAST_WIDTH: usize = 11;

/// A heading, and the column's least width, which keeps it from jumping about as values change.
pub type Column = (&'static str, usize);

pub fn headings(columns: &[Column]) -> Vec<&'static str> {
    columns.iter().map(|(heading, _)| *heading).collect()
}

/// How many rows of a table fit under its heading.
pub fn table_rows(area: Rect) -> usize {
    usize::from(area.height).saturating_sub(1)
}

/// The columns and items of a table, made anew for each frame.
pub struct Table<'a, T, const N: usize> {
    pub columns: [Column; N],
    pub items: &'a [T],
    /// An index into `items`.
    pub selected: Option<usize>,
}

impl<T, const N: usize> Table<'_, T, N> {
    /// Draws the table, scrolled so that the selected item can be seen. `row` gives an item's
    /// cells, and is called only for those on screen.
    pub fn draw(&self, frame: &mut Frame, area: Rect, theme: Theme, row: impl Fn(&T) -> [Text; N]) {
        let first = (self.selected.unwrap_or(0) + 1).saturating_sub(table_rows(area));
        self.draw_from(first, frame, area, theme, row);
    }

    /// As [`Self::draw`], scrolled so that the item at index `first` is at the top.
    pub fn draw_from(
        &self,
        first: usize,
        frame: &mut Frame,
        area: Rect,
        theme: Theme,
        row: impl Fn(&T) -> [Text; N],
    ) {
        let rows: Vec<_> = self
            .items
            .iter()
            .skip(first)
            .take(table_rows(area))
            .map(row)
            .collect();
        let (widths, gap) = self.layout(&rows, area.width.into());
        let to_line = |cells: [Text; N]| -> Line {
            let span = |((text, tone), width): (Text, usize)| {
                let text = fit(&text, width, theme);
                let padding = " ".repeat((width + gap).saturating_sub(text.width()));
                Span::styled(text + &padding, theme.style(tone))
            };
            cells.into_iter().zip(widths).map(span).collect()
        };
        edge_note(frame, area, first..first + rows.len(), self.items.len());
        let header = self
            .columns
            .map(|(heading, _)| (heading.to_owned(), Tone::Faint));
        let mut lines = vec![to_line(header)];
        for (cells, index) in rows.into_iter().zip(first..) {
            lines.push(match Some(index) == self.selected {
                true => to_line(cells.map(|(text, _)| (text, Tone::Plain))).reversed(),
                false => to_line(cells),
            });
        }
        frame.render_widget(Paragraph::new(lines), area);
    }

    /// The width of each column, and the gap between two. The last column takes all that is left.
    fn layout(&self, rows: &[[Text; N]], room: usize) -> ([usize; N], usize) {
        let mut widths: [usize; N] = std::array::from_fn(|column| {
            let (heading, least) = self.columns[column];
            let widest = rows
                .iter()
                .map(|cells| cells[column].0.width())
                .max()
                .unwrap_or(0);
            widest.min(MAX_COLUMN_WIDTH).max(least).max(heading.len())
        });
        let is_roomy = widths.iter().sum::<usize>() + 2 * N <= room;
        let gap = if is_roomy { 2 } else { 1 };
        let before_last =
            |widths: &[usize; N]| widths[..N - 1].iter().sum::<usize>() + gap * (N - 1);
        while before_last(&widths) + MIN_LAST_WIDTH > room {
            let spare = |&column: &usize| {
                let (_, least) = self.columns[column];
                widths[column].saturating_sub(least.max(4))
            };
            let can_shrink = (0..N - 1).filter(|column| spare(column) > 0);
            let Some(column) = can_shrink.max_by_key(spare) else {
                break;
            };
            widths[column] -= 1;
        }
        widths[N - 1] = room.saturating_sub(before_last(&widths));
        (widths, gap)
    }
}
