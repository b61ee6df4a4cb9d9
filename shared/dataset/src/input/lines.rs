//! Finds lines in UTF-8 text, and positions for error messages. LF, CRLF and CR all end a line.
//!
//! Byte-order marks are skipped at the start of any line, since concatenated files have them there.

use std::fmt;
use std::ops::Range;

use memchr::{memchr2, memchr2_iter, memrchr2};

/// A line and a column, both counted from 0. The column counts characters.
#[derive(Clone, Copy, Default)]
pub struct TextPosition {
    pub line: u64,
    pub column: u64,
}

impl TextPosition {
    /// The position at the end of `text`.
    pub fn after(text: &[u8]) -> Self {
        let (line, last) =
            line_breaks(text).fold((0, 0), |(count, _), (_, next)| (count + 1, next));
        // Count characters, by skipping UTF-8's continuation bytes.
        let column = text[last..].iter().filter(|b| *b & 0xc0 != 0x80).count() as u64;
        Self { line, column }
    }

    /// Advances this position by `more`, which is relative to it.
    pub fn then(self, more: Self) -> Self {
        Self {
            line: self.line + more.line,
            column: more.column + if more.line == 0 { self.column } else { 0 },
        }
    }
}

impl fmt::Display for TextPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line + 1, self.column + 1)
    }
}

/// Yields the offset of each line break's last byte, and the offset at which the next line starts.
fn line_breaks(text: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let is_last = |at: &usize| text[*at] == b'\n' || text.get(at + 1) != Some(&b'\n');
    (memchr2_iter(b'\n', b'\r', text).filter(is_last)).map(|at| (at, at + 1))
}

/// Shrinks `span` to exclude white space and byte-order marks at its ends.
pub fn trim(text: &[u8], span: Range<usize>) -> Range<u32> {
    let whole = &text[span.clone()];
    let is_plain = |byte: Option<&u8>| byte.is_none_or(u8::is_ascii_graphic);
    let mut kept = whole.trim_ascii();
    if !(is_plain(kept.first()) && is_plain(kept.last()))
        && let Ok(text) = std::str::from_utf8(kept)
    {
        kept = (text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')).as_bytes();
    }
    let start = span.start + (kept.as_ptr().addr() - whole.as_ptr().addr());
    start as u32..(start + kept.len()) as u32
}

/// Adds the trimmed span of each non-blank line to `spans`. Returns the position after the last
/// line break.
pub fn split(text: &[u8], spans: &mut Vec<Range<u32>>) -> TextPosition {
    let mut start = 0;
    let mut line = 0;
    for (end, next) in line_breaks(text).chain([(text.len(), 0)]) {
        let span = trim(text, start..end);
        if !span.is_empty() {
            spans.push(span);
        }
        start = next;
        line += 1;
    }
    TextPosition {
        line: line - 1,
        column: 0,
    }
}

/// The whole line that a trimmed span lies in, without its line break or a byte-order mark.
pub fn whole_line(text: &[u8], span: &Range<u32>) -> Range<usize> {
    let start = span.start as usize;
    let end = span.end as usize;
    let start = memrchr2(b'\n', b'\r', &text[..start]).map_or(0, |before| before + 1);
    let bom = "\u{feff}".as_bytes();
    let start = if text[start..].starts_with(bom) {
        start + bom.len()
    } else {
        start
    };
    start..memchr2(b'\n', b'\r', &text[end..]).map_or(text.len(), |after| end + after)
}
