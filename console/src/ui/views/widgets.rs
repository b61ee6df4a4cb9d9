//! The pieces that views are made of. All text passes through here, to be cleaned and fitted by
//! its width on screen.

use std::ops::Range;

use ratatui::Frame;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Paragraph};
use tui_input::Input;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use zwerm_core::cluster::clean;

use crate::ui::theme::{Theme, Tone};

pub type Text = (String, Tone);

/// No column but the last grows beyond this for a long name.
const WIDEST_COLUMN: usize = 24;
/// The last column keeps this much, and the widest of the others give way.
const NARROWEST_LAST: usize = 11;

/// Draws a frame, and returns the room inside it.
pub fn panel(frame: &mut Frame, area: Rect, theme: Theme, title: &str) -> Rect {
    let title = Span::raw(format!(" {} ", clean(title))).bold().not_dim();
    let block = Block::bordered()
        .border_set(theme.border())
        .border_style(theme.style(Tone::Faint))
        .title(title);
    frame.render_widget(block, area);
    area.inner(Margin::new(2, 1))
}

/// As `panel`, for one of several lists. The one that the arrows move in is marked.
pub fn list_panel(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    is_present: bool,
    title: &str,
) -> Rect {
    let mark = if is_present { "> " } else { "" };
    panel(frame, area, theme, &format!("{mark}{title}"))
}

/// Cuts text to `width` cells, with a sign if anything was cut.
pub fn fit(text: &str, width: usize, theme: Theme) -> String {
    let text = clean(text);
    if text.width() <= width {
        return text;
    }
    let mut used = 0;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).collect::<String>()
        + if width > 0 { theme.ellipsis() } else { "" }
}

/// Breaks text between words. Lines after the first are indented.
pub fn wrap(text: &str, width: usize, indent: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut line = String::new();
    for word in clean(text).split_inclusive(' ') {
        if line.width() + word.trim_end().width() > width && !line.trim().is_empty() {
            lines.push(
                std::mem::replace(&mut line, indent.to_owned())
                    .trim_end()
                    .to_owned(),
            );
        }
        // A word that is longer than a line is broken, not hidden.
        let mut used = line.width();
        for letter in word.chars() {
            used += letter.width().unwrap_or(0);
            if used > width && letter != ' ' && width > indent.len() + 2 {
                lines.push(std::mem::replace(&mut line, indent.to_owned()));
                used = indent.len() + letter.width().unwrap_or(0);
            }
            line.push(letter);
        }
    }
    lines.push(line);
    lines
}

/// As `wrap`, for paragraphs whose lines keep their tones.
pub fn wrap_toned(texts: impl IntoIterator<Item = Text>, width: usize, indent: &str) -> Vec<Text> {
    let one = |(text, tone): Text| {
        wrap(&text, width, indent)
            .into_iter()
            .map(move |line| (line, tone))
    };
    texts.into_iter().flat_map(one).collect()
}

/// One line for each text.
pub fn lines(frame: &mut Frame, area: Rect, theme: Theme, texts: &[Text]) {
    let line =
        |(text, tone): &Text| Line::styled(fit(text, area.width.into(), theme), theme.style(*tone));
    frame.render_widget(
        Paragraph::new(texts.iter().map(line).collect::<Vec<_>>()),
        area,
    );
}

/// A line of typed text. With `has_cursor`, it scrolls so that the cursor can be seen.
pub fn input(frame: &mut Frame, area: Rect, theme: Theme, input: &Input, has_cursor: bool) {
    let (typed, room) = (input.value(), usize::from(area.width.saturating_sub(1)));
    let before: Vec<_> = typed.chars().take(input.cursor()).collect();
    let (mut hidden, mut column) = (if has_cursor { before.len() } else { 0 }, 0);
    while let Some(width) = before[..hidden].last().map(|c| c.width().unwrap_or(0))
        && column + width <= room
    {
        (hidden, column) = (hidden - 1, column + width);
    }
    lines(
        frame,
        area,
        theme,
        &[(typed.chars().skip(hidden).collect(), Tone::Busy)],
    );
    if has_cursor && !area.is_empty() {
        frame.set_cursor_position((area.x + column as u16, area.y));
    }
}

