//! The background task of a connection: it exchanges frames with one agent, and reconnects.
//!
//! Start at `ConnectionTask::run`. A *mark* is the random id of one subscription.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use zwerm_core::cluster::{Event, NodeName, NodeState};
use zwerm_core::diagnosis::NodeInfo;
use zwerm_proto::command::{Command, CommandId};
use zwerm_proto::console::{Request, Update, Watch};
use zwerm_proto::frame::MAX_FRAME;
use zwerm_proto::{Failure, FailureKind};

use super::{Incoming, Outgoing};
use crate::client::context::MAX_REMEMBERED;
use crate::client::dial::{Access, SILENCE_LIMIT, Transport};

const RETRY_PAUSE: Duration = Duration::from_millis(300);

/// The state that outlasts the connection to any one agent.
pub struct ConnectionTask {
    access: Arc<Access>,
    /// The latest subscription.
    watch: Watch,
    outgoing: mpsc::Receiver<Outgoing>,
    /// Messages for the handles, each with the mark of the subscription that it belongs to.
    incoming: mpsc::Sender<(u64, Incoming)>,
    /// Commands without a result yet, which are sent again after a reconnection. An agent carries
    /// out each command id only once.
    unanswered: HashMap<CommandId, Command>,
    /// The sequence number and the time of each node's last event.
    last_events: BTreeMap<NodeName, (u64, i64)>,
    /// The addresses of agents that the cluster state has shown as up.
    addresses: BTreeSet<String>,
}

impl ConnectionTask {
    pub fn new(
        access: Arc<Access>,
        watch: Watch,
        outgoing: mpsc::Receiver<Outgoing>,
        incoming: mpsc::Sender<(u64, Incoming)>,
    ) -> Self {
        Self {
            access,
            watch,
            outgoing,
            incoming,
            unanswered: HashMap::new(),
            last_events: BTreeMap::new(),
            addresses: BTreeSet::new(),
        }
    }

