//! Keeping a large file out of the page cache, where it would push out what training reads.

use std::fs::File;
use std::num::NonZero;
use std::ops::Range;

use rustix::fs::{Advice, fadvise};

/// The disk has most likely written what lies this far behind.
const LAG: u64 = 64 << 20;
const STRIDE: u64 = 4 << 20;

/// Starts the disk on the range's dirty pages, and frees its clean ones.
pub fn release(file: &File, range: Range<u64>) {
    if let Some(length) = NonZero::new(range.end.saturating_sub(range.start)) {
        fadvise(file, range.start, Some(length), Advice::DontNeed).ok();
    }
}

/// For a range that has just been written, of a file that grows at its end. What lies before
/// `kept` is left alone.
pub fn write_behind(file: &File, written: Range<u64>, kept: u64) {
    let [start, end] = [written.start, written.end].map(|at| at / STRIDE * STRIDE);
    if start < end {
        release(file, start.max(kept)..end);
        release(
            file,
            start.saturating_sub(4 * LAG).max(kept)..end.saturating_sub(LAG),
        );
    }
}
