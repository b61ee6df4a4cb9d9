//! `zwerm train`: the built-in trainer, and listing, saving and forgetting runs.

mod list;
mod past;
mod save;

use std::collections::BTreeSet;

use anyhow::Result;
use zwerm_core::cluster::{Duration, RunName, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_core::training::{Builtin, BuiltinState};
use zwerm_proto::command::{TrainingData, TrainingJob};
use zwerm_proto::{Failure, FailureKind};

use self::list::print_runs;
use super::session::{Session, combine, print_dry_run};
use crate::cli::{Global, TrainCommand};
use crate::orders::{Operation, Order};
use crate::output;

const SETTLE_LIMIT: Duration = Duration::from_secs(180);

pub async fn run(global: &Global, command: TrainCommand) -> Result<()> {
    let mut session = Session::open(global).await?;
    let (run, dry_run, operation) = match command {
        TrainCommand::List { run, all } => {
            let past = match all {
                true => Some(past::gather(&session).await),
                false => None,
            };
            print_runs(global, &session.cluster_state, run.as_ref(), past.as_ref());
            return Ok(());
        }
        TrainCommand::Save(arguments) => return save::run(global, session, arguments).await,
        TrainCommand::Forget {
            run,
            set_aside,
            dry_run,
        } => {
            return past::forget(global, session, run, set_aside, dry_run).await;
        }
        TrainCommand::Start {
            trainers,
            out,
            data,
            rounds,
            sync_every,
        } => {
            let job = TrainingJob {
                out: Some(out.unwrap_or(format!("{{node}}/{}", trainers.run))),
                run: trainers.run.clone(),
                rounds,
                sync_every,
                data: data.map(TrainingData::whole),
            };
            (
                trainers.run,
                trainers.dry_run,
                Operation::StartTraining(job, trainers.nodes),
            )
        }
        TrainCommand::Stop(trainers) => {
            let operation = Operation::StopTraining(trainers.run.clone(), trainers.nodes);
            (trainers.run, trainers.dry_run, operation)
        }
    };
    let orders = session.plan(&operation)?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    let is_at_work = |(node, trainer): &(&NodeInfo, &Builtin)| {
        is_target(&orders, node) && !trainer.state.has_ended()
    };
    let at_work = builtins(&session.cluster_state, Some(&run)).filter(is_at_work);
    let at_work: BTreeSet<_> = at_work.map(|(node, _)| &node.name).collect();
    if matches!(operation, Operation::StartTraining(..)) && !at_work.is_empty() {
        output::note(format!(
            "Already training, with the earlier options: {}.",
            list(at_work)
        ));
    }
    session.demand(&orders).await?;
    session.refresh().await?;
    let has_settled = |state: BuiltinState| match operation {
        Operation::StopTraining(..) => state.has_ended(),
        _ => !matches!(state, BuiltinState::Starting | BuiltinState::Restarting),
    };
    settle(&mut session, &run, &orders, has_settled).await?;
    for node in session
        .cluster_state
        .live()
        .filter(|node| is_target(&orders, node))
    {
        if let Some(trouble) = node
            .training
            .devices
            .as_ref()
            .and_then(|d| d.trouble.as_ref())
        {
            output::note(format!(
                "warning: {} cannot use a GPU: {trouble}",
                node.name
            ));
        }
    }
    print_runs(global, &session.cluster_state, Some(&run), None);
    Ok(())
}

/// Waits for the trainers of those orders. It fails if any of them does.
pub async fn settle(
    session: &mut Session,
    run: &RunName,
    orders: &[Order],
    has_settled: impl Fn(BuiltinState) -> bool,
) -> Result<(), Failure> {
    let began = std::time::Instant::now();
    loop {
        let ours: Vec<_> = builtins(&session.cluster_state, Some(run))
            .filter(|(node, _)| is_target(orders, node))
            .collect();
        let is_pending = |order: &&Order| {
            let mut own = ours
                .iter()
                .filter(|(node, _)| node.name == order.target.name);
            own.clone().next().is_none() || own.any(|(_, trainer)| !has_settled(trainer.state))
        };
        let pending: Vec<_> = orders
            .iter()
            .filter(is_pending)
            .map(|o| &o.target)
            .collect();
        let failed = ours.iter().filter(|(_, t)| t.state == BuiltinState::Failed);
        let failed =
            failed.map(|(node, t)| format!("the trainer on {} failed: {}", node.name, t.text));
        let lost = pending.iter().filter(|id| {
            session
                .cluster_state
                .live()
                .all(|n| n.id().as_ref() != Some(id))
        });
        let lost = lost.map(|id| format!("{} went down", id.name));
        let failures = failed
            .chain(lost)
            .map(|text| FailureKind::Failed.because(text));
        combine(failures.collect()).map_or(Ok(()), Err)?;
        if pending.is_empty() {
            return Ok(());
        }
        if Duration::from(began.elapsed()) > SETTLE_LIMIT {
            let nodes = list(pending.iter().map(|id| &id.name));
            return Err(FailureKind::TimedOut
                .because(format!("waited {SETTLE_LIMIT} for the trainers on {nodes}")));
        }
        session.next_cluster_state().await?;
    }
}

fn is_target(orders: &[Order], node: &NodeInfo) -> bool {
    orders.iter().any(|order| order.target.name == node.name)
}

fn builtins<'a>(
    cluster_state: &'a ClusterState,
    only: Option<&'a RunName>,
) -> impl Iterator<Item = (&'a NodeInfo, &'a Builtin)> {
    let all = cluster_state
        .live()
        .flat_map(|node| node.training.builtin.iter().map(move |t| (node, t)));
    all.filter(move |(_, trainer)| only.is_none_or(|only| trainer.run == *only))
}
