//! Cuts a JSON or plain-text file into pieces that end between two records, so that they can be
//! parsed in parallel.

use memchr::{memchr2, memrchr2};
use zwerm_proto::data::TextFormat;

use super::decompress::DecodedStream;
use super::json_splitter::{JsonSplitter, RecordLayout};
use super::lines::{split, trim};
use super::outline::refuse_wrapper;
use super::{Piece, ReadContext};
use crate::error::{Result, failed};
use crate::format::Batch;
use crate::source::Source;
use crate::value::{NullSink, RecordError, TRAILING_TEXT, parse_json};

/// This many lines decide whether a file is JSON at all.
const SAMPLED_LINES: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// One JSON value on each line. The piece has yet to be [`split`] into lines.
    JsonLines,
    /// One record of plain text on each line.
    TextLines,
    /// The batch's spans are JSON values, which may span lines.
    Values,
}

/// Says how to parse a piece of text.
pub struct UnparsedText {
    pub layout: Layout,
    /// An error that the reader found after the piece's records.
    pub error: Option<RecordError>,
}

pub struct Text {
    input: DecodedStream,
    /// The bytes that were read beyond the end of the latest piece.
    lookahead: Vec<u8>,
    layout: Layout,
    /// Present if the layout is [`Layout::Values`].
    splitter: Option<JsonSplitter>,
    /// Whether the rest of a line that is too long is being dropped.
    is_skipping: bool,
    /// Whether the splitter has found an error. No later record can be found, and the job fails.
    is_broken: bool,
    note: Option<String>,
}

fn check_json(text: &[u8]) -> std::result::Result<(), Box<RecordError>> {
    parse_json(&String::from_utf8_lossy(text), &mut NullSink)
}

/// Whether `lines` start with a JSON value that continues beyond the first line, whose length is
/// `first`.
fn spans_lines(lines: &[u8], first: usize) -> bool {
    match check_json(lines) {
        Ok(()) => true,
        Err(error) if error.cause == TRAILING_TEXT => !lines
            [first..error.at.clamp(first, lines.len())]
            .trim_ascii()
            .is_empty(),
        Err(error) => error.at >= lines.len(),
    }
}

/// Whether the lines are mostly JSON. A few bad lines do not count against a file.
fn looks_like_json(lines: &[u8]) -> bool {
    let mut spans = Vec::new();
    split(lines, &mut spans);
    spans.truncate(SAMPLED_LINES);
    let all = spans
        .iter()
        .map(|span| &lines[span.start as usize..span.end as usize]);
    let good: Vec<_> = all.filter(|line| check_json(line).is_ok()).collect();
    2 * good.len() >= spans.len() || good.iter().any(|line| line.starts_with(b"{"))
}

impl Text {
    pub fn open(source: &Source, format: TextFormat, context: &ReadContext) -> Result<Self> {
        let mut text = Self {
            input: DecodedStream::open(source, context)?,
            lookahead: Vec::new(),
            layout: Layout::JsonLines,
            splitter: None,
            is_skipping: false,
            is_broken: false,
            note: None,
        };
        let records = match &context.job.field {
            _ if format == TextFormat::Text => {
                source.choose_columns(&["text"])?;
                text.layout = Layout::TextLines;
                None
            }
            Some(key) => Some(RecordLayout::Field(key.clone())),
            None if context.job.lines => None,
            None => text.infer_layout(format, context)?,
        };
        // A regular file was checked for this during discovery. A stream can be checked only now.
        let job = context.job;
        if source.sizes.is_none() && format == TextFormat::Json && job.format.is_none() {
            let is_only_source = job.sources.len() == 1;
            refuse_wrapper(
                source.name(),
                &text.lookahead,
                text.input.is_at_end,
                is_only_source,
            )?;
        }
        if let Some(records) = records {
            text.splitter = Some(JsonSplitter::new(records));
            text.layout = Layout::Values;
        }
        Ok(text)
    }

