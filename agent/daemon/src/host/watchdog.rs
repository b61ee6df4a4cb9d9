//! `zwermd host run`: runs the agent and its ssh tunnels, restarts each when it ends, and keeps their
//! output in a bounded log. systemd, cron and `zwerm up` all start this.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use zwerm_proto::FailureKind;

use super::installation::{HostConfig, Installation, POLL_INTERVAL};
use super::{login, tunnels};
use crate::node::supervisor::output::copy_to_log;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A process that has run this long resets its backoff.
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// How long a process has between SIGTERM and SIGKILL.
const STOP_GRACE: Duration = Duration::from_secs(15);

/// Starts the watchdog with nothing of this login, so that ssh can end and the watchdog goes on.
pub fn start_detached(installation: &Installation) -> Result<()> {
    let mut command = std::process::Command::new(installation.programs_link().join("zwermd"));
    command
        .args(["host", "run"])
        .arg(&installation.folder)
        .current_dir(&installation.folder);
    let spawned = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    spawned.map(drop).context("cannot start its agent")
}

pub async fn run(installation: Installation) -> Result<()> {
    // This fails under systemd and in a shell's job, which need no session of their own.
    rustix::process::setsid().ok();
    let mut terminate = signal(SignalKind::terminate())?;
    let _lock = lock(&installation).await?;
    let config = installation.config()?;
    let (reader, output) = io::pipe()?;
    let mut log = installation.log().writer();
    let (logged, is_logged) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        copy_to_log(reader, &mut log);
        logged.send(()).ok();
    });

    let stop = CancellationToken::new();
    let running = async {
        let variables = login::environment(&installation.folder).await;
        let mut agent = agent_command(&installation, &config)?;
        agent.env_clear().envs(variables);
        let running_agent = async {
            // Wrong settings, and a key that is refused, are not mended by trying again.
            let final_statuses =
                [FailureKind::Usage, FailureKind::Denied].map(|kind| kind.exit_status().into());
            keep_running(agent, &output, &final_statuses, &stop).await;
            stop.cancel();
        };
        let tunnels = config
            .tunnels
            .iter()
            .map(|(port, tunnel)| tunnels::command(&installation, *port, tunnel));
        let running_tunnels =
            join_all(tunnels.map(|tunnel| keep_running(tunnel, &output, &[], &stop)));
        tokio::join!(running_agent, running_tunnels);
        anyhow::Ok(())
    };
    let stopping = async {
        terminate.recv().await;
        stop.cancel();
        std::future::pending().await
    };
    let result = tokio::select! {
        result = running => result,
        never = stopping => never,
    };
    drop(output);
    tokio::time::timeout(FIRST_BACKOFF, is_logged).await.ok();
    result
}

async fn lock(installation: &Installation) -> Result<File> {
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(installation.watchdog_lock())?;
    // A probe may hold the lock for an instant.
    for _ in 0..10 {
        if file.try_lock().is_ok() {
            file.set_len(0)?;
            writeln!(file, "{}", std::process::id()).ok();
            return Ok(file);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    anyhow::bail!(
        "the agent of {} is running already",
        installation.folder.display()
    )
}

/// The agent is tethered, so that it ends if the watchdog is killed.
fn agent_command(installation: &Installation, config: &HostConfig) -> Result<Command> {
    let mut command = Command::new(config.programs.join("zwermd"));
    command
        .arg("--tether")
        .arg("--state-dir")
        .arg(&installation.folder)
        .current_dir(&installation.folder);
    let identity = crate::node::state::stored_identity(&installation.folder);
    command.args([
        "--name",
        identity.context("the node has no key")?.name.as_str(),
    ]);
    command.args(["--set", "tasks.enabled=true"]);
    if !config.tunnels.is_empty() {
        command.args([
            "--set",
            &format!("net.peers={}", config.tunnel_addresses().join(",")),
        ]);
    }
    command.args(
        config
            .settings
            .iter()
            .flat_map(|setting| ["--set", setting]),
    );
    Ok(command)
}

/// Runs the command again whenever it ends, until it ends with a final status or `stop` is cancelled.
async fn keep_running(
    mut command: Command,
    mut output: &PipeWriter,
    final_statuses: &[i32],
    stop: &CancellationToken,
) {
    let program = command.as_std().get_program().display().to_string();
    let mut backoff = FIRST_BACKOFF;
    while !stop.is_cancelled() {
        let began = Instant::now();
        match run_once(&mut command, output, stop).await {
            Ok(status)
                if stop.is_cancelled()
                    || status
                        .code()
                        .is_some_and(|code| final_statuses.contains(&code)) =>
            {
                return;
            }
            Ok(status) => writeln!(
                output,
                "zwerm: {program} has ended ({status}), and is started again"
            ),
            Err(error) => writeln!(output, "error: cannot start {program}: {error}"),
        }
        .ok();
        if began.elapsed() >= STABLE_AFTER {
            backoff = FIRST_BACKOFF;
        }
        stop.run_until_cancelled(tokio::time::sleep(backoff)).await;
        backoff = (backoff * 2).min(MAX_BACKOFF);
    }
}

async fn run_once(
    command: &mut Command,
    output: &PipeWriter,
    stop: &CancellationToken,
) -> io::Result<std::process::ExitStatus> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .spawn()?;
    // Waiting for the child would close this.
    let _tether = child.stdin.take();
    if let Some(status) = stop.run_until_cancelled(child.wait()).await {
        return status;
    }
    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
        kill_process(pid, Signal::TERM)?;
        kill_process(pid, Signal::CONT)?;
    }
    if tokio::time::timeout(STOP_GRACE, child.wait())
        .await
        .is_err()
    {
        child.kill().await?;
    }
    child.wait().await
}
