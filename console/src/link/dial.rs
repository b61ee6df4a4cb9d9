//! Reaching an agent, and putting a command in the form that it takes on that connection.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use zwerm_core::cluster::{NodeName, list};
use zwerm_local::Connection;
use zwerm_net::{ConnectError, Domain, Lane, dial_as_console};
use zwerm_proto::command::{Command, CommandId};
use zwerm_proto::console::Request;
use zwerm_proto::frame::Encoding;
use zwerm_proto::{Failure, FailureKind, local};

use crate::context::{Access, Context};
use crate::orders::Order;

/// Each address is given this head start over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// An agent sends two cluster states a second, so one that is silent this long is left for another.
pub const SILENCE: Duration = Duration::from_secs(3);

pub trait Connected: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connected for T {}

pub fn issue(Order { target, action }: Order) -> Command {
    Command {
        id: CommandId(rand::random()),
        target,
        action,
        issued: Some(jiff::Timestamp::now().as_millisecond()),
    }
}

pub fn request(access: &Access, command: &Command) -> Request {
    match access {
        Access::Context(context) => Request::Signed {
            id: command.id,
            to: command.target.name.clone(),
            signed: context.credential.sign(Domain::Command, command),
        },
        Access::Socket(_) => Request::Local {
            command: command.clone(),
        },
    }
}

pub async fn connect(access: &Access) -> Result<(Box<dyn Connected>, Encoding, String), Failure> {
    match access {
        Access::Context(context) => {
            let (lane, name) = dial_any(context).await?;
            Ok((
                Box::new(lane),
                Encoding::Cbor,
                format!("the agent of {name}"),
            ))
        }
        Access::Socket(path) => {
            let place = format!("the agent at {}", path.display());
            let silent = || FailureKind::Unreachable.because(format!("{place} does not answer"));
            let mut connection = timeout(SILENCE, Connection::open(path))
                .await
                .map_err(|_| silent())??;
            Encoding::Json
                .write(&mut connection, &local::Request::Console)
                .await
                .map_err(|_| silent())?;
            Ok((Box::new(connection), Encoding::Json, place))
        }
    }
}

/// Takes the first agent that answers, so a dead or frozen one costs only its head start.
pub async fn dial_any(context: &Context) -> Result<(Lane, NodeName), Failure> {
    let addresses = context.all_addresses();
    let mut attempts: FuturesUnordered<_> = (addresses.iter().zip(0..))
        .map(async |(address, place): (&String, u32)| {
            if place > 0 {
                sleep(STAGGER * place.min(8)).await;
            }
            (address, dial_as_console(&context.credential, address).await)
        })
        .collect();
    let mut causes = Vec::new();
    let mut refused = None;
    while let Some((address, result)) = attempts.next().await {
        match result {
            Ok((lane, peer)) => return Ok((lane, peer.identity.name)),
            Err(ConnectError::Refused(mut refusal)) => {
                refusal.text = format!("the agent at {address} refused this console: {refusal}");
                refused.get_or_insert(refusal);
            }
            Err(error) => causes.push(format!("{address} ({error})")),
        }
    }
    Err(refused.map(Failure::from).unwrap_or_else(|| {
        let cluster = &context.credential.identity().cluster;
        let text = format!(
            "no agent of cluster \"{cluster}\" answers: tried {}",
            list(causes)
        );
        FailureKind::Unreachable
            .because(text)
            .hint("check that zwermd runs there, and that its port is open")
    }))
}
