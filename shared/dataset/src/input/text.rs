//! Cutting JSON or plain text into pieces that end between two records.

use std::fmt;
use std::ops::Range;

use memchr::{memchr2, memchr2_iter, memrchr2};
use zwerm_proto::data::TextFormat;

use super::bytes::Decoded;
use super::documents::{Records, Splitter};
use super::{Piece, Reading};
use crate::format::Batch;
use crate::sources::{Source, refuse_wrapper};
use crate::value::{Flaw, Nowhere, TRAILING_TEXT, parse};
use crate::{Result, failed};

/// The lines that tell whether a file is JSON at all.
const WITNESSES: usize = 100;

/// Line breaks, and the characters after the last.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub line: u64,
    pub column: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// The piece is yet to be [`split`].
    JsonLines,
    TextLines,
    /// The batch's spans are JSON values, which may span lines.
    Values,
}

pub struct Cut {
    pub layout: Layout,
    /// After its records.
    pub flaw: Option<Flaw>,
}

pub struct Text {
    input: Decoded,
    /// What was read beyond the last piece.
    ahead: Vec<u8>,
    layout: Layout,
    /// For [`Layout::Values`].
    splitter: Option<Splitter>,
    /// In a line that is too long.
    is_skipping: bool,
    /// The splitter has met a flaw, beyond which it finds no record. The job fails on that piece.
    is_broken: bool,
    note: Option<String>,
}

impl Place {
    pub fn across(text: &[u8]) -> Self {
        let (line, last) = breaks(text).fold((0, 0), |(count, _), (_, next)| (count + 1, next));
        let column = text[last..].iter().filter(|b| *b & 0xc0 != 0x80).count() as u64;
        Self { line, column }
    }

    pub fn then(self, more: Self) -> Self {
        Self {
            line: self.line + more.line,
            column: more.column + if more.line == 0 { self.column } else { 0 },
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line + 1, self.column + 1)
    }
}

/// Where each line ends, and where the next starts. LF, CRLF and CR all end one.
fn breaks(text: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let is_last = |at: &usize| text[*at] == b'\n' || text.get(at + 1) != Some(&b'\n');
    (memchr2_iter(b'\n', b'\r', text).filter(is_last)).map(|at| (at, at + 1))
}

/// Without white space or byte-order marks at its ends.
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

/// Finds the lines that are not blank. Returns how many there were in all.
pub fn split(text: &[u8], spans: &mut Vec<Range<u32>>) -> Place {
    let (mut start, mut line) = (0, 0);
    for (end, next) in breaks(text).chain([(text.len(), 0)]) {
        spans.extend(Some(trim(text, start..end)).filter(|span| !span.is_empty()));
        (start, line) = (next, line + 1);
    }
    let (line, column) = (line - 1, 0);
    Place { line, column }
}

/// The whole line that a trimmed span lies in, without its line break or a byte-order mark.
pub fn whole_line(text: &[u8], span: &Range<u32>) -> Range<usize> {
    let (start, end) = (span.start as usize, span.end as usize);
    let start = memrchr2(b'\n', b'\r', &text[..start]).map_or(0, |before| before + 1);
    let mark = "\u{feff}".as_bytes();
    let start = start
        + if text[start..].starts_with(mark) {
            mark.len()
        } else {
            0
        };
    start..memchr2(b'\n', b'\r', &text[end..]).map_or(text.len(), |after| end + after)
}

fn check_json(text: &[u8]) -> std::result::Result<(), Box<Flaw>> {
    parse(&String::from_utf8_lossy(text), &[], &mut Nowhere)
}

/// Whether `lines` start with a value that goes on beyond the first line, of that length.
fn spans_lines(lines: &[u8], first: usize) -> bool {
    match check_json(lines) {
        Ok(()) => true,
        Err(flaw) if flaw.cause == TRAILING_TEXT => !lines
            [first..flaw.at.clamp(first, lines.len())]
            .trim_ascii()
            .is_empty(),
        Err(flaw) => flaw.at >= lines.len(),
    }
}

/// A bad line here and there does not count against it.
fn looks_like_json(lines: &[u8]) -> bool {
    let mut spans = Vec::new();
    split(lines, &mut spans);
    spans.truncate(WITNESSES);
    let all = spans
        .iter()
        .map(|span| &lines[span.start as usize..span.end as usize]);
    let good: Vec<_> = all.filter(|line| check_json(line).is_ok()).collect();
    2 * good.len() >= spans.len() || good.iter().any(|line| line.starts_with(b"{"))
}

