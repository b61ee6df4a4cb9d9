//! The `zwerm data` jobs. Each leaves its source as it was, and its target either as it was or
//! complete.

mod cat;
mod duplicates;
mod edit_index;
mod info;
mod merge;
mod rewrite;
mod scan;
pub mod scatter;
mod verify;

use std::path::Path;
use std::time::Instant;

use zwerm_proto::data::{Report, Serializer, Task};

pub use self::cat::print;
pub use self::info::{info, listed};
pub(crate) use self::scan::scan;
use crate::Control;
use crate::error::{Result, failed, usage_error};
use crate::format::{Batch, FileEntry, FileReader, Index};
use crate::value::guess_serializer;

/// How much the jobs that have no memory budget read at a time.
const READ_BYTES: usize = 1 << 20;
/// A file's serializer is guessed from this many records.
const SAMPLED_RECORDS: usize = 15;

/// Runs a job. A dry run makes every check that comes before the work, and changes nothing.
pub fn run(task: &Task, dry_run: bool, control: &Control) -> Result<Report> {
    let began = Instant::now();
    let report = match task {
        Task::Convert(job) => rewrite::run(job, true, dry_run, control),
        Task::Shuffle(job) => rewrite::run(job, false, dry_run, control),
        Task::Merge { target, source } => merge::run(target, source, dry_run, control),
        Task::Mask {
            folder,
            file,
            masked,
        } => edit_index::mask(folder, file, *masked, dry_run, control),
        Task::Compact { folder } => edit_index::compact(folder, dry_run, control),
        Task::Checksum { folder } => edit_index::checksum(folder, dry_run, control),
        Task::Verify { folder } => verify::verify(folder, control),
        Task::Scatter(_) => Err(usage_error("a scatter runs only between agents")),
    }?;
    let seconds = began.elapsed().into();
    Ok(Report { seconds, ..report })
}

/// Formats a count, as in "3 records".
fn records(count: u64) -> String {
    zwerm_core::cluster::count(count as usize, "record")
}

fn is_same_path(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().ok();
    real(a).is_some_and(|a| Some(a) == real(b))
}

/// Guesses a file's serializer from its first records. Returns `None` if it has no records.
pub(crate) fn serializer_of(
    index: &Index,
    entry: &FileEntry,
    control: &Control,
) -> Result<Option<Serializer>> {
    let mut scanner = FileReader::open(index, entry, control)?.scanner;
    let mut batch = Batch::default();
    while entry.nlines > 0 && batch.spans.is_empty() {
        if !scanner.fill(&mut batch, READ_BYTES / 16)? {
            break;
        }
    }
    Ok(guess_serializer(batch.iter().take(SAMPLED_RECORDS)))
}

/// Guesses a dataset's serializer from its first readable file with records. Unmasked files are
/// tried first.
fn serializer(index: &Index, control: &Control) -> Option<Serializer> {
    let mut entries = index.unmasked().chain(&index.entries);
    entries.find_map(|entry| serializer_of(index, entry, control).ok()?)
}

/// Refuses to add `kind` records to a dataset with another serializer, since no reader could read
/// the mix.
fn check_same_serializer(kind: Option<Serializer>, index: &Index, control: &Control) -> Result<()> {
    match kind.zip(serializer(index, control)) {
        Some((new, old)) if new != old => Err(failed(format!(
            "{} holds {old} records, which cannot be mixed with {new} records",
            index.folder.display()
        ))),
        _ => Ok(()),
    }
}
