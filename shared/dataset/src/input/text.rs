//! Cutting text into pieces that end between two records: lines, or the elements of one array.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memchr::{memchr2, memchr2_iter, memrchr2};

use super::Reading;
use super::bytes::{Stream, decode};
use super::listing::{INPUT, name_of};
use crate::format::Batch;
use crate::value::{Flaw, Nowhere, parse};
use crate::{Cannot, Result};

/// Line breaks, and the characters after the last.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub line: u64,
    pub column: u64,
}

pub struct Cut {
    /// If so, the batch's spans are its elements. Lines are left to [`split`].
    pub is_array: bool,
    /// After its records.
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Lines,
    /// In a line that is too long.
    Skipping,
    BeforeArray,
    InArray,
    AfterArray,
}

pub struct Text {
    name: PathBuf,
    stream: Stream,
    /// Of the file's own bytes, since the control last heard.
    taken: Arc<AtomicU64>,
    is_over: bool,
    /// What was read beyond the last piece.
    ahead: Vec<u8>,
    mode: Mode,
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
fn trim(text: &[u8], span: Range<usize>) -> Range<u32> {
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

impl Text {
    pub fn open(path: &Path, reading: &Reading) -> Result<Self> {
        let name = name_of(path).to_owned();
        let source: Stream = match path == Path::new(INPUT) {
            true => Box::new(io::stdin()),
            false => {
                reading.control.allow(path)?;
                Box::new(File::open(path).cannot("read", path)?)
            }
        };
        let (stream, taken) = decode(source).cannot("read", &name)?;
        let mut text = Self {
            name,
            stream,
            taken,
            is_over: false,
            ahead: Vec::new(),
            mode: Mode::Lines,
        };
        if !reading.takes_lines && text.is_one_array(reading)? {
            text.mode = Mode::BeforeArray;
        }
        Ok(text)
    }

    /// It starts with a bracket, and its first line is not a whole value with more after it.
    fn is_one_array(&mut self, reading: &Reading) -> Result<bool> {
        let (mut ahead, mut searched) = (Vec::new(), 0);
        let is_array = loop {
            let may_read = self.read(&mut ahead, reading)? && ahead.len() <= reading.budget.record;
            let text = ahead.trim_ascii_start();
            let end = memchr2(b'\n', b'\r', &text[searched..]).map(|end| searched + end);
            searched = end.unwrap_or(text.len());
            let (first, rest) = text.split_at(searched);
            if text.first().is_some_and(|byte| *byte != b'[') {
                break false;
            } else if !rest.trim_ascii().is_empty() {
                let first = String::from_utf8_lossy(first);
                break parse(&first, &[], &mut Nowhere).is_err();
            } else if !may_read {
                break !text.is_empty();
            }
        };
        self.ahead = ahead;
        Ok(is_array)
    }

    /// Adds a piece's worth. It is false at the end.
    fn read(&mut self, bytes: &mut Vec<u8>, reading: &Reading) -> Result<bool> {
        let mut end = bytes.len();
        bytes.resize(end + reading.budget.piece, 0);
        while !self.is_over && end < bytes.len() {
            match self.stream.read(&mut bytes[end..]) {
                Ok(count) => (end, self.is_over) = (end + count, count == 0),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.raw_os_error().is_none() => {
                    let cause = format!("it is cut short or damaged ({error})");
                    return Err(cause).cannot("read", &self.name);
                }
                Err(error) => return Err(error).cannot("read", &self.name),
            }
            reading.control.advance(self.taken.swap(0, Relaxed))?;
        }
        bytes.truncate(end);
        Ok(!self.is_over)
    }

    pub fn fill(&mut self, batch: &mut Batch, reading: &Reading) -> Result<Option<Cut>> {
        batch.clear();
        batch.bytes.extend(std::mem::take(&mut self.ahead));
        if self.is_over && batch.bytes.is_empty() && self.mode != Mode::InArray {
            return Ok(None);
        }
        let is_array = !matches!(self.mode, Mode::Lines | Mode::Skipping);
        let (end, flaw) = match is_array {
            true => self.elements(batch, reading)?,
            false => self.lines(&mut batch.bytes, reading)?,
        };
        self.ahead = batch.bytes.split_off(end);
        Ok(Some(Cut { is_array, flaw }))
    }

    /// Returns where the piece ends.
    fn lines(&mut self, bytes: &mut Vec<u8>, reading: &Reading) -> Result<(usize, Option<Flaw>)> {
        let mut searched = 0;
        loop {
            let has_more = self.read(bytes, reading)?;
            if self.mode == Mode::Skipping {
                let end = memchr2(b'\n', b'\r', bytes);
                bytes.drain(..end.unwrap_or(bytes.len()));
                self.mode = end.map_or(Mode::Skipping, |_| Mode::Lines);
            }
            // A CR at the very end may have its LF still to come.
            let known = bytes.strip_suffix(b"\r").unwrap_or(bytes);
            match memrchr2(b'\n', b'\r', &known[searched..]) {
                _ if !has_more => return Ok((bytes.len(), None)),
                Some(last) => return Ok((searched + last + 1, None)),
                None if known.len() > reading.budget.record => {
                    bytes.drain(..known.len());
                    self.mode = Mode::Skipping;
                    let cause = reading.too_long("a line", reading.budget.record);
                    return Ok((0, Some(Flaw { at: 0, cause })));
                }
                None => searched = known.len(),
            }
        }
    }

    fn elements(&mut self, batch: &mut Batch, reading: &Reading) -> Result<(usize, Option<Flaw>)> {
        let (mut at, mut start, mut depth, mut is_quoted) = (0, 0, 0usize, false);
        let mut may_be_empty = false;
        let Batch { bytes, spans } = batch;
        let (at, cause) = 'reading: loop {
            let has_more = self.read(bytes, reading)?;
            while let Some(&byte) = bytes.get(at) {
                match (self.mode, byte) {
                    (_, b'\\') if is_quoted => at += 1,
                    (Mode::InArray, b'"') => is_quoted = !is_quoted,
                    _ if is_quoted => {
                        at += memchr2(b'"', b'\\', &bytes[at..]).unwrap_or(bytes.len() - at) - 1;
                    }
                    (Mode::BeforeArray, b'[') => {
                        (self.mode, start, may_be_empty) = (Mode::InArray, at + 1, true);
                    }
                    (Mode::InArray, b',' | b']') if depth == 0 => {
                        let span = trim(bytes, start..at);
                        let is_none = may_be_empty && byte == b']' && span.is_empty();
                        spans.extend((!is_none).then_some(span));
                        (start, may_be_empty) = (at + 1, false);
                        if byte == b']' {
                            self.mode = Mode::AfterArray;
                        }
                    }
                    (Mode::InArray, b'[' | b'{') => depth += 1,
                    (Mode::InArray, b']' | b'}') => depth = depth.saturating_sub(1),
                    (Mode::AfterArray, _) if !byte.is_ascii_whitespace() => {
                        break 'reading (at, "more follows the file's array".to_owned());
                    }
                    _ => {}
                }
                at += 1;
            }
            if self.mode != Mode::InArray {
                return Ok((bytes.len(), None));
            } else if !spans.is_empty() {
                return Ok((start, None));
            }
            let first = trim(bytes, start..bytes.len()).start as usize;
            if !has_more {
                break (first, "the file ends before its array is closed".to_owned());
            } else if bytes.len() > reading.budget.record {
                break (first, reading.too_long("an element", reading.budget.record));
            }
        };
        Ok((bytes.len(), Some(Flaw { at, cause })))
    }
}
