//! `zwerm train save`: writes a run's model from a checkpoint. A run that is training is first
//! asked for a fresh checkpoint.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::json;
use zwerm_core::cluster::{NodeName, RunName, list};
use zwerm_core::diagnosis::{ClusterState, Copies, RunMember};
use zwerm_core::training::{Checkpoint, newest};
use zwerm_local::ModelFolder;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::training::SaveModel;
use zwerm_proto::{Failure, FailureKind};

use super::past;
use crate::client::Session;
use crate::operation::{AgentRequest, Permission};
use crate::options::GlobalOptions;
use crate::{output, show};

/// How long to wait for a trainer to reach its next step and write a checkpoint.
const CHECKPOINT_LIMIT: Duration = Duration::from_secs(900);

/// Write a run's shared model as safetensors, whether it is running or has ended
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm train save gpt models/gpt --node gpu1")]
pub struct Save {
    run: RunName,
    /// The folder, which is made if need be
    dir: String,
    /// Write it on that node, under its data.roots [default: on this machine]
    #[arg(long, value_name = "NODE")]
    node: Option<NodeName>,
    /// Take the newest checkpoint, and do not wait for a trainer's next step
    #[arg(long)]
    checkpoint: bool,
    /// Take the newest of the states that the run has gone on without
    #[arg(long, conflicts_with = "checkpoint")]
    set_aside: bool,
}

impl Save {
    /// Chooses a checkpoint, and writes its model on the given node, or else downloads it.
    pub async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let Self { run, dir, node, .. } = &self;
        if node.is_none() && ModelFolder::holds_model(Path::new(dir)) {
            global.confirm(&format!("replace the model in {dir}"))?;
        }
        let (checkpoint, holder) = self.choose_checkpoint(session).await?;
        let action = Action::SaveModel(SaveModel {
            checkpoint: (&checkpoint).into(),
            folder: node.is_some().then(|| dir.clone()),
            replace: global.yes,
        });
        let (folder, files) = match node {
            Some(node) => save_on_node(session, node, action, dir).await?,
            None if session.connection.permission == Permission::OwnNode => {
                download(session, &session.cluster_state.via, action, dir).await?
            }
            None => download(session, &holder, action, dir).await?,
        };
        let round = checkpoint.position.round;
        if global.json {
            output::print_json(json!({
                "run": run, "round": round, "node": node, "dir": folder, "files": files,
            }));
        } else {
            let place = node
                .as_ref()
                .map_or(String::new(), |node| format!(" on {node}"));
            let files = list(files);
            output::line(format!(
                "saved round {round} of run {run} in {folder}{place}: {files}"
            ));
        }
        Ok(())
    }

    /// Returns the checkpoint to save, and a node that holds it. By default it has a trainer write
    /// a fresh one, if the run has any. Otherwise it takes the newest that the agents keep.
    async fn choose_checkpoint(&self, session: &Session) -> Result<(Checkpoint, NodeName)> {
        let run = &self.run;
        if !self.checkpoint
            && !self.set_aside
            && let Some(node) = up_to_date_member(&session.cluster_state, run)?
        {
            return Ok((
                take_checkpoint(session, run, &node, CHECKPOINT_LIMIT).await?,
                node,
            ));
        }
        let mut kept = session.cluster_state.checkpoints();
        kept.retain(|Copies { checkpoint, .. }| {
            checkpoint.run == *run && checkpoint.set_aside == self.set_aside
        });
        let newest = newest(kept.iter().map(|copies| copies.checkpoint));
        let chosen = kept
            .iter()
            .find(|copies| Some(copies.checkpoint) == newest)
            .or(kept.last());
        let Some(Copies { checkpoint, nodes }) = chosen else {
            let what = match self.set_aside {
                true => "a state that is set aside",
                false => "a checkpoint",
            };
            let text = format!("no node that is up keeps {what} of run \"{run}\"");
            let hint = "`zwerm train list --all` shows the runs and their checkpoints";
            bail!(FailureKind::Failed.because(text).hint(hint));
        };
        let round = checkpoint.position.round;
        if !self.set_aside
            && let Some(history) = past::fetch(session).await.get(run)
            && history.round > round
        {
            output::note(format!(
                "warning: run {run} reached round {} at least, and its newest checkpoint is of \
                 round {round}",
                history.round
            ));
        }
        Ok(((*checkpoint).clone(), nodes[0].clone()))
    }
}

