//! `zwerm local`: starts and stops a cluster on this machine.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zwerm_core::cluster::{count, shell_word};
use zwerm_core::diagnosis::RunMember;

use super::train::safeguard;
use crate::local_cluster::LocalCluster;
use crate::options::GlobalOptions;
use crate::output;

/// Start or stop a cluster on this machine
#[derive(Subcommand)]
pub enum Command {
    Up(Up),
    Down(Down),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        global.check_writable()?;
        match self {
            Self::Up(command) => command.run(global).await,
            Self::Down(command) => command.run(global).await,
        }
    }
}

/// Start agents n0, n1, ... on loopback, or restart those that died
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm local up --dir /tmp/lab --nodes 4")]
pub struct Up {
    #[arg(long, value_name = "D")]
    dir: PathBuf,
    /// [default: as many as before, or 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    nodes: Option<u16>,
    /// A setting for the agents, kept for later starts
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Up {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let cluster = LocalCluster::new(&self.dir)?;
        let (total, processes) = cluster
            .up("local", self.nodes, self.set, |_| Ok(()))
            .await?;
        let started = processes.len();
        let context = cluster.context_path().display().to_string();
        let socket = |node| cluster.socket(node).display().to_string();
        if global.json {
            let nodes: Value = (0..total)
                .map(|node| json!({ "name": format!("n{node}"), "socket": socket(node) }))
                .collect();
            output::print_json(json!({ "context": context, "nodes": nodes, "started": started }));
            return Ok(());
        }
        let agents = count(total, "agent");
        let context = shell_word(&context);
        let socket = shell_word(&socket(0));
        output::line(format!("{agents} up, {started} of them started now"));
        output::line(format!(
            "  for the console:     export ZWERM_CONTEXT={context}"
        ));
        output::line(format!(
            "  for a trainer on n0: export ZWERM_AGENT={socket}"
        ));
        Ok(())
    }
}

/// Stop its agents and their tasks; the folder stays
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm local down --dir /tmp/lab")]
pub struct Down {
    #[arg(long, value_name = "D")]
    dir: PathBuf,
}

impl Down {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let cluster = LocalCluster::new(&self.dir)?;
        let own_context = GlobalOptions {
            context: Some(cluster.context_path()),
            yes: global.yes,
            ..GlobalOptions::default()
        };
        if !cluster.folders_with_tasks()?.is_empty()
            && let Ok(session) = own_context.session().await
        {
            let is_of_task = |member: &RunMember| member.is_of_task();
            safeguard::checkpoint_before_ending(global, &session, is_of_task).await?;
        }
        let stopped = cluster.down().await?;
        match global.json {
            true => output::print_json(json!({ "stopped": stopped })),
            false => output::line(format!("stopped {}", count(stopped, "agent"))),
        }
        Ok(())
    }
}
