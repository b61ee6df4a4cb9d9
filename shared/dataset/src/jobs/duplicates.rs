//! Finds out whether a dataset already holds a file's records, so that repeating a job adds
//! nothing.

use super::scan::scan;
use crate::Control;
use crate::error::Result;
use crate::format::{FileEntry, Index};

/// Returns the first undamaged candidate that has the same records as `new`, in any order. `digest`
/// computes the digest of `new`, and is called only if some candidate has the same sizes.
pub fn find<'a>(
    index: &Index,
    candidates: impl Iterator<Item = &'a FileEntry>,
    new: &FileEntry,
    digest: impl FnOnce() -> Result<u64>,
    control: &Control,
) -> Result<Option<&'a FileEntry>> {
    let has_same_sizes = |old: &&FileEntry| (old.nbytes, old.nlines) == (new.nbytes, new.nlines);
    let mut same_sized = candidates.filter(has_same_sizes).peekable();
    if same_sized.peek().is_none() {
        return Ok(None);
    }
    let digest = digest()?;
    let has_same_records = |old: &&FileEntry| {
        (old.checksums.as_ref()).is_none_or(|stored| stored.digest == digest)
            && scan(index, old, control, |_, _| Ok(())).is_ok_and(|found| found.digest == digest)
    };
    let found = same_sized.find(has_same_records);
    control.check_cancelled()?;
    Ok(found)
}
