//! The demo's agents and their temporary folder. Both go away when the [`DemoCluster`] is dropped,
//! and also when this process is killed.
//!
//! Two pipes ensure that. The agents stop when their standard input, a pipe from this process,
//! closes. A helper shell removes the folder when its own standard input closes, which happens once
//! this process and every agent and worker have exited.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use zwerm_core::cluster::NodeName;

use crate::client::{Access, Connection, Context, Session, Subscription};
use crate::local_cluster::LocalCluster;

/// A local cluster that cannot outlive this process.
pub struct DemoCluster {
    local: LocalCluster,
    /// The data root of all its agents.
    pub data: PathBuf,
    nodes: u16,
    /// The shell that removes the folder.
    cleaner: Child,
    /// The write end of the cleaner's standard input. Each agent holds a copy as its standard
    /// output, so the folder outlives them all.
    keep_folder: Option<PipeWriter>,
    agents: Vec<Child>,
}

impl DemoCluster {
    /// Makes the folder, and starts the shell that will remove it. `start` starts the agents.
    pub fn new(nodes: u16) -> Result<Self> {
        let (cleaner_input, keep_folder) = io::pipe()?;
        let dir = tempfile::Builder::new()
            .prefix("zwerm-demo-")
            .tempdir()
            .context("cannot make a temporary folder")?;
        let cleaner = Command::new("sh")
            .args(["-c", r#"trap '' HUP INT TERM; read -r _; rm -rf -- "$0""#])
            .arg(dir.path())
            .stdin(cleaner_input)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start sh")?;
        let dir = dir.keep();
        Ok(Self {
            local: LocalCluster::new(&dir)?,
            data: dir.join("data"),
            nodes,
            cleaner,
            keep_folder: Some(keep_folder),
            agents: Vec::new(),
        })
    }

    /// Starts the agents that are not running.
    pub async fn start(&mut self) -> Result<()> {
        let tie_to_this_process = |agent: &mut Command| {
            let output = match &self.keep_folder {
                Some(pipe) => pipe.try_clone()?.into(),
                None => Stdio::null(),
            };
            agent.arg("--tether").stdin(Stdio::piped()).stdout(output);
            Ok(())
        };
        let (_, started) = self
            .local
            .up("demo", Some(self.nodes), Vec::new(), tie_to_this_process)
            .await?;
        self.agents
            .retain_mut(|agent| !matches!(agent.try_wait(), Ok(Some(_))));
        self.agents.extend(started);
        Ok(())
    }

    /// Sends that node's agent SIGKILL.
    pub fn kill(&self, node: &NodeName) -> Result<()> {
        let index = node
            .as_str()
            .strip_prefix('n')
            .and_then(|digits| digits.parse().ok());
        let is_killed = index.is_some_and(|index| self.local.kill(index));
        ensure!(is_killed, "{node} has no agent of the demo's");
        Ok(())
    }

    pub fn sockets(&self) -> Vec<PathBuf> {
        (0..self.nodes.into())
            .map(|node| self.local.socket(node))
            .collect()
    }

    pub fn connection(&self, subscription: Subscription) -> Result<Connection> {
        let access = Access::Context(Context::load(&self.local.context_path())?.into());
        Ok(Connection::open(access, subscription))
    }

    pub async fn session(&self) -> Result<Session> {
        Ok(Session::begin(self.connection(Subscription::StateOnly)?).await?)
    }
}

impl Drop for DemoCluster {
    fn drop(&mut self) {
        for agent in &mut self.agents {
            agent.kill().and_then(|()| agent.wait()).ok();
        }
        self.keep_folder = None;
        self.cleaner.wait().ok();
    }
}
