//! A cluster of real agents on this machine's loopback, with all their files in one folder. `zwerm
//! local` and the demo start and stop it.
//!
//! Start at `LocalCluster::up` and `down`.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration as StdDuration, Instant};

use anyhow::{Context as _, Result, bail};
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::net::TcpSocket;
use zwerm_core::cluster::{Duration, Role, list};
use zwerm_local::{files, paths};
use zwerm_proto::{Failure, FailureKind};

use crate::client::{Access, Connection, Context, Session, Subscription};

pub const CONFIG_FILE: &str = "local.json";
const DEFAULT_NODES: usize = 4;
const START_LIMIT: StdDuration = StdDuration::from_secs(60);
const STOP_LIMIT: StdDuration = StdDuration::from_secs(8);
const POLL: StdDuration = StdDuration::from_millis(20);

/// What a later `up` needs to start the same agents again.
#[derive(Default, Serialize, Deserialize)]
struct Config {
    version: u32,
    /// The ports of n0, n1, and so on.
    ports: Vec<u16>,
    /// The `KEY=VALUE` settings from `--set`.
    set: Vec<String>,
}

/// A handle to such a cluster's folder. Its agents may have been started by another process.
pub struct LocalCluster {
    dir: PathBuf,
}

impl LocalCluster {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            dir: std::path::absolute(dir)?,
        })
    }

    pub fn context_path(&self) -> PathBuf {
        self.dir.join("context.toml")
    }

    pub fn socket(&self, node: usize) -> PathBuf {
        self.state_dir(node).join(paths::SOCKET)
    }

    /// Starts the agents that are not running, and waits until all see one another. Returns the
    /// number of agents, and the processes that it started.
    ///
    /// `settings` are `KEY=VALUE` pairs for the agents. `adapt` may change how each is started.
    pub async fn up(
        &self,
        name: &str,
        nodes: Option<u16>,
        settings: Vec<String>,
        adapt: impl Fn(&mut Command) -> std::io::Result<()>,
    ) -> Result<(usize, Vec<Child>)> {
        fs::create_dir_all(self.dir.join("data"))
            .with_context(|| format!("cannot make {}", self.dir.display()))?;
        // A second `up` in the same folder waits here until the first returns.
        let folder_lock = File::open(&self.dir)?;
        folder_lock.lock()?;
        let mut config = self.read_config()?.unwrap_or(Config {
            version: 1,
            ..Config::default()
        });
        let total = match nodes {
            Some(nodes) => nodes.into(),
            None if config.ports.is_empty() => DEFAULT_NODES,
            None => config.ports.len(),
        };
        // These are held until the agents listen, so that no other cluster picks the same ports.
        let mut reservations = Vec::new();
        while config.ports.len() < total {
            let reservation = reserve_free_port(&config.ports)?;
            config.ports.push(reservation.local_addr()?.port());
            reservations.push(reservation);
        }
        let addresses: Vec<_> = config
            .ports
            .iter()
            .map(|port| format!("127.0.0.1:{port}"))
            .collect();
        let token = self.prepare_context(name, &addresses[..addresses.len().min(4)])?;
        self.write_config(&config)?;
        let have_same_key = |a: &str, b: &str| a.split('=').next() == b.split('=').next();
        config
            .set
            .retain(|old| !settings.iter().any(|new| have_same_key(old, new)));
        config.set.extend(settings);
        let start = |node: usize| {
            let mut command = self.agent_command(node, &addresses[node], &config.set)?;
            // An agent that has its key ignores the token.
            adapt(command.env("ZWERM_JOIN", &token))?;
            let program = command.get_program().display().to_string();
            command
                .spawn()
                .with_context(|| format!("cannot start {program}"))
        };
        let mut started = BTreeMap::new();
        if let Err(error) = self.start_all(total, start, &mut started).await {
            for child in started.values_mut() {
                child.kill().and_then(|()| child.wait()).ok();
            }
            return Err(error);
        }
        // The new settings are saved only now that the agents have accepted them.
        self.write_config(&config)?;
        Ok((total, started.into_values().collect()))
    }

    /// Stops the agents with SIGTERM, or failing that SIGKILL, and then their tasks. Returns how many were running.
    pub async fn down(&self) -> Result<usize> {
        let config = self
            .read_config()?
            .with_context(|| format!("{} holds no local cluster", self.dir.display()))?;
        let nodes = 0..config.ports.len();
        let running = || nodes.clone().filter_map(|node| self.pid(node));
        let stopped = running().count();
        // A frozen agent handles its SIGTERM only after a SIGCONT.
        for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
            for pid in running() {
                for &signal in signals {
                    kill_process(pid, signal).ok();
                }
            }
            let began = Instant::now();
            while nodes.clone().any(|node| self.is_running(node)) && began.elapsed() < STOP_LIMIT {
                tokio::time::sleep(POLL).await;
            }
        }
        if running().next().is_some() {
            bail!(
                "cannot stop the agents with pids {}",
                list(running().map(Pid::as_raw_nonzero))
            );
        }
        self.stop_tasks().await?;
        Ok(stopped)
    }

    /// The state folders of the nodes that have had a task.
    pub fn folders_with_tasks(&self) -> Result<Vec<PathBuf>> {
        let nodes = self.read_config()?.unwrap_or_default().ports.len();
        let folders = (0..nodes).map(|node| self.state_dir(node));
        Ok(folders
            .filter(|folder| folder.join(paths::TASKS).exists())
            .collect())
    }

    /// Stops the tasks, which outlive their agents.
    async fn stop_tasks(&self) -> Result<()> {
        let stop = async |folder: PathBuf| {
            let mut command = tokio::process::Command::new(agent_program()?);
            let output = command.arg("stop-tasks").arg(&folder).output().await?;
            let said = String::from_utf8_lossy(&output.stderr);
            anyhow::ensure!(
                output.status.success(),
                "cannot stop the tasks of {}: {said}",
                folder.display()
            );
            Ok(())
        };
        join_all(self.folders_with_tasks()?.into_iter().map(stop))
            .await
            .into_iter()
            .collect()
    }

    /// Sends an agent SIGKILL. Returns whether it was running.
    pub fn kill(&self, node: usize) -> bool {
        self.pid(node)
            .is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
    }

    fn state_dir(&self, node: usize) -> PathBuf {
        self.dir.join(format!("n{node}"))
    }

    fn log_path(&self, node: usize) -> PathBuf {
        self.state_dir(node).join("agent.log")
    }

    /// Whether that node's agent runs, which is so while it holds the lock in its state folder.
    fn is_running(&self, node: usize) -> bool {
        File::open(self.state_dir(node).join(paths::LOCK))
            .is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// The pid of a running agent. `None` for any other, whose old pid file may name another
    /// process by now.
    fn pid(&self, node: usize) -> Option<Pid> {
        let text = fs::read_to_string(self.state_dir(node).join(paths::PID)).ok()?;
        let pid: i32 = text.trim().parse().ok()?;
        if pid > 1 && self.is_running(node) {
            Pid::from_raw(pid)
        } else {
            None
        }
    }

    fn read_config(&self) -> Result<Option<Config>> {
        let path = self.dir.join(CONFIG_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let cannot_read = || format!("cannot read {}", path.display());
        let text = files::read_text(&path).with_context(cannot_read)?;
        Ok(Some(serde_json::from_str(&text).with_context(cannot_read)?))
    }

    fn write_config(&self, config: &Config) -> Result<()> {
        let bytes = serde_json::to_vec(config)?;
        Ok(files::replace(
            &self.dir.join(CONFIG_FILE),
            files::ORDINARY,
            &bytes,
        )?)
    }

    /// Makes the context if there is none, and returns a token with which the agents can join.
    fn prepare_context(&self, name: &str, addresses: &[String]) -> Result<String> {
        let path = self.context_path();
        if !path.exists() {
            Context::for_new_cluster(&path, name, addresses.to_vec()).save()?;
        } else if !self.dir.join(CONFIG_FILE).exists() {
            let text = format!("{} is not that of a local cluster", path.display());
            bail!(Failure::usage(text).hint("use another --dir"));
        }
        let authority = Context::load(&path)?.authority;
        let authority =
            authority.with_context(|| format!("{} has lost its authority key", path.display()))?;
        let invitation = authority.invite(Role::Node, Some(Duration::from_secs(3_600)), addresses);
        Ok(invitation.to_token())
    }

    /// The command that starts one agent.
    fn agent_command(&self, node: usize, address: &str, settings: &[String]) -> Result<Command> {
        let state_dir = self.state_dir(node);
        fs::create_dir_all(&state_dir)?;
        let log = OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.log_path(node))?;
        let mut command = Command::new(agent_program()?);
        let roots = toml::Value::from(vec![self.dir.join("data").to_string_lossy().into_owned()]);
        command
            .args(["--config", "/dev/null"])
            .args(["--name", &format!("n{node}")])
            .args(["--listen", address])
            .args(["--set", &format!("data.roots={roots}")])
            .args(["--set", "tasks.enabled=true"])
            .arg("--state-dir")
            .arg(state_dir)
            .args(settings.iter().flat_map(|setting| ["--set", setting]))
            .env_remove("ZWERM_ADVERTISE")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .process_group(0);
        Ok(command)
    }

    /// Starts the missing agents, and waits until each sees all the others. Missing agents are
    /// looked for on every pass, since an agent that was just killed holds its lock a little
    /// longer.
    async fn start_all(
        &self,
        total: usize,
        start: impl Fn(usize) -> Result<Child>,
        started: &mut BTreeMap<usize, Child>,
    ) -> Result<()> {
        let began = Instant::now();
        // The agents below this number see all the others.
        let mut checked = 0;
        while checked < total {
            for node in 0..total {
                if let Some(child) = started.get_mut(&node) {
                    if let Some(status) = child.try_wait()? {
                        bail!(self.startup_failure(node, status.code()));
                    }
                } else if !self.is_running(node) {
                    started.insert(node, start(node)?);
                    checked = 0;
                }
            }
            match self.check_sees_all(checked, total).await {
                Ok(()) => checked += 1,
                Err(_) if began.elapsed() < START_LIMIT => tokio::time::sleep(POLL).await,
                Err(obstacle) => {
                    let failure = FailureKind::TimedOut
                        .because(format!("the agents did not all meet: {obstacle}"));
                    bail!(failure.hint(format!("see {}", self.log_path(checked).display())));
                }
            }
        }
        Ok(())
    }

    /// Asks one agent, and fails unless it sees all `total` nodes as up.
    async fn check_sees_all(&self, node: usize, total: usize) -> Result<()> {
        let connection =
            Connection::open(Access::Socket(self.socket(node)), Subscription::StateOnly);
        let cluster_state = Session::begin(connection).await?.cluster_state;
        let is_unseen = |name: &String| cluster_state.up().all(|up| up.name.as_str() != name);
        match (0..total).map(|other| format!("n{other}")).find(is_unseen) {
            Some(other) => bail!("n{node} does not see {other}"),
            None => Ok(()),
        }
    }

    /// Why an agent exited, from the `error:` and `hint:` lines at the end of its log.
    fn startup_failure(&self, node: usize, exit_status: Option<i32>) -> Failure {
        let path = self.log_path(node);
        let log = fs::read_to_string(&path).unwrap_or_default();
        let mut last_lines = log.lines().rev().peekable();
        let hint = last_lines
            .next_if(|line| line.starts_with("hint: "))
            .and_then(|line| line.strip_prefix("hint: "));
        let error = last_lines
            .next()
            .and_then(|line| line.strip_prefix("error: "))
            .unwrap_or("it stopped");
        let kind = match exit_status {
            Some(2) => FailureKind::Usage,
            _ => FailureKind::Failed,
        };
        kind.because(format!("n{node} did not start: {error}"))
            .hint(hint.map_or(format!("see {}", path.display()), str::to_owned))
    }
}

