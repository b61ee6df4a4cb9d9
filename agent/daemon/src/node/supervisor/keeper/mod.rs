//! The *keeper*: a small process between the agent and a task's command, so that the task outlives
//! the agent. It writes the command's log, adopts its orphans, and ends the whole tree.
//!
//! This file is the agent's side, and `process` is the keeper's. They share one file, which the
//! keeper holds locked while it lives, and in which it reports. So any later agent, of any version,
//! can tell whether the keeper lives and how the command ended.

mod process;
mod report;
mod stacks;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::TaskName;
use zwerm_local::procfs;
use zwerm_proto::task::ProcessStack;

pub use self::process::run;
pub use self::report::{ProcessId, Report, Termination};
use super::log_file::LogFolder;

/// Names the task in the environment of its keeper and of all its processes.
pub const TASK_VARIABLE: &str = "ZWERM_TASK";
/// Holds the keeper's folder. It finds a task's processes after their keeper was killed.
const FOLDER_VARIABLE: &str = "ZWERM_KEEPER";
/// It is not `zwermd`, so that `pkill zwermd` leaves tasks alone.
const PROCESS_NAME: &std::ffi::CStr = c"zwerm-keeper";
const STACKS_FILE: &str = "stacks.json";
const STACKS_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What a keeper is to run. It comes on standard input, since it holds secrets.
#[derive(Serialize, Deserialize)]
pub struct KeeperSpec {
    pub task: TaskName,
    pub id: ProcessId,
    pub command: Vec<String>,
    pub directory: PathBuf,
    /// Added to the agent's environment, from which every `ZWERM_*` variable is removed.
    pub variables: Vec<(String, String)>,
}

/// The folder of one keeper after another. Its methods block.
#[derive(Clone)]
pub struct Keeper {
    folder: PathBuf,
}

impl Keeper {
    pub fn at(folder: &Path) -> Self {
        let folder = folder.to_owned();
        Self { folder }
    }

    pub fn log(&self) -> LogFolder {
        LogFolder::new(&self.folder.join("log"))
    }

    /// Starts a keeper, and returns once it has tried to start the command.
    pub fn start(&self, spec: &KeeperSpec) -> io::Result<()> {
        let mut options = File::options();
        let file = options
            .create(true)
            .write(true)
            .truncate(false)
            .open(self.report_path())?;
        // A probe by `is_running` may hold the lock for an instant.
        file.lock()?;
        Report::new(spec.id, self.log().end()).write(&file)?;

        let (mut ours, theirs) = UnixStream::pair()?;
        // This path works even after an upgrade has replaced the program's file.
        let mut command = Command::new("/proc/self/exe");
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"ZWERM_")) {
            command.env_remove(name);
        }
        let mut keeper = command
            .arg0(&*PROCESS_NAME.to_string_lossy())
            .arg("keep")
            .arg(&self.folder)
            .env(TASK_VARIABLE, spec.task.as_str())
            .stdin(OwnedFd::from(theirs))
            .stdout(file)
            .stderr(Stdio::null())
            .spawn()?;
        // This closes the agent's copies of the lock and of the socket.
        drop(command);
        std::thread::Builder::new().spawn(move || keeper.wait())?;

        ours.write_all(&serde_json::to_vec(spec)?)?;
        ours.shutdown(Shutdown::Write)?;
        ours.read_to_end(&mut Vec::new()).map(drop)
    }

    /// The report of the present keeper, or of the last.
    pub fn report(&self) -> Option<Report> {
        Report::read(&self.report_path())
    }

    pub fn is_running(&self) -> bool {
        File::open(self.report_path()).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// Returns when no keeper runs, and nothing is left of the last one's processes.
    pub fn await_end(&self) {
        if let Ok(file) = File::open(self.report_path()) {
            while file
                .lock_shared()
                .is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
            {}
        }
        if self
            .report()
            .is_some_and(|report| report.termination.is_none())
        {
            self.kill_orphans();
        }
    }

    /// Asks the keeper to end the command's process tree.
    pub fn stop(&self) {
        if !self.report_path().exists() {
            return self.kill_orphans();
        }
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
    }

    /// Has the keeper take the stacks of the command's processes. It may read their memory where
    /// the agent may not, since it is their ancestor.
    pub fn stacks(&self) -> io::Result<Vec<ProcessStack>> {
        let path = self.folder.join(STACKS_FILE);
        fs::remove_file(&path).ok();
        self.signal(Signal::USR1);
        let began = Instant::now();
        while self.is_running() && began.elapsed() < STACKS_TIMEOUT {
            if let Ok(bytes) = fs::read(&path) {
                return Ok(serde_json::from_slice(&bytes)?);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(io::Error::other(
            "it has ended, or its keeper gives no answer",
        ))
    }

    fn signal(&self, signal: Signal) {
        // A keeper that has only just started has not reported yet.
        while self.is_running() {
            if let Some(pid) = self
                .report()
                .and_then(|report| Pid::from_raw(report.keeper_pid?))
            {
                kill_process(pid, signal).ok();
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Kills the processes of a keeper that was itself killed, or whose folder has been deleted.
    pub fn kill_orphans(&self) {
        let folder = self.folder.to_string_lossy();
        let is_ours =
            |pid: &i32| procfs::variable(*pid, FOLDER_VARIABLE).as_deref() == Some(&folder);
        loop {
            let mut orphans: Vec<_> = procfs::all_pids().into_iter().filter(is_ours).collect();
            let descendants: Vec<_> = orphans
                .iter()
                .flat_map(|pid| procfs::descendants(*pid))
                .collect();
            orphans.extend(descendants);
            let kill = |pid: &Pid| kill_process(*pid, Signal::KILL).is_ok();
            if orphans
                .into_iter()
                .filter_map(Pid::from_raw)
                .filter(kill)
                .count()
                == 0
            {
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn report_path(&self) -> PathBuf {
        self.folder.join("keeper.json")
    }
}
