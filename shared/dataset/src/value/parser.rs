//! JSON as Python's `json` reads it: with NaN and Infinity, integers of any size, and lone
//! surrogates. No library of Rust's takes all three.

use num_bigint::BigInt;

use super::{Atom, MAX_DEPTH, MAX_DIGITS, Nest, Nowhere, Sink};

/// What is wrong, at which byte.
#[derive(Debug)]
pub struct Flaw {
    pub at: usize,
    pub cause: String,
}

type Parsed<T = ()> = Result<T, Box<Flaw>>;

struct Parser<'a> {
    text: &'a str,
    at: usize,
    /// A string that has escapes is put together here.
    unescaped: Vec<u8>,
}

/// With `keys`, the value must be an object that has them all, and its others are left out.
pub fn parse(text: &str, keys: &[String], sink: &mut impl Sink) -> Parsed {
    let (at, unescaped) = (0, Vec::new());
    let mut parser = Parser {
        text,
        at,
        unescaped,
    };
    match keys {
        [] => parser.value(sink, 0)?,
        _ => parser.chosen(keys, sink)?,
    }
    match parser.peek() {
        Some(_) => parser.flaw("more follows the value"),
        None => Ok(()),
    }
}

/// The length of the run that has no quote, backslash or control character.
fn plain_run(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let is_special = |byte: u8| (byte < 0x20) | (byte == b'"') | (byte == b'\\');
    // The lowest bit that this sets is in the first such byte.
    let find = |word: u64| {
        let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
        let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        (below(word, 0x20) | equal(b'"') | equal(b'\\')) & (ONES << 7)
    };
    let wide = bytes.as_chunks::<32>().0.iter();
    let clean = wide.take_while(|run| !run.iter().fold(false, |any, b| any | is_special(*b)));
    let mut at = 32 * clean.count();
    for word in bytes[at..].as_chunks().0 {
        match find(u64::from_le_bytes(*word)) {
            0 => at += 8,
            found => return at + found.trailing_zeros() as usize / 8,
        }
    }
    at + bytes[at..].iter().take_while(|b| !is_special(**b)).count()
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// Passes white space first.
    fn peek(&mut self) -> Option<u8> {
        while let [b' ' | b'\t' | b'\n' | b'\r', ..] = self.rest() {
            self.at += 1;
        }
        self.rest().first().copied()
    }

    fn take(&mut self, byte: u8) -> bool {
        let is_there = self.peek() == Some(byte);
        self.at += usize::from(is_there);
        is_there
    }

    #[cold]
    fn flaw<T>(&self, cause: impl Into<String>) -> Parsed<T> {
        let (at, cause) = (self.at, cause.into());
        Err(Box::new(Flaw { at, cause }))
    }

    #[cold]
    fn expected<T>(&self, what: &str) -> Parsed<T> {
        self.flaw(match self.text[self.at..].chars().next() {
            Some(found) => format!("expected {what}, and found {found:?}"),
            None => format!("it ends where {what} is expected"),
        })
    }

    fn value<S: Sink>(&mut self, sink: &mut S, depth: usize) -> Parsed {
        let nest = match self.peek() {
            Some(b'"') => {
                return self
                    .string(S::KEEPS)
                    .map(|text| sink.atom(Atom::Text(text)));
            }
            Some(b'[') => Nest::Array,
            Some(b'{') => Nest::Object,
            _ => return self.scalar(sink),
        };
        if depth == MAX_DEPTH {
            return self.flaw(format!("it is nested over {MAX_DEPTH} deep, the limit"));
        }
        sink.open(nest);
        self.items(nest, |parser| {
            if nest == Nest::Object {
                sink.atom(Atom::Text(parser.key(S::KEEPS)?));
                parser.colon()?;
            }
            parser.value(sink, depth + 1)
        })?;
        sink.close(nest);
        Ok(())
    }

    fn chosen(&mut self, keys: &[String], sink: &mut impl Sink) -> Parsed {
        if self.peek() != Some(b'{') {
            return self.expected("an object to take --columns from");
        }
        let mut missing: Vec<_> = keys.iter().collect();
        sink.open(Nest::Object);
        self.items(Nest::Object, |parser| {
            let key = parser.key(true)?;
            if keys.iter().all(|wanted| wanted.as_bytes() != key) {
                parser.colon()?;
                return parser.value(&mut Nowhere, 1);
            }
            missing.retain(|wanted| wanted.as_bytes() != key);
            sink.atom(Atom::Text(key));
            parser.colon()?;
            parser.value(sink, 1)
        })?;
        sink.close(Nest::Object);
        missing.first().map_or(Ok(()), |key| {
            self.at -= 1;
            self.flaw(format!("it has no key \"{key}\""))
        })
    }

    /// From the opening bracket to beyond the closing one.
    fn items(&mut self, nest: Nest, mut item: impl FnMut(&mut Self) -> Parsed) -> Parsed {
        let (closer, next) = match nest {
            Nest::Array => (b']', "a comma or ]"),
            Nest::Object => (b'}', "a comma or }"),
        };
        self.at += 1;
        if self.take(closer) {
            return Ok(());
        }
        loop {
            item(self)?;
            if self.take(closer) {
                return Ok(());
            } else if !self.take(b',') {
                return self.expected(next);
            }
        }
    }

    fn key(&mut self, keeps: bool) -> Parsed<&[u8]> {
        match self.peek() {
            Some(b'"') => self.string(keeps),
            _ => self.expected("a key in double quotes"),
        }
    }

    fn colon(&mut self) -> Parsed {
        match self.take(b':') {
            true => Ok(()),
            false => self.expected("a colon"),
        }
    }

    fn string(&mut self, keeps: bool) -> Parsed<&[u8]> {
        let opening = self.at;
        self.at += 1;
        self.unescaped.clear();
        loop {
            let (run, rest) = self.rest().split_at(plain_run(self.rest()));
            self.at += run.len();
            match rest.first() {
                Some(b'"') => {
                    self.at += 1;
                    if self.unescaped.is_empty() {
                        return Ok(run);
                    }
                    self.unescaped.extend_from_slice(run);
                    return Ok(&self.unescaped);
                }
                Some(b'\\') => {
                    let code = self.escape()?;
                    if keeps {
                        self.unescaped.reserve(run.len() + rest.len().min(1 << 16));
                        self.unescaped.extend_from_slice(run);
                        push_code(code, &mut self.unescaped);
                    }
                }
                Some(_) => return self.flaw("a string has a control character without an escape"),
                None => {
                    self.at = opening;
                    return self.flaw("a string is not closed");
                }
            }
        }
    }

    fn escape(&mut self) -> Parsed<u32> {
        let unit = |bytes: &[u8]| {
            let digits = bytes.strip_prefix(b"\\u")?.first_chunk::<4>()?;
            let add = |sum, digit: &u8| Some(16 * sum + char::from(*digit).to_digit(16)?);
            digits.iter().try_fold(0, add)
        };
        let (code, length) = match self.rest().get(1) {
            Some(&same @ (b'"' | b'\\' | b'/')) => (same.into(), 2),
            Some(b'b') => (8, 2),
            Some(b't') => (9, 2),
            Some(b'n') => (10, 2),
            Some(b'f') => (12, 2),
            Some(b'r') => (13, 2),
            _ => match unit(self.rest()) {
                Some(high @ 0xd800..0xdc00) => match unit(&self.rest()[6..]) {
                    Some(low @ 0xdc00..0xe000) => {
                        (0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00), 12)
                    }
                    _ => (high, 6),
                },
                Some(code) => (code, 6),
                None => return self.flaw("a backslash starts no valid escape"),
            },
        };
        self.at += length;
        Ok(code)
    }

    fn scalar<S: Sink>(&mut self, sink: &mut S) -> Parsed {
        let rest = self.rest();
        let (word, atom) = match rest {
            [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..] => return self.number(sink),
            [b't', ..] => ("true", Atom::Bool(true)),
            [b'f', ..] => ("false", Atom::Bool(false)),
            [b'N', ..] => ("NaN", Atom::Float(f64::NAN)),
            [b'I', ..] => ("Infinity", Atom::Float(f64::INFINITY)),
            [b'-', ..] => ("-Infinity", Atom::Float(f64::NEG_INFINITY)),
            _ => ("null", Atom::Null),
        };
        if !rest.starts_with(word.as_bytes()) {
            return self.expected("a value");
        }
        self.at += word.len();
        sink.atom(atom);
        Ok(())
    }

    fn number<S: Sink>(&mut self, sink: &mut S) -> Parsed {
        let rest = self.rest();
        let digits = |from: usize| {
            from + rest[from..]
                .iter()
                .take_while(|b| b.is_ascii_digit())
                .count()
        };
        let sign = usize::from(rest[0] == b'-');
        let whole = if rest[sign] == b'0' {
            sign + 1
        } else {
            digits(sign)
        };
        let fraction = match rest[whole..] {
            [b'.', b'0'..=b'9', ..] => digits(whole + 1),
            _ => whole,
        };
        let end = match rest[fraction..] {
            [b'e' | b'E', b'0'..=b'9', ..] => digits(fraction + 1),
            [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits(fraction + 2),
            _ => fraction,
        };
        if end == whole && whole - sign > MAX_DIGITS {
            return self.flaw(format!(
                "an integer has over {MAX_DIGITS} digits, the limit"
            ));
        }
        let text = &self.text[self.at..self.at + end];
        self.at += end;
        match () {
            () if !S::KEEPS => {}
            () if end > whole => sink.atom(Atom::Float(text.parse().unwrap_or(f64::NAN))),
            () => match text.parse() {
                Ok(small) => sink.atom(Atom::Int(small)),
                Err(_) => sink.atom(Atom::Big(&text.parse::<BigInt>().unwrap_or_default())),
            },
        }
        Ok(())
    }
}

/// A surrogate is encoded as any other code point is.
fn push_code(code: u32, out: &mut Vec<u8>) {
    let tail = |shift: u32| 0x80 | ((code >> shift) & 0x3f) as u8;
    match char::from_u32(code) {
        Some(c) if c.is_ascii() => out.push(c as u8),
        Some(c) => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        None => out.extend([0xed, tail(6), tail(0)]),
    }
}