    /// Serves the connection through one agent after another, and reports each loss. It ends when
    /// every handle has been dropped.
    pub async fn run(mut self) {
        loop {
            let Err(failure) = self.use_one_agent().await;
            while let Ok(outgoing) = self.outgoing.try_recv() {
                self.register(outgoing);
            }
            let lost = (self.watch.mark, Incoming::Lost(failure));
            if self.incoming.send(lost).await.is_err() {
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Connects to an agent, repeats the unanswered commands and the subscription, and then passes
    /// messages both ways. Returns only when the connection is lost.
    async fn use_one_agent(&mut self) -> Result<std::convert::Infallible, Failure> {
        let Transport {
            stream,
            encoding,
            description,
        } = self.access.connect().await?;
        tracing::info!("connected to {description}");
        let lost = |cause: &dyn std::fmt::Display| {
            FailureKind::Unreachable.because(format!("lost {description}: {cause}"))
        };
        let (reader, mut writer) = tokio::io::split(stream);
        // `read_frame` is not cancel-safe. Inside a stream, a half-read frame survives the
        // `select!` below.
        let frames = futures::stream::unfold(reader, |mut reader| async move {
            Some((read_frame(&mut reader).await, reader))
        });
        let mut frames = std::pin::pin!(frames);
        let mut to_write: Vec<_> = self
            .unanswered
            .values()
            .map(|command| self.access.wrap(command))
            .collect();
        to_write.push(Request::Watch(self.watch));
        // The mark of the subscription that the agent is serving. It lags behind `self.watch`.
        let mut served_mark = None;
        loop {
            for request in to_write.drain(..) {
                encoding
                    .write(&mut writer, &request)
                    .await
                    .map_err(|error| lost(&error))?;
            }
            let frame = tokio::select! {
                outgoing = self.outgoing.recv() => {
                    let outgoing = outgoing.ok_or_else(|| lost(&"the console is closing"))?;
                    to_write.push(self.register(outgoing));
                    continue;
                }
                Some(frame) = frames.next() => frame,
            };
            let update = frame.and_then(|frame| encoding.decode(&frame));
            let update = update.map_err(|error| lost(&error))?;
            let Some(incoming) = self.accept(update, &mut served_mark) else {
                continue;
            };
            let mark = match incoming {
                Incoming::Result(..) => self.watch.mark,
                _ => served_mark.unwrap_or_default(),
            };
            self.incoming.send((mark, incoming)).await.ok();
        }
    }

    /// Takes note of an update, and returns what to pass on. `None` if it is not awaited, as with
    /// the events of an earlier subscription or a repeated result.
    fn accept(&mut self, update: Update, served_mark: &mut Option<u64>) -> Option<Incoming> {
        let incoming = match update {
            Update::ClusterState {
                cluster_state,
                mark,
            } => {
                *served_mark = Some(mark);
                self.remember_addresses(cluster_state.nodes.iter());
                Incoming::ClusterState(cluster_state)
            }
            Update::Patch { patch } => {
                self.remember_addresses(patch.nodes.iter().map(|changed| &changed.node));
                Incoming::Patch(patch)
            }
            Update::Events { events } if *served_mark == Some(self.watch.mark) => {
                Incoming::Events(self.only_unseen(events))
            }
            Update::Result { id, result } if self.unanswered.remove(&id).is_some() => {
                Incoming::Result(id, result)
            }
            _ => return None,
        };
        Some(incoming)
    }

    /// Records what must be repeated after a reconnection, and returns the message to send now.
    fn register(&mut self, outgoing: Outgoing) -> Request {
        match outgoing {
            Outgoing::Command(command) => {
                let request = self.access.wrap(&command);
                self.unanswered.insert(command.id, *command);
                request
            }
            Outgoing::Watch(watch) => {
                self.watch = watch;
                self.last_events.clear();
                Request::Watch(watch)
            }
        }
    }

    /// Drops the events that an earlier agent has delivered. Times are compared too, since a new
    /// node that takes an old one's name numbers its events from the start.
    fn only_unseen(&mut self, mut events: Vec<Event>) -> Vec<Event> {
        events.retain(|event| {
            let last = self.last_events.get(&event.node);
            last.is_none_or(|&(seq, unix_ms)| event.seq > seq || event.unix_ms > unix_ms)
        });
        for event in &events {
            let (seq, unix_ms) = self.last_events.entry(event.node.clone()).or_default();
            *seq = event.seq.max(*seq);
            *unix_ms = event.unix_ms.max(*unix_ms);
        }
        events
    }

    /// Saves the agents' addresses beside the context, for when its own addresses are all down.
    fn remember_addresses<'a>(&mut self, nodes: impl Iterator<Item = &'a NodeInfo>) {
        let known = self.addresses.len();
        let up = nodes.filter(|node| node.state == NodeState::Up);
        for address in up.filter_map(|node| node.summary.as_ref()?.addresses.first()) {
            if self.addresses.len() >= MAX_REMEMBERED {
                break;
            }
            self.addresses.insert(address.clone());
        }
        if self.addresses.len() > known
            && let Access::Context(context) = &*self.access
        {
            context.remember(&self.addresses);
        }
    }
}

/// Reads one length-prefixed frame. A large frame may take long over a slow link, so the time limit
/// applies to each pause between bytes.
async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let silent = |_| io::Error::other("it has stopped answering");
    let length = timeout(SILENCE_LIMIT, reader.read_u32())
        .await
        .map_err(silent)?? as usize;
    if length > MAX_FRAME {
        return Err(io::Error::other(format!("it sent {length} bytes at once")));
    }
    let mut body = reader.take(length as u64);
    let mut bytes = Vec::new();
    while bytes.len() < length {
        bytes.reserve((length - bytes.len()).min(64 << 10));
        let read = timeout(SILENCE_LIMIT, body.read_buf(&mut bytes)).await;
        if read.map_err(silent)?? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(bytes)
}
