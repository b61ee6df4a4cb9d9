//! Commands whose answer comes in parts, carried out here or fetched from the agent that they are for.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::NodeName;
use zwerm_net::ConnectError;
use zwerm_proto::command::Action;
use zwerm_proto::console::{Request, Said, Update};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_proto::{Failure, FailureKind};

use super::Seat;
use super::commands::{check_local, check_signed, check_target};
use crate::agent::Agent;
use crate::stream::Stream;
use crate::{checkup, logs};

pub async fn run(agent: Arc<Agent>, seat: Seat, request: Request, updates: mpsc::Sender<Update>) {
    if let Err(failure) = answer(&agent, seat, request, &updates).await {
        let said = Said::Failed(failure);
        updates.send(Update::Said { said }).await.ok();
    }
}

async fn answer(
    agent: &Arc<Agent>,
    seat: Seat,
    request: Request,
    updates: &mpsc::Sender<Update>,
) -> Result<(), Failure> {
    let own = &agent.cluster.node.name;
    let command = match (&request, seat) {
        (
            Request::Signed { to, .. }
            | Request::Logs { node: to, .. }
            | Request::PastRuns { node: to },
            _,
        ) if to != own => {
            let lost =
                |error| FailureKind::Unreachable.because(format!("{own} has lost {to}: {error}"));
            return relay(agent, to, request.clone(), updates)
                .await
                .map_err(lost);
        }
        (Request::Logs { level, follow, .. }, _) => {
            return pass_on(logs::stream(*level, *follow), updates).await;
        }
        (Request::Holders, _) => {
            let holders = agent.cluster.roster.holders();
            return say_once(Said::Holders { holders }, updates).await;
        }
        (Request::PastRuns { .. }, _) => {
            let runs = agent.training.past_runs();
            return say_once(Said::PastRuns { runs }, updates).await;
        }
        (Request::Signed { signed, .. }, _) => {
            let (command, signer) = check_signed(agent, signed)?;
            agent.commands.check_new(&signer, &command)?;
            command
        }
        (Request::Local { command }, Seat::Local { .. }) => {
            check_local(agent, command).map(|()| command.clone())?
        }
        _ => return Err(FailureKind::Denied.because("a command over the network must be signed")),
    };
    check_target(agent, &command.target)?;
    let stream = match command.action {
        Action::Generate(generation) => agent.serving.generate(*generation),
        Action::CheckFit(job) => agent.serving.check_fit(job),
        Action::AskData { query } => agent.jobs.query(query),
        Action::Examine { peers } => checkup::stream(agent.clone(), peers),
        Action::TakeCheckpoint { run } => agent.training.checkpoints.take_now(run),
        Action::SaveModel(order) => agent.training.checkpoints.save_model(order),
        Action::AskStore(question) => agent.stores.ask(question),
        _ => return Err(FailureKind::Usage.because(format!("{own} cannot stream that command"))),
    };
    pass_on(stream, updates).await
}

async fn say_once(said: Said, updates: &mpsc::Sender<Update>) -> Result<(), Failure> {
    for said in [said, Said::Done] {
        updates.send(Update::Said { said }).await.ok();
    }
    Ok(())
}

async fn pass_on(mut stream: Stream, updates: &mpsc::Sender<Update>) -> Result<(), Failure> {
    while let Some(said) = stream.next().await
        && updates.send(Update::Said { said }).await.is_ok()
    {}
    Ok(())
}

/// It lasts until the console leaves, which it does when the answer ends or falls silent.
async fn relay(
    agent: &Agent,
    to: &NodeName,
    request: Request,
    updates: &mpsc::Sender<Update>,
) -> Result<(), ConnectError> {
    let (cluster, request) = (&agent.cluster, request.into());
    let opening = cluster.open(to, LaneClass::Control, &Purpose::Console);
    let mut lane = opening.await?.lane;
    Cbor.write(&mut lane, &Request::Stream { request }).await?;
    while updates.send(Cbor.read(&mut lane).await?).await.is_ok() {}
    Ok(())
}
