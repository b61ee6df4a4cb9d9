//! An exclusive lock file. The kernel releases the lock if its process dies, and dropping it
//! removes the file.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use zwerm_proto::FailureKind;

use crate::Control;
use crate::error::{Cannot, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long to wait for a lock. An index is locked only while files are renamed.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Returns `None` if another process holds the lock.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let mut options = File::options();
        let options = options.read(true).write(true).create(true);
        let flags = OFlags::NOFOLLOW.bits().cast_signed();
        let file = options.custom_flags(flags).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            result => result?,
        }
        // The previous holder may have removed the file between our opening and locking it.
        let locked_inode = file.metadata()?.ino();
        let is_current = path
            .symlink_metadata()
            .is_ok_and(|now| now.ino() == locked_inode);
        Ok(is_current.then(|| Self {
            path: path.to_owned(),
            _file: file,
        }))
    }

    pub fn take(path: &Path, control: &Control) -> Result<Self> {
        let started = Instant::now();
        while started.elapsed() < TIMEOUT {
            if let Some(lock) = Self::try_take(path).cannot("lock", path)? {
                return Ok(lock);
            }
            control.check_cancelled()?;
            std::thread::sleep(POLL_INTERVAL);
        }
        let path = path.display();
        let seconds = TIMEOUT.as_secs();
        Err(FailureKind::TimedOut.because(format!("another job has held {path} for {seconds} s")))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        std::fs::remove_file(&self.path).ok();
    }
}
