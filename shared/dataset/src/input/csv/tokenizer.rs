//! One row of CSV at a time, with its quoting checked.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use memchr::{memchr_iter, memchr2};

pub struct Tokenizer {
    reader: Reader,
    pub delimiter: u8,
    /// A space after each delimiter belongs to no cell.
    pub skips_space: bool,
    /// The last row's cells, unquoted, and where each ends.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

#[derive(Clone, Copy)]
pub enum Row {
    /// It takes that many bytes, with its line break.
    Whole(usize),
    /// A quote is misplaced, or never closed.
    Malformed,
    /// The text ends inside it.
    Incomplete,
}

/// The length of the first line with its line break, unless that may still be to come.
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

    /// The row at the start of `text`. A blank line has no cells.
    pub fn read(&mut self, text: &[u8]) -> Row {
        self.reader.reset();
        self.ends.clear();
        self.bytes.resize(self.bytes.len().max(text.len()), 0);
        let (mut read, mut written) = (0, 0);
        let mut has_ended = matches!(text, [b'\n' | b'\r', ..]);
        read += usize::from(has_ended);
        while !has_ended {
            read += usize::from(self.skips_space && read > 0 && text.get(read) == Some(&b' '));
            if read == text.len() {
                return Row::Incomplete;
            }
            let (result, taken, given) = self
                .reader
                .read_field(&text[read..], &mut self.bytes[written..]);
            let ReadFieldResult::Field { record_end } = result else {
                return Row::Incomplete;
            };
            // The library accepts any quoting, and drops the quotes that it cannot place.
            let (raw, cell) = (
                &text[read..read + taken - 1],
                &self.bytes[written..][..given],
            );
            let quoted_length = || cell.len() + 2 + memchr_iter(b'"', cell).count();
            if raw.starts_with(b"\"") && !(raw.ends_with(b"\"") && raw.len() == quoted_length()) {
                return Row::Malformed;
            }
            read += taken;
            written += given;
            self.ends.push(written);
            has_ended = record_end;
        }
        line_length(&text[read - 1..]).map_or(Row::Incomplete, |end| Row::Whole(read - 1 + end))
    }

    /// Takes a line's quotes as text.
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
