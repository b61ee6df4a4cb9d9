//! JSON as Python's `json` reads it: with NaN and Infinity, integers of any size, and lone
//! surrogates. No library of Rust's takes all three.

use num_bigint::BigInt;

use super::{Atom, MAX_DEPTH, MAX_DIGITS, Nest, Nowhere, Sink};

pub const TRAILING_TEXT: &str = "more follows the value";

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
        Some(_) => parser.flaw(TRAILING_TEXT),
        None => Ok(()),
    }
}

const WINDOW: usize = 64;

/// A bit for each quote, backslash and control character in the next window, and from the end on.
#[inline(always)]
fn specials(bytes: &[u8]) -> u64 {
    let mut padded = [0; WINDOW];
    let window = bytes.first_chunk().unwrap_or_else(|| {
        padded[..bytes.len()].copy_from_slice(bytes);
        &padded
    });
    let flags: [u8; WINDOW] = std::array::from_fn(|at| {
        u8::from((window[at] < 0x20) | (window[at] == b'"') | (window[at] == b'\\'))
    });
    // The product gathers the lowest bits of a word's bytes in its highest byte.
    let gather =
        |word: &[u8; 8]| u64::from_le_bytes(*word).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags
        .as_chunks()
        .0
        .iter()
        .rev()
        .fold(0, |bits, word| (bits << 8) | gather(word))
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
        let (opening, bytes) = (self.at, self.text.as_bytes());
        self.at += 1;
        self.unescaped.clear();
        let (mut window, mut bits) = (self.at, specials(self.rest()));
        loop {
            while bits == 0 {
                window += WINDOW;
                bits = specials(&bytes[window..]);
            }
            let (start, end) = (self.at, window + bits.trailing_zeros() as usize);
            self.at = end;
            match bytes.get(end) {
                Some(b'"') => {
                    self.at += 1;
                    if self.unescaped.is_empty() {
                        return Ok(&bytes[start..end]);
                    }
                    self.unescaped.extend_from_slice(&bytes[start..end]);
                    return Ok(&self.unescaped);
                }
                Some(b'\\') => {
                    let code = self.escape()?;
                    if keeps {
                        self.keep(&bytes[start..], end - start, code);
                    }
                    (window, bits) = match self.at - window {
                        passed @ ..WINDOW => (window, bits >> passed << passed),
                        _ => (self.at, specials(self.rest())),
                    };
                }
                Some(_) => return self.flaw("a string has a control character without an escape"),
                None => {
                    self.at = opening;
                    return self.flaw("a string is not closed");
                }
            }
        }
    }

    /// Adds a run of `from`, and the escape that follows it.
    #[inline(always)]
    fn keep(&mut self, from: &[u8], run: usize, code: u32) {
        let out = &mut self.unescaped;
        if out.is_empty() {
            out.reserve(run + from.len().min(1 << 16));
        }
        // To copy a fixed length and cut it back is quicker than to copy a short one.
        match from
            .first_chunk::<{ 2 * WINDOW }>()
            .filter(|more| run <= more.len())
        {
            Some(more) => {
                out.extend_from_slice(more);
                out.truncate(out.len() - more.len() + run);
            }
            None => out.extend_from_slice(&from[..run]),
        }
        match code {
            ..0x80 => out.push(code as u8),
            _ => push_code(code, out),
        }
    }

    #[inline(always)]
    fn escape(&mut self) -> Parsed<u32> {
        let unit = |bytes: &[u8]| {
            let digits = bytes.strip_prefix(b"\\u")?.first_chunk::<4>()?;
            let add = |sum, digit: &u8| Some(16 * sum + char::from(*digit).to_digit(16)?);
            digits.iter().try_fold(0, add)
        };
        const SIMPLE: [u8; 256] = {
            let (mut table, letters, mut at) = ([0; 256], b"\"\\/btnfr", 0);
            while at < letters.len() {
                table[letters[at] as usize] = b"\"\\/\x08\t\n\x0c\r"[at];
                at += 1;
            }
            table
        };
        let (code, length) = match self
            .rest()
            .get(1)
            .map(|letter| SIMPLE[usize::from(*letter)])
        {
            Some(code @ 1..) => (code.into(), 2),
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
