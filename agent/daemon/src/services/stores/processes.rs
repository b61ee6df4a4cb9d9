//! Which process of this machine is at the other end of a connection, and which rank it has.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use zwerm_core::store::Process;
use zwerm_local::{ProcessState, tcp_peer};

/// The process that holds each of those sockets, which are given by their inodes.
pub fn find(sockets: BTreeSet<u64>) -> BTreeMap<u64, Process> {
    let process = |(socket, pid)| {
        let rank = rank(pid);
        let pid = Some(pid);
        (socket, Process { pid, rank })
    };
    tcp_peer::holders(sockets)
        .into_iter()
        .map(process)
        .collect()
}

pub fn is_alive(pid: u32) -> bool {
    let process = zwerm_local::Process::open(pid as i32);
    process.is_ok_and(|mut process| process.state() != ProcessState::Gone)
}

/// The process's `RANK` variable, which torchrun sets. `None` if it has none, or cannot be read.
fn rank(pid: u32) -> Option<u32> {
    let variables = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let value = variables
        .split(|byte| *byte == 0)
        .find_map(|variable| variable.strip_prefix(b"RANK="))?;
    std::str::from_utf8(value).ok()?.parse().ok()
}
