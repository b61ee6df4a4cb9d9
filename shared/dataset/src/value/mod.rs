//! Records as values. Readers of JSON, pickle and Parquet tell a [`Sink`] what they find.

mod json;
mod parser;
mod pickle;
mod unpickle;

use num_bigint::BigInt;
use zwerm_proto::data::Serializer;

pub use self::json::Json;
pub use self::parser::{Flaw, TRAILING_TEXT, parse};
pub use self::pickle::Pickle;
pub use self::unpickle::Undecodable;

/// Python's own readers stop not far beyond these.
pub const MAX_DEPTH: usize = 200;
const MAX_DIGITS: usize = 4_300;

#[derive(Clone, Copy, PartialEq)]
pub enum Nest {
    Array,
    /// Its values are keys and values in turn.
    Object,
}

pub enum Atom<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Big(&'a BigInt),
    Float(f64),
    /// UTF-8, in which lone surrogates may stand.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
}

pub trait Sink {
    /// If not, a reader need only check its input.
    const KEEPS: bool = true;

    fn atom(&mut self, atom: Atom);
    fn open(&mut self, nest: Nest);
    fn close(&mut self, nest: Nest);
}

pub struct Nowhere;

impl Sink for Nowhere {
    const KEEPS: bool = false;

    fn atom(&mut self, _: Atom) {}
    fn open(&mut self, _: Nest) {}
    fn close(&mut self, _: Nest) {}
}

fn parse_payload(payload: &[u8], sink: &mut impl Sink) -> Result<(), Undecodable> {
    let text = simdutf8::basic::from_utf8(payload);
    let text = text.map_err(|_| Undecodable::Damaged("it is not UTF-8".to_owned()))?;
    parse(text, &[], sink).map_err(|flaw| Undecodable::Damaged(flaw.cause))
}

/// Tells the sink a payload's value. Raw bytes are one value.
pub fn decode(kind: Serializer, payload: &[u8], sink: &mut impl Sink) -> Result<(), Undecodable> {
    match kind {
        Serializer::Pickle => unpickle::decode(payload, sink),
        Serializer::Json => parse_payload(payload, sink),
        Serializer::Raw => {
            sink.atom(Atom::Bytes(payload));
            Ok(())
        }
    }
}

/// The format does not say, so it is what most of these payloads look like.
pub fn guess<'a>(payloads: impl Iterator<Item = &'a [u8]> + Clone) -> Option<Serializer> {
    let count = payloads.clone().count();
    let are_most = |is: fn(&&[u8]) -> bool| 2 * payloads.clone().filter(is).count() > count;
    Some(match () {
        () if count == 0 => return None,
        () if are_most(|p| matches!(p, [0x80, 2..=5, .., b'.'])) => Serializer::Pickle,
        () if are_most(|p| parse_payload(p, &mut Nowhere).is_ok()) => Serializer::Json,
        () => Serializer::Raw,
    })
}
