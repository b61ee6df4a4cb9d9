//! Parses and writes a record's value without building a tree. A parser sends events to a [`Sink`],
//! as in SAX, and the sink writes JSON or a pickle, or only validates.
//!
//! A record's *payload* is its value as it is stored. Start at [`decode`].

mod json_parser;
mod json_writer;
mod opcodes;
mod pickle;
mod unpickle;

use num_bigint::BigInt;
use zwerm_proto::data::Serializer;

pub use self::json_parser::{RecordError, TRAILING_TEXT, parse_json, parse_json_keys};
pub use self::json_writer::JsonWriter;
pub use self::pickle::PickleWriter;
pub use self::unpickle::DecodeError;

/// The limits on nesting, and on an integer's digits. Python's own readers fail not far beyond
/// them.
pub const MAX_DEPTH: usize = 200;
const MAX_DIGITS: usize = 4_300;

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Array,
    /// Its items alternate between keys and values.
    Object,
}

pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    BigInt(&'a BigInt),
    Float(f64),
    /// UTF-8, except that it may contain lone surrogates, as a Python string may.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
}

/// Receives a value as a sequence of events.
pub trait Sink {
    /// If false, a parser may skip building scalars, and only validate its input.
    const NEEDS_VALUES: bool = true;

    fn scalar(&mut self, scalar: Scalar);
    fn open(&mut self, container: Container);
    fn close(&mut self, container: Container);
}

/// Discards everything. Use it to validate input.
pub struct NullSink;

impl Sink for NullSink {
    const NEEDS_VALUES: bool = false;

    fn scalar(&mut self, _: Scalar) {}
    fn open(&mut self, _: Container) {}
    fn close(&mut self, _: Container) {}
}

fn decode_json(payload: &[u8], sink: &mut impl Sink) -> Result<(), DecodeError> {
    let text = simdutf8::basic::from_utf8(payload);
    let text = text.map_err(|_| DecodeError::Damaged("it is not UTF-8".to_owned()))?;
    parse_json(text, sink).map_err(|error| DecodeError::Damaged(error.cause))
}

/// Sends a payload's value to `sink`. A raw payload is a single bytes value.
pub fn decode(kind: Serializer, payload: &[u8], sink: &mut impl Sink) -> Result<(), DecodeError> {
    match kind {
        Serializer::Pickle => unpickle::decode(payload, sink),
        Serializer::Json => decode_json(payload, sink),
        Serializer::Raw => {
            sink.scalar(Scalar::Bytes(payload));
            Ok(())
        }
    }
}

/// Whether it starts as a pickle of protocol 2 to 5 does, and ends as every pickle does.
fn looks_like_pickle(payload: &[u8]) -> bool {
    matches!(payload, [opcodes::PROTO, 2..=5, .., opcodes::STOP])
}

/// Returns the serializer that most of the payloads look like, since a dataset does not store it.
pub fn guess_serializer<'a>(
    payloads: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<Serializer> {
    let count = payloads.clone().count();
    let majority =
        |predicate: fn(&&[u8]) -> bool| 2 * payloads.clone().filter(predicate).count() > count;
    if count == 0 {
        None
    } else if majority(|payload| looks_like_pickle(payload)) {
        Some(Serializer::Pickle)
    } else if majority(|payload| decode_json(payload, &mut NullSink).is_ok()) {
        Some(Serializer::Json)
    } else {
        Some(Serializer::Raw)
    }
}
