//! Whether a dataset holds a file's records already, so that a repeated job adds nothing.

use std::sync::Arc;

use super::PIECE;
use crate::format::{Batch, Checksums, Entry, Index, Records};
use crate::{Control, Result};

/// Reads and checks a whole file. `each` sees the batches, with their offsets in the file.
pub fn scan(
    index: &Index,
    entry: &Entry,
    control: &Control,
    mut each: impl FnMut(&Batch, u64) -> Result<()>,
) -> Result<Arc<Checksums>> {
    control.gauge.turn_to(&index.path(entry));
    let (mut records, mut batch) = (Records::open(index, entry, control)?, Batch::default());
    let (mut checksums, mut offset) = (Checksums::default(), 0);
    while records.fill(&mut batch, PIECE, control)? {
        for (number, payload) in batch.iter().enumerate() {
            let block = records.scanner.offset_of(&batch, number) / entry.block_size;
            checksums.add(block as usize, payload);
        }
        each(&batch, offset)?;
        offset = records.scanner.left.start;
    }
    (checksums.blocks).resize(entry.blocks() as usize, Default::default());
    Ok(Arc::new(checksums))
}

/// The first of the `candidates` in `index` that has the same records as `new` in any order, and
/// is undamaged. `digest` is asked for that of `new` only if some candidate's figures match.
pub fn find<'a>(
    index: &Index,
    candidates: impl Iterator<Item = &'a Entry>,
    new: &Entry,
    digest: impl FnOnce() -> Result<u64>,
    control: &Control,
) -> Result<Option<&'a Entry>> {
    let is_alike = |old: &&Entry| (old.nbytes, old.nlines) == (new.nbytes, new.nlines);
    let mut alike = candidates.filter(is_alike).peekable();
    if alike.peek().is_none() {
        return Ok(None);
    }
    let digest = digest()?;
    let is_same = |old: &&Entry| {
        (old.checksums.as_ref()).is_none_or(|stored| stored.digest == digest)
            && scan(index, old, control, |_, _| Ok(())).is_ok_and(|found| found.digest == digest)
    };
    let found = alike.find(is_same);
    control.check().map(|()| found)
}
