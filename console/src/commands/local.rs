//! `zwerm local`: real agents on this machine's loopback, with all their files in one folder.

use std::fs::{self, File, OpenOptions};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration as StdDuration, Instant};

use anyhow::{Context as _, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zwerm_core::cluster::{Duration, Role, count, list, shell_word};
use zwerm_local::{files, paths};
use zwerm_proto::FailureKind;

use super::session::Session;
use crate::cli::{Global, LocalCommand};
use crate::context::{Access, Context};
use crate::link::{Link, Wish};
use crate::output;

const PLAN: &str = "local.json";
const START_LIMIT: StdDuration = StdDuration::from_secs(60);
const STOP_LIMIT: StdDuration = StdDuration::from_secs(8);
const POLL: StdDuration = StdDuration::from_millis(20);

/// What a later `up` needs to start the same agents again.
#[derive(Default, Serialize, Deserialize)]
struct Plan {
    version: u32,
    /// Of n0, n1, and so on.
    ports: Vec<u16>,
    set: Vec<String>,
}

pub struct LocalCluster {
    dir: PathBuf,
}

pub async fn run(global: &Global, command: LocalCommand) -> Result<()> {
    match command {
        LocalCommand::Up { dir, nodes, set } => {
            let cluster = LocalCluster::new(&dir)?;
            let (total, started) = cluster.up("local", nodes, set, |_| Ok(())).await?;
            let (context, socket) = (cluster.context().display().to_string(), cluster.socket(0));
            if global.json {
                let node = |n| json!({ "name": format!("n{n}"), "socket": cluster.socket(n).display().to_string() });
                let nodes: Vec<_> = (0..total).map(node).collect();
                output::document(
                    json!({ "context": context, "nodes": nodes, "started": started.len() }),
                );
            } else {
                output::line(format!(
                    "{} up, {} of them started now",
                    count(total, "agent"),
                    started.len()
                ));
                output::line(format!(
                    "  for the console:     export ZWERM_CONTEXT={}",
                    shell_word(&context)
                ));
                output::line(format!(
                    "  for a trainer on n0: export ZWERM_AGENT={}",
                    shell_word(&socket.to_string_lossy())
                ));
            }
        }
        LocalCommand::Down { dir } => {
            let stopped = LocalCluster::new(&dir)?.down().await?;
            match global.json {
                true => output::document(json!({ "stopped": stopped })),
                false => output::line(format!("stopped {}", count(stopped, "agent"))),
            }
        }
    }
    Ok(())
}

impl LocalCluster {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            dir: std::path::absolute(dir)?,
        })
    }

    pub fn context(&self) -> PathBuf {
        self.dir.join("context.toml")
    }

    pub fn socket(&self, node: usize) -> PathBuf {
        self.state(node).join(paths::SOCKET)
    }

    /// Starts the agents that are not running, and returns when all see one another: how many
    /// there are, and those that it started. `adapt` may change how each is started.
    pub async fn up(
        &self,
        name: &str,
        nodes: Option<u16>,
        set: Vec<String>,
        adapt: impl Fn(&mut Command) -> std::io::Result<()>,
    ) -> Result<(usize, Vec<Child>)> {
        fs::create_dir_all(self.dir.join("data"))
            .with_context(|| format!("cannot make {}", self.dir.display()))?;
        let turn = File::open(&self.dir)?;
        turn.lock()?;
        let mut plan = self.read_plan()?.unwrap_or(Plan {
            version: 1,
            ..Plan::default()
        });
        let total = nodes.map_or(
            if plan.ports.is_empty() {
                4
            } else {
                plan.ports.len()
            },
            usize::from,
        );
        while plan.ports.len() < total {
            plan.ports.push(free_port(&plan.ports)?);
        }
        let addresses: Vec<_> = plan
            .ports
            .iter()
            .map(|port| format!("127.0.0.1:{port}"))
            .collect();
        let token = self.prepare_context(name, &addresses[..addresses.len().min(4)])?;
        self.write_plan(&plan)?;

        plan.set.retain(|old| {
            set.iter()
                .all(|new| old.split('=').next() != new.split('=').next())
        });
        plan.set.extend(set);
        let mut started = Vec::new();
        let start = |node: usize| {
            let mut command = self.command(node, &addresses[node], &plan.set)?;
            // An agent that has its key ignores the token.
            adapt(command.env("ZWERM_JOIN", &token))?;
            let program = command.get_program().display().to_string();
            command
                .spawn()
                .with_context(|| format!("cannot start {program}"))
        };
        if let Err(error) = self.start_all(total, start, &mut started).await {
            started
                .iter_mut()
                .for_each(|(_, child)| _ = child.kill().and_then(|()| child.wait()));
            return Err(error);
        }
        // Settings are kept only now that the agents have taken them.
        self.write_plan(&plan)?;
        Ok((total, started.into_iter().map(|(_, child)| child).collect()))
    }

    /// Returns how many agents it stopped.
    pub async fn down(&self) -> Result<usize> {
        let plan = self
            .read_plan()?
            .with_context(|| format!("{} holds no local cluster", self.dir.display()))?;
        let running = || (0..plan.ports.len()).filter_map(|node| self.running(node));
        let stopped = running().count();
        // A frozen agent takes its SIGTERM only once it runs again.
        for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
            for pid in running() {
                signals
                    .iter()
                    .for_each(|&signal| _ = kill_process(pid, signal));
            }
            let began = Instant::now();
            while (0..plan.ports.len()).any(|node| self.is_locked(node))
                && began.elapsed() < STOP_LIMIT
            {
                tokio::time::sleep(POLL).await;
            }
        }
        if running().next().is_some() {
            bail!(
                "cannot stop the agents with pids {}",
                list(running().map(Pid::as_raw_nonzero))
            );
        }
        Ok(stopped)
    }

    /// `None` if it is not running.
    pub fn kill(&self, node: usize) -> Option<()> {
        kill_process(self.running(node)?, Signal::KILL).ok()
    }

    fn state(&self, node: usize) -> PathBuf {
        self.dir.join(format!("n{node}"))
    }

    fn is_locked(&self, node: usize) -> bool {
        File::open(self.state(node).join(paths::LOCK))
            .is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// The lock says whether it runs. A process id alone could be a stranger's by now.
    fn running(&self, node: usize) -> Option<Pid> {
        let pid = fs::read_to_string(self.state(node).join(paths::PID))
            .ok()
            .filter(|_| self.is_locked(node))?;
        Pid::from_raw(pid.trim().parse().ok().filter(|&pid: &i32| pid > 1)?)
    }

    fn read_plan(&self) -> Result<Option<Plan>> {
        let path = self.dir.join(PLAN);
        let read = || anyhow::Ok(serde_json::from_str(&files::read_text(&path)?)?);
        path.exists()
            .then(read)
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))
    }

    fn write_plan(&self, plan: &Plan) -> Result<()> {
        Ok(files::replace(
            &self.dir.join(PLAN),
            files::ORDINARY,
            &serde_json::to_vec(plan)?,
        )?)
    }

    /// Makes the context if there is none, and returns a token for the agents.
    fn prepare_context(&self, name: &str, addresses: &[String]) -> Result<String> {
        let path = self.context();
        if !path.exists() {
            super::cluster::found(&path, name, addresses.to_vec()).save()?;
        } else if !self.dir.join(PLAN).exists() {
            let failure = FailureKind::Usage
                .because(format!("{} is not that of a local cluster", path.display()));
            bail!(failure.hint("use another --dir"));
        }
        let authority = Context::load(&path)?.authority;
        let authority =
            authority.with_context(|| format!("{} has lost its authority key", path.display()))?;
        Ok(authority
            .invite(Role::Node, Some(Duration::from_secs(3_600)), addresses)
            .to_token())
    }

    fn command(&self, node: usize, address: &str, set: &[String]) -> Result<Command> {
        let state = self.state(node);
        fs::create_dir_all(&state)?;
        let log = OpenOptions::new()
            .create(true)
            .append(true)
            .open(state.join("agent.log"))?;
        let beside = std::env::current_exe()?.with_file_name("zwermd");
        let mut command = Command::new(if beside.exists() {
            beside
        } else {
            "zwermd".into()
        });
        let roots = toml::Value::from(vec![self.dir.join("data").to_string_lossy().into_owned()]);
        command
            .args([
                "--config",
                "/dev/null",
                "--name",
                &format!("n{node}"),
                "--listen",
                address,
            ])
            .args(["--set", &format!("data.roots={roots}"), "--state-dir"])
            .arg(state)
            .args(set.iter().flat_map(|assignment| ["--set", assignment]))
            .env_remove("ZWERM_ADVERTISE")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .process_group(0);
        Ok(command)
    }

    /// It keeps looking for agents to start, since one that was just killed holds its lock a while.
    async fn start_all(
        &self,
        total: usize,
        start: impl Fn(usize) -> Result<Child>,
        started: &mut Vec<(usize, Child)>,
    ) -> Result<()> {
        let began = Instant::now();
        let mut checked = 0;
        while checked < total {
            for node in 0..total {
                match started.iter_mut().find(|(ours, _)| *ours == node) {
                    Some((_, child)) => {
                        if let Some(status) = child.try_wait()? {
                            return Err(self.last_words(node, status.code()));
                        }
                    }
                    None if self.is_locked(node) => {}
                    None => {
                        started.push((node, start(node)?));
                        checked = 0;
                    }
                }
            }
            match self.sees_all(checked, total).await {
                Ok(()) => checked += 1,
                Err(_) if began.elapsed() < START_LIMIT => tokio::time::sleep(POLL).await,
                Err(obstacle) => {
                    let failure = FailureKind::TimedOut
                        .because(format!("the agents did not all meet: {obstacle}"));
                    bail!(failure.hint(format!("see {}/agent.log", self.state(checked).display())));
                }
            }
        }
        Ok(())
    }

    async fn sees_all(&self, node: usize, total: usize) -> Result<()> {
        let cluster_state = Session::begin(Link::open(
            Access::Socket(self.socket(node)),
            Wish::ClusterStates,
        ))
        .await?
        .cluster_state;
        let unseen = |name: &String| cluster_state.up().all(|up| up.name.as_str() != name);
        match (0..total).map(|other| format!("n{other}")).find(unseen) {
            Some(other) => bail!("n{node} does not see {other}"),
            None => Ok(()),
        }
    }

    /// The error with which an agent stopped.
    fn last_words(&self, node: usize, status: Option<i32>) -> anyhow::Error {
        let path = self.state(node).join("agent.log");
        let log = fs::read_to_string(&path).unwrap_or_default();
        let lines = if log
            .lines()
            .last()
            .is_some_and(|line| line.starts_with("hint: "))
        {
            2
        } else {
            1
        };
        let said: Vec<_> = log.lines().rev().take(lines).collect();
        let last = |prefix| said.iter().find_map(|line| line.strip_prefix(prefix));
        let kind = if status == Some(2) {
            FailureKind::Usage
        } else {
            FailureKind::Failed
        };
        let failure = kind.because(format!(
            "n{node} did not start: {}",
            last("error: ").unwrap_or("it stopped")
        ));
        failure
            .hint(last("hint: ").map_or(format!("see {}", path.display()), str::to_owned))
            .into()
    }
}

/// Below the range that the kernel gives to outgoing connections, so that it is still free when a
/// dead agent is started again.
fn free_port(taken: &[u16]) -> Result<u16> {
    let free =
        |port: &u16| !taken.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok();
    (0..1_000)
        .map(|_| rand::random_range(10_000..32_000))
        .find(free)
        .context("no loopback port is free")
}
