//! A hidden folder beside a target, in which its new files are made.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::{OURS, nearest, parent, sync_folder};
use crate::{Cannot, Result, failed};

const LOCK: &str = "lock";
const NEW: &str = "new";
const PASSING: &str = ".part";
const LASTING: &str = ".resume";

/// It is locked while its job lives, so the next job can tell a leftover.
pub struct Stage {
    folder: PathBuf,
    /// A job that is dropped before its end leaves it for the next.
    pub is_kept: bool,
    lock: Option<Lock>,
}

impl Stage {
    /// On the target's file system: in it if it is a folder already, and else beside it.
    pub fn new(target: &Path) -> Result<Self> {
        let home = home(target)?;
        loop {
            let name = format!("{OURS}{:016x}{PASSING}", rand::random::<u64>());
            // Another job may take it for a leftover before it is locked.
            if let Some(stage) = Self::take(home.join(name), target)? {
                return Ok(stage);
            }
        }
    }

    /// With what an earlier job for that target has left in it.
    pub fn resume(target: &Path) -> Result<Self> {
        let name = target.file_name().unwrap_or_default().as_encoded_bytes();
        let name = format!("{OURS}{:08x}{LASTING}", crc32fast::hash(name));
        let busy = || {
            failed(format!(
                "another job or node is writing a share to {}",
                target.display()
            ))
        };
        let mut stage = Self::take(home(target)?.join(name), target)?.ok_or_else(busy)?;
        stage.is_kept = true;
        Ok(stage)
    }

    fn take(folder: PathBuf, target: &Path) -> Result<Option<Self>> {
        match fs::create_dir(&folder) {
            Err(e) if e.kind() == ErrorKind::AlreadyExists && !folder.is_symlink() => {}
            result => result.cannot("write", target)?,
        }
        let lock = match Lock::try_take(&folder.join(LOCK)) {
            Ok(None) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            lock => lock.inspect_err(|_| drop(fs::remove_dir(&folder))),
        };
        let (is_kept, lock) = (false, lock.cannot("write", target)?);
        let stage = Self {
            folder,
            is_kept,
            lock,
        };
        fs::create_dir_all(stage.files()).cannot("write", target)?;
        Ok(Some(stage))
    }

    /// Clears what killed jobs have left in that folder.
    pub fn sweep(folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder
                && name.starts_with(OURS)
                && name.ends_with(PASSING)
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

    pub fn files(&self) -> PathBuf {
        self.folder.join(NEW)
    }

    pub fn path(&self, number: usize) -> PathBuf {
        self.files().join(format!("{OURS}{number}"))
    }

    pub fn create(&self, number: usize) -> Result<File> {
        let path = self.path(number);
        fs::remove_file(&path).ok();
        File::create_new(&path).cannot("write", &path)
    }

    /// Its first file becomes the target.
    pub fn publish_file(&self, target: &Path, may_replace: bool) -> Result<()> {
        let path = self.path(0);
        match target.metadata() {
            Ok(old) if may_replace => {
                fs::set_permissions(&path, old.permissions()).ok();
                fs::rename(path, target)
            }
            // A link fails if another job has come first. Not every file system has links.
            _ => fs::hard_link(&path, target).or_else(|error| match error.kind() {
                ErrorKind::AlreadyExists => Err(error),
                _ => fs::rename(path, target),
            }),
        }
        .cannot("write", target)?;
        sync_folder(parent(target))
    }
}

fn home(target: &Path) -> Result<PathBuf> {
    let above = parent(target);
    let first_new = above.ancestors().take_while(|p| *p != nearest(above));
    let made: Vec<_> = first_new.map(parent).collect();
    fs::create_dir_all(above).cannot("make", above)?;
    made.into_iter().try_for_each(sync_folder)?;
    Stage::sweep(above);
    Stage::sweep(target);
    Ok(if target.is_dir() { target } else { above }.to_owned())
}

impl Drop for Stage {
    fn drop(&mut self) {
        if !self.is_kept {
            fs::remove_dir_all(self.files()).ok();
            self.lock = None;
            fs::remove_dir(&self.folder).ok();
        }
    }
}