/// The `zwermd` beside this program, or else the one on the PATH.
fn agent_program() -> Result<PathBuf> {
    let beside = std::env::current_exe()?.with_file_name("zwermd");
    Ok(if beside.exists() {
        beside
    } else {
        "zwermd".into()
    })
}

/// Reserves a free loopback port. It is below the range that the kernel gives to outgoing
/// connections, so that it is still free when a dead agent is started again.
fn reserve_free_port(taken: &[u16]) -> Result<TcpSocket> {
    (0..1_000)
        .map(|_| rand::random_range(10_000..32_000))
        .filter(|port| !taken.contains(port))
        .find_map(|port| reserve_port(port).ok())
        .context("no loopback port is free")
}

/// Holds a port against other reservations, while an agent can still listen on it.
fn reserve_port(port: u16) -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    // Without SO_REUSEADDR, this fails if any socket has the port. Setting it afterwards admits the
    // agent's listener, which sets it too.
    socket.bind(([127, 0, 0, 1], port).into())?;
    socket.set_reuseaddr(true)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reserved_port_is_refused_to_another_cluster_but_not_to_its_agent() {
        let reservation = reserve_free_port(&[]).unwrap();
        let address = reservation.local_addr().unwrap();
        let refusal = reserve_port(address.port()).unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::AddrInUse);
        tokio::net::TcpListener::bind(address).await.unwrap();
    }
}
