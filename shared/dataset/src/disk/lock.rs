//! A lock file. It ends with its process, and is removed when it is given up.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use zwerm_proto::FailureKind;

use crate::{Cannot, Control, Result};

const POLL: Duration = Duration::from_millis(5);
/// An index is locked only while names are changed.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// `None` if another has it.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let mut options = File::options();
        let options = options.read(true).write(true).create(true);
        let flags = OFlags::NOFOLLOW.bits().cast_signed();
        let file = options.custom_flags(flags).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            result => result?,
        }
        // Its last holder may have removed this file in between.
        let own = file.metadata()?.ino();
        let is_current = path.symlink_metadata().is_ok_and(|now| now.ino() == own);
        Ok(is_current.then(|| Self {
            path: path.to_owned(),
            _file: file,
        }))
    }

    pub fn take(path: &Path, control: &Control) -> Result<Self> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            if let Some(lock) = Self::try_take(path).cannot("lock", path)? {
                return Ok(lock);
            }
            control.check()?;
            std::thread::sleep(POLL);
        }
        let (path, seconds) = (path.display(), PATIENCE.as_secs());
        Err(FailureKind::TimedOut.because(format!("another job has held {path} for {seconds} s")))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        std::fs::remove_file(&self.path).ok();
    }
}
