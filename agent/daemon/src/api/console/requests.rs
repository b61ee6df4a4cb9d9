//! Answers a console's commands and queries. A request for another node is forwarded to that node's
//! agent.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use zwerm_core::cluster::NodeName;
use zwerm_net::ConnectError;
use zwerm_proto::command::{Command, CommandResult};
use zwerm_proto::console::{ReplyPart, Request, Update};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::{LaneClass, Signed};
use zwerm_proto::peer::{Call, Purpose, Reply};
use zwerm_proto::{Failure, FailureKind};

use crate::api::Api;
use crate::api::commands::Authorized;
use crate::cluster::Cluster;
use crate::services::framework::{Stream, unknown_request};

const FORWARD_TIMEOUT: Duration = Duration::from_secs(5);

/// How a console is connected.
#[derive(Clone, Copy)]
pub enum Origin {
    Network,
    LocalSocket { user: u32 },
}

/// Answers a command with its one result. Any other request is ignored.
pub async fn answer(
    api: Arc<Api>,
    origin: Origin,
    request: Request,
    updates: mpsc::Sender<Update>,
) {
    let (id, result) = match request {
        Request::Signed { id, to, signed } if to == api.cluster.node.name => {
            (id, api.commands.run_signed(&signed).await)
        }
        Request::Signed { id, to, signed } => (id, forward(&api.cluster, &to, signed).await),
        Request::Local { command } => (command.id, run_unsigned(&api, origin, command).await),
        _ => return,
    };
    updates.send(Update::Result { id, result }).await.ok();
}

/// Answers a streamed command or query. The last part is `Done` or `Failed`.
pub async fn answer_in_parts(
    api: Arc<Api>,
    origin: Origin,
    request: Request,
    updates: mpsc::Sender<Update>,
) {
    let this_node = &api.cluster.node.name;
    let result = match request.node().filter(|node| *node != this_node).cloned() {
        Some(to) => {
            let lost = |error| {
                FailureKind::Unreachable.because(format!("{this_node} has lost {to}: {error}"))
            };
            forward_stream(&api.cluster, &to, request, &updates)
                .await
                .map_err(lost)
        }
        None => stream_from_here(&api, origin, request, &updates).await,
    };
    if let Err(failure) = result {
        let part = ReplyPart::Failed(failure);
        updates.send(Update::Part { part }).await.ok();
    }
}

async fn run_unsigned(api: &Api, origin: Origin, command: Command) -> CommandResult {
    api.commands
        .run(authorize_unsigned(api, origin, command)?)?
        .await
}

fn authorize_unsigned(api: &Api, origin: Origin, command: Command) -> Result<Authorized, Failure> {
    match origin {
        Origin::LocalSocket { user } => api.commands.authorize_local(command, user),
        Origin::Network => {
            Err(FailureKind::Denied.because("a command over the network must be signed"))
        }
    }
}

/// Runs a streamed command or query on this node, and passes on its parts.
async fn stream_from_here(
    api: &Api,
    origin: Origin,
    request: Request,
    updates: &mpsc::Sender<Update>,
) -> Result<(), Failure> {
    let commands = &api.commands;
    let mut stream: Stream = match request {
        Request::Signed { signed, .. } => commands.stream(commands.authorize_signed(&signed)?)?,
        Request::Local { command } => commands.stream(authorize_unsigned(api, origin, command)?)?,
        query => api.services.query(&query).ok_or_else(unknown_request)?,
    };
    while let Some(part) = stream.next().await {
        if updates.send(Update::Part { part }).await.is_err() {
            break;
        }
    }
    Ok(())
}

/// Has another node's agent run a signed command, and returns its result.
async fn forward(cluster: &Cluster, to: &NodeName, signed: Signed) -> CommandResult {
    match cluster
        .network
        .call(to, Call::Command { signed }, FORWARD_TIMEOUT)
        .await
    {
        Ok(Reply::Command { result }) => result,
        Ok(_) => Err(FailureKind::Failed.because(format!("{to} does not know that command"))),
        Err(error) => {
            let text = format!("{} cannot reach {to}: {error}", cluster.node.name);
            Err(FailureKind::Unreachable.because(text))
        }
    }
}

/// Connects to node `to` as a console, sends it the request, and relays its updates. This lasts
/// until the answer ends, or the real console disconnects, which it does if the answer falls silent.
async fn forward_stream(
    cluster: &Cluster,
    to: &NodeName,
    request: Request,
    updates: &mpsc::Sender<Update>,
) -> Result<(), ConnectError> {
    let mut lane = cluster
        .network
        .open(to, LaneClass::Control, &Purpose::Console)
        .await?
        .lane;
    let request = Box::new(request);
    Cbor.write(&mut lane, &Request::Stream { request }).await?;
    loop {
        let update = Cbor.read(&mut lane).await?;
        let is_last = matches!(
            update,
            Update::Part {
                part: ReplyPart::Done | ReplyPart::Failed(_)
            }
        );
        if updates.send(update).await.is_err() || is_last {
            return Ok(());
        }
    }
}
