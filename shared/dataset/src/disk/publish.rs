//! Moves a finished data file from its staging folder into a new or an existing dataset.

use std::fs;
use std::path::Path;

use zwerm_proto::data::Existing;

use super::edit::{IndexEdit, read_index_or_empty, read_journal};
use super::{StagingDir, TEMP_PREFIX, exists, parent, sync_folder, write_new};
use crate::Control;
use crate::error::{Cannot, Result, failed};
use crate::format::{CHECKSUMS, FileEntry, INDEX, Index, checksum_file};

/// Checks that a new data file could be added to `target`, and returns the target's current index.
/// Changes nothing.
pub fn check_target(
    target: &Path,
    existing: Existing,
    name: Option<&str>,
    control: &Control,
) -> Result<Index> {
    let shown = target.display();
    if exists(target) && !target.is_dir() {
        return Err(failed(format!("{shown} exists, and is no folder")));
    }
    let pending = read_journal(target);
    let is_foreign = |name: &str| {
        exists(&target.join(name))
            && !name.starts_with(TEMP_PREFIX)
            && name != CHECKSUMS
            && pending.iter().all(|(pending_name, _)| pending_name != name)
    };
    let mut files = fs::read_dir(target).into_iter().flatten().flatten();
    if existing == Existing::Refuse && files.any(|f| is_foreign(&f.file_name().to_string_lossy())) {
        return Err(failed(format!("{shown} exists already")).hint(
            "choose another target, or add --replace; convert and shuffle can also --append",
        ));
    }
    let index = read_index_or_empty(target, control)?;
    let is_taken = |name: &&str| match index.lists(name) {
        true => existing != Existing::Replace,
        false => is_foreign(name),
    };
    match name.filter(is_taken) {
        Some(name) => Err(failed(format!("{shown} has a file \"{name}\" already"))
            .hint("give another --name, or none")),
        None => Ok(index),
    }
}

/// Adds the first staged file to the dataset at `target`, and returns the name that it got. If the
/// dataset exists, `check` is called with its index under the lock. It may refuse, or return the
/// name of a file with the same records, in which case nothing is added.
pub fn publish(
    staging: &StagingDir,
    mut entry: FileEntry,
    target: &Path,
    existing: Existing,
    name: Option<&str>,
    check: impl FnOnce(&Index) -> Result<Option<String>>,
    control: &Control,
) -> Result<String> {
    let wanted_name = name.unwrap_or("data");
    entry.name = wanted_name.to_owned();
    if !exists(target) && publish_folder(staging, &entry, target, control)? {
        return Ok(entry.name);
    }
    let mut edit = IndexEdit::begin(target, control)?;
    let mut index = check_target(target, existing, name, control)?;
    if existing == Existing::Replace {
        index.entries.clear();
    }
    if let Some(name) = check(&index)? {
        return Ok(name);
    }
    entry.name = edit.free_name(wanted_name, &[]);
    let arrival = (staging.path(0), entry.name.clone());
    index.entries.push(entry);
    edit.commit(index.entries, &[arrival])?;
    if existing == Existing::Replace && !edit.index.lists(wanted_name) {
        // A failure is harmless: the dataset is complete under either name.
        edit.reclaim_name(wanted_name, staging).ok();
    }
    Ok(edit.index.entries.pop().unwrap_or_default().name)
}

/// Creates a new dataset with one rename of the whole folder. Returns `false` if another job
/// created the target first.
fn publish_folder(
    staging: &StagingDir,
    entry: &FileEntry,
    target: &Path,
    control: &Control,
) -> Result<bool> {
    let folder = staging.files();
    let entries = vec![entry.clone()];
    let named = folder.join(&entry.name);
    let index = Index { folder, entries };
    fs::rename(staging.path(0), &named).cannot("write", target)?;
    for (name, text) in [
        (INDEX, index.to_text()),
        (CHECKSUMS, checksum_file::to_text([entry])),
    ] {
        fs::remove_file(index.folder.join(name)).ok();
        write_new(&index.folder.join(name), &text)?;
    }
    sync_folder(&index.folder)?;
    control.check_cancelled()?;
    match fs::rename(&index.folder, target) {
        Ok(()) => {
            sync_folder(parent(target))?;
            Ok(true)
        }
        Err(_) if target.is_dir() => {
            fs::rename(named, staging.path(0)).cannot("write", target)?;
            Ok(false)
        }
        Err(error) => Err(error).cannot("write", target),
    }
}
