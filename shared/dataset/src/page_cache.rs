//! Hints to the kernel about large files. They are kept out of the page cache, where they would
//! evict the data that training reads.

use std::fs::File;
use std::num::NonZero;
use std::ops::Range;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

/// Data that lies this far behind the end of a growing file has most likely reached the disk.
const WRITEBACK_LAG: u64 = 64 << 20;
/// The kernel is advised once for this many written bytes.
const STRIDE: u64 = 4 << 20;

/// Starts writing back the range's dirty pages, and evicts its clean ones.
pub fn release(file: &File, range: Range<u64>) {
    if let Some(length) = NonZero::new(range.end.saturating_sub(range.start)) {
        fadvise(file, range.start, Some(length), Advice::DontNeed).ok();
    }
}

/// Starts reading a range that is about to be needed.
pub fn prefetch(file: &File, range: Range<u64>) {
    if let Some(length) = NonZero::new(range.end.saturating_sub(range.start)) {
        fadvise(file, range.start, Some(length), Advice::WillNeed).ok();
    }
}

/// Call this after appending the range `written` to a file. Offsets below `keep_below` stay cached.
pub fn write_behind(file: &File, written: Range<u64>, keep_below: u64) {
    let [start, end] = [written.start, written.end].map(|at| at / STRIDE * STRIDE);
    if start < end {
        // The first call starts the writeback. The second evicts older pages, which are clean by now.
        release(file, start.max(keep_below)..end);
        release(
            file,
            start.saturating_sub(4 * WRITEBACK_LAG).max(keep_below)
                ..end.saturating_sub(WRITEBACK_LAG),
        );
    }
}

/// Allocates the disk space of a range that is about to be written. The kernel would else account
/// for each block as it is written. Any failure is left for the write to report.
pub fn allocate(file: &File, range: Range<u64>) {
    if !range.is_empty() {
        fallocate(
            file,
            FallocateFlags::KEEP_SIZE,
            range.start,
            range.end - range.start,
        )
        .ok();
    }
}

/// Call this before appending the range `next` to a file. It allocates up to a stride ahead.
pub fn allocate_ahead(file: &File, next: Range<u64>) {
    allocate(
        file,
        next.start.next_multiple_of(STRIDE)..next.end.next_multiple_of(STRIDE),
    );
}
