//! Lines, paragraphs and fields of text.

use crossterm::event::{Event, KeyCode, KeyEvent};
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use tui_input::Input;
use tui_input::backend::crossterm::EventHandler;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use zwerm_core::cluster::sanitize;
use zwerm_core::diagnosis::Severity;

use crate::theme::{Theme, Tone, fit};

/// A text field takes no more characters once it has this many bytes.
const MAX_TYPED: usize = 4_096;

/// A line, a paragraph or a table's cell, with the tone that gives it its colour.
pub type Text = (String, Tone);

/// A text in the terminal's own colour.
pub fn plain(text: impl ToString) -> Text {
    (text.to_string(), Tone::Plain)
}

/// A text about a finding, with the sign and the tone of its severity.
pub fn severity_mark(severity: Severity, text: &str) -> Text {
    let (sign, tone) = match severity {
        Severity::Grave => ('!', Tone::Bad),
        Severity::Warning => ('~', Tone::Warning),
        Severity::Note => ('-', Tone::Plain),
    };
    (format!("{sign} {text}"), tone)
}

/// Draws each text on one line, cut to the width.
pub fn lines(frame: &mut Frame, area: Rect, theme: Theme, texts: &[Text]) {
    let line =
        |(text, tone): &Text| Line::styled(fit(text, area.width.into(), theme), theme.style(*tone));
    let lines: Vec<_> = texts.iter().map(line).collect();
    frame.render_widget(Paragraph::new(lines), area);
}

/// Draws each text as a paragraph, wrapped to the width.
pub fn prose(frame: &mut Frame, area: Rect, theme: Theme, texts: &[Text]) {
    let wrapped = wrap_toned(texts.iter().cloned(), area.width.into(), "");
    lines(frame, area, theme, &wrapped);
}

/// As [`prose`], for one text.
pub fn paragraph(frame: &mut Frame, area: Rect, theme: Theme, text: &str, tone: Tone) {
    prose(frame, area, theme, &[(text.to_owned(), tone)]);
}

/// Breaks text between words. Lines after the first are indented.
pub fn wrap(text: &str, width: usize, indent: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut line = String::new();
    for word in sanitize(text).split_inclusive(' ') {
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

/// As [`wrap`], for several paragraphs, whose lines keep their tones.
pub fn wrap_toned(texts: impl IntoIterator<Item = Text>, width: usize, indent: &str) -> Vec<Text> {
    let mut lines = Vec::new();
    for (text, tone) in texts {
        lines.extend(
            wrap(&text, width, indent)
                .into_iter()
                .map(|line| (line, tone)),
        );
    }
    lines
}

/// Draws a field of typed text. With the focus, it scrolls so that its cursor can be seen.
pub fn text_field(frame: &mut Frame, area: Rect, theme: Theme, input: &Input, has_focus: bool) {
    let mut scrolled_out = 0;
    if has_focus {
        let room = usize::from(area.width.saturating_sub(1));
        let before_cursor: Vec<_> = input.value().chars().take(input.cursor()).collect();
        let mut cursor_column = 0;
        scrolled_out = before_cursor.len();
        for letter in before_cursor.iter().rev() {
            let width = letter.width().unwrap_or(0);
            if cursor_column + width > room {
                break;
            }
            cursor_column += width;
            scrolled_out -= 1;
        }
        if !area.is_empty() {
            frame.set_cursor_position((area.x + cursor_column as u16, area.y));
        }
    }
    let visible = input.value().chars().skip(scrolled_out).collect();
    lines(frame, area, theme, &[(visible, Tone::Busy)]);
}

/// Applies a key to a text field.
pub fn type_into(input: &mut Input, key: KeyEvent) {
    if input.value().len() < MAX_TYPED || !matches!(key.code, KeyCode::Char(_)) {
        input.handle_event(&Event::Key(key));
    }
}

/// The longest text that both `a` and `b` start with.
pub fn common_prefix(a: &str, b: &str) -> String {
    let pairs = a.chars().zip(b.chars());
    pairs.map_while(|(a, b)| (a == b).then_some(a)).collect()
}
