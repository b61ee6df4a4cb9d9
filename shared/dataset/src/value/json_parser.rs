//! A JSON parser that accepts what Python's `json` does: NaN and Infinity, integers of any size,
//! and lone surrogates. No Rust library accepts all three.

use num_bigint::BigInt;

use super::{Container, MAX_DEPTH, MAX_DIGITS, NullSink, Scalar, Sink};

pub const TRAILING_TEXT: &str = "more follows the value";

/// Why a record is bad, and at which byte of its text.
#[derive(Debug)]
pub struct RecordError {
    pub at: usize,
    pub cause: String,
}

type Parsed<T = ()> = Result<T, Box<RecordError>>;

struct Parser<'a> {
    text: &'a str,
    at: usize,
    /// The buffer in which a string with escapes is assembled.
    unescaped: Vec<u8>,
}

/// Parses one JSON value into `sink`.
pub fn parse_json(text: &str, sink: &mut impl Sink) -> Parsed {
    parse_json_keys(text, &[], sink)
}

/// Parses one JSON value into `sink`. If `keys` is not empty, the value must be an object that has
/// them all, and its other keys are dropped.
pub fn parse_json_keys(text: &str, keys: &[String], sink: &mut impl Sink) -> Parsed {
    let mut parser = Parser {
        text,
        at: 0,
        unescaped: Vec::new(),
    };
    match keys {
        [] => parser.value(sink, 0)?,
        _ => parser.object_with_keys(keys, sink)?,
    }
    match parser.peek() {
        Some(_) => parser.error(TRAILING_TEXT),
        None => Ok(()),
    }
}

/// Strings are scanned this many bytes at a time.
const WINDOW: usize = 64;

