//! `zwerm train`: list, start and stop.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;
use zwerm_core::cluster::{RunName, Span, list};
use zwerm_core::diagnosis::{NodePicture, Picture, Run, RunMember, describe_loading};
use zwerm_core::training::{Builtin, BuiltinState};
use zwerm_proto::command::{TrainingData, TrainingJob};
use zwerm_proto::{Failure, FailureKind};

use super::session::{Session, combine, print_dry_run};
use crate::cli::{Global, TrainCommand};
use crate::orders::{Operation, Order};
use crate::{output, show};

/// The points of a run's history in JSON.
const HISTORY: usize = 64;
const SETTLE_LIMIT: Span = Span::secs(180);

pub async fn run(global: &Global, command: TrainCommand) -> Result<()> {
    let mut session = Session::open(global).await?;
    let (run, dry_run, operation) = match command {
        TrainCommand::List { run } => {
            print_runs(global, &session.picture, run.as_ref());
            return Ok(());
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
    let is_at_work = |(node, trainer): &(&NodePicture, &Builtin)| {
        is_target(&orders, node) && !trainer.state.has_ended()
    };
    let at_work = builtins(&session.picture, Some(&run)).filter(is_at_work);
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
        .picture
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
    print_runs(global, &session.picture, Some(&run));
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
        let ours: Vec<_> = builtins(&session.picture, Some(run))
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
        let lost = pending
            .iter()
            .filter(|id| session.picture.live().all(|n| n.id().as_ref() != Some(id)));
        let lost = lost.map(|id| format!("{} went down", id.name));
        let failures = failed
            .chain(lost)
            .map(|text| FailureKind::Failed.because(text));
        combine(failures.collect()).map_or(Ok(()), Err)?;
        if pending.is_empty() {
            return Ok(());
        }
        if Span::from(began.elapsed()) > SETTLE_LIMIT {
            let nodes = list(pending.iter().map(|id| &id.name));
            return Err(FailureKind::TimedOut
                .because(format!("waited {SETTLE_LIMIT} for the trainers on {nodes}")));
        }
        session.next_picture().await?;
    }
}

fn is_target(orders: &[Order], node: &NodePicture) -> bool {
    orders.iter().any(|order| order.target.name == node.name)
}

fn builtins<'a>(
    picture: &'a Picture,
    only: Option<&'a RunName>,
) -> impl Iterator<Item = (&'a NodePicture, &'a Builtin)> {
    let all = picture
        .live()
        .flat_map(|node| node.training.builtin.iter().map(move |t| (node, t)));
    all.filter(move |(_, trainer)| only.is_none_or(|only| trainer.run == *only))
}

fn print_runs(global: &Global, picture: &Picture, only: Option<&RunName>) {
    let mut runs = picture.runs();
    runs.retain(|run| run.trains() && only.is_none_or(|only| run.name == only));
    let trainers: Vec<_> = builtins(picture, only).collect();
    if global.json {
        let member = |member: &RunMember| {
            json!({
                "name": member.status.name,
                "round": member.status.round,
                "catching_up": member.is_catching_up(),
                "loading": member.loading(),
            })
        };
        let run = |run: &Run| {
            json!({
                "name": run.name,
                "round": run.round(),
                "loss": run.pace().0,
                "samples_per_second": run.pace().1,
                "members": run.live().map(member).collect::<Vec<_>>(),
                "history": picture.history(run.name, HISTORY),
            })
        };
        let trainer = |(node, trainer): &(&NodePicture, &Builtin)| {
            let mut document = json!(trainer);
            document["node"] = json!(node.name);
            document
        };
        return output::document(json!({
            "runs": runs.iter().map(run).collect::<Vec<_>>(),
            "trainers": trainers.iter().map(trainer).collect::<Vec<_>>(),
        }));
    }
    if runs.is_empty() && trainers.is_empty() {
        return output::note("No run is training.");
    }
    let run_row = |run: &Run| {
        let joiners = run.live().filter(|member| member.is_catching_up());
        let joiners =
            joiners.map(|m| format!("{}: {}", m.status.name, describe_loading(m.loading())));
        [
            run.name.to_string(),
            run.live().count().to_string(),
            run.round().to_string(),
            show::or_dash(run.pace().0.map(show::figure)),
            show::or_dash(run.pace().1.map(show::figure)),
            show::or_dash(joiners.reduce(|all, next| all + "; " + &next)),
        ]
    };
    if !runs.is_empty() {
        let header = [
            "RUN",
            "MEMBERS",
            "ROUND",
            "LOSS",
            "SAMPLES/S",
            "CATCHING UP",
        ];
        output::table(header, runs.iter().map(run_row));
    }
    let trainer_row = |(node, trainer): &(&NodePicture, &Builtin)| {
        [
            trainer.run.to_string(),
            node.name.to_string(),
            trainer.device.clone(),
            trainer.state.as_str().to_owned(),
            trainer.restarts.to_string(),
            trainer.text.clone(),
        ]
    };
    if !trainers.is_empty() {
        (!runs.is_empty()).then(|| output::line(""));
        let header = ["RUN", "NODE", "DEVICE", "TRAINER", "RESTARTS", "LATEST"];
        output::table(header, trainers.iter().map(trainer_row));
    }
}