/// One paragraph for each text.
pub fn prose(frame: &mut Frame, area: Rect, theme: Theme, texts: &[Text]) {
    let wrapped = wrap_toned(texts.iter().cloned(), area.width.into(), "");
    lines(frame, area, theme, &wrapped);
}

/// Says which of a list's items are shown, on the frame's lower edge, which lies just below `area`.
pub fn edge_note(frame: &mut Frame, area: Rect, shown: Range<usize>, total: usize) {
    if !shown.is_empty() && shown.len() < total && !area.is_empty() {
        let text = format!(" {} to {} of {total} ", shown.start + 1, shown.end);
        let edge = Rect {
            y: area.bottom(),
            height: 1,
            ..area
        };
        frame.render_widget(
            Line::raw(text).right_aligned(),
            edge.intersection(frame.area()),
        );
    }
}

/// How many rows of a table fit under its heading.
pub fn table_rows(area: Rect) -> usize {
    usize::from(area.height).saturating_sub(1)
}

pub struct Table<'a, T, const N: usize> {
    /// Each heading, and the least width of its column, which keeps it from jumping about.
    pub columns: [(&'a str, usize); N],
    pub items: &'a [T],
    pub selected: Option<usize>,
}

impl<T, const N: usize> Table<'_, T, N> {
    /// Only the rows that can be seen are made.
    pub fn draw(&self, frame: &mut Frame, area: Rect, theme: Theme, row: impl Fn(&T) -> [Text; N]) {
        let first = (self.selected.unwrap_or(0) + 1).saturating_sub(table_rows(area));
        self.draw_from(first, frame, area, theme, row);
    }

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
        let (widths, gap) = self.widths(&rows, area.width.into());
        let line = |cells: &[Text; N]| {
            let cell = |((text, tone), width): (&Text, usize)| {
                let text = fit(text, width, theme);
                let padding = " ".repeat((width + gap).saturating_sub(text.width()));
                Span::styled(text + &padding, theme.style(*tone))
            };
            cells.iter().zip(widths).map(cell).collect::<Line>()
        };
        let header = line(
            &self
                .columns
                .map(|(heading, _)| (heading.to_owned(), Tone::Faint)),
        );
        edge_note(frame, area, first..first + rows.len(), self.items.len());
        let marked = |(cells, index): (&[Text; N], usize)| match Some(index) == self.selected {
            true => line(&cells.clone().map(|(text, _)| (text, Tone::Plain))).reversed(),
            false => line(cells),
        };
        let body = rows.iter().zip(first..).map(marked);
        frame.render_widget(
            Paragraph::new(std::iter::once(header).chain(body).collect::<Vec<_>>()),
            area,
        );
    }

    fn widths(&self, rows: &[[Text; N]], room: usize) -> ([usize; N], usize) {
        let mut widths: [usize; N] = std::array::from_fn(|column| {
            let (heading, least) = self.columns[column];
            let widest = rows
                .iter()
                .map(|cells| cells[column].0.width())
                .max()
                .unwrap_or(0);
            widest.min(WIDEST_COLUMN).max(least).max(heading.len())
        });
        let gap = if widths.iter().sum::<usize>() + 2 * N <= room {
            2
        } else {
            1
        };
        let before_last =
            |widths: &[usize; N]| widths[..N - 1].iter().sum::<usize>() + gap * (N - 1);
        let spare = |widths: &[usize; N], column: usize| {
            widths[column].saturating_sub(self.columns[column].1.max(4))
        };
        while before_last(&widths) + NARROWEST_LAST > room
            && let Some(column) = (0..N - 1)
                .filter(|&c| spare(&widths, c) > 0)
                .max_by_key(|&c| spare(&widths, c))
        {
            widths[column] -= 1;
        }
        widths[N - 1] = room.saturating_sub(before_last(&widths));
        (widths, gap)
    }
}
