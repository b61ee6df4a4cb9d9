//! A state folder whose agent `zwerm up` has installed: its extra files, and its running processes.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use zwerm_local::{Connection, files, paths};
use zwerm_proto::host::{Dial, Tunnel};
use zwerm_proto::local::{Reply, Request};

use crate::node::state::{FORMAT, Versioned};
use crate::node::supervisor::log_file::LogFolder;

/// How long a process gets after each signal. An agent finishes its exchange first.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How the agent is to be run. It is stored as `host.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostConfig {
    /// The folder of the programs.
    pub programs: PathBuf,
    /// `KEY=VALUE` pairs.
    pub settings: Vec<String>,
    /// Each tunnel, with the loopback port of its near end.
    pub tunnels: Vec<(u16, Tunnel)>,
}

impl HostConfig {
    pub fn tunnel_addresses(&self) -> Vec<String> {
        self.tunnels
            .iter()
            .map(|(port, _)| format!("127.0.0.1:{port}"))
            .collect()
    }
}

pub struct Installation {
    pub folder: PathBuf,
}

impl Installation {
    pub fn at(path: &Path) -> Result<Self> {
        let folder = path
            .canonicalize()
            .with_context(|| format!("there is no state folder {}", path.display()))?;
        Ok(Self { folder })
    }

    /// Names this installation in the user's systemd units, crontab and authorized keys.
    pub fn label(&self) -> String {
        let name = self
            .folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        format!(
            "zwerm-{}",
            paths::name_from(&name).map_or(String::new(), |name| name.to_string())
        )
    }

    /// A link to the folder of the programs, which stays the same across upgrades.
    pub fn programs_link(&self) -> PathBuf {
        self.folder.join(paths::PROGRAMS)
    }

    /// The output of the agent and of its tunnels.
    pub fn log(&self) -> LogFolder {
        LogFolder::new(&self.folder.join("log"))
    }

    /// The watchdog holds this file locked, and has its pid in it.
    pub fn watchdog_lock(&self) -> PathBuf {
        self.folder.join("host.lock")
    }

    pub fn config(&self) -> Result<HostConfig> {
        let path = self.folder.join("host.json");
        if !path.exists() {
            return Ok(HostConfig::default());
        }
        let read = || {
            anyhow::Ok(serde_json::from_str::<Versioned<HostConfig>>(
                &files::read_text(&path)?,
            )?)
        };
        Ok(read()
            .with_context(|| format!("cannot read {}", path.display()))?
            .contents)
    }

    pub fn save_config(&self, config: &HostConfig) -> Result<()> {
        let path = self.folder.join("host.json");
        let bytes = serde_json::to_vec(&Versioned {
            version: FORMAT,
            contents: config,
        })?;
        files::replace(&path, files::SECRET, &bytes)
            .with_context(|| format!("cannot write {}", path.display()))?;
        let link = self.programs_link();
        fs::remove_file(&link).ok();
        Ok(std::os::unix::fs::symlink(&config.programs, link)?)
    }

    /// Waits until no other installation of this user is being changed. They share ports, a crontab
    /// and authorized keys.
    pub fn take_turn(&self) -> Result<File> {
        let lock = File::create(self.folder.with_file_name("hosts.lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    pub fn has_watchdog(&self) -> bool {
        is_locked(&self.watchdog_lock())
    }

    pub fn has_agent(&self) -> bool {
        is_locked(&self.folder.join(paths::LOCK))
    }

    /// Ends the watchdog, and with it the agent and the tunnels. Tasks go on.
    pub fn stop(&self) -> Result<()> {
        stop_holder(&self.watchdog_lock(), &self.watchdog_lock())?;
        stop_holder(
            &self.folder.join(paths::LOCK),
            &self.folder.join(paths::PID),
        )
    }

    /// Has the agent dial those addresses. Returns where it listens, and the result of each dial.
    pub async fn introduce(&self, addresses: Vec<String>) -> Result<(SocketAddr, Vec<Dial>)> {
        let asking = async {
            let mut agent = Connection::open(&self.folder.join(paths::SOCKET)).await?;
            anyhow::Ok(agent.ask(&Request::Introduce { addresses }, &[]).await?)
        };
        match tokio::time::timeout(ANSWER_TIMEOUT, asking)
            .await
            .context("its agent does not answer")??
        {
            Reply::Introduced { listening, dials } => Ok((listening.parse()?, dials)),
            _ => bail!("its agent gave an answer to another request"),
        }
    }

    /// The agent's address, as this host dials it.
    pub async fn local_address(&self) -> Result<String> {
        let (mut listening, _) = self.introduce(Vec::new()).await?;
        if listening.ip().is_unspecified() {
            listening.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok(listening.to_string())
    }
}

fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
}

/// Ends the process that holds `lock`, with SIGTERM or failing that SIGKILL.
fn stop_holder(lock: &Path, pid_file: &Path) -> Result<()> {
    for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
        let began = Instant::now();
        let mut is_signalled = false;
        while is_locked(lock) && began.elapsed() < STOP_TIMEOUT {
            // A process that has only just started has not written its pid yet.
            let text = fs::read_to_string(pid_file).unwrap_or_default();
            if let Some(pid) = text
                .trim()
                .parse()
                .ok()
                .and_then(Pid::from_raw)
                .filter(|_| !is_signalled)
            {
                is_signalled = signals
                    .iter()
                    .all(|signal| kill_process(pid, *signal).is_ok());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    if is_locked(lock) {
        bail!(
            "the process that holds {} cannot be stopped from this host",
            lock.display()
        );
    }
    Ok(())
}
