//! Makes a task's working folder match what a launch has sent.
//!
//! What the task has made there stays. If that is in the way of a sent file, it is moved aside. No
//! symbolic link is followed, so nothing is written outside the task's folder.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use zwerm_local::files;
use zwerm_proto::manifest::{Entry, Manifest};

use super::file_store::FileStore;

pub struct Workdir<'a> {
    pub root: PathBuf,
    /// Where this launch moves what is in its way.
    pub aside: PathBuf,
    pub files: &'a FileStore,
}

impl Workdir<'_> {
    /// Returns the paths that it has moved aside, once all changes are on disk. `new` must have
    /// been checked.
    pub fn update<'a>(&self, old: &Manifest, new: &'a Manifest) -> Result<Vec<&'a str>> {
        let root = self.root.canonicalize()?;
        for (name, entry) in old.entries.iter().rev() {
            let path = root.join(name);
            // The task may have put a link in the place of a folder above it.
            let is_within = || {
                path.parent()
                    .is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
            };
            if new.entries.get(name) != Some(entry) && is_within() && matches(&path, entry) {
                // A folder stays if the task has put something in it.
                fs::remove_file(&path)
                    .or_else(|_| fs::remove_dir(&path))
                    .ok();
            }
        }

        let mut moved = Vec::new();
        let mut written = Vec::new();
        for (name, entry) in &new.entries {
            let path = root.join(name);
            let cannot_write = || format!("cannot write {}", path.display());
            if matches(&path, entry) {
                continue;
            }
            if path.symlink_metadata().is_ok() {
                let aside = self.aside.join(name);
                fs::create_dir_all(aside.parent().unwrap_or(&self.aside))
                    .with_context(cannot_write)?;
                fs::rename(&path, aside).with_context(cannot_write)?;
                moved.push(name.as_str());
            }
            self.create(&path, entry).with_context(cannot_write)?;
            written.extend(path.parent().map(Path::to_owned));
            if matches!(entry, Entry::File { .. }) {
                written.push(path);
            }
        }
        written.sort();
        written.dedup();
        for path in written {
            File::open(path)?.sync_all()?;
        }
        Ok(moved)
    }

    fn create(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        match entry {
            Entry::Folder => fs::create_dir(path),
            Entry::Link { target } => symlink(target, path),
            Entry::File {
                hash,
                size,
                is_executable,
            } => {
                self.files.copy_to(*hash, *size, path)?;
                let mode = if *is_executable { 0o755 } else { 0o644 };
                fs::set_permissions(path, Permissions::from_mode(mode))
            }
        }
    }
}

/// Whether `path` holds that entry. A setup may make a file executable without changing it.
fn matches(path: &Path, entry: &Entry) -> bool {
    let Ok(found) = path.symlink_metadata() else {
        return false;
    };
    match entry {
        Entry::Folder => found.is_dir(),
        Entry::Link { target } => fs::read_link(path).is_ok_and(|found| found == Path::new(target)),
        Entry::File {
            hash,
            size,
            is_executable,
        } => {
            let has_mode = !is_executable || found.permissions().mode() & 0o100 != 0;
            let has_contents = || files::hash(path).is_ok_and(|(found, _)| found == *hash);
            found.is_file() && found.len() == *size && has_mode && has_contents()
        }
    }
}
