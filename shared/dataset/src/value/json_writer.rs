//! Writes a value as one line of JSON, formatted as by Python's `json.dumps` with
//! `ensure_ascii=False`. Bytes become `{"$base64": …}`, and lone surrogates are escaped.

use std::collections::HashMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Container, Scalar, Sink};

/// The length of both `", "` and `": "`.
const SEPARATOR_BYTES: usize = 2;

/// An array or object that has been opened and not yet closed.
struct OpenContainer {
    kind: Container,
    /// The items written so far. An object's keys and values each count as one.
    items: usize,
    /// The index of its first entry in `JsonWriter::starts`.
    first_start: usize,
}

pub struct JsonWriter<'a> {
    out: &'a mut Vec<u8>,
    open: Vec<OpenContainer>,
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
        let Some(OpenContainer { kind, items, .. }) = self.open.last_mut() else {
            return false;
        };
        let is_key = *kind == Container::Object && *items % 2 == 0;
        if *items > 0 {
            let follows_comma = is_key || *kind == Container::Array;
            self.out.extend(if follows_comma { b", " } else { b": " });
        }
        *items += 1;
        if *kind == Container::Object {
            self.starts.push(self.out.len());
        }
        is_key
    }

    fn write_string(&mut self, mut text: &[u8]) {
        let is_for_terminal = self.is_for_terminal;
        // In UTF-8, surrogates start with 0xed, and C1 controls with 0xc2.
        let is_special = |byte: &u8| {
            matches!(byte, ..0x20 | b'"' | b'\\' | 0xed)
                || is_for_terminal && matches!(byte, 0x7f | 0xc2)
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
            // Writing to a `Vec` cannot fail.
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
                .map_or(self.out.len(), |next| next - SEPARATOR_BYTES);
            &self.out[starts[index]..end]
        };
        let keys = (0..starts.len()).step_by(2);
        let mut last_value_of: HashMap<_, _> =
            keys.clone().map(|key| (part(key), key + 1)).collect();
        let has_repeats = 2 * last_value_of.len() < starts.len();
        if has_repeats {
            // A key is removed from the map when it is first written, so its repeats give `None`.
            let pair = |key| {
                let value = last_value_of.remove(part(key))?;
                Some([part(key), b": ", part(value)].concat())
            };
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
        self.open.push(OpenContainer {
            kind: container,
            items: 0,
            first_start: self.starts.len(),
        });
    }

    fn close(&mut self, container: Container) {
        if let Some(closed) = self.open.pop() {
            let has_several_keys = closed.kind == Container::Object && closed.items > 2;
            if has_several_keys {
                self.drop_repeated_keys(closed.first_start);
            }
            self.starts.truncate(closed.first_start);
        }
        self.out.push(if container == Container::Array {
            b']'
        } else {
            b'}'
        });
    }
}
