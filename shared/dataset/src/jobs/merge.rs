//! The `merge` job, which appends copies of one dataset's files to another. Files whose records the
//! target already has are skipped.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use zwerm_core::cluster::{count, list};
use zwerm_proto::data::Report;

use super::scan::scan;
use super::{check_same_serializer, duplicates, is_same_path, records, serializer};
use crate::Control;
use crate::disk::{IndexEdit, SpaceCheck, StagingDir};
use crate::error::{Cannot, Result, usage_error};
use crate::format::{Checksums, FileEntry, Index, open_file};

pub fn run(target: &Path, source: &Path, dry_run: bool, control: &Control) -> Result<Report> {
    let mut report = Report::default();
    let shown = target.display();
    control.gauge.begin("looking", &shown, None);
    let target_index = Index::read(target, control)?;
    let source_index = Index::read(source, control)?;
    if is_same_path(target, source) {
        return Err(usage_error(format!("{shown} cannot be merged into itself")));
    }
    let kind = serializer(&source_index, control);
    check_same_serializer(kind, &target_index, control)?;
    let mut new = Vec::new();
    let mut duplicated = Vec::new();
    for entry in &source_index.entries {
        open_file(&source_index, entry, control)?;
        match has_duplicate(&target_index, &[], &source_index, entry, control)? {
            true => duplicated.push(&entry.name),
            false => new.push(entry),
        }
    }
    if !dry_run {
        StagingDir::sweep(target);
    }
    let mut space_check = SpaceCheck::default();
    space_check.add(target, new.iter().map(|e| e.nbytes + e.nlines).sum())?;
    report.space = space_check.check()?;
    if !dry_run {
        let staging = StagingDir::new(target)?;
        let total = new.iter().map(|entry| entry.nbytes).sum();
        control.gauge.begin("copying", &shown, Some(total));
        let mut checksums = Vec::new();
        for (number, entry) in new.iter().enumerate() {
            checksums.push(copy(
                &source_index,
                entry,
                &staging,
                number,
                target,
                control,
            )?);
        }
        // Another job may have changed the target during the copy, so check again under the lock.
        let mut edit = IndexEdit::begin(target, control)?;
        let mut arrivals = Vec::new();
        check_same_serializer(kind, &edit.index, control)?;
        let mut entries = edit.index.entries.clone();
        for (number, entry) in std::mem::take(&mut new).into_iter().enumerate() {
            if has_duplicate(
                &edit.index,
                &target_index.entries,
                &source_index,
                entry,
                control,
            )? {
                duplicated.push(&entry.name);
                continue;
            }
            let name = edit.free_name(entry.name.rsplit('/').next().unwrap_or_default(), &entries);
            if name != entry.name {
                report.note(format!("{} is now {name}", entry.name));
            }
            arrivals.push((staging.path(number), name.clone()));
            entries.push(FileEntry {
                name,
                checksums: Some(checksums[number].clone()),
                ..entry.clone()
            });
            new.push(entry);
        }
        if !arrivals.is_empty() {
            edit.commit(entries, &arrivals)?;
        }
    }
    if !duplicated.is_empty() {
        report.note(format!(
            "{shown} has the records of these already: {}",
            list(duplicated)
        ));
    }
    report.records = new.iter().map(|entry| entry.nlines).sum();
    report.bytes = new.iter().map(|entry| entry.payload_bytes()).sum();
    let verb = if dry_run { "would add" } else { "added" };
    let files = count(new.len(), "file");
    report.text = format!("{verb} {files} with {} to {shown}", records(report.records));
    Ok(report)
}

/// Whether `index` lists a file with the same records as `entry` of `source_index`. The entries in
/// `already_compared` are skipped.
fn has_duplicate(
    index: &Index,
    already_compared: &[FileEntry],
    source_index: &Index,
    entry: &FileEntry,
    control: &Control,
) -> Result<bool> {
    let candidates = index
        .entries
        .iter()
        .filter(|other| !already_compared.contains(other));
    let digest = || match &entry.checksums {
        Some(stored) => Ok(stored.digest),
        None => Ok(scan(source_index, entry, control, |_, _| Ok(()))?.digest),
    };
    Ok(duplicates::find(index, candidates, entry, digest, control)?.is_some())
}

/// Copies a data file into the staging folder, verifying it on the way, and syncs it.
fn copy(
    source_index: &Index,
    entry: &FileEntry,
    staging: &StagingDir,
    number: usize,
    target: &Path,
    control: &Control,
) -> Result<Arc<Checksums>> {
    let file = staging.create(number)?;
    let checksums = scan(source_index, entry, control, |batch, offset| {
        let end = batch.spans.last().map_or(0, |span| span.end as usize);
        (file.write_all_at(&batch.bytes[..end], offset)).cannot("write", target)
    })?;
    let padded = file.set_len(entry.file_bytes());
    (padded.and_then(|()| file.sync_all())).cannot("write", target)?;
    Ok(checksums)
}
