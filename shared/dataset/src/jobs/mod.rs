//! The jobs. Each leaves its source as it was, and its target as it was or complete.

mod duplicates;
mod index;
mod inspect;
mod merge;
mod rewrite;
pub mod share;

use std::path::Path;
use std::time::Instant;

use zwerm_proto::data::{Report, Serializer, Task};

pub(crate) use self::duplicates::scan;
pub use self::inspect::{info, listed, print};
use crate::format::{Batch, Entry, Index, Records};
use crate::value::guess;
use crate::{Control, Result, failed, wrong};

/// What is read at once, where memory is no concern.
const PIECE: usize = 1 << 20;
/// The records that tell a file's serializer.
const WITNESSES: usize = 15;

/// With `is_dry` it makes every check that comes before the work, and changes nothing.
pub fn run(task: &Task, is_dry: bool, control: &Control) -> Result<Report> {
    let began = Instant::now();
    let report = match task {
        Task::Convert(job) => rewrite::run(job, true, is_dry, control),
        Task::Shuffle(job) => rewrite::run(job, false, is_dry, control),
        Task::Merge { target, source } => merge::run(target, source, is_dry, control),
        Task::Mask {
            folder,
            file,
            masked,
        } => index::mask(folder, file, *masked, is_dry, control),
        Task::Compact { folder } => index::compact(folder, is_dry, control),
        Task::Checksum { folder } => index::checksum(folder, is_dry, control),
        Task::Verify { folder } => inspect::verify(folder, control),
        Task::Scatter(_) => Err(wrong("a scatter runs only between agents")),
    }?;
    let seconds = began.elapsed().into();
    Ok(Report { seconds, ..report })
}

fn records(count: u64) -> String {
    zwerm_core::cluster::count(count as usize, "record")
}

fn is_same(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().ok();
    real(a).is_some_and(|a| Some(a) == real(b))
}

/// `None` for a file without records.
pub(crate) fn serializer_of(
    index: &Index,
    entry: &Entry,
    control: &Control,
) -> Result<Option<Serializer>> {
    let (mut scanner, mut batch) = (
        Records::open(index, entry, control)?.scanner,
        Batch::default(),
    );
    while entry.nlines > 0 && batch.spans.is_empty() && scanner.fill(&mut batch, PIECE / 16)? {}
    Ok(guess(batch.iter().take(WITNESSES)))
}

/// Of its first file that can be read and has records. Masked ones come last.
fn serializer(index: &Index, control: &Control) -> Option<Serializer> {
    let mut entries = index.unmasked().chain(&index.entries);
    entries.find_map(|entry| serializer_of(index, entry, control).ok()?)
}

/// No reader could read a dataset of two serializers.
fn check_joining(kind: Option<Serializer>, index: &Index, control: &Control) -> Result<()> {
    match kind.zip(serializer(index, control)) {
        Some((new, old)) if new != old => Err(failed(format!(
            "{} holds {old} records, which cannot be mixed with {new} records",
            index.folder.display()
        ))),
        _ => Ok(()),
    }
}
