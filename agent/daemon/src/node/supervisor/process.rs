//! One child process: starting it, reading its output by lines, and ending it.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use zwerm_core::cluster::{Duration, sanitize};

use crate::node::clock;

/// Longer lines are split at this many bytes.
const MAX_LINE_BYTES: u64 = 4_096;
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How to start a process.
#[derive(Default)]
pub struct Spec {
    pub program: PathBuf,
    pub args: Vec<OsString>,
    /// Added to the agent's own environment.
    pub env: Vec<(&'static str, OsString)>,
    /// The process's standard input, in place of a pipe. The socket or the pipe closes when the
    /// agent exits, which tells the process to exit too.
    pub stdin_socket: Option<OwnedFd>,
    /// If false, standard output is inherited, so a reader of the agent's output sees its end only
    /// after the children have exited too. Standard error is always captured.
    pub captures_stdout: bool,
}

pub struct ChildProcess {
    child: Child,
    output: BufReader<Receiver>,
    /// What has been read of the next line.
    partial_line: Vec<u8>,
}

impl ChildProcess {
    /// Starts the process in a process group of its own, so a terminal's signals reach only the
    /// agent.
    pub fn spawn(spec: Spec) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let output = BufReader::new(Receiver::from_owned_fd(reader.into())?);
        let stdout = match spec.captures_stdout {
            true => writer.try_clone()?.into(),
            false => Stdio::inherit(),
        };
        let child = Command::new(spec.program)
            .args(spec.args)
            .envs(spec.env)
            .stdin(spec.stdin_socket.map_or_else(Stdio::piped, Stdio::from))
            .stdout(stdout)
            .stderr(writer)
            .process_group(0)
            .spawn()?;
        Ok(Self {
            child,
            output,
            partial_line: Vec::new(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the next line of output, or `None` at its end. This is cancel safe.
    pub async fn next_line(&mut self) -> Option<String> {
        let room = MAX_LINE_BYTES.saturating_sub(self.partial_line.len() as u64);
        let mut limited = (&mut self.output).take(room);
        limited
            .read_until(b'\n', &mut self.partial_line)
            .await
            .ok()?;
        let line = std::mem::take(&mut self.partial_line);
        (!line.is_empty()).then(|| sanitize(String::from_utf8_lossy(&line).trim_end()))
    }

    /// Closes the pipe to standard input, which asks the process to save its work and exit. A
    /// process with a `stdin_socket` has no such pipe.
    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Waits for the process to exit, and kills its process group if that takes longer than `grace`.
    pub async fn wait_or_kill(mut self, grace: Duration) -> io::Result<ExitStatus> {
        let deadline = clock::now() + grace;
        loop {
            match self.child.try_wait()? {
                Some(status) => return Ok(status),
                None if clock::now() >= deadline => {
                    kill_process_group(Pid::from_child(&self.child), Signal::KILL)?
                }
                None => {}
            }
            clock::sleep(EXIT_POLL_INTERVAL).await;
        }
    }
}
