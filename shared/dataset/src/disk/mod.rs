//! Crash-safe changes to a dataset: at any moment it is either as it was, or complete.

mod edit;
mod lock;
mod publish;
mod space;
mod staging;

use std::fs::File;
use std::io::Write;
use std::path::Path;

pub use self::edit::IndexEdit;
pub use self::publish::{check_target, publish};
pub use self::space::SpaceCheck;
pub use self::staging::StagingDir;
use crate::error::{Cannot, Result};

/// The prefix of every temporary file or folder that a job creates.
const TEMP_PREFIX: &str = ".zwerm-";

fn sync_folder(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some network file systems have no such call.
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        result => result.cannot("sync", folder),
    }
}

/// Creates a file that must not exist yet, and syncs it.
fn write_new(path: &Path, text: &str) -> Result<()> {
    let mut file = File::create_new(path).cannot("write", path)?;
    let written = file.write_all(text.as_bytes());
    written.and_then(|()| file.sync_all()).cannot("write", path)
}

/// Unlike [`Path::exists`], this also counts a dangling symlink.
fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The path itself if it exists, or else the nearest folder above it that does.
fn nearest_existing(path: &Path) -> &Path {
    (path.ancestors().find(|path| path.exists())).unwrap_or(Path::new("."))
}

/// Like [`Path::parent`], but gives `.` for a bare name.
fn parent(path: &Path) -> &Path {
    let parent = path.parent().filter(|p| !p.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
