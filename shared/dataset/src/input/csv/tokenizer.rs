//! Splits one CSV row at a time into cells, and checks its quoting.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use memchr::{memchr_iter, memchr2};

pub struct Tokenizer {
    reader: Reader,
    pub delimiter: u8,
    /// Whether a space after a delimiter is dropped.
    pub skips_space: bool,
    /// The latest row's cells, unquoted and concatenated. `ends` has the end of each.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

/// The result of reading one row.
#[derive(Clone, Copy)]
pub enum Row {
    /// The row has this many bytes, including its line break.
    Complete(usize),
    /// A quote is misplaced, or never closed.
    Malformed,
    /// The text ends inside the row.
    Incomplete,
}

/// The length of the first line, including its line break. `None` if the break may not be complete
/// yet.
pub fn line_length(text: &[u8]) -> Option<usize> {
    let end = memchr2(b'\n', b'\r', text)?;
    match text[end..] {
        [b'\r'] => None,
        [b'\r', b'\n', ..] => Some(end + 2),
        _ => Some(end + 1),
    }
}

impl Tokenizer {
    pub fn new(delimiter: u8) -> Self {
        Self {
            reader: ReaderBuilder::new().delimiter(delimiter).build(),
            delimiter,
            skips_space: false,
            bytes: Vec::new(),
            ends: Vec::new(),
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].iter().chain(&self.ends);
        starts
            .zip(&self.ends)
            .map(|(&start, &end)| &self.bytes[start..end])
    }

    /// Parses the row at the start of `text`. A blank line has no cells.
    pub fn read(&mut self, text: &[u8]) -> Row {
        self.reader.reset();
        self.ends.clear();
        self.bytes.resize(self.bytes.len().max(text.len()), 0);
        let mut read = 0;
        let mut written = 0;
        let mut has_ended = matches!(text, [b'\n' | b'\r', ..]);
        read += usize::from(has_ended);
        while !has_ended {
            read += usize::from(self.skips_space && read > 0 && text.get(read) == Some(&b' '));
            if read == text.len() {
                return Row::Incomplete;
            }
            let (result, consumed, produced) = self
                .reader
                .read_field(&text[read..], &mut self.bytes[written..]);
            let ReadFieldResult::Field { record_end } = result else {
                return Row::Incomplete;
            };
            // `csv_core` accepts any quoting and drops stray quotes, so compare the lengths to find
            // them.
            let raw = &text[read..read + consumed - 1];
            let cell = &self.bytes[written..][..produced];
            let quoted_length = || cell.len() + 2 + memchr_iter(b'"', cell).count();
            if raw.starts_with(b"\"") && !(raw.ends_with(b"\"") && raw.len() == quoted_length()) {
                return Row::Malformed;
            }
            read += consumed;
            written += produced;
            self.ends.push(written);
            has_ended = record_end;
        }
        line_length(&text[read - 1..]).map_or(Row::Incomplete, |end| Row::Complete(read - 1 + end))
    }

    /// Splits one line at its delimiters, and treats quotes as plain text.
    pub fn read_unquoted(&mut self, line: &[u8]) {
        let line = &line[..memchr2(b'\n', b'\r', line).unwrap_or(line.len())];
        self.bytes.clear();
        self.ends.clear();
        for cell in line.split(|byte| *byte == self.delimiter) {
            self.bytes.extend_from_slice(cell);
            self.ends.push(self.bytes.len());
        }
    }
}
