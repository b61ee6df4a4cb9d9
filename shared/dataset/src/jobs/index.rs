//! Mask, compact and checksum, which change no data file.

use std::io::ErrorKind;
use std::path::Path;

use zwerm_core::cluster::list;
use zwerm_proto::data::Report;

use super::duplicates::scan;
use crate::disk::Edit;
use crate::format::{Entry, Index};
use crate::{Control, Result, failed};

/// `change` says what it has done, or would.
fn edit(
    folder: &Path,
    is_dry: bool,
    control: &Control,
    change: impl Fn(&mut Index) -> Result<String>,
) -> Result<Report> {
    control.gauge.begin("looking", folder.display(), None);
    let mut index = Index::read(folder, control)?;
    let mut text = change(&mut index)?;
    if !is_dry {
        let mut edit = Edit::begin(folder, control)?;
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

pub fn mask(
    folder: &Path,
    file: &str,
    masked: bool,
    is_dry: bool,
    control: &Control,
) -> Result<Report> {
    let (shown, verb) = (folder.display(), if masked { "mask" } else { "unmask" });
    edit(folder, is_dry, control, |index| {
        let names = list(index.entries.iter().map(|entry| &entry.name));
        let unknown = || {
            failed(format!("{shown} lists no file \"{file}\"")).hint(format!("it lists {names}"))
        };
        let entry = index.entries.iter_mut().find(|entry| entry.name == file);
        Ok(
            match std::mem::replace(&mut entry.ok_or_else(unknown)?.mask, masked) {
                was if was == masked => format!("{file} in {shown} is {verb}ed already"),
                _ if is_dry => format!("would {verb} {file} in {shown}"),
                _ => format!("{verb}ed {file} in {shown}"),
            },
        )
    })
}

pub fn compact(folder: &Path, is_dry: bool, control: &Control) -> Result<Report> {
    let shown = folder.display();
    let is_gone = |entry: &mut Entry| {
        (folder.join(&entry.name).metadata()).is_err_and(|e| e.kind() == ErrorKind::NotFound)
    };
    edit(folder, is_dry, control, |index| {
        let gone: Vec<_> = index
            .entries
            .extract_if(.., is_gone)
            .map(|e| e.name)
            .collect();
        match (&gone[..], is_dry) {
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
pub fn checksum(folder: &Path, is_dry: bool, control: &Control) -> Result<Report> {
    let (shown, before) = (folder.display(), Index::read(folder, control)?);
    let lacking: Vec<_> = (before.entries.iter())
        .filter(|entry| entry.checksums.is_none())
        .filter(|entry| !entry.mask || before.path(entry).exists())
        .collect();
    let total = lacking.iter().map(|entry| entry.nbytes).sum();
    control.gauge.begin("reading", &shown, Some(total));
    let mut found = Vec::new();
    for entry in lacking.iter().filter(|_| !is_dry) {
        found.push(scan(&before, entry, control, |_, _| Ok(()))?);
    }
    let names = list(lacking.iter().map(|entry| &entry.name));
    edit(folder, is_dry, control, |index| {
        for (old, checksums) in lacking.iter().zip(&found) {
            let entry = index.entries.iter_mut().find(|entry| **entry == **old);
            let changed =
                || failed(format!("another job has changed {shown}")).hint("run it again");
            entry.ok_or_else(changed)?.checksums = Some(checksums.clone());
        }
        Ok(match (lacking.is_empty(), is_dry) {
            (true, _) => format!("every file of {shown} has checksums already"),
            (_, true) => format!("would add checksums for {names} in {shown}"),
            (_, false) => format!("added checksums for {names} in {shown}"),
        })
    })
}
