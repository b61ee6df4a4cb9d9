//! The demo's training run: the agents' built-in trainer teaches a small language model to add.

use anyhow::Result;
use serde::Serialize;
use zwerm_core::cluster::Duration;
use zwerm_core::diagnosis::{ClusterState, Run};
use zwerm_core::training::BuiltinState;
use zwerm_proto::Failure;
use zwerm_proto::command::{TrainingData, TrainingJob};

use super::data::SHUFFLED;
use crate::client::Session;
use crate::commands::train::builtin;

pub const RUN: &str = "sums";
/// Each worker takes about 200 MB.
const MAX_WORKERS: usize = 8;
const ROUNDS_TO_WATCH: u64 = 5;

/// How far the run has come, and how its loss has fallen.
#[derive(Serialize)]
pub struct Progress {
    pub run: &'static str,
    pub round: u64,
    pub members: usize,
    pub first_loss: f64,
    pub loss: f64,
}

/// Starts the trainers, and waits until they run. The inner error says why they cannot, as when
/// libtorch is missing; the demo then goes on without them.
pub async fn start(session: &mut Session) -> Result<Result<(), Failure>> {
    let job = TrainingJob {
        run: RUN.parse()?,
        out: Some(format!("{{node}}/{RUN}")),
        rounds: None,
        sync_every: Duration::from_secs(1),
        data: Some(TrainingData::whole(SHUFFLED.to_owned())),
    };
    let nodes: Vec<_> = session
        .cluster_state
        .up()
        .take(MAX_WORKERS)
        .map(|node| node.name.clone())
        .collect();
    let requests = builtin::start_requests(&session.planner()?, &job, &nodes)?;
    let results = session.send_each(&requests).await?;
    if let Some(failure) = results.into_iter().find_map(Result::err) {
        return Ok(Err(failure));
    }
    let is_running = |state| state == BuiltinState::Running;
    Ok(builtin::await_trainers(session, &job.run, &requests, is_running).await)
}

/// Returns when there have been a few rounds, and the loss has fallen.
pub async fn await_progress(session: &mut Session) -> Result<Progress> {
    loop {
        if let Some(progress) = progress(&session.cluster_state)
            && progress.round >= ROUNDS_TO_WATCH
            && progress.loss < 0.9 * progress.first_loss
        {
            return Ok(progress);
        }
        session.next_cluster_state().await?;
    }
}

fn progress(cluster_state: &ClusterState) -> Option<Progress> {
    let run = find_run(cluster_state)?;
    let history = cluster_state.history(run.name, 64);
    Some(Progress {
        run: RUN,
        round: run.round(),
        members: run.live().count(),
        first_loss: history.iter().find_map(|sample| sample.loss)?,
        loss: run.pace().0?,
    })
}

/// The run's latest loss.
pub fn loss(cluster_state: &ClusterState) -> Option<f64> {
    find_run(cluster_state)?.pace().0
}

fn find_run(cluster_state: &ClusterState) -> Option<Run<'_>> {
    let mut runs = cluster_state.runs().into_iter();
    runs.find(|run| run.name.as_str() == RUN)
}
