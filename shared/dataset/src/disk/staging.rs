//! A hidden staging folder, in which a job writes its new files before they are published.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::{TEMP_PREFIX, nearest_existing, parent, sync_folder};
use crate::error::{Cannot, Result, failed};

const LOCK: &str = "lock";
const FILES_FOLDER: &str = "new";
const TEMPORARY_SUFFIX: &str = ".part";
const RESUMABLE_SUFFIX: &str = ".resume";

/// A staging folder, which is removed when this is dropped. It is locked while its job runs, so an
/// unlocked one is a leftover.
pub struct StagingDir {
    folder: PathBuf,
    /// Whether the folder survives a drop, so that a later job can resume from it.
    pub is_kept: bool,
    lock: Option<Lock>,
}

impl StagingDir {
    /// Creates a folder on the target's file system: inside the target if that is a folder, and
    /// otherwise beside it.
    pub fn new(target: &Path) -> Result<Self> {
        let location = prepare_parent(target)?;
        loop {
            let name = format!(
                "{TEMP_PREFIX}{:016x}{TEMPORARY_SUFFIX}",
                rand::random::<u64>()
            );
            // Try again if another job sweeps the folder away before it is locked.
            if let Some(staging) = Self::take(location.join(name), target)? {
                return Ok(staging);
            }
        }
    }

    /// Opens the target's resumable staging folder, with whatever an earlier job left in it.
    pub fn resume(target: &Path) -> Result<Self> {
        let name = target.file_name().unwrap_or_default().as_encoded_bytes();
        let name = format!(
            "{TEMP_PREFIX}{:08x}{RESUMABLE_SUFFIX}",
            crc32fast::hash(name)
        );
        let busy = || {
            failed(format!(
                "another job or node is writing a share to {}",
                target.display()
            ))
        };
        let mut staging =
            Self::take(prepare_parent(target)?.join(name), target)?.ok_or_else(busy)?;
        staging.is_kept = true;
        Ok(staging)
    }

    /// Creates and locks `folder`. Returns `None` if another job holds it or has just removed it.
    fn take(folder: PathBuf, target: &Path) -> Result<Option<Self>> {
        match fs::create_dir(&folder) {
            Err(e) if e.kind() == ErrorKind::AlreadyExists && !folder.is_symlink() => {}
            result => result.cannot("write", target)?,
        }
        let lock = match Lock::try_take(&folder.join(LOCK)) {
            Ok(None) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(lock) => lock,
            Err(error) => {
                fs::remove_dir(&folder).ok();
                return Err(error).cannot("write", target);
            }
        };

        let staging = Self {
            folder,
            is_kept: false,
            lock,
        };
        fs::create_dir_all(staging.files()).cannot("write", target)?;
        Ok(Some(staging))
    }

    /// Removes the staging folders that killed jobs have left in `folder`.
    pub fn sweep(folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder
                && name.starts_with(TEMP_PREFIX)
                && name.ends_with(TEMPORARY_SUFFIX)
                && let Ok(lock @ Some(_)) = Lock::try_take(&entry.path().join(LOCK))
            {
                drop(Self {
                    folder: entry.path(),
                    is_kept: false,
                    lock,
                });
            }
        }
    }

    /// The subfolder that holds the staged files.
    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES_FOLDER)
    }

    /// The path of the staged file with that number.
    pub fn path(&self, number: usize) -> PathBuf {
        self.files().join(format!("{TEMP_PREFIX}{number}"))
    }

    pub fn create(&self, number: usize) -> Result<File> {
        let path = self.path(number);
        fs::remove_file(&path).ok();
        File::create_new(&path).cannot("write", &path)
    }

    /// Moves the first staged file to `target`, for a job whose output is a single file.
    pub fn publish_file(&self, target: &Path, may_replace: bool) -> Result<()> {
        let path = self.path(0);
        match target.metadata() {
            Ok(old) if may_replace => {
                fs::set_permissions(&path, old.permissions()).ok();
                fs::rename(path, target)
            }
            // Unlike a rename, a hard link fails if another job has created the target meanwhile.
            // Not every file system has hard links.
            _ => fs::hard_link(&path, target).or_else(|error| match error.kind() {
                ErrorKind::AlreadyExists => Err(error),
                _ => fs::rename(path, target),
            }),
        }
        .cannot("write", target)?;
        sync_folder(parent(target))
    }
}

/// Creates the target's parent folders, sweeps up leftovers, and returns where the staging folder
/// goes.
fn prepare_parent(target: &Path) -> Result<PathBuf> {
    let outer = parent(target);
    let missing = outer
        .ancestors()
        .take_while(|p| *p != nearest_existing(outer));
    let to_sync: Vec<_> = missing.map(parent).collect();
    fs::create_dir_all(outer).cannot("make", outer)?;
    for folder in to_sync {
        sync_folder(folder)?;
    }
    StagingDir::sweep(outer);
    StagingDir::sweep(target);
    Ok(if target.is_dir() { target } else { outer }.to_owned())
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        if !self.is_kept {
            fs::remove_dir_all(self.files()).ok();
            self.lock = None;
            fs::remove_dir(&self.folder).ok();
        }
    }
}
