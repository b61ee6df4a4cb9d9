//! Finds the record boundaries in JSON that does not have one record on each line.
//!
//! It tracks only quotes and brackets. The records themselves are parsed later, on any thread.

use std::ops::Range;

use memchr::memchr2;
use zwerm_core::cluster::list;

use super::lines::trim;
use crate::value::RecordError;

/// An error about a missing `--field` lists at most this many of the keys that do exist.
const LISTED_KEYS: usize = 20;

/// Where the records are in a JSON file.
#[derive(PartialEq)]
pub enum RecordLayout {
    /// The elements of the file's one array.
    Elements,
    /// Objects that follow one another, each on any number of lines.
    Objects,
    /// The elements of the array under this key, in each of those objects.
    Field(String),
}

pub struct JsonSplitter {
    layout: RecordLayout,
    /// The next byte to look at.
    at: usize,
    depth: usize,
    is_in_string: bool,
    /// Where the unfinished record or key starts.
    start: Option<usize>,
    /// The depth of the elements of the array of records, while inside that array.
    list_depth: Option<usize>,
    /// Whether an element of the current array has ended.
    has_elements: bool,
    has_seen_list: bool,
    wrapper: Wrapper,
}

/// The state of the top-level object in which `--field` is looked for.
#[derive(Default)]
struct Wrapper {
    keys: Vec<String>,
    /// Whether the latest key is the one that `--field` names.
    is_at_field: bool,
    is_in_value: bool,
}

impl JsonSplitter {
    pub fn new(layout: RecordLayout) -> Self {
        Self {
            layout,
            at: 0,
            depth: 0,
            is_in_string: false,
            start: None,
            list_depth: None,
            has_elements: false,
            has_seen_list: false,
            wrapper: Wrapper::default(),
        }
    }

    /// Whether a bracket is still open, so that the file must not end here.
    pub fn is_open(&self) -> bool {
        self.depth > 0
    }

    /// The offset of the unfinished record or key, whose bytes the next scan still needs.
    pub fn unfinished(&self) -> Option<usize> {
        self.start
    }

    /// Adjusts the offsets after the caller has removed bytes from the front of its buffer.
    pub fn rebase(&mut self, removed: usize) {
        self.at -= removed;
        self.start = self.start.map(|start| start - removed);
    }

    /// Scans to the end of `bytes`, and adds the span of each record that ends there.
    pub fn scan(&mut self, bytes: &[u8], spans: &mut Vec<Range<u32>>) -> Result<(), RecordError> {
        while let Some(&byte) = bytes.get(self.at) {
            if self.is_in_string {
                self.skip_string(bytes);
                continue;
            } else if !byte.is_ascii_whitespace() {
                let at = self.at;
                (self.step(byte, bytes, spans)).map_err(|cause| RecordError { at, cause })?;
            }
            self.at += 1;
        }
        Ok(())
    }

    /// Moves past the next escape, or the closing quote, of the current string.
    fn skip_string(&mut self, bytes: &[u8]) {
        let Some(distance) = memchr2(b'"', b'\\', &bytes[self.at..]) else {
            self.at = bytes.len();
            return;
        };
        self.at += distance + 1;
        if bytes[self.at - 1] == b'\\' {
            self.at += 1;
            return;
        }
        self.is_in_string = false;
        if let RecordLayout::Field(field) = &self.layout
            && self.depth == 1
            && let Some(start) = self.start.take()
        {
            let key: String = serde_json::from_slice(&bytes[start..self.at]).unwrap_or_default();
            self.wrapper.is_at_field = key == *field;
            let keys = &mut self.wrapper.keys;
            if keys.len() < LISTED_KEYS {
                keys.push(key);
            }
        }
    }

    /// Handles one byte that is neither white space nor inside a string.
    fn step(&mut self, byte: u8, bytes: &[u8], spans: &mut Vec<Range<u32>>) -> Result<(), String> {
        if self.list_depth == Some(self.depth) && matches!(byte, b',' | b']' | b'}') {
            self.end_element(byte, bytes, spans);
            return Ok(());
        }
        match (&self.layout, self.depth, byte) {
            (RecordLayout::Elements, 0, b'[') if !self.has_seen_list => self.begin_list(),
            (RecordLayout::Elements, 0, _) => {
                return Err("more follows the file's array".to_owned());
            }
            (RecordLayout::Objects, 0, b'{') => self.start = Some(self.at),
            (RecordLayout::Field(_), 0, b'{') => {
                self.wrapper = Wrapper::default();
                self.has_seen_list = false;
            }
            (RecordLayout::Field(_), 0, _) => return Err("--field needs a JSON object".to_owned()),
            (RecordLayout::Objects, 0, _) => return Err("expected another object".to_owned()),
            (RecordLayout::Objects, 1, b'}' | b']') => {
                if let Some(start) = self.start.take() {
                    spans.push(start as u32..self.at as u32 + 1);
                }
            }
            (RecordLayout::Field(field), 1, b'}' | b']') if !self.has_seen_list => {
                let keys = list(&self.wrapper.keys);
                return Err(format!(
                    "there is no key \"{field}\" for --field, only {keys}"
                ));
            }
            (RecordLayout::Field(_), 1, b':' | b',' | b'}') => {
                self.wrapper.is_in_value = byte == b':'
            }
            (RecordLayout::Field(_), 1, b'"') if !self.wrapper.is_in_value => {
                self.start = Some(self.at)
            }
            (RecordLayout::Field(_), 1, b'[') if self.wrapper.is_at_field => self.begin_list(),
            (RecordLayout::Field(field), 1, _) if self.wrapper.is_at_field => {
                return Err(format!("\"{field}\" holds no list, which --field needs"));
            }
            _ => {}
        }
        match byte {
            b'"' => self.is_in_string = true,
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth -= 1,
            _ => {}
        }
        Ok(())
    }

    fn begin_list(&mut self) {
        self.list_depth = Some(self.depth + 1);
        self.start = Some(self.at + 1);
        self.has_elements = false;
        self.has_seen_list = true;
    }

    /// Ends an array element at a comma or a bracket. A stray brace stays in the element, so that
    /// the parser reports it.
    fn end_element(&mut self, byte: u8, bytes: &[u8], spans: &mut Vec<Range<u32>>) {
        let Some(start) = self.start.filter(|_| byte != b'}') else {
            return;
        };
        let span = trim(bytes, start..self.at);
        if byte == b',' || self.has_elements || !span.is_empty() {
            spans.push(span);
        }
        self.has_elements = true;
        self.start = (byte == b',').then_some(self.at + 1);
        if byte == b']' {
            self.list_depth = None;
            self.depth -= 1;
        }
    }
}
