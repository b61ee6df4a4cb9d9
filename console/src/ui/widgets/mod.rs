//! The pieces that views are drawn with. All text passes through here, where it is cleaned of
//! control characters and fitted to its room.

mod table;
mod text;

use std::ops::Range;

use ratatui::Frame;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Block;
use zwerm_core::cluster::sanitize;

pub use self::table::{Column, Table, headings, table_rows};
pub use self::text::{
    Text, common_prefix, lines, paragraph, plain, prose, severity_mark, text_field, type_into,
    wrap, wrap_toned,
};
use crate::theme::{Theme, Tone};

/// Draws a frame with a title, and returns the room inside it.
pub fn panel(frame: &mut Frame, area: Rect, theme: Theme, title: &str) -> Rect {
    let title = Span::raw(format!(" {} ", sanitize(title))).bold().not_dim();
    let block = Block::bordered()
        .border_set(theme.border())
        .border_style(theme.style(Tone::Faint))
        .title(title);
    frame.render_widget(block, area);
    area.inner(Margin::new(2, 1))
}

/// As [`panel`], for a view with several lists. The title of the list that has the focus is marked.
pub fn list_panel(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    has_focus: bool,
    title: &str,
) -> Rect {
    let mark = if has_focus { "> " } else { "" };
    panel(frame, area, theme, &format!("{mark}{title}"))
}

/// The bottom border of the panel whose interior is `inside`.
pub fn lower_edge(frame: &Frame, inside: Rect) -> Rect {
    let edge = Rect {
        y: inside.bottom(),
        height: 1,
        ..inside
    };
    edge.intersection(frame.area())
}

/// If a list does not fit its panel, writes "3 to 9 of 20" on the panel's lower edge.
pub fn edge_note(frame: &mut Frame, inside: Rect, shown: Range<usize>, total: usize) {
    if !shown.is_empty() && shown.len() < total && !inside.is_empty() {
        let text = format!(" {} to {} of {total} ", shown.start + 1, shown.end);
        frame.render_widget(Line::raw(text).right_aligned(), lower_edge(frame, inside));
    }
}
