//! The rows of a CSV or TSV file, each as an object of texts.

mod header;
mod tokenizer;

use memchr::memchr_iter;
use zwerm_core::cluster::count;

use self::tokenizer::{Row, Tokenizer, line_length};
use super::bytes::Decoded;
use super::record::{TextRecord, Told, flaw, utf8};
use super::text::Place;
use super::{Location, Piece, Reading};
use crate::format::Batch;
use crate::sources::Source;
use crate::{Result, failed};

/// The header is looked for in this much, or in the first three lines if they are longer.
const SAMPLE: usize = 256 << 10;

pub struct Csv {
    input: Decoded,
    buffer: Vec<u8>,
    /// Where the next row starts in the buffer, and how many lines lie before it.
    start: usize,
    lines: u64,
    tokenizer: Tokenizer,
    names: Vec<String>,
    /// The numbers of the columns that are kept.
    chosen: Vec<usize>,
    note: Option<String>,
    /// The bytes of the rows so far.
    pub bytes_done: u64,
}

impl Csv {
    /// `usual` is the delimiter that the file's name suggests.
    pub fn open(source: &Source, usual: u8, reading: &Reading) -> Result<Self> {
        let mut csv = Self {
            input: Decoded::open(source, reading)?,
            buffer: Vec::new(),
            start: 0,
            lines: 0,
            tokenizer: Tokenizer::new(usual),
            names: Vec::new(),
            chosen: Vec::new(),
            note: None,
            bytes_done: 0,
        };
        let options = &reading.job.csv;
        let lines = options.skip_rows.unwrap_or(0).saturating_add(3);
        let is_short = |text: &[u8]| text.len() < SAMPLE || Place::across(text).line < lines;
        while is_short(&csv.buffer) && csv.read_more(reading)? {}
        let name = source.name().display();
        let found = header::find(&csv.buffer, usual, options).map_err(|mut failure| {
            failure.message.insert_str(0, &format!("{name}, "));
            failure
        })?;
        let Some(header) = found else {
            if !csv.input.is_over {
                return Err(failed(format!("{name} has no header near its start")));
            }
            csv.buffer.clear();
            return Ok(csv);
        };
        if header.title_lines > 0 {
            let lines = count(header.title_lines as usize, "line");
            csv.note = Some(format!("left out of {name}: {lines} above its header"));
        }
        let names: Vec<_> = header.names.iter().map(String::as_str).collect();
        csv.chosen = source.choose_columns(&names)?;
        csv.pass(header.end);
        Ok(Self {
            tokenizer: header.tokenizer,
            names: header.names,
            ..csv
        })
    }

    /// It is false at the end of the file, and when the row under way is over the limit.
    fn read_more(&mut self, reading: &Reading) -> Result<bool> {
        if self.input.is_over || self.buffer.len() - self.start > reading.budget.record {
            return Ok(false);
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        if !(self.input).read(&mut self.buffer, reading.budget.piece, reading.control)? {
            // So that the last row ends like any other.
            self.buffer.push(b'\n');
        }
        Ok(true)
    }

    fn pass(&mut self, length: usize) {
        self.lines += Place::across(&self.buffer[self.start..][..length]).line;
        self.start += length;
        self.bytes_done += length as u64;
    }

    /// It is false at the end.
    pub fn fill(&mut self, piece: &mut Piece, source: &Source, reading: &Reading) -> Result<bool> {
        piece.read.clear();
        piece.note = self.note.take();
        while piece.read.bytes.len() < reading.budget.piece && piece.bad.is_empty() {
            let row = self.tokenizer.read(&self.buffer[self.start..]);
            if matches!(row, Row::Incomplete) && self.read_more(reading)? {
                continue;
            } else if self.start == self.buffer.len() {
                return Ok(!piece.read.spans.is_empty());
            }
            let (line, rest) = (self.lines + 1, &self.buffer[self.start..]);
            let too_long = || reading.too_long("a row", reading.budget.record);
            let (length, told) = match (row, line_length(rest)) {
                (_, None) if matches!(row, Row::Malformed) && self.read_more(reading)? => continue,
                (_, None) => {
                    let name = source.name().display();
                    return Err(failed(format!("{name}, line {line}: {}", too_long())));
                }
                (_, Some(first)) if self.is_unquoted(row, first) => {
                    self.tokenizer.read_unquoted(&self.buffer[self.start..]);
                    (first, self.encode(source, reading, &mut piece.read))
                }
                (Row::Whole(length), _) => (length, self.encode(source, reading, &mut piece.read)),
                // There is no telling where the next row starts, so it cannot be skipped.
                (_, Some(first)) if self.leaves_quote_open(first) => {
                    let other = match matches!(row, Row::Incomplete) && !self.input.is_over {
                        true => too_long(),
                        false => "is misplaced".to_owned(),
                    };
                    let name = source.name().display();
                    let text = format!("{name}, line {line}: a quote is not closed, or {other}");
                    return Err(failed(text));
                }
                (_, Some(first)) => (first, Err(flaw(0, "a quote is misplaced"))),
            };
            piece
                .bad
                .extend(told.err().map(|flaw| (Location::Line(line), flaw.cause)));
            self.pass(length);
        }
        Ok(true)
    }

    fn leaves_quote_open(&self, first_line: usize) -> bool {
        memchr_iter(b'"', &self.buffer[self.start..][..first_line]).count() % 2 == 1
    }

    /// Many TSV files quote nothing, so a quote is text. That shows where quoting does not parse,
    /// or would join lines that are each a whole row.
    fn is_unquoted(&self, row: Row, first_line: usize) -> bool {
        let is_whole_row = |line: &[u8]| memchr_iter(b'\t', line).count() + 1 == self.names.len();
        let rest = &self.buffer[self.start..];
        self.tokenizer.delimiter == b'\t'
            && match row {
                Row::Whole(length) if length == first_line || self.names.len() == 1 => false,
                Row::Whole(length) => (rest[..length].split(|byte| b"\n\r".contains(byte)))
                    .all(|line| line.is_empty() || is_whole_row(line)),
                Row::Malformed => is_whole_row(&rest[..first_line]),
                Row::Incomplete => self.input.is_over && is_whole_row(&rest[..first_line]),
            }
    }

    /// The tokenizer's row. An empty one is no record.
    fn encode(&self, source: &Source, reading: &Reading, batch: &mut Batch) -> Told {
        let cells = self.tokenizer.cells().map(utf8);
        let cells = cells.collect::<std::result::Result<Vec<_>, _>>()?;
        let Some(last) = cells.iter().rposition(|cell| !cell.trim().is_empty()) else {
            return Ok(());
        };
        let columns = self.names.len();
        if cells.len() < columns || last >= columns {
            let found = count(cells.len(), "cell");
            return Err(flaw(
                0,
                format!("the row has {found}, and the header {columns}"),
            ));
        } else if columns > 1
            && self
                .names
                .iter()
                .zip(&cells)
                .all(|(name, cell)| name == cell)
        {
            return Err(flaw(0, "the row repeats the header"));
        }
        let pair = |&column: &usize| (self.names[column].as_str(), cells[column]);
        let pairs: Vec<_> = self.chosen.iter().map(pair).collect();
        reading.encode(&TextRecord(&pairs), source, batch)
    }
}