/// The node of a member that has the run's latest state. `None` if the run has no such member.
pub(super) fn up_to_date_member(
    cluster_state: &ClusterState,
    name: &RunName,
) -> Result<Option<NodeName>, Failure> {
    let runs = cluster_state.runs();
    let Some(run) = runs
        .iter()
        .find(|run| run.name == name && run.trainers().next().is_some())
    else {
        return Ok(None);
    };
    let has_shared_model = |member: &RunMember| {
        let lineage = member.status.lineage.as_ref();
        lineage.is_some_and(|lineage| lineage.quorum.is_some())
    };
    if !run.trainers().any(has_shared_model) {
        let text = format!("run \"{name}\" has no shared model that the agents can keep");
        let hint = "that takes a zwerm.Optimizer in another mode than gossip; the built-in trainer \
                    saves to its --out";
        return Err(FailureKind::Failed.because(text).hint(hint));
    }
    let best = run
        .trainers()
        .filter(|member| !member.is_catching_up() && !member.status.frozen)
        .filter(|member| member.status.round > 0)
        .max_by_key(|member| {
            // Reported rounds may be a moment old, so one round behind counts as up to date.
            let is_up_to_date = member.status.round + 1 >= run.round();
            (is_up_to_date, member.node.name == cluster_state.via)
        });
    Ok(best.map(|member| member.node.name.clone()))
}

/// Has the trainer on that node write a checkpoint at its next step.
pub(super) async fn take_checkpoint(
    session: &Session,
    run: &RunName,
    node: &NodeName,
    limit: Duration,
) -> Result<Checkpoint> {
    let began = Instant::now();
    let mut taken = None;
    let action = Action::TakeCheckpoint { run: run.clone() };
    for_each_reply(session, node, action, |reply| {
        if let ReplyPart::Checkpoint { checkpoint } = reply {
            taken = Some(*checkpoint);
        } else if began.elapsed() >= limit {
            let text = format!("{node} has given no checkpoint in {limit:.0?}");
            bail!(
                FailureKind::TimedOut
                    .because(text)
                    .hint("--checkpoint saves the newest one")
            );
        }
        Ok(None)
    })
    .await?;
    taken.context("the agent named no checkpoint")
}

/// Has a node write the model itself. Returns the folder and the names of its files.
async fn save_on_node(
    session: &Session,
    node: &NodeName,
    action: Action,
    dir: &str,
) -> Result<(String, Vec<String>)> {
    let mut saved = (dir.to_owned(), Vec::new());
    for_each_reply(session, node, action, |reply| {
        if let ReplyPart::Saved { folder, files } = reply {
            saved = (folder, files);
        }
        Ok(None)
    })
    .await?;
    Ok(saved)
}

/// Receives the model from a node into a local folder. Returns the folder and its files' names.
async fn download(
    session: &Session,
    node: &NodeName,
    action: Action,
    dir: &str,
) -> Result<(String, Vec<String>)> {
    let cannot_write = || format!("cannot write to {dir}");
    let mut folder = ModelFolder::create(Path::new(dir)).with_context(cannot_write)?;
    let mut received = 0;
    for_each_reply(session, node, action, |reply| {
        let ReplyPart::File { name, bytes } = reply else {
            return Ok(None);
        };
        folder.append(&name, &bytes).with_context(cannot_write)?;
        received += bytes.len() as u64;
        Ok(Some(format!("received {}", show::size(received))))
    })
    .await?;
    Ok((dir.to_owned(), folder.commit().with_context(cannot_write)?))
}

/// Sends an action, and passes each part of the reply to `handle`, which may return a text for the
/// progress bar.
async fn for_each_reply(
    session: &Session,
    node: &NodeName,
    action: Action,
    mut handle: impl FnMut(ReplyPart) -> Result<Option<String>>,
) -> Result<()> {
    let target = session.planner()?.target(node)?;
    let mut replies = session.stream(AgentRequest { target, action }).await?;
    let bar = output::progress_bar();
    let reading = async {
        while let Some(reply) = replies.next().await? {
            if let ReplyPart::Waiting { text } = &reply {
                output::show_progress(&bar, None, &format!("waiting for {text}"));
            }
            if let Some(text) = handle(reply)? {
                output::show_progress(&bar, None, &text);
            }
        }
        Ok(())
    };
    let result = reading.await;
    bar.finish_and_clear();
    result
}
