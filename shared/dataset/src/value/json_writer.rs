//! Writes a value as one line of JSON, exactly as Python's `json.dumps` does with
//! `ensure_ascii=False`.

use std::collections::HashMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Container, Scalar, Sink};

pub struct JsonWriter<'a> {
    out: &'a mut Vec<u8>,
    /// For each open container: its kind, its number of items so far, and the index of its first
    /// entry in `starts`.
    open: Vec<(Container, usize, usize)>,
    /// Where each key and value of the open objects starts.
    starts: Vec<usize>,
    /// Whether to also escape DEL and the C1 controls, which a terminal might act on.
    pub is_for_terminal: bool,
}

impl<'a> JsonWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        Self {
            out,
            open: Vec::new(),
            starts: Vec::new(),
            is_for_terminal: false,
        }
    }

    /// Writes the comma or colon before the next item. Returns whether that item is a key.
    fn write_separator(&mut self) -> bool {
        let Some((container, count, _)) = self.open.last_mut() else {
            return false;
        };
        let is_key = *container == Container::Object && *count % 2 == 0;
        if *count > 0 {
            let is_item = is_key || *container == Container::Array;
            self.out.extend(if is_item { b", " } else { b": " });
        }
        *count += 1;
        if *container == Container::Object {
            self.starts.push(self.out.len());
        }
        is_key
    }

    fn write_string(&mut self, mut text: &[u8]) {
        let strict = self.is_for_terminal;
        let is_special = |byte: &u8| {
            matches!(byte, ..0x20 | b'"' | b'\\' | 0xed) || strict && matches!(byte, 0x7f | 0xc2)
        };
        self.out.push(b'"');
        while let Some(at) = text.iter().position(is_special) {
            self.out.extend_from_slice(&text[..at]);
            let low = |byte: u8| u32::from(byte & 0x3f);
            let (length, written) = match text[at..] {
                // A lone surrogate.
                [0xed, a @ 0xa0..=0xff, b, ..] => {
                    let code = 0xd000 | (low(a) << 6) | low(b);
                    (3, write!(self.out, "\\u{code:04x}"))
                }
                // A C1 control character.
                [0xc2, code @ ..0xa0, ..] => (2, write!(self.out, "\\u{code:04x}")),
                [byte @ 0x80..=0xff, ..] => (1, self.out.write_all(&[byte])),
                _ => match b"\"\\\x08\x0c\n\r\t".iter().position(|b| *b == text[at]) {
                    Some(index) => (1, self.out.write_all(&[b'\\', b"\"\\bfnrt"[index]])),
                    None => (1, write!(self.out, "\\u{:04x}", text[at])),
                },
            };
            written.ok();
            text = &text[at + length..];
        }
        self.out.extend_from_slice(text);
        self.out.push(b'"');
    }

    /// Rewrites the object being closed so that a repeated key keeps its first position and its
    /// last value, as in a Python dict.
    fn drop_repeated_keys(&mut self, first: usize) {
        let starts = &self.starts[first..];
        let part = |index: usize| {
            let end = starts
                .get(index + 1)
                .map_or(self.out.len(), |next| next - 2);
            &self.out[starts[index]..end]
        };
        let keys = (0..starts.len()).step_by(2);
        let mut last: HashMap<_, _> = keys.clone().map(|key| (part(key), key + 1)).collect();
        if 2 * last.len() < starts.len() {
            let pair = |key| Some([part(key), b": ", part(last.remove(part(key))?)].concat());
            let pairs = keys.filter_map(pair).collect::<Vec<_>>().join(&b", "[..]);
            self.out.splice(starts[0].., pairs);
        }
    }
}

/// Formats a float as Python's `json` does.
fn format_float(value: f64) -> String {
    let shortest = format!("{value:?}");
    match shortest.split_once('e') {
        _ if value.is_infinite() => shortest.replace("inf", "Infinity"),
        Some((digits, power)) => format!("{digits}e{:+03}", power.parse().unwrap_or(0)),
        None => shortest,
    }
}

impl Sink for JsonWriter<'_> {
    fn scalar(&mut self, scalar: Scalar) {
        let is_key = self.write_separator();
        let literal = match scalar {
            Scalar::Text(text) => return self.write_string(text),
            Scalar::Null => "null".to_owned(),
            Scalar::Bool(value) => value.to_string(),
            Scalar::Int(value) => value.to_string(),
            Scalar::BigInt(value) => value.to_string(),
            Scalar::Float(value) => format_float(value),
            Scalar::Bytes(bytes) => {
                format!("{{\"$base64\": \"{}\"}}", BASE64_STANDARD.encode(bytes))
            }
        };
        match is_key {
            true => self.write_string(literal.as_bytes()),
            false => self.out.extend_from_slice(literal.as_bytes()),
        }
    }

    fn open(&mut self, container: Container) {
        self.write_separator();
        self.out.push(if container == Container::Array {
            b'['
        } else {
            b'{'
        });
        self.open.push((container, 0, self.starts.len()));
    }

    fn close(&mut self, container: Container) {
        if let Some((Container::Object, 3.., first)) = self.open.last() {
            self.drop_repeated_keys(*first);
        }
        (self.starts).truncate(self.open.pop().map_or(0, |(_, _, first)| first));
        self.out.push(if container == Container::Array {
            b']'
        } else {
            b'}'
        });
    }
}