impl Text {
    pub fn open(source: &Source, format: TextFormat, reading: &Reading) -> Result<Self> {
        let mut text = Self {
            input: Decoded::open(source, reading)?,
            ahead: Vec::new(),
            layout: Layout::JsonLines,
            splitter: None,
            is_skipping: false,
            is_broken: false,
            note: None,
        };
        let records = match &reading.job.field {
            _ if format == TextFormat::Text => {
                source.choose_columns(&["text"])?;
                text.layout = Layout::TextLines;
                None
            }
            Some(key) => Some(Records::Field(key.clone())),
            None if reading.job.lines => None,
            None => text.infer_records(format, reading)?,
        };
        // A regular file has been probed for this.
        let job = reading.job;
        if source.sizes.is_none() && format == TextFormat::Json && job.format.is_none() {
            let is_only = job.sources.len() == 1;
            refuse_wrapper(source.name(), &text.ahead, text.input.is_over, is_only)?;
        }
        if let Some(records) = records {
            text.splitter = Some(Splitter::new(records));
            text.layout = Layout::Values;
        }
        Ok(text)
    }

    /// From the first line and what follows it. `None` is JSON Lines.
    fn infer_records(&mut self, format: TextFormat, reading: &Reading) -> Result<Option<Records>> {
        let (mut ahead, mut first_end) = (Vec::new(), 0);
        loop {
            let may_read = self.read(&mut ahead, reading)? && ahead.len() <= reading.budget.record;
            let text = ahead.trim_ascii_start();
            let end = memchr2(b'\n', b'\r', &text[first_end..]);
            first_end = end.map_or(text.len(), |end| first_end + end);
            if !may_read || !text[first_end..].trim_ascii().is_empty() {
                break;
            }
        }
        self.ahead = ahead;
        let (text, name) = (self.ahead.trim_ascii_start(), self.input.name.display());
        let (first, rest) = text.split_at(first_end);
        let (first_flaw, is_only) = (check_json(first).err(), rest.trim_ascii().is_empty());
        let lines = match self.input.is_over {
            true => text,
            false => &text[..memrchr2(b'\n', b'\r', text).unwrap_or(0)],
        };
        Ok(match (text.first(), first_flaw) {
            (Some(b'['), None) if is_only && format == TextFormat::Jsonl => {
                self.note = Some(format!(
                    "{name} is one line, and so one record; --format json takes each element of its list"
                ));
                None
            }
            (Some(b'['), flaw) if is_only || flaw.is_some() => {
                self.note = Some(format!("{name} is one array: each element is a record"));
                Some(Records::Elements)
            }
            (Some(b'{'), Some(_)) => {
                let is_indented =
                    first.trim_ascii() == b"{" || !is_only && spans_lines(lines, first.len());
                is_indented.then_some(Records::Objects)
            }
            (Some(_), Some(flaw)) if !looks_like_json(lines) => {
                return Err(failed(format!(
                    "{name} is not JSON, nor named as CSV, TSV or text: on its first line, {}",
                    flaw.cause
                ))
                .hint("say what it is with --format csv, tsv or text"));
            }
            _ => None,
        })
    }

    /// Adds a piece's worth. It is false at the end.
    fn read(&mut self, bytes: &mut Vec<u8>, reading: &Reading) -> Result<bool> {
        self.input
            .read(bytes, reading.budget.piece, reading.control)
    }

    /// It is false at the end.
    pub fn fill(&mut self, piece: &mut Piece, reading: &Reading) -> Result<bool> {
        let batch = &mut piece.read;
        batch.clear();
        batch.bytes.extend(std::mem::take(&mut self.ahead));
        let is_open = self.splitter.as_ref().is_some_and(Splitter::is_open);
        if self.is_broken || self.input.is_over && batch.bytes.is_empty() && !is_open {
            return Ok(false);
        }
        let (end, flaw) = match &mut self.splitter {
            Some(splitter) => values(splitter, &mut self.input, batch, reading)?,
            None => self.lines(&mut batch.bytes, reading)?,
        };
        self.is_broken = self.splitter.is_some() && flaw.is_some();
        self.ahead = batch.bytes.split_off(end);
        piece.cut = Some(Cut {
            layout: self.layout,
            flaw,
        });
        piece.note = self.note.take();
        Ok(true)
    }

    /// Returns where the piece ends.
    fn lines(&mut self, bytes: &mut Vec<u8>, reading: &Reading) -> Result<(usize, Option<Flaw>)> {
        let mut searched = 0;
        loop {
            let has_more = self.read(bytes, reading)?;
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
                None if known.len() > reading.budget.record => {
                    bytes.drain(..known.len());
                    self.is_skipping = true;
                    let cause = reading.too_long("a line", reading.budget.record);
                    return Ok((0, Some(Flaw { at: 0, cause })));
                }
                None => searched = known.len(),
            }
        }
    }
}

/// Returns where the piece ends.
fn values(
    splitter: &mut Splitter,
    input: &mut Decoded,
    Batch { bytes, spans }: &mut Batch,
    reading: &Reading,
) -> Result<(usize, Option<Flaw>)> {
    loop {
        let has_more = input.read(bytes, reading.budget.piece, reading.control)?;
        if let Err(flaw) = splitter.scan(bytes, spans) {
            return Ok((bytes.len(), Some(flaw)));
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
        } else if bytes.len() > reading.budget.record {
            reading.too_long("a record", reading.budget.record)
        } else {
            continue;
        };
        let at = trim(bytes, start..bytes.len()).start as usize;
        return Ok((bytes.len(), Some(Flaw { at, cause })));
    }
}