/// Returns a bit for each of the next [`WINDOW`] bytes that is a quote, a backslash, a control
/// character, or beyond the end. It is written so that the compiler vectorizes it.
///
/// Unless `needs_value` is set, a backslash before an `n` gets no bit. That is by far the most
/// common escape in text, and is always valid.
#[inline(always)]
fn special_bytes_mask(bytes: &[u8], needs_value: bool) -> u64 {
    let mut padded = [0; WINDOW + 1];
    let window = bytes.first_chunk().unwrap_or_else(|| {
        padded[..bytes.len()].copy_from_slice(bytes);
        &padded
    });
    let flags: [u8; WINDOW] = std::array::from_fn(|at| {
        let is_escape = (window[at] == b'\\') & (needs_value | (window[at + 1] != b'n'));
        u8::from((window[at] < 0x20) | (window[at] == b'"') | is_escape)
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

    /// Skips white space, and returns the next byte.
    fn peek(&mut self) -> Option<u8> {
        while let [b' ' | b'\t' | b'\n' | b'\r', ..] = self.rest() {
            self.at += 1;
        }
        self.rest().first().copied()
    }

    /// Consumes the next byte if it is `byte`.
    fn eat(&mut self, byte: u8) -> bool {
        let exists = self.peek() == Some(byte);
        self.at += usize::from(exists);
        exists
    }

    #[cold]
    fn error<T>(&self, cause: impl Into<String>) -> Parsed<T> {
        let at = self.at;
        let cause = cause.into();
        Err(Box::new(RecordError { at, cause }))
    }

    #[cold]
    fn expected<T>(&self, what: &str) -> Parsed<T> {
        self.error(match self.text[self.at..].chars().next() {
            Some(found) => format!("expected {what}, and found {found:?}"),
            None => format!("it ends where {what} is expected"),
        })
    }

    fn value<S: Sink>(&mut self, sink: &mut S, depth: usize) -> Parsed {
        let container = match self.peek() {
            Some(b'"') => {
                let text = self.string(S::NEEDS_VALUES)?;
                sink.scalar(Scalar::Text(text));
                return Ok(());
            }
            Some(b'[') => Container::Array,
            Some(b'{') => Container::Object,
            _ => return self.literal(sink),
        };
        if depth == MAX_DEPTH {
            return self.error(format!("it is nested over {MAX_DEPTH} deep, the limit"));
        }
        sink.open(container);
        self.items(container, |parser| {
            if container == Container::Object {
                sink.scalar(Scalar::Text(parser.key(S::NEEDS_VALUES)?));
                parser.colon()?;
            }
            parser.value(sink, depth + 1)
        })?;
        sink.close(container);
        Ok(())
    }

    /// Parses an object, and sends only the given keys to `sink`.
    fn object_with_keys(&mut self, keys: &[String], sink: &mut impl Sink) -> Parsed {
        if self.peek() != Some(b'{') {
            return self.expected("an object to take --columns from");
        }
        let mut missing: Vec<_> = keys.iter().collect();
        sink.open(Container::Object);
        self.items(Container::Object, |parser| {
            let key = parser.key(true)?;
            if keys.iter().all(|wanted| wanted.as_bytes() != key) {
                parser.colon()?;
                return parser.value(&mut NullSink, 1);
            }
            missing.retain(|wanted| wanted.as_bytes() != key);
            sink.scalar(Scalar::Text(key));
            parser.colon()?;
            parser.value(sink, 1)
        })?;
        sink.close(Container::Object);
        if let Some(key) = missing.first() {
            self.at -= 1;
            return self.error(format!("it has no key \"{key}\""));
        }
        Ok(())
    }

    /// Parses a container's brackets and commas, and calls `item` for each element or pair.
    fn items(&mut self, container: Container, mut item: impl FnMut(&mut Self) -> Parsed) -> Parsed {
        let (closer, next) = match container {
            Container::Array => (b']', "a comma or ]"),
            Container::Object => (b'}', "a comma or }"),
        };
        self.at += 1;
        if self.eat(closer) {
            return Ok(());
        }
        loop {
            item(self)?;
            if self.eat(closer) {
                return Ok(());
            } else if !self.eat(b',') {
                return self.expected(next);
            }
        }
    }

    fn key(&mut self, needs_value: bool) -> Parsed<&[u8]> {
        match self.peek() {
            Some(b'"') => self.string(needs_value),
            _ => self.expected("a key in double quotes"),
        }
    }

    fn colon(&mut self) -> Parsed {
        match self.eat(b':') {
            true => Ok(()),
            false => self.expected("a colon"),
        }
    }

    /// Parses a string. Unless `needs_value` is set, it is only validated, and the result is
    /// meaningless.
    #[inline(always)]
    fn string(&mut self, needs_value: bool) -> Parsed<&[u8]> {
        let opening = self.at;
        let bytes = self.text.as_bytes();
        self.at += 1;
        self.unescaped.clear();
        let mut window = self.at;
        let mut bits = special_bytes_mask(self.rest(), needs_value);
        loop {
            while bits == 0 {
                window += WINDOW;
                bits = special_bytes_mask(&bytes[window..], needs_value);
            }
            let start = self.at;
            let end = window + bits.trailing_zeros() as usize;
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
                    if needs_value {
                        self.append_unescaped(&bytes[start..], end - start, code);
                    }
                    (window, bits) = match self.at - window {
                        passed @ ..WINDOW => (window, bits >> passed << passed),
                        _ => (self.at, special_bytes_mask(self.rest(), needs_value)),
                    };
                }
                Some(_) => return self.error("a string has a control character without an escape"),
                None => {
                    self.at = opening;
                    return self.error("a string is not closed");
                }
            }
        }
    }

    /// Appends the first `run` bytes of `from`, and then the code point of the escape that follows
    /// them.
    #[inline(always)]
    fn append_unescaped(&mut self, from: &[u8], run: usize, code: u32) {
        let out = &mut self.unescaped;
        if out.is_empty() {
            out.reserve(run + from.len().min(1 << 16));
        }
        // Copying a fixed length and truncating is quicker than copying a short, variable length.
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
            _ => push_code_point(code, out),
        }
    }

    /// Parses the escape at the current position, and returns its code point.
    #[inline(always)]
    fn escape(&mut self) -> Parsed<u32> {
        let utf16_unit = |bytes: &[u8]| {
            let digits = bytes.strip_prefix(b"\\u")?.first_chunk::<4>()?;
            let add = |sum, digit: &u8| Some(16 * sum + char::from(*digit).to_digit(16)?);
            digits.iter().try_fold(0, add)
        };
        const SIMPLE_ESCAPES: [u8; 256] = {
            let mut table = [0; 256];
            let letters = b"\"\\/btnfr";
            let mut at = 0;
            while at < letters.len() {
                table[letters[at] as usize] = b"\"\\/\x08\t\n\x0c\r"[at];
                at += 1;
            }
            table
        };
        let (code, length) = match self
            .rest()
            .get(1)
            .map(|letter| SIMPLE_ESCAPES[usize::from(*letter)])
        {
            Some(code @ 1..) => (code.into(), 2),
            _ => match utf16_unit(self.rest()) {
                // A high surrogate joins a low one that follows it.
                Some(high @ 0xd800..0xdc00) => match utf16_unit(&self.rest()[6..]) {
                    Some(low @ 0xdc00..0xe000) => {
                        (0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00), 12)
                    }
                    _ => (high, 6),
                },
                Some(code) => (code, 6),
                None => return self.error("a backslash starts no valid escape"),
            },
        };
        self.at += length;
        Ok(code)
    }

    fn literal<S: Sink>(&mut self, sink: &mut S) -> Parsed {
        let rest = self.rest();
        let (word, scalar) = match rest {
            [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..] => return self.number(sink),
            [b't', ..] => ("true", Scalar::Bool(true)),
            [b'f', ..] => ("false", Scalar::Bool(false)),
            [b'N', ..] => ("NaN", Scalar::Float(f64::NAN)),
            [b'I', ..] => ("Infinity", Scalar::Float(f64::INFINITY)),
            [b'-', ..] => ("-Infinity", Scalar::Float(f64::NEG_INFINITY)),
            _ => ("null", Scalar::Null),
        };
        if !rest.starts_with(word.as_bytes()) {
            return self.expected("a value");
        }
        self.at += word.len();
        sink.scalar(scalar);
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
        let integer_end = if rest[sign] == b'0' {
            sign + 1
        } else {
            digits(sign)
        };
        let fraction_end = match rest[integer_end..] {
            [b'.', b'0'..=b'9', ..] => digits(integer_end + 1),
            _ => integer_end,
        };
        let end = match rest[fraction_end..] {
            [b'e' | b'E', b'0'..=b'9', ..] => digits(fraction_end + 1),
            [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits(fraction_end + 2),
            _ => fraction_end,
        };
        if end == integer_end && integer_end - sign > MAX_DIGITS {
            return self.error(format!(
                "an integer has over {MAX_DIGITS} digits, the limit"
            ));
        }
        let text = &self.text[self.at..self.at + end];
        self.at += end;
        if !S::NEEDS_VALUES {
            return Ok(());
        }
        if end > integer_end {
            sink.scalar(Scalar::Float(text.parse().unwrap_or(f64::NAN)));
        } else {
            match text.parse() {
                Ok(small) => sink.scalar(Scalar::Int(small)),
                Err(_) => sink.scalar(Scalar::BigInt(&text.parse::<BigInt>().unwrap_or_default())),
            }
        }
        Ok(())
    }
}

/// Appends a code point as UTF-8. A lone surrogate is encoded like any other code point.
fn push_code_point(code: u32, out: &mut Vec<u8>) {
    let tail = |shift: u32| 0x80 | ((code >> shift) & 0x3f) as u8;
    match char::from_u32(code) {
        Some(c) if c.is_ascii() => out.push(c as u8),
        Some(c) => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        None => out.extend([0xed, tail(6), tail(0)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checking_a_string_agrees_with_reading_it_wherever_its_escapes_fall() {
        let alphabet = ["\\", "n", "\"", "x"];
        for (padding, choice) in (54..68).flat_map(|p| (0..4usize.pow(5)).map(move |c| (p, c))) {
            let letters: String = (0..5).map(|at| alphabet[choice >> (2 * at) & 3]).collect();
            let text = format!("\"{}{letters}\"", " ".repeat(padding));
            let [checked, read] = [false, true].map(|needs_value| {
                let mut parser = Parser {
                    text: &text,
                    at: 0,
                    unescaped: Vec::new(),
                };
                let error = parser.string(needs_value).err().map(|error| error.cause);
                (error, parser.at)
            });
            assert_eq!(checked, read, "{text}");
        }
    }
}
