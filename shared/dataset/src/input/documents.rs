//! Finding the records in JSON that is not a record a line. It only follows quotes and brackets:
//! the records themselves are parsed later, on any thread.

use std::ops::Range;

use memchr::memchr2;
use zwerm_core::cluster::list;

use super::text::trim;
use crate::value::Flaw;

/// The keys that an error lists.
const LISTED_KEYS: usize = 20;

#[derive(PartialEq)]
pub enum Records {
    /// The elements of the file's one array.
    Elements,
    /// Objects that follow one another, each on any number of lines.
    Objects,
    /// The elements of the array under this key, in each of those objects.
    Field(String),
}

pub struct Splitter {
    records: Records,
    /// The next byte to look at.
    at: usize,
    depth: usize,
    is_quoted: bool,
    /// Where the unfinished record or key starts.
    start: Option<usize>,
    /// The depth of the elements, inside their array.
    list_depth: Option<usize>,
    /// An element of the present array has ended.
    has_elements: bool,
    has_met_list: bool,
    wrapper: Wrapper,
}

/// The object in which `--field` is looked for.
#[derive(Default)]
struct Wrapper {
    keys: Vec<String>,
    /// The last key is the one asked for.
    is_at_field: bool,
    is_in_value: bool,
}

impl Splitter {
    pub fn new(records: Records) -> Self {
        Self {
            records,
            at: 0,
            depth: 0,
            is_quoted: false,
            start: None,
            list_depth: None,
            has_elements: false,
            has_met_list: false,
            wrapper: Wrapper::default(),
        }
    }

    /// Whether the text cannot end here.
    pub fn is_open(&self) -> bool {
        self.depth > 0
    }

    /// Where the bytes start that the next scan still needs.
    pub fn unfinished(&self) -> Option<usize> {
        self.start
    }

    /// That many bytes have been removed from the front.
    pub fn rebase(&mut self, removed: usize) {
        self.at -= removed;
        self.start = self.start.map(|start| start - removed);
    }

    /// Goes on to the end of `bytes`, and adds the records that end on the way.
    pub fn scan(&mut self, bytes: &[u8], spans: &mut Vec<Range<u32>>) -> Result<(), Flaw> {
        while let Some(&byte) = bytes.get(self.at) {
            if self.is_quoted {
                self.pass_quoted(bytes);
                continue;
            } else if !byte.is_ascii_whitespace() {
                let at = self.at;
                (self.step(byte, bytes, spans)).map_err(|cause| Flaw { at, cause })?;
            }
            self.at += 1;
        }
        Ok(())
    }

    fn pass_quoted(&mut self, bytes: &[u8]) {
        let Some(distance) = memchr2(b'"', b'\\', &bytes[self.at..]) else {
            self.at = bytes.len();
            return;
        };
        self.at += distance + 1;
        if bytes[self.at - 1] == b'\\' {
            self.at += 1;
            return;
        }
        self.is_quoted = false;
        if let Records::Field(field) = &self.records
            && self.depth == 1
            && let Some(start) = self.start.take()
        {
            let key: String = serde_json::from_slice(&bytes[start..self.at]).unwrap_or_default();
            self.wrapper.is_at_field = key == *field;
            let keys = &mut self.wrapper.keys;
            keys.extend((keys.len() < LISTED_KEYS).then_some(key));
        }
    }

    fn step(&mut self, byte: u8, bytes: &[u8], spans: &mut Vec<Range<u32>>) -> Result<(), String> {
        if self.list_depth == Some(self.depth) && matches!(byte, b',' | b']' | b'}') {
            self.end_element(byte, bytes, spans);
            return Ok(());
        }
        match (&self.records, self.depth, byte) {
            (Records::Elements, 0, b'[') if !self.has_met_list => self.begin_list(),
            (Records::Elements, 0, _) => return Err("more follows the file's array".to_owned()),
            (Records::Objects, 0, b'{') => self.start = Some(self.at),
            (Records::Field(_), 0, b'{') => {
                self.wrapper = Wrapper::default();
                self.has_met_list = false;
            }
            (Records::Field(_), 0, _) => return Err("--field needs a JSON object".to_owned()),
            (Records::Objects, 0, _) => return Err("expected another object".to_owned()),
            (Records::Objects, 1, b'}' | b']') => {
                spans.extend(
                    self.start
                        .take()
                        .map(|start| start as u32..self.at as u32 + 1),
                );
            }
            (Records::Field(field), 1, b'}' | b']') if !self.has_met_list => {
                let keys = list(&self.wrapper.keys);
                return Err(format!(
                    "there is no key \"{field}\" for --field, only {keys}"
                ));
            }
            (Records::Field(_), 1, b':' | b',' | b'}') => self.wrapper.is_in_value = byte == b':',
            (Records::Field(_), 1, b'"') if !self.wrapper.is_in_value => self.start = Some(self.at),
            (Records::Field(_), 1, b'[') if self.wrapper.is_at_field => self.begin_list(),
            (Records::Field(field), 1, _) if self.wrapper.is_at_field => {
                return Err(format!("\"{field}\" holds no list, which --field needs"));
            }
            _ => {}
        }
        match byte {
            b'"' => self.is_quoted = true,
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
        self.has_met_list = true;
    }

    /// A stray brace stays in its element, where the parser will name it.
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
