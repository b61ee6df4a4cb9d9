//! A folder and agents that go when they are dropped, and also when this process is killed.
//!
//! The agents stop when their input, a pipe from this process, ends. A shell removes the folder
//! when its own input ends, which takes the death of this process and of every agent and worker.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, Result};

use crate::commands::local::LocalCluster;
use crate::context::{Access, Context};
use crate::link::{Link, Wish};

pub struct Scaffold {
    pub cluster: LocalCluster,
    pub data: PathBuf,
    nodes: u16,
    sweeper: Child,
    alive: Option<PipeWriter>,
    agents: Vec<Child>,
}

impl Scaffold {
    pub fn new(nodes: u16) -> Result<Self> {
        let (ended, alive) = io::pipe()?;
        let dir = tempfile::Builder::new()
            .prefix("zwerm-demo-")
            .tempdir()
            .context("cannot make a temporary folder")?;
        let sweeper = Command::new("sh")
            .args(["-c", r#"trap '' HUP INT TERM; read -r _; rm -rf -- "$0""#])
            .arg(dir.path())
            .stdin(ended)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start sh")?;
        let dir = dir.keep();
        Ok(Self {
            cluster: LocalCluster::new(&dir)?,
            data: dir.join("data"),
            nodes,
            sweeper,
            alive: Some(alive),
            agents: Vec::new(),
        })
    }

    /// Starts the agents that are not running.
    pub async fn start(&mut self) -> Result<()> {
        let tether = |agent: &mut Command| {
            let alive = self.alive.as_ref().map(PipeWriter::try_clone).transpose()?;
            agent
                .arg("--tether")
                .stdin(Stdio::piped())
                .stdout(alive.map_or(Stdio::null(), Stdio::from));
            Ok(())
        };
        let starting = self
            .cluster
            .up("demo", Some(self.nodes), Vec::new(), tether);
        let (_, started) = starting.await?;
        (self.agents).retain_mut(|agent| !matches!(agent.try_wait(), Ok(Some(_))));
        self.agents.extend(started);
        Ok(())
    }

    pub fn link(&self, wish: Wish) -> Result<Link> {
        let context = Context::load(&self.cluster.context())?;
        Ok(Link::open(Access::Context(context.into()), wish))
    }
}

impl Drop for Scaffold {
    fn drop(&mut self) {
        self.agents
            .iter_mut()
            .for_each(|agent| _ = agent.kill().and_then(|()| agent.wait()));
        self.alive = None;
        self.sweeper.wait().ok();
    }
}
