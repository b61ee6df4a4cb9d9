//! The demo's training run, which the agents' own workers carry out.

use anyhow::Result;
use serde::Serialize;
use zwerm_core::cluster::{Duration, RunName};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::training::BuiltinState;
use zwerm_proto::Failure;
use zwerm_proto::command::{TrainingData, TrainingJob};

use super::data::SHUFFLED;
use crate::commands::session::Session;
use crate::commands::train;
use crate::orders::Operation;

pub const RUN: &str = "sums";
/// Each worker takes about 200 MB.
const MAX_WORKERS: usize = 8;
const ROUNDS_TO_WATCH: u64 = 5;

#[derive(Serialize)]
pub struct Progress {
    pub run: &'static str,
    pub round: u64,
    pub members: usize,
    pub first_loss: f64,
    pub loss: f64,
}

/// Returns when the workers run. The inner error says what is missing for that.
pub async fn start(session: &mut Session) -> Result<Result<(), Failure>> {
    let run: RunName = RUN.parse()?;
    let job = TrainingJob {
        run: run.clone(),
        out: Some(format!("{{node}}/{RUN}")),
        rounds: None,
        sync_every: Duration::from_secs(1),
        data: Some(TrainingData::whole(SHUFFLED.to_owned())),
    };
    let nodes = session
        .cluster_state
        .up()
        .take(MAX_WORKERS)
        .map(|node| node.name.clone());
    let orders = session.plan(&Operation::StartTraining(job, nodes.collect()))?;
    let results = session.execute(&orders).await?;
    Ok(match results.into_iter().find_map(Result::err) {
        Some(failure) => Err(failure),
        None => {
            train::settle(session, &run, &orders, |state| {
                state == BuiltinState::Running
            })
            .await
        }
    })
}

/// Returns when there have been a few rounds, and the loss has fallen.
pub async fn watch(session: &mut Session) -> Result<Progress> {
    loop {
        let runs = session.cluster_state.runs();
        let progress = runs
            .iter()
            .find(|run| run.name.as_str() == RUN)
            .and_then(|run| {
                let history = session.cluster_state.history(run.name, 64);
                Some(Progress {
                    run: RUN,
                    round: run.round(),
                    members: run.live().count(),
                    first_loss: history.iter().find_map(|sample| sample.loss)?,
                    loss: run.pace().0?,
                })
            });
        match progress.filter(|p| p.round >= ROUNDS_TO_WATCH && p.loss < 0.9 * p.first_loss) {
            Some(progress) => return Ok(progress),
            None => session.next_cluster_state().await?,
        }
    }
}

pub fn loss(cluster_state: &ClusterState) -> Option<f64> {
    let runs = cluster_state.runs();
    runs.iter().find(|run| run.name.as_str() == RUN)?.pace().0
}
