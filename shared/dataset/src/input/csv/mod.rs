//! Reads a CSV or TSV file. Each row becomes an object that maps column names to strings.

mod header;
mod tokenizer;

use memchr::memchr_iter;
use zwerm_core::cluster::count;

use self::tokenizer::{Row, Tokenizer, line_length};
use super::decompress::DecodedStream;
use super::lines::TextPosition;
use super::record::{RecordResult, TextRecord, record_error, utf8};
use super::{Location, Piece, ReadContext};
use crate::error::{Result, failed};
use crate::format::Batch;
use crate::source::Source;

/// The header is looked for in this many bytes, or in the first three lines if those are longer.
const HEADER_SAMPLE_BYTES: usize = 256 << 10;

pub struct Csv {
    input: DecodedStream,
    buffer: Vec<u8>,
    /// Where the next row starts in `buffer`.
    start: usize,
    /// The number of lines before the next row.
    lines: u64,
    tokenizer: Tokenizer,
    names: Vec<String>,
    /// The indices of the columns that are kept.
    chosen: Vec<usize>,
    /// A remark for the job's report, until the next piece takes it.
    note: Option<String>,
    /// The bytes of all rows read so far.
    pub bytes_done: u64,
}

impl Csv {
    /// Opens the file, and reads its header. `default_delimiter` is the one that the file's
    /// extension suggests.
    pub fn open(source: &Source, default_delimiter: u8, context: &ReadContext) -> Result<Self> {
        let mut csv = Self {
            input: DecodedStream::open(source, context)?,
            buffer: Vec::new(),
            start: 0,
            lines: 0,
            tokenizer: Tokenizer::new(default_delimiter),
            names: Vec::new(),
            chosen: Vec::new(),
            note: None,
            bytes_done: 0,
        };
        let options = &context.job.csv;
        let lines = options.skip_rows.unwrap_or(0).saturating_add(3);
        let is_short = |text: &[u8]| {
            text.len() < HEADER_SAMPLE_BYTES || TextPosition::after(text).line < lines
        };
        while is_short(&csv.buffer) {
            if !csv.read_more(context)? {
                break;
            }
        }
        let name = source.name().display();
        let found =
            header::find(&csv.buffer, default_delimiter, options).map_err(|mut failure| {
                failure.message.insert_str(0, &format!("{name}, "));
                failure
            })?;
        let Some(header) = found else {
            if !csv.input.is_at_end {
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
        csv.consume(header.end);
        Ok(Self {
            tokenizer: header.tokenizer,
            names: header.names,
            ..csv
        })
    }

    /// Adds input to the buffer. Returns `false` at the end of the file, or if the current row is
    /// already too long.
    fn read_more(&mut self, context: &ReadContext) -> Result<bool> {
        if self.input.is_at_end || self.buffer.len() - self.start > context.budget.max_record_bytes
        {
            return Ok(false);
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        if !(self.input).read(
            &mut self.buffer,
            context.budget.piece_bytes,
            context.control,
        )? {
            // Add a line break, so that the last row ends like any other.
            self.buffer.push(b'\n');
        }
        Ok(true)
    }

    /// Moves past `length` bytes of the buffer.
    fn consume(&mut self, length: usize) {
        self.lines += TextPosition::after(&self.buffer[self.start..][..length]).line;
        self.start += length;
        self.bytes_done += length as u64;
    }

    /// Encodes rows into `piece` until it is full or a row is bad. Returns `false` at the end of
    /// the file.
    pub fn fill(
        &mut self,
        piece: &mut Piece,
        source: &Source,
        context: &ReadContext,
    ) -> Result<bool> {
        piece.input.clear();
        piece.note = self.note.take();
        while piece.input.bytes.len() < context.budget.piece_bytes && piece.bad_records.is_empty() {
            let row = self.tokenizer.read(&self.buffer[self.start..]);
            if matches!(row, Row::Incomplete) && self.read_more(context)? {
                continue;
            } else if self.start == self.buffer.len() {
                return Ok(!piece.input.spans.is_empty());
            }
            let line = self.lines + 1;
            let rest = &self.buffer[self.start..];
            let too_long = || context.too_long("a row", context.budget.max_record_bytes);
            let (length, result) = match (row, line_length(rest)) {
                (_, None) if matches!(row, Row::Malformed) && self.read_more(context)? => continue,
                (_, None) => {
                    let name = source.name().display();
                    return Err(failed(format!("{name}, line {line}: {}", too_long())));
                }
                (_, Some(first)) if self.is_unquoted(row, first) => {
                    self.tokenizer.read_unquoted(&self.buffer[self.start..]);
                    (first, self.encode(source, context, &mut piece.input))
                }
                (Row::Complete(length), _) => {
                    (length, self.encode(source, context, &mut piece.input))
                }
                // After an unclosed quote the next row's start is unknown, so this row cannot be
                // skipped.
                (_, Some(first)) if self.leaves_quote_open(first) => {
                    let other = match matches!(row, Row::Incomplete) && !self.input.is_at_end {
                        true => too_long(),
                        false => "is misplaced".to_owned(),
                    };
                    let name = source.name().display();
                    let text = format!("{name}, line {line}: a quote is not closed, or {other}");
                    return Err(failed(text));
                }
                (_, Some(first)) => (first, Err(record_error(0, "a quote is misplaced"))),
            };
            if let Err(error) = result {
                piece.bad_records.push((Location::Line(line), error.cause));
            }
            self.consume(length);
        }
        Ok(true)
    }

    fn leaves_quote_open(&self, first_line: usize) -> bool {
        memchr_iter(b'"', &self.buffer[self.start..][..first_line]).count() % 2 == 1
    }

    /// Whether to read a TSV row's quotes as plain text, as many TSV files intend. That is so if
    /// the quoting does not parse, or would join lines that are each a whole row.
    fn is_unquoted(&self, row: Row, first_line: usize) -> bool {
        let is_whole_row = |line: &[u8]| memchr_iter(b'\t', line).count() + 1 == self.names.len();
        let rest = &self.buffer[self.start..];
        self.tokenizer.delimiter == b'\t'
            && match row {
                Row::Complete(length) if length == first_line || self.names.len() == 1 => false,
                Row::Complete(length) => (rest[..length].split(|byte| b"\n\r".contains(byte)))
                    .all(|line| line.is_empty() || is_whole_row(line)),
                Row::Malformed => is_whole_row(&rest[..first_line]),
                Row::Incomplete => self.input.is_at_end && is_whole_row(&rest[..first_line]),
            }
    }

    /// Encodes the row that the tokenizer has just read. An empty row is skipped.
    fn encode(&self, source: &Source, context: &ReadContext, batch: &mut Batch) -> RecordResult {
        let cells = self.tokenizer.cells().map(utf8);
        let cells = cells.collect::<std::result::Result<Vec<_>, _>>()?;
        let Some(last) = cells.iter().rposition(|cell| !cell.trim().is_empty()) else {
            return Ok(());
        };
        let columns = self.names.len();
        if cells.len() < columns || last >= columns {
            let found = count(cells.len(), "cell");
            return Err(record_error(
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
            return Err(record_error(0, "the row repeats the header"));
        }
        let pair = |&column: &usize| (self.names[column].as_str(), cells[column]);
        let pairs: Vec<_> = self.chosen.iter().map(pair).collect();
        context.encode(&TextRecord(&pairs), source, batch)
    }
}
