//! Takes the stacks of a keeper's descendants. A Python process's are read from its memory, so it
//! need not have imported `zwerm`, and is neither paused nor signalled.

use std::path::PathBuf;

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};
use zwerm_core::inspection::{Frame, Thread};
use zwerm_local::{files, procfs};
use zwerm_proto::task::ProcessStack;

/// The processes beyond these get only the kernel's word on them. They are usually data loaders.
const MAX_READ: usize = 64;
const MAX_LISTED: usize = 1_024;
/// The stack of a running process may change while it is read, which fails the read.
const TRIES: usize = 5;

/// Writes the stacks to `path`, as JSON. The words of each `command` are separated by NULs.
pub fn write_in_background(path: PathBuf) {
    std::thread::spawn(move || {
        let pids = procfs::descendants(std::process::id().cast_signed());
        let stack = |(index, pid): (usize, i32)| {
            let python = (index < MAX_READ && is_python(pid)).then(|| python_stacks(pid));
            let state = || format!("It is {}.\n", procfs::kernel_state(pid));
            ProcessStack {
                pid: pid.cast_unsigned(),
                command: procfs::command_line(pid).join("\0"),
                member: None,
                text: match python {
                    Some(Ok(text)) => text,
                    Some(Err(error)) => format!("Its stack cannot be read: {error}. {}", state()),
                    None => state(),
                },
            }
        };
        let stacks: Vec<_> = pids
            .into_iter()
            .take(MAX_LISTED)
            .enumerate()
            .map(stack)
            .collect();
        files::replace(&path, files::SECRET, &serde_json::to_vec(&stacks)?)
    });
}

fn is_python(pid: i32) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let mut names = maps.lines().filter_map(|line| line.rsplit('/').next());
    names.any(|name| name.starts_with("python") || name.starts_with("libpython"))
}

fn python_stacks(pid: i32) -> anyhow::Result<String> {
    let config = Config {
        blocking: LockingStrategy::NonBlocking,
        ..Config::default()
    };
    let mut spy = PythonSpy::retry_new(pid, &config, TRIES as u64)?;
    let earlier = (1..TRIES).find_map(|_| spy.get_stack_traces().ok());
    let traces = earlier.map_or_else(|| spy.get_stack_traces(), Ok)?;
    let mut text = String::new();
    for trace in traces.into_iter().rev() {
        let frames = trace.frames.into_iter().rev().map(|frame| Frame {
            function: frame.name,
            file: frame.filename,
            line: frame.line.try_into().unwrap_or(0),
        });
        let thread = Thread {
            id: trace.thread_id,
            frames: frames.collect(),
        };
        text += &thread.to_string();
    }
    Ok(text)
}
