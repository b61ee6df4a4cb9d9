//! The rows of Parquet and Arrow files, which both come as Arrow's record batches.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;

use super::arrow_values::{Column, Row};
use super::{Location, Piece, Reading};
use crate::heap::Trimmer;
use crate::sources::Source;
use crate::{Cannot, Result};

/// What a file's metadata says of the chosen columns.
pub struct Footprint {
    /// Their uncompressed size.
    pub bytes: u64,
    /// What the decoder holds at once.
    pub memory: u64,
}

pub struct Columnar {
    batches: Box<dyn Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send>,
    columns: Vec<Column>,
    batch: Option<RecordBatch>,
    trimmer: Trimmer,
    next_in_batch: usize,
    rows_done: u64,
    /// As the file's metadata lists them.
    rows: u64,
}

/// The libraries panic on some damage.
pub fn guarded<T, E: Display>(
    path: &Path,
    read: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(result) => result.cannot("read", path),
        Err(_) => Err("it is damaged").cannot("read", path),
    }
}

impl Columnar {
    pub fn new(
        batches: impl Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send + 'static,
        columns: Vec<Column>,
        rows: u64,
    ) -> Self {
        Self {
            batches: Box::new(batches),
            columns,
            batch: None,
            trimmer: Trimmer::default(),
            next_in_batch: 0,
            rows_done: 0,
            rows,
        }
    }

    pub fn fraction_done(&self) -> f64 {
        self.rows_done as f64 / self.rows.max(1) as f64
    }

    /// It is false at the end.
    pub(super) fn fill(
        &mut self,
        piece: &mut Piece,
        source: &Source,
        reading: &Reading,
    ) -> Result<bool> {
        let (before, done_before) = (self.rows_done, self.fraction_done());
        piece.read.clear();
        while piece.read.bytes.len() < reading.budget.piece && piece.bad.is_empty() {
            let Some(batch) = self
                .batch
                .as_ref()
                .filter(|b| self.next_in_batch < b.num_rows())
            else {
                // The old batch is freed before the next is decoded.
                let freed = self.batch.take().map(|old| old.get_array_memory_size());
                self.trimmer.note_freed(freed.unwrap_or(0));
                self.batch = guarded(&source.path, || self.batches.next().transpose())?;
                self.next_in_batch = 0;
                match self.batch {
                    Some(_) => continue,
                    None => break,
                }
            };
            let row = Row {
                columns: &self.columns,
                arrays: batch.columns(),
                index: self.next_in_batch,
            };
            self.next_in_batch += 1;
            self.rows_done += 1;
            if let Err(flaw) = reading.encode(&row, source, &mut piece.read) {
                piece.bad.push((Location::Row(self.rows_done), flaw.cause));
            }
        }
        let length = source.sizes.map_or(0, |sizes| sizes.0) as f64;
        let share = |fraction: f64| (length * fraction) as u64;
        (reading.control).advance(share(self.fraction_done()) - share(done_before))?;
        if self.rows_done == before && before != self.rows {
            let cause = format!("it has {before} rows of the {} that it lists", self.rows);
            return Err(cause).cannot("read", &source.path);
        }
        Ok(self.rows_done > before)
    }
}
