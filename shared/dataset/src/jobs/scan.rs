//! Reads and checks a whole data file, record by record or batch by batch.

use std::sync::Arc;

use zwerm_proto::data::Serializer;

use super::{READ_BYTES, serializer_of};
use crate::Control;
use crate::error::{Result, failed};
use crate::format::{Batch, Checksums, FileEntry, FileReader, Index};
use crate::value::DecodeError;

/// Calls `visit` with each record's serializer and payload, until it returns `false`. Returns
/// whether the whole file was visited. The serializer is `kind`, or else is guessed. With
/// `verifies_first`, a second reader runs up to a block ahead, so that `visit` sees no record of a
/// block that fails its checksum.
pub fn each_record(
    index: &Index,
    entry: &FileEntry,
    kind: Option<Serializer>,
    verifies_first: bool,
    control: &Control,
    mut visit: impl FnMut(Serializer, &[u8]) -> std::result::Result<bool, DecodeError>,
) -> Result<bool> {
    let kind = kind
        .or(serializer_of(index, entry, control)?)
        .unwrap_or(Serializer::Raw);
    let mut source = FileReader::open(index, entry, control)?;
    let mut batch = Batch::default();
    let mut ahead = FileReader::open(index, entry, control)?;
    while source.fill(&mut batch, READ_BYTES, control)? {
        if verifies_first {
            ahead.check_until(source.scanner.remaining.start, READ_BYTES)?;
        }
        for (number, payload) in batch.iter().enumerate() {
            let scanner = &source.scanner;
            let offset = source.scanner.offset_of(&batch, number);
            match visit(kind, payload) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(DecodeError::Damaged(cause)) => {
                    return Err(scanner.damaged(offset, &format!("a {kind} record: {cause}")));
                }
                Err(DecodeError::Unsupported(cause)) => {
                    let text = format!("{}, offset {offset}: {cause}", scanner.path.display());
                    return Err(failed(text).hint("--serializer raw shows the bytes"));
                }
            }
        }
    }
    Ok(true)
}

/// Reads a whole file, and returns the checksums of what it holds. `visit_batch` gets each batch
/// and its file offset.
pub fn scan(
    index: &Index,
    entry: &FileEntry,
    control: &Control,
    mut visit_batch: impl FnMut(&Batch, u64) -> Result<()>,
) -> Result<Arc<Checksums>> {
    control.gauge.set_path(&index.path(entry));
    let mut records = FileReader::open(index, entry, control)?;
    let mut batch = Batch::default();
    let mut checksums = Checksums::default();
    let mut offset = 0;
    while records.fill(&mut batch, READ_BYTES, control)? {
        for (number, payload) in batch.iter().enumerate() {
            let block = records.scanner.offset_of(&batch, number) / entry.block_size;
            checksums.add_record(block as usize, payload);
        }
        visit_batch(&batch, offset)?;
        offset = records.scanner.remaining.start;
    }
    (checksums.blocks).resize(entry.blocks() as usize, Default::default());
    Ok(Arc::new(checksums))
}
