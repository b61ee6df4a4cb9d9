//! The console's one channel to one agent. When that agent is lost, it moves to another.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use zwerm_core::cluster::{Event, NodeName, list};
use zwerm_core::diagnosis::Picture;
use zwerm_local::Connection;
use zwerm_net::{ConnectError, Domain, Lane, dial_as_console};
use zwerm_proto::command::{Command, CommandId, CommandResult};
use zwerm_proto::console::{Request, Update};
use zwerm_proto::frame::Encoding;
use zwerm_proto::{Failure, FailureKind, local};

use crate::context::{Access, Context};
use crate::orders::{Order, Reach};

/// Each address is given this head start over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// An agent sends two pictures a second, so one that is silent this long is left for another.
const SILENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(300);
const QUEUE: usize = 4_096;

pub enum News {
    Picture(Picture),
    /// Each event comes once, even across a change of agent.
    Events(Vec<Event>),
    Result(CommandId, CommandResult),
    /// The link goes on trying.
    Lost(Failure),
}

pub trait Connected: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connected for T {}

pub struct Link {
    pub access: Arc<Access>,
    pub reach: Reach,
    commands: mpsc::Sender<Command>,
    news: mpsc::Receiver<News>,
}

impl Link {
    pub fn open(access: impl Into<Arc<Access>>, with_events: bool) -> Self {
        let access = access.into();
        let reach = match &*access {
            Access::Context(context) => Reach::Role(context.credential.identity().role),
            Access::Socket(_) => Reach::OwnNode,
        };
        let (commands, command_queue) = mpsc::channel(QUEUE);
        let (news_sender, news) = mpsc::channel(4);
        let worker = Worker {
            access: access.clone(),
            with_events,
            commands: command_queue,
            news: news_sender,
            unanswered: HashMap::new(),
            seen: BTreeMap::new(),
        };
        tokio::spawn(worker.run());
        Self {
            access,
            reach,
            commands,
            news,
        }
    }

    pub async fn next(&mut self) -> News {
        match self.news.recv().await {
            Some(news) => news,
            None => std::future::pending().await,
        }
    }

    /// Its result will come as news, under the id that is returned.
    pub fn send(&self, Order { target, action }: Order) -> Result<CommandId, Failure> {
        let id = CommandId(rand::random());
        match self.commands.try_send(Command { id, target, action }) {
            Ok(()) => Ok(id),
            Err(_) => {
                Err(FailureKind::Failed.because(format!("more than {QUEUE} commands are waiting")))
            }
        }
    }
}

struct Worker {
    access: Arc<Access>,
    with_events: bool,
    commands: mpsc::Receiver<Command>,
    news: mpsc::Sender<News>,
    /// Sent again through the next agent. Its target carries each out once.
    unanswered: HashMap<CommandId, Command>,
    seen: BTreeMap<NodeName, u64>,
}

impl Worker {
    async fn run(mut self) {
        loop {
            let Err(failure) = self.converse().await;
            if self.news.send(News::Lost(failure)).await.is_err() {
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn converse(&mut self) -> Result<Infallible, Failure> {
        let Self {
            access,
            with_events,
            commands,
            news,
            unanswered,
            seen,
        } = self;
        let (stream, encoding, place) = connect(access).await?;
        tracing::info!("connected to {place}");
        let lost = |cause: &dyn std::fmt::Display| {
            FailureKind::Unreachable.because(format!("lost {place}: {cause}"))
        };
        let (reader, mut writer) = tokio::io::split(stream);
        let updates = futures::stream::unfold(reader, |mut reader| async move {
            Some((
                timeout(SILENCE, encoding.read::<Update>(&mut reader)).await,
                reader,
            ))
        });
        let mut updates = std::pin::pin!(updates);
        let mut requests: Vec<_> = unanswered
            .values()
            .map(|command| request(access, command))
            .collect();
        requests.push(Request::Watch {
            events: *with_events,
        });
        let mut up = None;
        loop {
            for request in requests.drain(..) {
                encoding
                    .write(&mut writer, &request)
                    .await
                    .map_err(|error| lost(&error))?;
            }
            let update = tokio::select! {
                Some(command) = commands.recv() => {
                    requests.push(request(access, &command));
                    unanswered.insert(command.id, command);
                    continue;
                }
                Some(update) = updates.next() => update,
            };
            let update = update.map_err(|_| lost(&"it has stopped answering"))?;
            let item = match update.map_err(|error| lost(&error))? {
                Update::Picture { picture } => {
                    if let Access::Context(context) = &**access
                        && up.replace(picture.up().count()) != up
                    {
                        context.remember(&picture);
                    }
                    News::Picture(picture)
                }
                Update::Events { mut events } => {
                    events
                        .retain(|event| seen.get(&event.node).is_none_or(|&last| event.seq > last));
                    for event in &events {
                        let last = seen.entry(event.node.clone()).or_default();
                        *last = event.seq.max(*last);
                    }
                    News::Events(events)
                }
                Update::Result { id, result } if unanswered.remove(&id).is_some() => {
                    News::Result(id, result)
                }
                Update::Result { .. } | Update::Said { .. } | Update::Unknown => continue,
            };
            news.send(item)
                .await
                .map_err(|_| lost(&"the console is closing"))?;
        }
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
