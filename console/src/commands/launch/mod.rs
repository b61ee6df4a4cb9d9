//! `zwerm launch`: sends a folder to nodes, and has them run a command in it.
//!
//! Every node checks the launch and gets the files before any starts, so a launch that one node
//! refuses runs nowhere.

mod environment;
mod workdir;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use futures::future::{join_all, try_join_all};
use serde_json::json;
use zwerm_core::cluster::{NodeId, NodeName, NodeState, TaskName, list, shell_word, show_size};
use zwerm_core::tasks::{LaunchId, RestartPolicy};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::manifest::FileHash;
use zwerm_proto::task::{self, LogStart, TaskAction, TaskSpec};
use zwerm_proto::{Failure, FailureKind};

use self::workdir::Workdir;
use super::parsing::one_of;
use super::task::{Channel, logs};
use crate::client::{Session, combine_failures};
use crate::options::GlobalOptions;
use crate::output;

/// Run a command on nodes, in a copy of this folder, and restart it when it fails
#[derive(Args)]
#[command(after_help = "\
It follows the output until the task ends. Ctrl-C leaves the task running.

Examples:
  zwerm launch --name gpt -- python train.py
  zwerm launch --name gpt --gpus 4 --env HF_TOKEN -- torchrun --standalone --nproc-per-node 4 train.py")]
pub struct Launch {
    /// The task's name, which is its run's name too
    #[arg(long, value_name = "N")]
    name: TaskName,
    /// [default: all that are up and run tasks]
    #[arg(long, value_name = "n0,n1", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// The folder to send, without what .gitignore lists
    #[arg(long, value_name = "DIR", default_value = ".")]
    workdir: PathBuf,
    /// A shell line to run once on each node first, such as 'pip install -r requirements.txt'
    #[arg(long, value_name = "CMD")]
    setup: Option<String>,
    /// How many GPUs it gets on each node [default: all that no other task has]
    #[arg(long, value_name = "K")]
    gpus: Option<u32>,
    /// A variable for it, kept secret; K alone takes the value that it has here
    #[arg(long, value_name = "K=V")]
    env: Vec<String>,
    /// A file of such variables, one on each line
    #[arg(long, value_name = "F")]
    env_file: Vec<PathBuf>,
    /// What starts again when it fails on a node: that node, all nodes, or none
    #[arg(long, default_value = "member", value_parser = one_of(RestartPolicy::ALL, RestartPolicy::as_str))]
    restart: RestartPolicy,
    /// Return once it has started
    #[arg(long)]
    detach: bool,
    /// The program and its arguments; no shell reads them
    #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

/// A node that has agreed to the launch.
struct Prepared {
    channel: Channel,
    missing: Vec<FileHash>,
}

impl Launch {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let environment = environment::collect(&self.env_file, &self.env)?;
        let mut session = global.session().await?;
        let targets = session.planner()?.targets_for_new_work(&self.nodes)?;
        let workdir = Workdir::scan(&self.workdir, &self.env_file)?;
        let mut launch = task::Launch {
            spec: TaskSpec {
                name: self.name.clone(),
                launch: new_launch_id(),
                command: self.command.clone(),
                setup: self.setup.clone(),
                restart: self.restart,
                gpus: self.gpus,
                nodes: Vec::new(),
            },
            environment,
            manifest: workdir.manifest.clone(),
        };
        launch.check()?;

        let mut nodes = self.prepare(&session, targets, &launch).await?;
        let sent_bytes = self.send_files(&workdir, &mut nodes).await?;
        launch.spec.nodes = nodes
            .iter()
            .map(|node| node.channel.node().clone())
            .collect();
        // Ranks follow the order of --nodes.
        launch
            .spec
            .nodes
            .sort_by_key(|node| self.nodes.iter().position(|named| named == node));
        let starts = self.start(&mut nodes, &launch).await?;
        drop(nodes);

        let (name, nodes) = (&self.name, &launch.spec.nodes);
        if global.json {
            output::print_json(json!({ "task": name, "nodes": nodes, "sent_bytes": sent_bytes }));
        } else {
            let text = format!(
                "launched task {name} on {}, and sent {}",
                list(nodes),
                show_size(sent_bytes)
            );
            let word = shell_word(name.as_str());
            match self.detach {
                true => output::line(format!(
                    "{text}; `zwerm task logs {word} --follow` shows its output"
                )),
                false => output::note(format!(
                    "{text}; Ctrl-C leaves it running, and `zwerm task stop {word}` ends it"
                )),
            }
        }
        if self.detach {
            return Ok(());
        }
        let endings = logs::follow(global, &mut session, name, starts).await;
        Ok(logs::check_done(name, endings)?)
    }

