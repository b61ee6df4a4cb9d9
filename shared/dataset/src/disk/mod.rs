//! Changing a dataset so that a crash at any moment leaves it as it was, or complete.

pub mod cache;
mod edit;
mod lock;
mod space;
mod stage;

use std::fs::File;
use std::io::Write;
use std::path::Path;

pub use self::edit::{Edit, check_target, publish};
pub use self::space::Needs;
pub use self::stage::Stage;
use crate::{Cannot, Result};

/// Whatever zwerm leaves in a folder for a while has a name that starts so.
const OURS: &str = ".zwerm-";

fn sync_folder(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some network file systems have no such call.
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        result => result.cannot("sync", folder),
    }
}

fn write_new(path: &Path, text: &str) -> Result<()> {
    let mut file = File::create_new(path).cannot("write", path)?;
    let written = file.write_all(text.as_bytes());
    written.and_then(|()| file.sync_all()).cannot("write", path)
}

fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The path itself if it exists, or else the nearest folder above it that does.
fn nearest(path: &Path) -> &Path {
    (path.ancestors().find(|path| path.exists())).unwrap_or(Path::new("."))
}

fn parent(path: &Path) -> &Path {
    let parent = path.parent().filter(|p| !p.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
