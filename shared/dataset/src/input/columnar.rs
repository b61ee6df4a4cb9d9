//! Reads the rows of Parquet and Arrow files, which both arrive as Arrow record batches.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;

use super::arrow_values::{Column, Row};
use super::{Location, Piece, ReadContext};
use crate::error::{Cannot, Result};
use crate::heap::Trimmer;
use crate::source::Source;

/// The size of the chosen columns, according to a file's metadata.
pub struct Footprint {
    /// The uncompressed size.
    pub bytes: u64,
    /// The memory that the decoder holds at once.
    pub memory: u64,
}

pub struct ColumnarReader {
    batches: Box<dyn Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send>,
    columns: Vec<Column>,
    batch: Option<RecordBatch>,
    trimmer: Trimmer,
    next_in_batch: usize,
    rows_done: u64,
    /// The total number of rows, according to the metadata.
    rows: u64,
}

/// Runs `read`, and turns a panic into an error. The Arrow and Parquet crates panic on some damaged
/// files.
pub fn catch_panics<T, E: Display>(
    path: &Path,
    read: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(result) => result.cannot("read", path),
        Err(_) => Err("it is damaged").cannot("read", path),
    }
}

impl ColumnarReader {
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

    /// Encodes rows into `piece` until it is full or a row is bad. Returns `false` at the end of
    /// the file.
    pub(super) fn fill(
        &mut self,
        piece: &mut Piece,
        source: &Source,
        context: &ReadContext,
    ) -> Result<bool> {
        let rows_before = self.rows_done;
        let done_before = self.fraction_done();
        piece.input.clear();
        while piece.input.bytes.len() < context.budget.piece_bytes && piece.bad_records.is_empty() {
            let Some(batch) = self
                .batch
                .as_ref()
                .filter(|b| self.next_in_batch < b.num_rows())
            else {
                // The old batch is freed before the next is decoded.
                let freed = self.batch.take().map(|old| old.get_array_memory_size());
                self.trimmer.note_freed(freed.unwrap_or(0));
                self.batch = catch_panics(&source.path, || self.batches.next().transpose())?;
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
            if let Err(error) = context.encode(&row, source, &mut piece.input) {
                piece
                    .bad_records
                    .push((Location::Row(self.rows_done), error.cause));
            }
        }
        let length = source.sizes.map_or(0, |sizes| sizes.on_disk) as f64;
        let bytes_at = |fraction: f64| (length * fraction) as u64;
        (context.control).advance(bytes_at(self.fraction_done()) - bytes_at(done_before))?;
        if self.rows_done == rows_before && rows_before != self.rows {
            let cause = format!(
                "it has {rows_before} rows of the {} that it lists",
                self.rows
            );
            return Err(cause).cannot("read", &source.path);
        }
        Ok(self.rows_done > rows_before)
    }
}