    /// Infers where the records are, from the first line and what follows it. `None` means JSON
    /// Lines.
    fn infer_layout(
        &mut self,
        format: TextFormat,
        context: &ReadContext,
    ) -> Result<Option<RecordLayout>> {
        let mut lookahead = Vec::new();
        let mut first_end = 0;
        loop {
            let may_read = self.read(&mut lookahead, context)?
                && lookahead.len() <= context.budget.max_record_bytes;
            let text = lookahead.trim_ascii_start();
            let end = memchr2(b'\n', b'\r', &text[first_end..]);
            first_end = end.map_or(text.len(), |end| first_end + end);
            if !may_read || !text[first_end..].trim_ascii().is_empty() {
                break;
            }
        }
        self.lookahead = lookahead;
        let text = self.lookahead.trim_ascii_start();
        let name = self.input.name.display();
        let (first, rest) = text.split_at(first_end);
        let first_error = check_json(first).err();
        let is_single_line = rest.trim_ascii().is_empty();
        let lines = match self.input.is_at_end {
            true => text,
            false => &text[..memrchr2(b'\n', b'\r', text).unwrap_or(0)],
        };
        Ok(match (text.first(), first_error) {
            (Some(b'['), None) if is_single_line && format == TextFormat::Jsonl => {
                self.note = Some(format!(
                    "{name} is one line, and so one record; --format json takes each element of its list"
                ));
                None
            }
            (Some(b'['), error) if is_single_line || error.is_some() => {
                self.note = Some(format!("{name} is one array: each element is a record"));
                Some(RecordLayout::Elements)
            }
            (Some(b'{'), Some(_)) => {
                let is_indented = first.trim_ascii() == b"{"
                    || !is_single_line && spans_lines(lines, first.len());
                is_indented.then_some(RecordLayout::Objects)
            }
            (Some(_), Some(error)) if !looks_like_json(lines) => {
                return Err(failed(format!(
                    "{name} is not JSON, nor named as CSV, TSV or text: on its first line, {}",
                    error.cause
                ))
                .hint("say what it is with --format csv, tsv or text"));
            }
            _ => None,
        })
    }

    /// Appends one piece's worth of input. Returns `false` at the end of the file.
    fn read(&mut self, bytes: &mut Vec<u8>, context: &ReadContext) -> Result<bool> {
        self.input
            .read(bytes, context.budget.piece_bytes, context.control)
    }

    /// Reads the next piece. Returns `false` at the end of the file.
    pub fn fill(&mut self, piece: &mut Piece, context: &ReadContext) -> Result<bool> {
        let batch = &mut piece.input;
        batch.clear();
        batch.bytes.extend(std::mem::take(&mut self.lookahead));
        let is_open = self.splitter.as_ref().is_some_and(JsonSplitter::is_open);
        if self.is_broken || self.input.is_at_end && batch.bytes.is_empty() && !is_open {
            return Ok(false);
        }
        let (end, error) = match &mut self.splitter {
            Some(splitter) => read_values(splitter, &mut self.input, batch, context)?,
            None => self.read_lines(&mut batch.bytes, context)?,
        };
        self.is_broken = self.splitter.is_some() && error.is_some();
        self.lookahead = batch.bytes.split_off(end);
        piece.unparsed = Some(UnparsedText {
            layout: self.layout,
            error,
        });
        piece.note = self.note.take();
        Ok(true)
    }

    /// Reads until `bytes` holds a whole line. Returns the end of the last whole line, and an error
    /// if a line is too long.
    fn read_lines(
        &mut self,
        bytes: &mut Vec<u8>,
        context: &ReadContext,
    ) -> Result<(usize, Option<RecordError>)> {
        let mut searched = 0;
        loop {
            let has_more = self.read(bytes, context)?;
            if self.is_skipping {
                let end = memchr2(b'\n', b'\r', bytes);
                bytes.drain(..end.unwrap_or(bytes.len()));
                self.is_skipping = end.is_none();
            }
            // A CR at the very end may have its LF still to come.
            let known = bytes.strip_suffix(b"\r").unwrap_or(bytes);
            match memrchr2(b'\n', b'\r', &known[searched..]) {
                _ if !has_more => return Ok((bytes.len(), None)),
                Some(last) => return Ok((searched + last + 1, None)),
                None if known.len() > context.budget.max_record_bytes => {
                    bytes.drain(..known.len());
                    self.is_skipping = true;
                    let cause = context.too_long("a line", context.budget.max_record_bytes);
                    return Ok((0, Some(RecordError { at: 0, cause })));
                }
                None => searched = known.len(),
            }
        }
    }
}

/// Reads until the batch holds a whole JSON value. Returns the end of the piece, and an error if
/// the JSON's structure is broken.
fn read_values(
    splitter: &mut JsonSplitter,
    input: &mut DecodedStream,
    Batch { bytes, spans }: &mut Batch,
    context: &ReadContext,
) -> Result<(usize, Option<RecordError>)> {
    loop {
        let has_more = input.read(bytes, context.budget.piece_bytes, context.control)?;
        if let Err(error) = splitter.scan(bytes, spans) {
            return Ok((bytes.len(), Some(error)));
        }
        let unfinished = splitter.unfinished();
        let start = unfinished.unwrap_or(bytes.len());
        let cause = if !has_more && splitter.is_open() {
            "the file ends before its JSON is closed".to_owned()
        } else if unfinished.is_none() || !spans.is_empty() {
            // A CR at the very end may have its LF still to come.
            let end = start - usize::from(has_more && bytes[..start].ends_with(b"\r"));
            splitter.rebase(end);
            return Ok((end, None));
        } else if bytes.len() > context.budget.max_record_bytes {
            context.too_long("a record", context.budget.max_record_bytes)
        } else {
            continue;
        };
        let at = trim(bytes, start..bytes.len()).start as usize;
        return Ok((bytes.len(), Some(RecordError { at, cause })));
    }
}
