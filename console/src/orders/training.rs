//! Which nodes start or stop the built-in trainer, with which share of the data, and which forget a run.

use zwerm_core::cluster::{NodeId, NodeName, RunName};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_proto::command::{Action, TrainingJob};
use zwerm_proto::{Failure, FailureKind};

use super::{Order, each, participants, workers};

pub fn start(
    cluster_state: &ClusterState,
    job: &TrainingJob,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    check_no_scripts(cluster_state, &job.run)?;
    Ok(share_out(job, workers(cluster_state, named, within)?))
}

pub fn stop(
    cluster_state: &ClusterState,
    run: &RunName,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let mut targets = participants(cluster_state, named, within)?;
    targets.retain(|target| {
        let node = cluster_state.node(&target.name);
        let mut trainers = node.iter().flat_map(|node| &node.training.builtin);
        trainers.any(|trainer| trainer.run == *run && !trainer.state.has_ended())
    });
    if targets.is_empty() {
        let text = format!("no built-in trainer is at work in run \"{run}\"");
        let failure = FailureKind::Failed.because(text);
        return Err(failure.hint("`zwerm train list` shows them"));
    }
    Ok(each(targets, &Action::StopTraining { run: run.clone() }))
}

pub fn forget(
    cluster_state: &ClusterState,
    run: &RunName,
    only_set_aside: bool,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let is_running = cluster_state
        .runs()
        .iter()
        .any(|own| own.name == run && own.trainers().next().is_some());
    if is_running && !only_set_aside {
        let failure = FailureKind::Failed.because(format!("run \"{run}\" still has members"));
        return Err(failure.hint("end its trainers first"));
    }
    let run = run.clone();
    Ok(each(
        participants(cluster_state, &[], within)?,
        &Action::ForgetRun {
            run,
            only_set_aside,
        },
    ))
}

/// A dataset that is the same for all trainers is divided among them.
fn share_out(job: &TrainingJob, targets: Vec<NodeId>) -> Vec<Order> {
    let nodes = targets.len() as u64;
    let order = |(target, rank)| {
        let mut job = job.clone();
        if let Some(data) = job
            .data
            .as_mut()
            .filter(|data| !data.folder.contains("{node}"))
        {
            (data.rank, data.nodes) = (rank, nodes);
        }
        Order {
            target,
            action: Action::StartTraining(job),
        }
    };
    targets.into_iter().zip(0..).map(order).collect()
}

/// Were the built-in trainers the more, a script's members would be refused as a mismatch.
fn check_no_scripts(cluster_state: &ClusterState, run: &RunName) -> Result<(), Failure> {
    let has_script = |node: &&NodeInfo| {
        node.averaging
            .members
            .iter()
            .any(|member| member.run == *run)
            && node
                .training
                .builtin
                .iter()
                .all(|trainer| trainer.run != *run)
    };
    cluster_state
        .live()
        .find(has_script)
        .map_or(Ok(()), |node| {
            let text = format!("run \"{run}\" is in use by a script on {}", node.name);
            Err(FailureKind::Failed
                .because(text)
                .hint("choose another name"))
        })
}
