//! The `mask`, `compact` and `checksum` jobs, which change a dataset's index and no data file.

use std::io::ErrorKind;
use std::path::Path;

use zwerm_core::cluster::list;
use zwerm_proto::data::Report;

use super::scan::scan;
use crate::Control;
use crate::disk::IndexEdit;
use crate::error::{Result, failed};
use crate::format::{FileEntry, Index};

/// Applies `change` to the index, first to a copy without the lock, and then for real unless this
/// is a dry run. `change` returns the report's text.
fn edit(
    folder: &Path,
    dry_run: bool,
    control: &Control,
    change: impl Fn(&mut Index) -> Result<String>,
) -> Result<Report> {
    control.gauge.begin("looking", folder.display(), None);
    let mut index = Index::read(folder, control)?;
    let mut text = change(&mut index)?;
    if !dry_run {
        let mut edit = IndexEdit::begin(folder, control)?;
        index = edit.index.clone();
        text = change(&mut index)?;
        if index != edit.index {
            edit.commit(index.entries.clone(), &[])?;
        }
    }
    Ok(Report {
        text,
        records: index.records(),
        bytes: index.payload_bytes(),
        ..Report::default()
    })
}

/// Masks or unmasks one data file. Readers skip a masked file.
pub fn mask(
    folder: &Path,
    file: &str,
    masked: bool,
    dry_run: bool,
    control: &Control,
) -> Result<Report> {
    let shown = folder.display();
    let verb = if masked { "mask" } else { "unmask" };
    edit(folder, dry_run, control, |index| {
        let names = list(index.entries.iter().map(|entry| &entry.name));
        let unknown = || {
            failed(format!("{shown} lists no file \"{file}\"")).hint(format!("it lists {names}"))
        };
        let entry = index.entries.iter_mut().find(|entry| entry.name == file);
        let entry = entry.ok_or_else(unknown)?;
        let was_masked = std::mem::replace(&mut entry.mask, masked);
        Ok(if was_masked == masked {
            format!("{file} in {shown} is {verb}ed already")
        } else if dry_run {
            format!("would {verb} {file} in {shown}")
        } else {
            format!("{verb}ed {file} in {shown}")
        })
    })
}

/// Drops the missing files from the index.
pub fn compact(folder: &Path, dry_run: bool, control: &Control) -> Result<Report> {
    let shown = folder.display();
    let is_gone = |entry: &mut FileEntry| {
        (folder.join(&entry.name).metadata()).is_err_and(|e| e.kind() == ErrorKind::NotFound)
    };
    edit(folder, dry_run, control, |index| {
        let gone: Vec<_> = index
            .entries
            .extract_if(.., is_gone)
            .map(|e| e.name)
            .collect();
        match (&gone[..], dry_run) {
            _ if index.entries.is_empty() => Err(failed(format!(
                "every file of {shown} is missing, so its index stays as it is"
            ))),
            ([], _) => Ok(format!("no file of {shown} is missing")),
            (_, true) => Ok(format!(
                "would drop {} from the index of {shown}",
                list(gone)
            )),
            (_, false) => Ok(format!("dropped {} from the index of {shown}", list(gone))),
        }
    })
}

/// Adds checksums for the files that have none. They are read before the index is locked.
pub fn checksum(folder: &Path, dry_run: bool, control: &Control) -> Result<Report> {
    let shown = folder.display();
    let before = Index::read(folder, control)?;
    let lacking: Vec<_> = (before.entries.iter())
        .filter(|entry| entry.checksums.is_none())
        .filter(|entry| !entry.mask || before.path(entry).exists())
        .collect();
    let total = lacking.iter().map(|entry| entry.nbytes).sum();
    control.gauge.begin("reading", &shown, Some(total));
    let mut found = Vec::new();
    for entry in lacking.iter().filter(|_| !dry_run) {
        found.push(scan(&before, entry, control, |_, _| Ok(()))?);
    }
    let names = list(lacking.iter().map(|entry| &entry.name));
    edit(folder, dry_run, control, |index| {
        for (old, checksums) in lacking.iter().zip(&found) {
            let entry = index.entries.iter_mut().find(|entry| **entry == **old);
            let changed =
                || failed(format!("another job has changed {shown}")).hint("run it again");
            entry.ok_or_else(changed)?.checksums = Some(checksums.clone());
        }
        Ok(match (lacking.is_empty(), dry_run) {
            (true, _) => format!("every file of {shown} has checksums already"),
            (_, true) => format!("would add checksums for {names} in {shown}"),
            (_, false) => format!("added checksums for {names} in {shown}"),
        })
    })
}
