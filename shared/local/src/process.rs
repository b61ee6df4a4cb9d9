//! Whether the process at the other end of a connection still runs.
//!
//! Its socket does not tell: a stopped process keeps it open, and so does a dead one's forked
//! child. Nor could a heartbeat, since a trainer that is only busy may send none for minutes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Running,
    /// By a signal, a debugger or its control group, and it has not run since the last look.
    Stopped,
    Gone,
}

pub struct Process {
    /// An open file goes on meaning this process, even when its id is used again.
    stat: File,
    cgroup_events: Option<File>,
    last: String,
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let group = groups.lines().find_map(|line| line.strip_prefix("0::"));
        Ok(Self {
            stat: File::open(format!("/proc/{pid}/stat"))?,
            cgroup_events: group
                .and_then(|path| File::open(format!("/sys/fs/cgroup{path}/cgroup.events")).ok()),
            last: String::new(),
        })
    }

    pub fn condition(&mut self) -> Condition {
        let stat = match contents(&self.stat) {
            Ok(stat) => stat,
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => {
                return Condition::Gone;
            }
            Err(_) => return Condition::Running,
        };
        // The fields follow the program's name, which may hold anything.
        let fields: Vec<_> = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        let (state, threads) = (fields.first().copied(), fields.get(17).copied());
        let frozen = |events| contents(events).is_ok_and(|text| text.contains("frozen 1"));
        let condition = match state {
            Some("Z" | "X") if matches!(threads, Some("0" | "1")) => Condition::Gone,
            Some("T" | "t") if stat == self.last => Condition::Stopped,
            _ if self.cgroup_events.as_ref().is_some_and(frozen) => Condition::Stopped,
            _ => Condition::Running,
        };
        self.last = stat;
        condition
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
    fn a_process_is_seen_to_stop_go_on_and_end() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let mut process = Process::open(child.id().cast_signed()).unwrap();
        let began = Instant::now();
        for (signal, expected) in [
            (Signal::STOP, Condition::Stopped),
            (Signal::CONT, Condition::Running),
            (Signal::KILL, Condition::Gone),
        ] {
            kill_process(Pid::from_child(&child), signal).unwrap();
            while process.condition() != expected {
                assert!(
                    began.elapsed() < Duration::from_secs(30),
                    "never {expected:?}"
                );
                std::thread::yield_now();
            }
        }
        child.wait().unwrap();
        assert_eq!(process.condition(), Condition::Gone);
    }
}
