//! Changes a dataset's index and its data files together, so that a crash leaves the old dataset or
//! the new one.
//!
//! A commit first writes a journal of the files that are about to be added or removed, and then
//! replaces the index with a rename. That rename is the commit point: whoever takes the lock next
//! removes the journaled files that the index does not list. Meanwhile the checksum file covers the
//! files of both the old index and the new.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::{StagingDir, exists, parent, sync_folder, write_new};
use crate::Control;
use crate::error::{Cannot, Result};
use crate::format::{CHECKSUMS, FileEntry, INDEX, Index, checksum_file};

const LOCK: &str = ".zwerm-lock";
const JOURNAL: &str = ".zwerm-in-doubt";
const NEXT_INDEX: &str = ".zwerm-index";
const NEXT_CHECKSUMS: &str = ".zwerm-checksums";

/// A file's inode and size. They keep cleanup from removing another file that has since taken the
/// same name.
type FileIdentity = (u64, u64);

/// The name and identity of a file that a commit is about to add or remove.
pub type JournalEntry = (String, FileIdentity);

/// Holds a dataset's lock, and so the right to change its index.
pub struct IndexEdit<'a> {
    /// The current index. It has no entries if the folder has none yet.
    pub index: Index,
    control: &'a Control,
    _lock: Lock,
}

impl<'a> IndexEdit<'a> {
    /// Waits for the lock, reads the index, and cleans up after any job that crashed.
    pub fn begin(folder: &Path, control: &'a Control) -> Result<Self> {
        control.gauge.begin("locking", folder.display(), None);
        let lock = Lock::take(&folder.join(LOCK), control)?;
        let edit = Self {
            index: read_index_or_empty(folder, control)?,
            control,
            _lock: lock,
        };
        edit.clean_up();
        StagingDir::sweep(folder);
        Ok(edit)
    }

    /// The first of `name`, `name_0`, `name_1`, … that is not listed, not on disk and not `taken`.
    pub fn free_name(&self, name: &str, taken: &[FileEntry]) -> String {
        let is_free = |name: &String| {
            !self.index.lists(name)
                && name != CHECKSUMS
                && !exists(&self.index.folder.join(name))
                && taken.iter().all(|entry| entry.name != *name)
        };
        let numbered = (0..).map(|number| format!("{name}_{number}"));
        let mut all = [name.to_owned()].into_iter().chain(numbered);
        all.find(is_free).unwrap_or_default()
    }

    /// Replaces the index with `entries`. `new_files` are the paths of files that are already
    /// synced, each with the free name that it gets. Files that are no longer listed are removed.
    pub fn commit(
        &mut self,
        entries: Vec<FileEntry>,
        new_files: &[(PathBuf, String)],
    ) -> Result<()> {
        self.control.check_cancelled()?;
        let folder = self.index.folder.clone();
        self.control.gauge.begin("saving", folder.display(), None);
        let next = Index {
            folder: folder.clone(),
            entries,
        };
        if let Err(failure) = self.replace_index(&next, new_files) {
            self.clean_up();
            return Err(failure);
        }
        self.index = next;
        sync_folder(&folder)?;
        // A failure here is harmless: it only leaves checksums of files that are no longer listed.
        self.store_checksums(&checksum_file::to_text(&self.index.entries))
            .ok();
        self.clean_up();
        Ok(())
    }

    /// Does the steps of a commit up to and including the commit point.
    fn replace_index(&self, next: &Index, new_files: &[(PathBuf, String)]) -> Result<()> {
        let folder = &self.index.folder;
        let kept_names: BTreeSet<_> = next.entries.iter().map(|entry| &entry.name).collect();
        let removed: Vec<_> = (self.index.entries.iter())
            .filter(|entry| !kept_names.contains(&entry.name))
            .collect();
        self.write_journal(&removed, new_files)?;
        for (from, name) in new_files {
            fs::rename(from, folder.join(name)).cannot("write", &folder.join(name))?;
        }
        let next_index = self.write_replacement(NEXT_INDEX, &next.to_text())?;
        let old_and_new = removed.into_iter().chain(&next.entries);
        self.store_checksums(&checksum_file::to_text(old_and_new))?;
        sync_folder(folder)?;
        fs::rename(next_index, folder.join(INDEX)).cannot("write", &folder.join(INDEX))
    }

