//! Operators' commands about training runs: built-in trainers, checkpoints and history.

use std::collections::BTreeMap;
use std::sync::Arc;

use zwerm_core::cluster::{Position, RunName};
use zwerm_proto::FailureKind;
use zwerm_proto::command::Action;
use zwerm_proto::training::PastRun;

use super::TrainingService;
use crate::services::framework::Handler;

/// Chooses how a training command runs. `None` if the command is not about training.
pub fn handler(service: Arc<TrainingService>, action: Action) -> Option<Handler> {
    let node = service.cluster.node.name.clone();
    Some(match action {
        Action::StartTraining(job) => {
            let data = job.data.iter().map(|data| &data.folder);
            let paths = job.out.iter().chain(data).cloned().collect();
            let run = job.run.clone();
            let start = move || match service.builtins.start(job)? {
                true => Ok(format!("{node} trains in run {run}")),
                false => Ok(format!("{node} was training in run {run} already")),
            };
            Handler::blocking_on(paths, start).refused_when_drained()
        }
        Action::StopTraining { run } => {
            Handler::blocking(move || match service.builtins.stop(&run)? {
                true => Ok(format!("{node} stops training in run {run}")),
                false => {
                    Err(FailureKind::Failed.because(format!("{node} does not train in run {run}")))
                }
            })
        }
        Action::ForgetRun {
            run,
            only_set_aside,
        } => Handler::blocking(move || {
            if !only_set_aside {
                service.runs.forget_run(&run)?;
                service.curves.forget(&run)?;
            }
            service.checkpoints.delete_run(&run, only_set_aside)
        }),
        Action::TakeCheckpoint { run } => {
            Handler::streamed(move || service.checkpoints.take_now(run))
        }
        Action::SaveModel(request) => {
            Handler::streamed(move || service.checkpoints.save_model(request))
        }
        _ => return None,
    })
}

/// Every run that this agent has a record or a loss curve of.
pub fn past_runs(service: &TrainingService) -> Vec<PastRun> {
    let past_run = |run: &RunName, tip: &Position, ended| PastRun {
        run: run.clone(),
        tip: tip.without_voters(),
        ended,
        curves: Vec::new(),
    };
    let mut runs = BTreeMap::new();
    for record in service.runs.records() {
        runs.insert(
            record.run.clone(),
            past_run(&record.run, &record.tip, record.ended),
        );
    }
    for (history, curve) in service.curves.all() {
        let has_ended = false;
        let unrecorded = || past_run(&curve.run, &Position::default(), has_ended);
        let run = runs.entry(curve.run.clone()).or_insert_with(unrecorded);
        run.curves.push((history, curve));
    }
    runs.into_values().collect()
}
