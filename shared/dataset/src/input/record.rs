//! From one record of any source to its payload.

use super::{Encoding, Reading};
use crate::format::Batch;
use crate::sources::{Partition, Source};
use crate::value::{Atom, Flaw, Json, Nest, Pickle, Sink, parse};

pub type Told = Result<(), Box<Flaw>>;

pub trait Record {
    fn tell(&self, sink: &mut impl Sink) -> Told;
}

/// JSON text, of which only those keys are kept if there are any.
pub struct JsonRecord<'a>(pub &'a str, pub &'a [String]);

/// An object of names and texts.
pub struct TextRecord<'a>(pub &'a [(&'a str, &'a str)]);

/// Adds a file's partition columns to each object that lacks them.
struct Partitioned<'a, S> {
    sink: &'a mut S,
    missing: Vec<&'a Partition>,
    depth: usize,
    is_at_key: bool,
    is_object: bool,
}

pub fn flaw(at: usize, cause: impl Into<String>) -> Box<Flaw> {
    let cause = cause.into();
    Box::new(Flaw { at, cause })
}

pub const NOT_UTF8: &str = "this is not UTF-8: save the file as UTF-8";

pub fn utf8(bytes: &[u8]) -> Result<&str, Box<Flaw>> {
    simdutf8::compat::from_utf8(bytes).map_err(|error| flaw(error.valid_up_to(), NOT_UTF8))
}

impl Record for JsonRecord<'_> {
    fn tell(&self, sink: &mut impl Sink) -> Told {
        parse(self.0, self.1, sink)
    }
}

impl Record for TextRecord<'_> {
    fn tell(&self, sink: &mut impl Sink) -> Told {
        sink.open(Nest::Object);
        for (name, text) in self.0 {
            sink.atom(Atom::Text(name.as_bytes()));
            sink.atom(Atom::Text(text.as_bytes()));
        }
        sink.close(Nest::Object);
        Ok(())
    }
}

impl<S: Sink> Sink for Partitioned<'_, S> {
    fn atom(&mut self, atom: Atom) {
        if self.depth == 1 {
            if let (true, Atom::Text(key)) = (self.is_at_key, &atom) {
                self.missing.retain(|column| column.name.as_bytes() != *key);
            }
            self.is_at_key = !self.is_at_key;
        }
        self.sink.atom(atom);
    }

    fn open(&mut self, nest: Nest) {
        self.is_object |= self.depth == 0 && nest == Nest::Object;
        self.is_at_key = true;
        self.depth += 1;
        self.sink.open(nest);
    }

    fn close(&mut self, nest: Nest) {
        self.depth -= 1;
        if self.depth == 0 {
            for Partition { name, value } in &self.missing {
                self.sink.atom(Atom::Text(name.as_bytes()));
                (self.sink).atom(
                    value
                        .as_ref()
                        .map_or(Atom::Null, |v| Atom::Text(v.as_bytes())),
                );
            }
        }
        self.sink.close(nest);
    }
}

fn tell(record: &impl Record, partitions: &[Partition], sink: &mut impl Sink) -> Told {
    let Some(first) = partitions.first() else {
        return record.tell(sink);
    };
    let mut partitioned = Partitioned {
        sink,
        missing: partitions.iter().collect(),
        depth: 0,
        is_at_key: true,
        is_object: false,
    };
    record.tell(&mut partitioned)?;
    let cause = || {
        format!(
            "it is no object, so it cannot take the column \"{}\"",
            first.name
        )
    };
    (partitioned.is_object.then_some(())).ok_or_else(|| flaw(0, cause()))
}

impl Reading<'_> {
    /// Adds the record's payload to the batch, or leaves the batch as it was.
    pub(super) fn encode(&self, record: &impl Record, source: &Source, batch: &mut Batch) -> Told {
        self.add_payload(batch, |out| match self.encoding {
            Encoding::Pickle => Pickle::write(out, |sink| tell(record, &source.partitions, sink)),
            _ => tell(record, &source.partitions, &mut Json::new(out)),
        })
    }

    pub(super) fn add_payload(
        &self,
        batch: &mut Batch,
        write: impl FnOnce(&mut Vec<u8>) -> Told,
    ) -> Told {
        let start = batch.bytes.len();
        let mut result = write(&mut batch.bytes);
        if result.is_ok() && batch.bytes.len() - start > self.limit {
            result = Err(flaw(0, self.too_long("a record", self.limit)));
        }
        match result {
            Ok(()) => batch.close(start),
            Err(_) => batch.bytes.truncate(start),
        }
        result
    }
}
