//! The state folder. One agent at a time locks it, and it holds all that outlasts a restart.

mod file;
mod identity;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration as StdDuration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, StateFault, StateFaultKind};
use zwerm_local::{files, paths};
use zwerm_proto::{Failure, FailureKind};

pub use self::file::{Reading, StateFile};
pub use self::identity::stored_identity;
use super::clock;

/// The version of every file in the folder.
pub const FORMAT: u32 = 1;
/// Holds the cluster's records. It exists once this node has met another.
pub const RECORDS_FILE: &str = "records.json";
/// How often a write that has failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// A file's contents, with the version of its format.
#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    pub version: u32,
    #[serde(flatten)]
    pub contents: T,
}

pub struct StateDir {
    path: PathBuf,
    _lock: File,
    /// What is wrong with each file.
    faults: Mutex<BTreeMap<(PathBuf, StateFaultKind), String>>,
}

impl StateDir {
    /// Creates the folder if necessary, and takes it for this agent. With `shared`, others may pass
    /// through the folder to the socket. Its files stay private.
    pub fn lock(path: &Path, shared: bool) -> Result<Self> {
        let place = || format!("cannot use the state folder {}", path.display());
        let mode = if shared { 0o711 } else { 0o700 };
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(path)
            .with_context(place)?;
        let lock = File::create(path.join(paths::LOCK)).with_context(place)?;
        // `zwerm local` holds the lock for an instant to see whether an agent is running.
        let mut tries = 0;
        while let Err(error) = lock.try_lock() {
            tries += 1;
            match error {
                TryLockError::WouldBlock if tries < 10 => {
                    std::thread::sleep(StdDuration::from_millis(20))
                }
                TryLockError::WouldBlock => return Err(in_use(path).into()),
                TryLockError::Error(error) => return Err(error).with_context(place),
            }
        }
        files::remove_temp_files(path).with_context(place)?;
        let folder = Self {
            path: path.to_owned(),
            _lock: lock,
            faults: Mutex::default(),
        };
        // The old file goes first, so that it neither misleads nor takes the room on a full disk.
        folder.remove_pid();
        folder.write_pid();
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn faults(&self) -> Vec<StateFault> {
        let fault = |((path, kind), text): (&(PathBuf, StateFaultKind), &String)| StateFault {
            kind: *kind,
            path: path.display().to_string(),
            text: text.clone(),
        };
        self.faults.lock().iter().map(fault).collect()
    }

    /// Clears the fault of a damaged file once its copy has been deleted, and writes the pid file
    /// once there is room.
    pub async fn watch_faults(self: Arc<Self>) {
        loop {
            let faults: Vec<_> = self.faults.lock().keys().cloned().collect();
            for (path, kind) in faults {
                let folder = self.clone();
                let tend = move || match kind {
                    StateFaultKind::Damaged if !path.exists() => {
                        folder.set_fault(&path, kind, None)
                    }
                    StateFaultKind::Unsaved if path.ends_with(paths::PID) => folder.write_pid(),
                    _ => {}
                };
                tokio::task::spawn_blocking(tend).await.ok();
            }
            clock::sleep(RETRY).await;
        }
    }

    /// Removes the pid file. The lock itself is released when the process exits.
    pub fn remove_pid(&self) {
        fs::remove_file(self.path.join(paths::PID)).ok();
    }

    fn write_pid(&self) {
        let path = self.path.join(paths::PID);
        let pid = std::process::id();
        let written = files::replace(&path, files::ORDINARY, format!("{pid}\n").as_bytes());
        let cause = written.err().map(|error| error.to_string());
        self.set_fault(&path, StateFaultKind::Unsaved, cause);
    }

    /// Sets a fault of that file or, with `None`, clears it.
    fn set_fault(&self, path: &Path, kind: StateFaultKind, text: Option<String>) {
        let key = (path.to_owned(), kind);
        let mut faults = self.faults.lock();
        match text {
            Some(text) => faults.insert(key, text),
            None => faults.remove(&key),
        };
    }
}

fn in_use(path: &Path) -> Failure {
    let pid = fs::read_to_string(path.join(paths::PID)).unwrap_or_default();
    let text = format!(
        "the state folder {} is in use by the agent with pid {}",
        path.display(),
        pid.trim()
    );
    FailureKind::Failed
        .because(text)
        .hint("stop that agent, or give this one another --state-dir")
}
