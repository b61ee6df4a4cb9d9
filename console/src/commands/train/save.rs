//! `zwerm train save`: a run's model, from a checkpoint that a live run first gives afresh.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use zwerm_core::cluster::{NodeName, RunName, list, show_size};
use zwerm_core::diagnosis::{ClusterState, RunMember};
use zwerm_core::training::{Checkpoint, newest};
use zwerm_local::ModelFolder;
use zwerm_proto::console::Said;
use zwerm_proto::training::SaveModel;
use zwerm_proto::{Failure, FailureKind};

use super::past;
use crate::cli::{self, Global};
use crate::commands::session::Session;
use crate::orders::{Operation, Reach};
use crate::output;

/// For a trainer's next step, and the writing of its checkpoint.
const CHECKPOINT_LIMIT: Duration = Duration::from_secs(900);

pub async fn run(global: &Global, session: Session, arguments: cli::SaveModel) -> Result<()> {
    let cli::SaveModel { run, dir, node, .. } = &arguments;
    let here = Path::new(dir);
    if node.is_none() && ModelFolder::holds_model(here) {
        output::confirm(global.yes, &format!("replace the model in {dir}"))?;
    }
    let (checkpoint, holder) = choose(&session, &arguments).await?;
    let order = SaveModel {
        checkpoint: (&checkpoint).into(),
        folder: node.is_some().then(|| dir.clone()),
        replace: global.yes,
    };
    let is_confined = session.link.reach == Reach::OwnNode;
    let source = if is_confined {
        session.cluster_state.via.clone()
    } else {
        holder
    };
    let operation = Operation::SaveModel(order, node.clone().unwrap_or(source));
    let cannot = || format!("cannot write to {dir}");
    let mut folder = node
        .is_none()
        .then(|| ModelFolder::create(here))
        .transpose()
        .with_context(cannot)?;
    let (mut saved, mut received) = ((dir.clone(), Vec::new()), 0);
    follow(&session, &operation, |said| {
        match (said, &mut folder) {
            (Said::File { name, bytes }, Some(folder)) => {
                folder.append(&name, &bytes).with_context(cannot)?;
                received += bytes.len() as u64;
                return Ok(Some(format!("received {}", show_size(received))));
            }
            (Said::Saved { folder, files }, None) => saved = (folder, files),
            _ => {}
        }
        Ok(None)
    })
    .await?;
    if let Some(folder) = folder {
        saved.1 = folder.commit().with_context(cannot)?;
    }
    let ((folder, files), round) = (saved, checkpoint.position.round);
    if global.json {
        output::document(
            json!({ "run": run, "round": round, "node": node, "dir": folder, "files": files }),
        );
    } else {
        let place = node
            .as_ref()
            .map_or(String::new(), |node| format!(" on {node}"));
        output::line(format!(
            "saved round {round} of run {run} in {folder}{place}: {}",
            list(files)
        ));
    }
    Ok(())
}

/// The checkpoint to save, and a node that holds it.
async fn choose(session: &Session, arguments: &cli::SaveModel) -> Result<(Checkpoint, NodeName)> {
    let (cluster_state, run) = (&session.cluster_state, &arguments.run);
    if !arguments.checkpoint
        && !arguments.set_aside
        && let Some(node) = live_holder(cluster_state, run)?
    {
        let (operation, began) = (
            Operation::TakeCheckpoint(run.clone(), node.clone()),
            Instant::now(),
        );
        let mut taken = None;
        follow(session, &operation, |said| match said {
            Said::Checkpoint { checkpoint } => Ok(taken.replace(*checkpoint).and(None)),
            _ if began.elapsed() < CHECKPOINT_LIMIT => Ok(None),
            _ => {
                let text = format!("{node} has given no checkpoint in {CHECKPOINT_LIMIT:?}");
                Err(FailureKind::TimedOut
                    .because(text)
                    .hint("--checkpoint saves the newest one")
                    .into())
            }
        })
        .await?;
        return Ok((taken.context("the agent named no checkpoint")?, node));
    }
    let mut all = cluster_state.checkpoints();
    all.retain(|own| own.checkpoint.run == *run && own.checkpoint.set_aside == arguments.set_aside);
    let chosen =
        newest(all.iter().map(|own| own.checkpoint)).or(all.last().map(|own| own.checkpoint));
    let copies = all
        .iter()
        .find(|own| Some(own.checkpoint) == chosen)
        .ok_or_else(|| {
            let what = if arguments.set_aside {
                "a state that is set aside"
            } else {
                "a checkpoint"
            };
            let text = format!("no node that is up keeps {what} of run \"{run}\"");
            FailureKind::Failed
                .because(text)
                .hint("`zwerm train list --all` shows the runs and their checkpoints")
        })?;
    let kept = copies.checkpoint.position.round;
    if !arguments.set_aside
        && let Some(past) = past::gather(session)
            .await
            .get(run)
            .filter(|past| past.round > kept)
    {
        output::note(format!(
            "warning: run {run} reached round {} at least, and its newest checkpoint is of round {kept}",
            past.round
        ));
    }
    Ok((copies.checkpoint.clone(), copies.nodes[0].clone()))
}

/// The node of a member that can give the run's state. `None` if the run has no such member.
fn live_holder(cluster_state: &ClusterState, name: &RunName) -> Result<Option<NodeName>, Failure> {
    let runs = cluster_state.runs();
    let Some(run) = runs
        .iter()
        .find(|run| run.name == name && run.trainers().next().is_some())
    else {
        return Ok(None);
    };
    let has_history = |member: &RunMember| {
        member
            .status
            .lineage
            .as_ref()
            .is_some_and(|own| own.quorum.is_some())
    };
    if !run.trainers().any(has_history) {
        let text = format!("run \"{name}\" has no shared model that the agents can keep");
        let hint = "that takes a zwerm.Optimizer in another mode than gossip; the built-in trainer saves to its --out";
        return Err(FailureKind::Failed.because(text).hint(hint));
    }
    let able = run
        .trainers()
        .filter(|own| !own.is_catching_up() && !own.status.frozen);
    let best = able.filter(|own| own.status.round > 0).max_by_key(|own| {
        // Others' rounds may be a moment old, so a member that is one behind is as good.
        (
            own.status.round + 1 >= run.round(),
            own.node.name == cluster_state.via,
        )
    });
    Ok(best.map(|own| own.node.name.clone()))
}

/// Passes each part of the answer to `take`, which may return what to show as progress.
async fn follow(
    session: &Session,
    operation: &Operation,
    mut take: impl FnMut(Said) -> Result<Option<String>>,
) -> Result<()> {
    let order = session.plan(operation)?.remove(0);
    let (mut stream, bar) = (session.stream(&order).await?, output::progress_bar());
    let followed = async {
        while let Some(said) = stream.next().await? {
            if let Said::Waiting { text } = &said {
                output::show_progress(&bar, None, &format!("waiting for {text}"));
            }
            if let Some(text) = take(said)? {
                output::show_progress(&bar, None, &text);
            }
        }
        Ok(())
    };
    let result = followed.await;
    bar.finish_and_clear();
    result
}
