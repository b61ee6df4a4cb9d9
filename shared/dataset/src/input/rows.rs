//! A Parquet file's rows, each as an object.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use num_bigint::BigInt;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use zwerm_core::cluster::list;

use super::text::Place;
use super::{Encoding, Reading};
use crate::format::Batch;
use crate::value::{Atom, Json, Nest, Pickle, Sink};
use crate::{Cannot, Control, Result, wrong};

/// The values of each column that are decoded at once.
const AHEAD: usize = 64;

pub struct Rows {
    path: PathBuf,
    rows: RowIter<'static>,
    /// The rows so far, those in all, and the file's bytes.
    done: u64,
    total: u64,
    bytes: u64,
}

/// The library panics on some damage, and on types that it does not read.
fn guarded<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let unread = || ParquetError::General("it is damaged, or has a type that is not read".into());
    let result = catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(unread()));
    result.cannot("read", path)
}

fn open(path: &Path, columns: &[String], control: &Control) -> Result<Box<dyn FileReader>> {
    let file = control.open(path)?;
    let reader = guarded(path, || SerializedFileReader::new(file))?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    match columns
        .iter()
        .find(|c| fields.iter().all(|f| f.name() != *c))
    {
        Some(column) => Err(
            wrong(format!("{} has no column \"{column}\"", path.display()))
                .hint(format!("it has {}", list(fields.iter().map(|f| f.name())))),
        ),
        None => Ok(Box::new(reader)),
    }
}

fn is_chosen(columns: &[String], name: &str) -> bool {
    columns.is_empty() || columns.iter().any(|column| column == name)
}

/// Of those columns, uncompressed.
pub fn size(path: &Path, columns: &[String], control: &Control) -> Result<u64> {
    let reader = open(path, columns, control)?;
    let chunks = reader
        .metadata()
        .row_groups()
        .iter()
        .flat_map(|g| g.columns());
    let chosen = chunks.filter(|chunk| is_chosen(columns, &chunk.column_path().parts()[0]));
    Ok(chosen.fold(0u64, |sum, c| {
        sum.saturating_add(c.uncompressed_size().max(0) as u64)
    }))
}

impl Rows {
    pub fn open(path: &Path, reading: &Reading) -> Result<Self> {
        let reader = open(path, reading.columns, reading.control)?;
        let about = reader.metadata().file_metadata();
        let (schema, total) = (about.schema(), about.num_rows().max(0) as u64);
        let mut fields = schema.get_fields().to_vec();
        fields.retain(|field| is_chosen(reading.columns, field.name()));
        let chosen = Type::group_type_builder(schema.name())
            .with_fields(fields)
            .build();
        let rows = guarded(path, || {
            RowIter::from_file_into(reader).project(Some(chosen?))
        })?;
        Ok(Self {
            path: path.to_owned(),
            rows: rows.with_batch_size(AHEAD),
            done: 0,
            total,
            bytes: path.metadata().cannot("read", path)?.len(),
        })
    }

    pub fn fraction_done(&self) -> f64 {
        self.done as f64 / self.total.max(1) as f64
    }

    /// The `line` of a bad place is its row. It is false at the end.
    pub fn fill(
        &mut self,
        batch: &mut Batch,
        bad: &mut Vec<(Place, String)>,
        reading: &Reading,
    ) -> Result<bool> {
        let before = self.done;
        batch.clear();
        while batch.bytes.len() < reading.budget.piece
            && bad.is_empty()
            && let Some(row) = guarded(&self.path, || self.rows.next().transpose())?
        {
            let (start, out) = (batch.bytes.len(), &mut batch.bytes);
            match reading.encoding {
                Encoding::Pickle => Pickle::write(out, |pickle| tell_row(&row, pickle)),
                _ => tell_row(&row, &mut Json::new(out)),
            }
            if out.len() - start > reading.limit {
                let (line, column) = (self.done, 0);
                bad.push((
                    Place { line, column },
                    reading.too_long("a record", reading.limit),
                ));
                out.truncate(start);
            } else {
                batch.close(start);
            }
            self.done += 1;
        }
        let share = |rows: u64| (self.bytes as f64 * rows as f64 / self.total.max(1) as f64) as u64;
        reading.control.advance(share(self.done) - share(before))?;
        if self.done == before && self.done != self.total {
            let cause = format!(
                "it has {} rows of the {} that it lists",
                self.done, self.total
            );
            return Err(cause).cannot("read", &self.path);
        }
        Ok(self.done > before)
    }
}

fn tell_row(row: &Row, sink: &mut impl Sink) {
    sink.open(Nest::Object);
    for (name, field) in row.get_column_iter() {
        sink.atom(Atom::Text(name.as_bytes()));
        tell(field, sink);
    }
    sink.close(Nest::Object);
}

fn tell(field: &Field, sink: &mut impl Sink) {
    match field {
        Field::Null => sink.atom(Atom::Null),
        Field::Bool(value) => sink.atom(Atom::Bool(*value)),
        Field::Byte(value) => sink.atom(Atom::Int((*value).into())),
        Field::Short(value) => sink.atom(Atom::Int((*value).into())),
        Field::Int(value) => sink.atom(Atom::Int((*value).into())),
        Field::Long(value) => sink.atom(Atom::Int(*value)),
        Field::UByte(value) => sink.atom(Atom::Int((*value).into())),
        Field::UShort(value) => sink.atom(Atom::Int((*value).into())),
        Field::UInt(value) => sink.atom(Atom::Int((*value).into())),
        Field::ULong(value) => sink.atom(Atom::Big(&BigInt::from(*value))),
        Field::Float16(value) => sink.atom(Atom::Float((*value).into())),
        Field::Float(value) => sink.atom(Atom::Float((*value).into())),
        Field::Double(value) => sink.atom(Atom::Float(*value)),
        Field::Str(text) => sink.atom(Atom::Text(text.as_bytes())),
        Field::Bytes(bytes) => sink.atom(Atom::Bytes(bytes.data())),
        Field::Group(row) => tell_row(row, sink),
        Field::ListInternal(items) => {
            sink.open(Nest::Array);
            items.elements().iter().for_each(|item| tell(item, sink));
            sink.close(Nest::Array);
        }
        Field::MapInternal(map) => {
            sink.open(Nest::Object);
            for (key, value) in map.entries() {
                match key {
                    Field::Str(_) => tell(key, sink),
                    _ => sink.atom(Atom::Text(key.to_string().as_bytes())),
                }
                tell(value, sink);
            }
            sink.close(Nest::Object);
        }
        // Decimals, dates and times.
        other => sink.atom(Atom::Text(other.to_string().as_bytes())),
    }
}
