//! Encodes one record, from any source format, as a pickle or JSON payload.

use super::{Encoding, ReadContext};
use crate::format::Batch;
use crate::source::{Partition, Source};
use crate::value::{
    Container, JsonWriter, PickleWriter, RecordError, Scalar, Sink, parse_json_keys,
};

pub type RecordResult = Result<(), Box<RecordError>>;

/// A record that can send its value to a [`Sink`].
pub trait Record {
    fn emit(&self, sink: &mut impl Sink) -> RecordResult;
}

/// JSON text, and the keys to keep. If no keys are given, all are kept.
pub struct JsonRecord<'a>(pub &'a str, pub &'a [String]);

/// An object whose values are all strings, as pairs of key and value.
pub struct TextRecord<'a>(pub &'a [(&'a str, &'a str)]);

/// A sink that adds a file's partition columns to each record that lacks them.
struct Partitioned<'a, S> {
    sink: &'a mut S,
    missing: Vec<&'a Partition>,
    depth: usize,
    is_at_key: bool,
    is_object: bool,
}

pub fn record_error(at: usize, cause: impl Into<String>) -> Box<RecordError> {
    let cause = cause.into();
    Box::new(RecordError { at, cause })
}

pub const NOT_UTF8: &str = "this is not UTF-8: save the file as UTF-8";

pub fn utf8(bytes: &[u8]) -> Result<&str, Box<RecordError>> {
    simdutf8::compat::from_utf8(bytes).map_err(|error| record_error(error.valid_up_to(), NOT_UTF8))
}

impl Record for JsonRecord<'_> {
    fn emit(&self, sink: &mut impl Sink) -> RecordResult {
        parse_json_keys(self.0, self.1, sink)
    }
}

impl Record for TextRecord<'_> {
    fn emit(&self, sink: &mut impl Sink) -> RecordResult {
        sink.open(Container::Object);
        for (name, text) in self.0 {
            sink.scalar(Scalar::Text(name.as_bytes()));
            sink.scalar(Scalar::Text(text.as_bytes()));
        }
        sink.close(Container::Object);
        Ok(())
    }
}

impl<S: Sink> Sink for Partitioned<'_, S> {
    fn scalar(&mut self, scalar: Scalar) {
        if self.depth == 1 {
            if let (true, Scalar::Text(key)) = (self.is_at_key, &scalar) {
                self.missing.retain(|column| column.name.as_bytes() != *key);
            }
            self.is_at_key = !self.is_at_key;
        }
        self.sink.scalar(scalar);
    }

    fn open(&mut self, container: Container) {
        self.is_object |= self.depth == 0 && container == Container::Object;
        self.is_at_key = true;
        self.depth += 1;
        self.sink.open(container);
    }

    fn close(&mut self, container: Container) {
        self.depth -= 1;
        if self.depth == 0 {
            for Partition { name, value } in &self.missing {
                self.sink.scalar(Scalar::Text(name.as_bytes()));
                (self.sink).scalar(
                    value
                        .as_ref()
                        .map_or(Scalar::Null, |v| Scalar::Text(v.as_bytes())),
                );
            }
        }
        self.sink.close(container);
    }
}

fn emit_with_partitions(
    record: &impl Record,
    partitions: &[Partition],
    sink: &mut impl Sink,
) -> RecordResult {
    let Some(first) = partitions.first() else {
        return record.emit(sink);
    };
    let mut partitioned = Partitioned {
        sink,
        missing: partitions.iter().collect(),
        depth: 0,
        is_at_key: true,
        is_object: false,
    };
    record.emit(&mut partitioned)?;
    if !partitioned.is_object {
        let name = &first.name;
        let cause = format!("it is no object, so it cannot take the column \"{name}\"");
        return Err(record_error(0, cause));
    }
    Ok(())
}

impl ReadContext<'_> {
    /// Adds the record's payload to the batch, or leaves the batch as it was.
    pub(super) fn encode(
        &self,
        record: &impl Record,
        source: &Source,
        batch: &mut Batch,
    ) -> RecordResult {
        self.add_payload(batch, |out| match self.encoding {
            Encoding::Pickle => PickleWriter::write(out, |sink| {
                emit_with_partitions(record, &source.partitions, sink)
            }),
            _ => emit_with_partitions(record, &source.partitions, &mut JsonWriter::new(out)),
        })
    }

    /// Appends what `write` produces as one payload, or leaves the batch as it was if that fails or
    /// is too long.
    pub(super) fn add_payload(
        &self,
        batch: &mut Batch,
        write: impl FnOnce(&mut Vec<u8>) -> RecordResult,
    ) -> RecordResult {
        let start = batch.bytes.len();
        let mut result = write(&mut batch.bytes);
        if result.is_ok() && batch.bytes.len() - start > self.max_payload_bytes {
            result = Err(record_error(
                0,
                self.too_long("a record", self.max_payload_bytes),
            ));
        }
        match result {
            Ok(()) => batch.close(start),
            Err(_) => batch.bytes.truncate(start),
        }
        result
    }
}