    /// Records the files that are about to be removed or added, if there are any.
    fn write_journal(&self, removed: &[&FileEntry], new_files: &[(PathBuf, String)]) -> Result<()> {
        let removed_files = removed
            .iter()
            .map(|entry| (self.index.path(entry), entry.name.clone()))
            .filter(|(path, _)| path.exists());
        let journal: Vec<JournalEntry> = (removed_files.chain(new_files.iter().cloned()))
            .filter_map(|(path, name)| Some((name, identity(&path)?)))
            .collect();
        if journal.is_empty() {
            return Ok(());
        }
        let folder = &self.index.folder;
        write_new(
            &folder.join(JOURNAL),
            &serde_json::json!(journal).to_string(),
        )?;
        sync_folder(folder)
    }

    /// Writes a temporary file with the index's permissions, for the caller to rename over the index
    /// or the checksum file.
    fn write_replacement(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.index.folder.join(name);
        write_new(&path, text)?;
        if let Ok(index) = self.index.folder.join(INDEX).metadata() {
            fs::set_permissions(&path, index.permissions()).ok();
        }
        Ok(path)
    }

    fn store_checksums(&self, text: &str) -> Result<()> {
        let path = self.index.folder.join(CHECKSUMS);
        if fs::read(&path).unwrap_or_default() == text.as_bytes() {
            return Ok(());
        }
        fs::rename(self.write_replacement(NEXT_CHECKSUMS, text)?, &path).cannot("write", &path)
    }

    /// Removes the journaled files that the index does not list, and then the journal and the
    /// temporary files.
    fn clean_up(&self) {
        let folder = &self.index.folder;
        for (name, journaled) in read_journal(folder) {
            let path = folder.join(&name);
            let is_ours = identity(&path) == Some(journaled)
                && self.control.check_allowed(parent(&path)).is_ok();
            if is_ours && !self.index.lists(&name) {
                fs::remove_file(path).ok();
            }
        }
        fs::remove_file(folder.join(NEXT_INDEX)).ok();
        fs::remove_file(folder.join(NEXT_CHECKSUMS)).ok();
        fs::remove_file(folder.join(JOURNAL)).ok();
    }

    /// Renames the index's only file to `name`. A file that replaces `data` is first committed as
    /// `data_0`, and this gives it the old name through a hard link, so that a crash loses nothing.
    /// Does nothing if the name is still taken, or the file system has no hard links.
    pub(super) fn reclaim_name(&mut self, name: &str, staging: &StagingDir) -> Result<()> {
        let mut entry = self.index.entries[0].clone();
        let is_free = !exists(&self.index.folder.join(name));
        if !is_free || fs::hard_link(self.index.path(&entry), staging.path(0)).is_err() {
            return Ok(());
        }
        entry.name = name.to_owned();
        self.commit(vec![entry], &[(staging.path(0), name.to_owned())])
    }
}

/// Reads the journal. A truncated one was never acted on, so it counts as empty.
pub fn read_journal(folder: &Path) -> Vec<JournalEntry> {
    let bytes = fs::read(folder.join(JOURNAL)).unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}

fn identity(path: &Path) -> Option<FileIdentity> {
    let file = path.symlink_metadata().ok()?;
    Some((file.ino(), file.len()))
}

pub fn read_index_or_empty(folder: &Path, control: &Control) -> Result<Index> {
    if Index::exists(folder) {
        return Index::read(folder, control);
    }
    let folder = folder.to_owned();
    let entries = Vec::new();
    Ok(Index { folder, entries })
}
