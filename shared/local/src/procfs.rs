//! Facts about other processes, from `/proc`. A process may end at any moment, so each is optional.

use std::collections::BTreeMap;
use std::fs;

/// The fields of `/proc/PID/stat` after the program's name, which may hold anything.
fn stat_field(pid: i32, index: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let field = stat.rsplit(')').next()?.split_whitespace().nth(index)?;
    Some(field.to_owned())
}

/// The strings of a file in which each ends with a NUL.
fn strings(pid: i32, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.split_terminator('\0').map(str::to_owned).collect()
}

pub fn parent(pid: i32) -> Option<i32> {
    stat_field(pid, 1)?
        .parse()
        .ok()
        .filter(|parent| *parent > 0)
}

/// The program and its arguments. Empty if the process has ended.
pub fn command_line(pid: i32) -> Vec<String> {
    strings(pid, "cmdline")
}

/// A variable of the environment that the process was started with.
pub fn variable(pid: i32, name: &str) -> Option<String> {
    let value = |entry: &String| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    strings(pid, "environ").iter().find_map(value)
}

pub fn resident_bytes(pid: i32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}

/// Whether a signal or a debugger has stopped it.
pub fn is_stopped(pid: i32) -> bool {
    matches!(stat_field(pid, 0).as_deref(), Some("T" | "t"))
}

/// What the kernel says that the process does, such as `sleeping in pipe_read`.
pub fn kernel_state(pid: i32) -> String {
    let state = match stat_field(pid, 0).as_deref() {
        Some("R") => return "running".to_owned(),
        Some("T" | "t") => return "stopped by a signal or a debugger".to_owned(),
        None | Some("Z" | "X") => return "gone".to_owned(),
        Some("D") => "waiting for a device",
        Some(_) => "sleeping",
    };
    match fs::read_to_string(format!("/proc/{pid}/wchan")) {
        Ok(function) if function.len() > 1 => format!("{state} in {function}"),
        _ => state.to_owned(),
    }
}

pub fn all_pids() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// The children of `root`, their children, and so on, with parents first.
pub fn descendants(root: i32) -> Vec<i32> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for pid in all_pids() {
        children.entry(parent(pid)).or_default().push(pid);
    }
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children.remove(&Some(pid)).unwrap_or_default());
        next += 1;
    }
    found.split_off(1)
}