    /// Has each node check the launch. A node that runs no tasks is left out, unless it was named.
    async fn prepare(
        &self,
        session: &Session,
        targets: Vec<NodeId>,
        launch: &task::Launch,
    ) -> Result<Vec<Prepared>> {
        let prepare = async |target| {
            let mut channel = Channel::new(session, target);
            match channel
                .ask(TaskAction::Prepare(launch.clone().into()))
                .await?
            {
                Some(ReplyPart::MissingFiles { files }) => Ok(Prepared {
                    channel,
                    missing: files,
                }),
                _ => Err(channel.unexpected()),
            }
        };
        let mut prepared = Vec::new();
        let mut failures = Vec::new();
        for result in join_all(targets.into_iter().map(prepare)).await {
            match result {
                Ok(node) => prepared.push(node),
                Err(failure) => failures.push(failure),
            }
        }
        let are_denials = failures
            .iter()
            .all(|failure| failure.kind == FailureKind::Denied);
        if !self.nodes.is_empty() || prepared.is_empty() || !are_denials {
            combine_failures(failures)?;
            return Ok(prepared);
        }
        let nodes = session.cluster_state.nodes.iter();
        let absent = nodes
            .filter(|node| node.state != NodeState::Up)
            .map(|node| format!("{} is not up", node.name));
        for reason in failures
            .into_iter()
            .map(|failure| failure.message)
            .chain(absent)
        {
            output::note(format!("warning: a node is left out: {reason}"));
        }
        Ok(prepared)
    }

    /// Sends each node the files that it lacks. Returns the bytes of all nodes together.
    async fn send_files(&self, workdir: &Workdir, nodes: &mut [Prepared]) -> Result<u64> {
        let total: u64 = nodes
            .iter()
            .map(|node| workdir.size_of(&node.missing))
            .sum();
        if total == 0 {
            return Ok(0);
        }
        let bar = output::progress_bar();
        bar.set_length(total);
        bar.set_message(format!("sending {}", show_size(total)));
        let send = async |node: &mut Prepared| {
            for chunks in workdir.batches(&node.missing) {
                let chunks = chunks?;
                let bytes: usize = chunks.iter().map(|chunk| chunk.bytes.len()).sum();
                node.channel
                    .ask(TaskAction::Upload {
                        name: self.name.clone(),
                        chunks,
                    })
                    .await?;
                bar.inc(bytes as u64);
            }
            anyhow::Ok(())
        };
        let result = try_join_all(nodes.iter_mut().map(send)).await;
        bar.finish_and_clear();
        result.map(|_| total)
    }

    /// Starts the task on every node, or on none. Returns where each node's new output begins.
    async fn start(
        &self,
        nodes: &mut [Prepared],
        launch: &task::Launch,
    ) -> Result<Vec<(NodeName, LogStart)>> {
        let start = async |node: &mut Prepared| match node
            .channel
            .ask(TaskAction::Launch(launch.clone().into()))
            .await?
        {
            Some(ReplyPart::Task { log_offset, .. }) => {
                Ok((node.channel.node().clone(), LogStart::Offset(log_offset)))
            }
            _ => Err(node.channel.unexpected()),
        };
        let results: Vec<Result<_, Failure>> = join_all(nodes.iter_mut().map(start)).await;
        let Err(failure) =
            combine_failures(results.iter().filter_map(|result| result.clone().err()))
        else {
            return Ok(results.into_iter().flatten().collect());
        };
        // A node whose answer was lost may have started. The raised count reaches it by its peers.
        let stop = TaskAction::Stop {
            name: self.name.clone(),
            stops: [(launch.spec.launch, 1)].into(),
        };
        let started = nodes
            .iter_mut()
            .zip(&results)
            .filter(|(_, result)| result.is_ok());
        for result in join_all(started.map(|(node, _)| node.channel.ask(stop.clone()))).await {
            if let Err(failure) = result {
                output::note(format!("warning: the task may still run: {failure}"));
            }
        }
        bail!(failure)
    }
}

/// The time in milliseconds, and then 20 random bits.
fn new_launch_id() -> LaunchId {
    let now = jiff::Timestamp::now().as_millisecond().cast_unsigned();
    LaunchId(now << 20 | rand::random_range(0..1 << 20))
}
