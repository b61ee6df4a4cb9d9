//! The keeper's own side: `zwermd keep FOLDER`. Its standard input is a socket to the agent, and
//! its standard output is the locked report.
//!
//! SIGTERM has it end the process tree, and SIGUSR1 has it take the stacks.

use std::fs::File;
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};
use zwerm_core::cluster::shorten;
use zwerm_local::procfs;

use super::{FOLDER_VARIABLE, Keeper, KeeperSpec, PROCESS_NAME, STACKS_FILE, Termination, stacks};
use crate::node::supervisor::output::copy_to_log;

/// How long a task that is stopped has between SIGTERM and SIGKILL.
const STOP_GRACE: Duration = Duration::from_secs(10);
/// The same for what a command leaves behind when it exits.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
const KILL_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait for the last output. A process outside the task may hold the pipe open.
const OUTPUT_GRACE: Duration = Duration::from_secs(5);

pub fn run(folder: &Path) -> Result<()> {
    process::setsid()?;
    // A process that detaches itself then becomes this one's child, and not init's.
    process::set_child_subreaper(Some(process::getpid()))?;
    rustix::thread::set_name(PROCESS_NAME)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(keep(folder))
}

async fn keep(folder: &Path) -> Result<()> {
    let agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let report_file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let spec: KeeperSpec = serde_json::from_reader(BufReader::new(&agent))?;
    let keeper = Keeper::at(folder);
    let mut report = keeper.report().context("only an agent starts a keeper")?;
    let mut children = Children::listen()?;
    let mut stop = unix::signal(SignalKind::terminate())?;
    let mut stacks_wanted = unix::signal(SignalKind::user_defined1())?;

    let (output, pipe) = io::pipe()?;
    let (log_sender, log) = oneshot::channel();
    let mut writer = keeper.log().writer();
    std::thread::spawn(move || {
        copy_to_log(output, &mut writer);
        log_sender.send(writer).ok();
    });
    let began = Instant::now();
    let started = start(&spec, folder, pipe);
    report.keeper_pid = Some(process::getpid().as_raw_pid());
    report.command_pid = started.as_ref().ok().copied();
    report.write(&report_file).ok();

    let termination = match started {
        Err(error) => Termination::NotStarted(error),
        Ok(pid) => {
            agent.shutdown(Shutdown::Both).ok();
            loop {
                tokio::select! {
                    termination = children.await_exit(pid) => break termination,
                    _ = stop.recv() => break Termination::Stopped,
                    _ = stacks_wanted.recv() => stacks::write_in_background(folder.join(STACKS_FILE)),
                }
            }
        }
    };
    report.uptime = began.elapsed().into();
    let is_stopped = termination == Termination::Stopped;
    children
        .end_all(if is_stopped {
            STOP_GRACE
        } else {
            LEFTOVER_GRACE
        })
        .await;
    if let Ok(Ok(mut log)) = timeout(OUTPUT_GRACE, log).await
        && termination != Termination::Status(0)
    {
        log.note(&format!("it {termination}"));
    }
    report.termination = Some(termination);
    Ok(report.write(&report_file)?)
}

/// Starts the command in a process group of its own, and returns its pid.
fn start(spec: &KeeperSpec, folder: &Path, output: io::PipeWriter) -> Result<u32, String> {
    let (program, arguments) = spec.command.split_first().ok_or("there is no command")?;
    let spawn = || {
        Command::new(program)
            .args(arguments)
            .current_dir(&spec.directory)
            .envs(spec.variables.iter().cloned())
            .env(FOLDER_VARIABLE, folder)
            .env("PWD", &spec.directory)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(0)
            .spawn()
    };
    let child = spawn().map_err(|error| format!("{}: {error}", shorten(program, 200)))?;
    Ok(child.id())
}

/// The command, and the orphans that the keeper has adopted.
struct Children {
    exited: unix::Signal,
}

impl Children {
    fn listen() -> io::Result<Self> {
        let exited = unix::signal(SignalKind::child())?;
        Ok(Self { exited })
    }

    /// Reaps children until that one is among them. This is cancel safe.
    async fn await_exit(&mut self, awaited: u32) -> Termination {
        loop {
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if pid.as_raw_pid().cast_unsigned() == awaited {
                    let killed = || Termination::Signal(status.terminating_signal().unwrap_or(0));
                    return status
                        .exit_status()
                        .map_or_else(killed, Termination::Status);
                }
            }
            self.exited.recv().await;
        }
    }

    /// Returns when no child is left, and so no descendant either.
    async fn await_none(&mut self) {
        while Self::reap() {
            self.exited.recv().await;
        }
    }

    /// Reaps the children that have exited, and returns whether any is left.
    fn reap() -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                result => return result.is_ok(),
            }
        }
    }

    async fn end_all(&mut self, grace: Duration) {
        if !Self::reap() {
            return;
        }
        let mut deadline = Instant::now() + grace;
        // A frozen process handles its SIGTERM only after a SIGCONT.
        signal_descendants(&[Signal::TERM, Signal::CONT]);
        // A process may fork while it is being killed, so this repeats.
        while timeout_at(deadline, self.await_none()).await.is_err() {
            signal_descendants(&[Signal::KILL]);
            deadline = Instant::now() + KILL_INTERVAL;
        }
    }
}

fn signal_descendants(signals: &[Signal]) {
    let descendants = procfs::descendants(process::getpid().as_raw_pid());
    for pid in descendants.into_iter().filter_map(Pid::from_raw) {
        for &signal in signals {
            process::kill_process(pid, signal).ok();
        }
    }
}
