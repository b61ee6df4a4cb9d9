//! Merge: copies of one dataset's files, at the end of another.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use zwerm_core::cluster::{count, list};
use zwerm_proto::data::Report;

use super::duplicates::{self, scan};
use super::{check_joining, is_same, records, serializer};
use crate::disk::{Edit, Needs, Stage};
use crate::format::{Checksums, Entry, Index, open_file};
use crate::{Cannot, Control, Result, wrong};

pub fn run(target: &Path, source: &Path, is_dry: bool, control: &Control) -> Result<Report> {
    let (mut report, shown) = (Report::default(), target.display());
    control.gauge.begin("looking", &shown, None);
    let (before, from) = (Index::read(target, control)?, Index::read(source, control)?);
    if is_same(target, source) {
        return Err(wrong(format!("{shown} cannot be merged into itself")));
    }
    let kind = serializer(&from, control);
    check_joining(kind, &before, control)?;
    let (mut new, mut known) = (Vec::new(), Vec::new());
    for entry in &from.entries {
        open_file(&from, entry, control)?;
        match holds(&before, &[], (&from, entry), control)? {
            true => known.push(&entry.name),
            false => new.push(entry),
        }
    }
    if !is_dry {
        Stage::sweep(target);
    }
    let mut needs = Needs::default();
    needs.add(target, new.iter().map(|e| e.nbytes + e.nlines).sum())?;
    report.space = needs.check()?;
    if !is_dry {
        let stage = Stage::new(target)?;
        let total = new.iter().map(|entry| entry.nbytes).sum();
        control.gauge.begin("copying", &shown, Some(total));
        let mut checksums = Vec::new();
        for (number, entry) in new.iter().enumerate() {
            checksums.push(copy(&from, entry, (&stage, number), target, control)?);
        }
        let (mut edit, mut arrivals) = (Edit::begin(target, control)?, Vec::new());
        check_joining(kind, &edit.index, control)?;
        let mut entries = edit.index.entries.clone();
        for (number, entry) in std::mem::take(&mut new).into_iter().enumerate() {
            if holds(&edit.index, &before.entries, (&from, entry), control)? {
                known.push(&entry.name);
                continue;
            }
            let name = edit.free_name(entry.name.rsplit('/').next().unwrap_or_default(), &entries);
            if name != entry.name {
                report.note(format!("{} is now {name}", entry.name));
            }
            arrivals.push((stage.path(number), name.clone()));
            entries.push(Entry {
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
    if !known.is_empty() {
        report.note(format!(
            "{shown} has the records of these already: {}",
            list(known)
        ));
    }
    report.records = new.iter().map(|entry| entry.nlines).sum();
    report.bytes = new.iter().map(|entry| entry.payload_bytes()).sum();
    let (verb, files) = (
        if is_dry { "would add" } else { "added" },
        count(new.len(), "file"),
    );
    report.text = format!("{verb} {files} with {} to {shown}", records(report.records));
    Ok(report)
}

/// Whether the index lists a file with the same records, apart from those that were `seen`.
fn holds(
    index: &Index,
    seen: &[Entry],
    (from, entry): (&Index, &Entry),
    control: &Control,
) -> Result<bool> {
    let candidates = index.entries.iter().filter(|other| !seen.contains(other));
    let digest = || match &entry.checksums {
        Some(stored) => Ok(stored.digest),
        None => Ok(scan(from, entry, control, |_, _| Ok(()))?.digest),
    };
    Ok(duplicates::find(index, candidates, entry, digest, control)?.is_some())
}

/// It is checked on the way, and synced.
fn copy(
    from: &Index,
    entry: &Entry,
    (stage, number): (&Stage, usize),
    target: &Path,
    control: &Control,
) -> Result<Arc<Checksums>> {
    let file = stage.create(number)?;
    let checksums = scan(from, entry, control, |batch, offset| {
        let end = batch.spans.last().map_or(0, |span| span.end as usize);
        (file.write_all_at(&batch.bytes[..end], offset)).cannot("write", target)
    })?;
    let padded = file.set_len(entry.file_bytes());
    (padded.and_then(|()| file.sync_all())).cannot("write", target)?;
    Ok(checksums)
}
