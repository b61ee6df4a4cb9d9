//! What a keeper tells the agent: which process it runs, and how that has ended.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::Duration;
use zwerm_core::tasks::{Attempt, LaunchId};

/// A report is padded to this size and written in place, so that it needs no room on a full disk.
const REPORT_BYTES: usize = 2_048;

/// Tells one process of a task from all its others on this node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub launch: LaunchId,
    pub attempt: Attempt,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Termination {
    Status(i32),
    Signal(i32),
    /// The keeper was told to end it.
    Stopped,
    /// Holds the error.
    NotStarted(String),
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(number) => match Signal::try_from(*number) {
                Ok(Signal::SIGKILL) => {
                    f.write_str("was killed by SIGKILL, as happens when memory runs out")
                }
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
            Self::Stopped => f.write_str("was stopped"),
            Self::NotStarted(error) => write!(f, "could not be started: {error}"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub id: ProcessId,
    /// Where the process's output begins in the log.
    pub log_offset: u64,
    pub keeper_pid: Option<i32>,
    pub command_pid: Option<u32>,
    /// `None` while any process is left, and for ever if the keeper was killed.
    pub termination: Option<Termination>,
    /// How long the command ran.
    pub uptime: Duration,
}

impl Report {
    pub(super) fn new(id: ProcessId, log_offset: u64) -> Self {
        Self {
            id,
            log_offset,
            keeper_pid: None,
            command_pid: None,
            termination: None,
            uptime: Duration::ZERO,
        }
    }

    pub(super) fn read(path: &Path) -> Option<Self> {
        // A read that meets a write may get parts of both.
        let read = || serde_json::from_slice(&fs::read(path).ok()?).ok();
        read().or_else(read)
    }

    pub(super) fn write(&self, file: &File) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(self)?;
        bytes.resize(REPORT_BYTES, b' ');
        file.write_all_at(&bytes, 0)
    }
}
