//! Opens a byte stream to an agent: over TLS with a context's credential, or on its local socket.
//!
//! Start at `Access::connect`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use zwerm_core::cluster::{NodeName, list};
use zwerm_net::{ConnectError, Domain, Lane, dial_as_console};
use zwerm_proto::command::{Command, CommandId};
use zwerm_proto::console::Request;
use zwerm_proto::frame::Encoding;
use zwerm_proto::{Failure, FailureKind, local};

use super::context::{Context, MAX_REMEMBERED};
use super::host_list::HostList;
use crate::operation::{AgentRequest, Permission};

/// Each address is given this head start over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// The same for ssh, which takes longer and costs more.
const SSH_STAGGER: Duration = Duration::from_secs(1);
/// An agent sends the cluster state twice a second, so an agent that is silent this long counts as
/// lost.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);

pub trait ByteStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> ByteStream for T {}

/// An open stream to an agent.
pub struct Transport {
    pub stream: Box<dyn ByteStream>,
    pub encoding: Encoding,
    /// For messages, such as `the agent of n0`.
    pub description: String,
}

impl Transport {
    pub fn over_lane(lane: Lane, node: &NodeName) -> Self {
        Self {
            stream: Box::new(lane),
            encoding: Encoding::Cbor,
            description: format!("the agent of {node}"),
        }
    }
}

/// How a console reaches its cluster.
pub enum Access {
    /// Over TLS to any agent, with the credential of a context file.
    Context(Box<Context>),
    /// Through the Unix socket of an agent on this machine.
    Socket(PathBuf),
}

impl Access {
    /// What to call the cluster before an agent has named it.
    pub fn cluster_name(&self) -> String {
        match self {
            Self::Context(context) => context.credential.identity().cluster.clone(),
            Self::Socket(path) => path.display().to_string(),
        }
    }

    /// The command-line options that give another `zwerm` process the same access.
    pub fn to_options(&self) -> Vec<OsString> {
        match self {
            Self::Socket(path) => vec!["--agent".into(), path.into()],
            Self::Context(context) => {
                let mut options = vec!["--context".into(), context.path.clone().into()];
                if let Some(address) = &context.tunnel {
                    options.push(format!("--connect={address}").into());
                }
                options
            }
        }
    }
    /// What a console with this access may command.
    pub(super) fn permission(&self) -> Permission {
        match self {
            Self::Context(context) => Permission::Role(context.credential.identity().role),
            Self::Socket(_) => Permission::OwnNode,
        }
    }

    /// Wraps a command for the wire. It is signed, unless it goes over the local socket.
    pub(super) fn wrap(&self, command: &Command) -> Request {
        match self {
            Self::Context(context) => Request::Signed {
                id: command.id,
                to: command.target.name.clone(),
                signed: context.credential.sign(Domain::Command, command),
            },
            Self::Socket(_) => Request::Local {
                command: command.clone(),
            },
        }
    }
    /// Opens a stream to any of the context's agents, or to the one at the socket.
    pub(super) async fn connect(&self) -> Result<Transport, Failure> {
        match self {
            Self::Context(context) => {
                let (lane, node) = dial_any(context).await?;
                Ok(Transport::over_lane(lane, &node))
            }
            Self::Socket(path) => open_socket(path).await,
        }
    }
}

/// Turns a request into a command with a random id, by which the agent recognises a repeat.
pub fn new_command(request: AgentRequest) -> Command {
    Command {
        id: CommandId(rand::random()),
        target: request.target,
        action: request.action,
        issued: jiff::Timestamp::now().as_millisecond(),
    }
}

/// Connects to an agent's local socket, and announces itself as a console.
async fn open_socket(path: &Path) -> Result<Transport, Failure> {
    let description = format!("the agent at {}", path.display());
    let silent = || FailureKind::Unreachable.because(format!("{description} does not answer"));
    let opening = timeout(SILENCE_LIMIT, zwerm_local::Connection::open(path));
    let mut socket = opening.await.map_err(|_| silent())??;
    let encoding = Encoding::Json;
    encoding
        .write(&mut socket, &local::Request::Console)
        .await
        .map_err(|_| silent())?;
    Ok(Transport {
        stream: Box::new(socket),
        encoding,
        description,
    })
}

/// Dials all of the context's addresses, and returns the connection to the first agent that
/// accepts, with its node's name. The attempts start `STAGGER` apart and overlap, so a dead or
/// frozen agent costs only that delay. The hosts of `zwerm up` are then tried through ssh.
pub async fn dial_any(context: &Context) -> Result<(Lane, NodeName), Failure> {
    let addresses = context.all_addresses();
    let host_list = HostList::load(context)
        .ok()
        .filter(|_| context.tunnel.is_none());
    let hosts = host_list
        .map(|host_list| host_list.hosts)
        .unwrap_or_default();
    let mut attempts = FuturesUnordered::new();
    for (address, index) in addresses.iter().zip(0..) {
        let attempt = async move {
            if index > 0 {
                sleep(STAGGER * index.min(8)).await;
            }
            (
                address.clone(),
                dial_as_console(&context.credential, address).await,
            )
        };
        attempts.push(attempt.boxed());
    }
    let first_turn = u32::from(hosts.iter().any(|host| host.is_direct));
    for (host, turn) in hosts.iter().take(MAX_REMEMBERED).zip(first_turn..) {
        let attempt = async move {
            sleep(SSH_STAGGER * turn.min(4)).await;
            (
                format!("ssh to {}", host.node),
                host.ssh
                    .dial(&context.credential, &host.local_address)
                    .await,
            )
        };
        attempts.push(attempt.boxed());
    }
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
