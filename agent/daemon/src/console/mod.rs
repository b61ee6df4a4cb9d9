//! Serving one console: its cluster states, its events, and passing its commands on.
//!
//! Each console has tasks and a bounded queue of its own, so a slow one only gets fewer cluster states.

mod cluster_states;
mod commands;
mod feed;
mod replays;
mod streams;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use zwerm_core::cluster::NodeName;
use zwerm_proto::FailureKind;
use zwerm_proto::command::CommandResult;
use zwerm_proto::console::{Request, Update};
use zwerm_proto::frame::Encoding;
use zwerm_proto::handshake::Signed;
use zwerm_proto::peer::{Call, Reply};

pub use self::cluster_states::whole as cluster_state;
pub use self::commands::Commands;
use crate::agent::Agent;

/// Further consoles are disconnected, and try another agent.
static CONSOLES: Semaphore = Semaphore::const_new(256);
/// The most commands of one console that are under way. Further ones are not read until one ends.
const MAX_COMMANDS: usize = 256;
const COMMAND_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Seat {
    Remote,
    Local { user: u32 },
}

pub async fn serve(
    agent: Arc<Agent>,
    stream: impl AsyncRead + AsyncWrite,
    seat: Seat,
) -> io::Result<()> {
    let _place = CONSOLES.try_acquire().map_err(io::Error::other)?;
    let encoding = match seat {
        Seat::Remote => Encoding::Cbor,
        Seat::Local { .. } => Encoding::Json,
    };
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (updates, mut queue) = mpsc::channel::<Update>(2);
    let writing = async {
        while let Some(update) = queue.recv().await {
            encoding.write(&mut writer, &update).await?;
        }
        Ok(())
    };
    let reading = async {
        let (mut commands, mut feed) = (JoinSet::new(), JoinSet::new());
        loop {
            let (agent, updates) = (agent.clone(), updates.clone());
            match encoding.read(&mut reader).await? {
                Request::Watch(watch) => {
                    feed.shutdown().await;
                    feed.spawn(feed::run(agent, watch, updates));
                }
                Request::Stream { request } => {
                    drop(commands.spawn(streams::run(agent, seat, *request, updates)))
                }
                request => drop(commands.spawn(async move {
                    if let Some(result) = obey(&agent, seat, request).await {
                        updates.send(result).await.ok();
                    }
                })),
            }
            while commands.try_join_next().is_some() {}
            if commands.len() >= MAX_COMMANDS {
                commands.join_next().await;
            }
        }
    };
    tokio::select! {
        result = writing => result,
        result = reading => result,
    }
}

async fn obey(agent: &Arc<Agent>, seat: Seat, request: Request) -> Option<Update> {
    let (id, result) = match (request, seat) {
        (Request::Signed { id, to, signed }, _) => (id, pass_on(agent, &to, signed).await),
        (Request::Local { command }, Seat::Local { user }) => {
            (command.id, agent.commands.local(agent, command, user).await)
        }
        (Request::Local { command }, Seat::Remote) => (
            command.id,
            Err(FailureKind::Denied.because("a command over the network must be signed")),
        ),
        _ => return None,
    };
    Some(Update::Result { id, result })
}

async fn pass_on(agent: &Arc<Agent>, to: &NodeName, signed: Signed) -> CommandResult {
    let cluster = &agent.cluster;
    if *to == cluster.node.name {
        return agent.commands.signed(agent, &signed).await;
    }
    match cluster
        .call(to, Call::Command { signed }, COMMAND_LIMIT)
        .await
    {
        Ok(Reply::Command { result }) => result,
        Ok(_) => Err(FailureKind::Failed.because(format!("{to} does not know that command"))),
        Err(error) => Err(FailureKind::Unreachable
            .because(format!("{} cannot reach {to}: {error}", cluster.node.name))),
    }
}
