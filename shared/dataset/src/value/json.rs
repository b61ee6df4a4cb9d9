//! Writing a value on one line, as Python's `json.dumps` does with `ensure_ascii=False`.

use std::collections::HashMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Atom, Nest, Sink};

pub struct Json<'a> {
    out: &'a mut Vec<u8>,
    /// For each open array or object: its kind, its values so far, and its first of `starts`.
    open: Vec<(Nest, usize, usize)>,
    /// Where each key and value of the open objects starts.
    starts: Vec<usize>,
    /// DEL and the C1 controls, on which a terminal might act, get escapes too.
    pub is_for_terminal: bool,
}

impl<'a> Json<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        Self {
            out,
            open: Vec::new(),
            starts: Vec::new(),
            is_for_terminal: false,
        }
    }

    /// Writes what stands before a value, and says whether that is a key.
    fn separate(&mut self) -> bool {
        let Some((nest, count, _)) = self.open.last_mut() else {
            return false;
        };
        let is_key = *nest == Nest::Object && *count % 2 == 0;
        if *count > 0 {
            let is_item = is_key || *nest == Nest::Array;
            self.out.extend(if is_item { b", " } else { b": " });
        }
        *count += 1;
        self.starts
            .extend((*nest == Nest::Object).then_some(self.out.len()));
        is_key
    }

    fn text(&mut self, mut text: &[u8]) {
        let strict = self.is_for_terminal;
        let is_special = |byte: &u8| {
            matches!(byte, ..0x20 | b'"' | b'\\' | 0xed) || strict && matches!(byte, 0x7f | 0xc2)
        };
        self.out.push(b'"');
        while let Some(at) = text.iter().position(is_special) {
            self.out.extend_from_slice(&text[..at]);
            let low = |byte: u8| u32::from(byte & 0x3f);
            let (length, written) = match text[at..] {
                [0xed, a @ 0xa0..=0xff, b, ..] => {
                    let code = 0xd000 | (low(a) << 6) | low(b);
                    (3, write!(self.out, "\\u{code:04x}"))
                }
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

    /// A repeated key keeps its first place and its last value.
    fn drop_repeats(&mut self, first: usize) {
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

fn float(value: f64) -> String {
    let shortest = format!("{value:?}");
    match shortest.split_once('e') {
        _ if value.is_infinite() => shortest.replace("inf", "Infinity"),
        Some((digits, power)) => format!("{digits}e{:+03}", power.parse().unwrap_or(0)),
        None => shortest,
    }
}

impl Sink for Json<'_> {
    fn atom(&mut self, atom: Atom) {
        let is_key = self.separate();
        let word = match atom {
            Atom::Text(text) => return self.text(text),
            Atom::Null => "null".to_owned(),
            Atom::Bool(value) => value.to_string(),
            Atom::Int(value) => value.to_string(),
            Atom::Big(value) => value.to_string(),
            Atom::Float(value) => float(value),
            Atom::Bytes(bytes) => format!("{{\"$base64\": \"{}\"}}", BASE64_STANDARD.encode(bytes)),
        };
        match is_key {
            true => self.text(word.as_bytes()),
            false => self.out.extend_from_slice(word.as_bytes()),
        }
    }

    fn open(&mut self, nest: Nest) {
        self.separate();
        self.out.push(if nest == Nest::Array { b'[' } else { b'{' });
        self.open.push((nest, 0, self.starts.len()));
    }

    fn close(&mut self, nest: Nest) {
        if let Some((Nest::Object, 3.., first)) = self.open.last() {
            self.drop_repeats(*first);
        }
        (self.starts).truncate(self.open.pop().map_or(0, |(_, _, first)| first));
        self.out.push(if nest == Nest::Array { b']' } else { b'}' });
    }
}
