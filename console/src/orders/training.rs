//! Which nodes start or stop the built-in trainer, with which share of the data, and which forget a run.

use zwerm_core::cluster::{NodeId, NodeName, RunName};
use zwerm_core::diagnosis::{NodePicture, Picture};
use zwerm_proto::command::{Action, TrainingJob};
use zwerm_proto::{Failure, FailureKind};

use super::{Order, each, participants, workers};

pub fn start(
    picture: &Picture,
    job: &TrainingJob,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    check_no_scripts(picture, &job.run)?;
    Ok(share_out(job, workers(picture, named, within)?))
}

pub fn stop(
    picture: &Picture,
    run: &RunName,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let mut targets = participants(picture, named, within)?;
    targets.retain(|target| {
        let node = picture.node(&target.name);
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
    picture: &Picture,
    run: &RunName,
    only_set_aside: bool,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let is_running = picture
        .runs()
        .iter()
        .any(|own| own.name == run && own.trainers().next().is_some());
    if is_running && !only_set_aside {
        let failure = FailureKind::Failed.because(format!("run \"{run}\" still has members"));
        return Err(failure.hint("end its trainers first"));
    }
    let run = run.clone();
    Ok(each(
        participants(picture, &[], within)?,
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
fn check_no_scripts(picture: &Picture, run: &RunName) -> Result<(), Failure> {
    let has_script = |node: &&NodePicture| {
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
    picture.live().find(has_script).map_or(Ok(()), |node| {
        let text = format!("run \"{run}\" is in use by a script on {}", node.name);
        Err(FailureKind::Failed
            .because(text)
            .hint("choose another name"))
    })
}
