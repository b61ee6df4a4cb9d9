//! Tells from `/proc` whether a process is running, stopped or gone.
//!
//! The process's socket cannot tell: a stopped process keeps it open, and so does the forked child
//! of a dead process. Nor can a heartbeat, since a trainer that is merely busy may send none for
//! minutes.
//!
//! Open a [`Process`] once, and poll [`Process::state`].

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

/// The index of `num_threads` among the fields that follow the name in `/proc/PID/stat`.
const NUM_THREADS_FIELD: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    Running,
    /// Stopped by a signal or a debugger, without having run since the last check, or frozen by its
    /// cgroup.
    Stopped,
    Gone,
}

/// A watch on one process, usually a trainer.
pub struct Process {
    /// The open `/proc/PID/stat`, which keeps referring to this process even if its id is reused.
    stat: File,
    /// The open `cgroup.events` of its cgroup, which says whether that is frozen.
    cgroup_events: Option<File>,
    /// What `stat` held at the last check. If that has changed, the process has run since.
    last_stat: String,
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let group = groups.lines().find_map(|line| line.strip_prefix("0::"));
        Ok(Self {
            stat: File::open(format!("/proc/{pid}/stat"))?,
            cgroup_events: group
                .and_then(|path| File::open(format!("/sys/fs/cgroup{path}/cgroup.events")).ok()),
            last_stat: String::new(),
        })
    }

    /// Checks the process now. A stop by a signal shows only from the second check after it.
    pub fn state(&mut self) -> ProcessState {
        let stat = match contents(&self.stat) {
            Ok(stat) => stat,
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => {
                return ProcessState::Gone;
            }
            Err(_) => return ProcessState::Running,
        };
        // The fields follow the program's name, which may hold anything.
        let fields: Vec<_> = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        let state = fields.first().copied();
        let threads = fields.get(NUM_THREADS_FIELD).copied();
        let is_frozen = |events| contents(events).is_ok_and(|text| text.contains("frozen 1"));
        let observed = match state {
            // A zombie whose other threads still run is not gone yet.
            Some("Z" | "X") if matches!(threads, Some("0" | "1")) => ProcessState::Gone,
            Some("T" | "t") if stat == self.last_stat => ProcessState::Stopped,
            _ if self.cgroup_events.as_ref().is_some_and(is_frozen) => ProcessState::Stopped,
            _ => ProcessState::Running,
        };
        self.last_stat = stat;
        observed
    }
}

fn contents(file: &File) -> io::Result<String> {
    let mut bytes = [0; 1_024];
    let length = file.read_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes[..length]).into_owned())
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::{Duration, Instant};

    use rustix::process::{Pid, Signal, kill_process};

    use super::*;

    #[test]
    fn a_process_is_seen_to_stop_continue_and_exit() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let mut process = Process::open(child.id().cast_signed()).unwrap();
        let began = Instant::now();
        for (signal, expected) in [
            (Signal::STOP, ProcessState::Stopped),
            (Signal::CONT, ProcessState::Running),
            (Signal::KILL, ProcessState::Gone),
        ] {
            kill_process(Pid::from_child(&child), signal).unwrap();
            while process.state() != expected {
                assert!(
                    began.elapsed() < Duration::from_secs(30),
                    "never {expected:?}"
                );
                std::thread::yield_now();
            }
        }
        child.wait().unwrap();
        assert_eq!(process.state(), ProcessState::Gone);
    }
}
