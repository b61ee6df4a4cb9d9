//! The task behind a link: it holds the connection, and makes another when that is lost.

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

use super::dial::{SILENCE, connect, request};
use super::{Errand, News};
use crate::context::{Access, MAX_REMEMBERED};

const RETRY_PAUSE: Duration = Duration::from_millis(300);

pub struct Worker {
    access: Arc<Access>,
    watch: Watch,
    errands: mpsc::Receiver<Errand>,
    /// Each with the mark of the watch that it is for.
    news: mpsc::Sender<(u64, News)>,
    /// Sent again through the next agent. Its target carries each out once.
    unanswered: HashMap<CommandId, Command>,
    /// The number and the time of each node's last event.
    seen: BTreeMap<NodeName, (u64, i64)>,
    addresses: BTreeSet<String>,
}

impl Worker {
    pub fn new(
        access: Arc<Access>,
        watch: Watch,
        errands: mpsc::Receiver<Errand>,
        news: mpsc::Sender<(u64, News)>,
    ) -> Self {
        Self {
            access,
            watch,
            errands,
            news,
            unanswered: HashMap::new(),
            seen: BTreeMap::new(),
            addresses: BTreeSet::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let Err(failure) = self.converse().await else {
                continue;
            };
            while let Ok(errand) = self.errands.try_recv() {
                self.take(errand);
            }
            let lost = (self.watch.mark, News::Lost(failure));
            if self.news.send(lost).await.is_err() {
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// It returns without a failure when it needs a new connection.
    async fn converse(&mut self) -> Result<(), Failure> {
        let (stream, encoding, place) = connect(&self.access).await?;
        tracing::info!("connected to {place}");
        let lost = |cause: &dyn std::fmt::Display| {
            FailureKind::Unreachable.because(format!("lost {place}: {cause}"))
        };
        let (reader, mut writer) = tokio::io::split(stream);
        let frames = futures::stream::unfold(reader, |mut reader| async move {
            Some((read_frame(&mut reader).await, reader))
        });
        let mut frames = std::pin::pin!(frames);
        let again = (self.unanswered.values()).map(|command| request(&self.access, command));
        let mut requests: Vec<_> = again.chain([Request::Watch(self.watch)]).collect();
        // That of the watch which the agent is serving, and whether it can be asked for another.
        let (mut current, mut is_old) = (None, false);
        loop {
            for request in requests.drain(..) {
                (encoding.write(&mut writer, &request).await).map_err(|error| lost(&error))?;
            }
            let frame = tokio::select! {
                errand = self.errands.recv() => {
                    match self.take(errand.ok_or_else(|| lost(&"the console is closing"))?) {
                        Request::Watch(_) if is_old => return Ok(()),
                        request => requests.push(request),
                    }
                    continue;
                }
                Some(frame) = frames.next() => frame,
            };
            let update = frame.and_then(|frame| encoding.decode(&frame));
            let news = match update.map_err(|error| lost(&error))? {
                Update::ClusterState {
                    cluster_state,
                    mark,
                } => {
                    (current, is_old) = (mark.or(Some(self.watch.mark)), mark.is_none());
                    self.remember(cluster_state.nodes.iter());
                    News::ClusterState(cluster_state)
                }
                Update::Patch { patch } => {
                    self.remember(patch.nodes.iter().map(|changed| &changed.node));
                    News::Patch(patch)
                }
                Update::Events { events } if current == Some(self.watch.mark) => {
                    News::Events(self.unseen(events))
                }
                Update::Result { id, result } if self.unanswered.remove(&id).is_some() => {
                    News::Result(id, result)
                }
                _ => continue,
            };
            let mark = match news {
                News::Result(..) => self.watch.mark,
                _ => current.unwrap_or_default(),
            };
            self.news.send((mark, news)).await.ok();
        }
    }

    fn take(&mut self, errand: Errand) -> Request {
        match errand {
            Errand::Command(command) => {
                let request = request(&self.access, &command);
                self.unanswered.insert(command.id, *command);
                request
            }
            Errand::Watch(watch) => {
                (self.watch, self.seen) = (watch, BTreeMap::new());
                Request::Watch(watch)
            }
        }
    }

    /// The time lets through those of a new node that has taken an old one's name.
    fn unseen(&mut self, mut events: Vec<Event>) -> Vec<Event> {
        events.retain(|event| {
            let last = self.seen.get(&event.node);
            last.is_none_or(|&(seq, unix_ms)| event.seq > seq || event.unix_ms > unix_ms)
        });
        for event in &events {
            let last = self.seen.entry(event.node.clone()).or_default();
            *last = (last.0.max(event.seq), last.1.max(event.unix_ms));
        }
        events
    }

    fn remember<'a>(&mut self, nodes: impl Iterator<Item = &'a NodeInfo>) {
        let up = nodes.filter(|node| node.state == NodeState::Up);
        let addresses = up.filter_map(|node| node.summary.as_ref()?.addresses.first());
        let room = MAX_REMEMBERED.saturating_sub(self.addresses.len());
        let new = addresses.filter(|address| self.addresses.insert((*address).clone()));
        if let (1.., Access::Context(context)) = (new.take(room).count(), &*self.access) {
            context.remember(&self.addresses);
        }
    }
}

/// A large cluster state may take long over a slow link, so only a pause in its bytes counts as silence.
async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let silent = |_| io::Error::other("it has stopped answering");
    let length = timeout(SILENCE, from.read_u32()).await.map_err(silent)?? as usize;
    if length > MAX_FRAME {
        return Err(io::Error::other(format!("it sent {length} bytes at once")));
    }
    let (mut rest, mut bytes) = (from.take(length as u64), Vec::new());
    while bytes.len() < length {
        bytes.reserve((length - bytes.len()).min(64 << 10));
        if timeout(SILENCE, rest.read_buf(&mut bytes))
            .await
            .map_err(silent)??
            == 0
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(bytes)
}
