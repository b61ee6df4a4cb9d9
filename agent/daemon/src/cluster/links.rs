//! Services' messages to other nodes: in batches, on one lasting channel to each.
//!
//! A call costs a new stream and its negotiation, which a round of two dozen messages cannot
//! afford. The rules repeat whatever matters, so a message that cannot be sent is dropped.
//! When the repeats go unanswered, the lane may be what has failed, and the batches go by call.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, Moment, NodeName};
use zwerm_net::ConnectError;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Purpose, ServiceMessage};

use super::Cluster;
use crate::clock;

/// A message is dropped while this many bytes wait for its node. Calls share a connection with
/// heartbeats, and so get less.
const LANE_BACKLOG: usize = 8 << 20;
const CALL_BACKLOG: usize = 512 << 10;
/// A lane is taken to be stuck when messages have gone unanswered this long, with no pause in them.
const UNANSWERED: Duration = Duration::from_millis(1_500);
const PAUSE: Duration = Duration::from_secs(1);
/// How long messages then go by call, before a new lane is tried.
const DETOUR: Duration = Duration::from_secs(30);
const CALL_LIMIT: Duration = Duration::from_secs(2);
/// With more than one, a message need not wait a round trip for the batch before it.
const CALLS_UNDER_WAY: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Lane,
    /// With `stuck`, the other side is asked to use calls too.
    Calls {
        stuck: bool,
    },
}

/// The frames that wait to be sent to one node.
#[derive(Default)]
struct Outbox {
    frames: Mutex<Vec<u8>>,
    filled: Notify,
}

impl Outbox {
    fn push(&self, message: &ServiceMessage, backlog: usize) {
        let frames = &mut *self.frames.lock();
        if frames.len() < backlog && Cbor.frame(message, frames).is_ok() {
            self.filled.notify_one();
        }
    }

    /// All that waits, once there is anything.
    async fn take(&self) -> Vec<u8> {
        loop {
            let frames = std::mem::take(&mut *self.frames.lock());
            if !frames.is_empty() {
                return frames;
            }
            self.filled.notified().await;
        }
    }
}

struct Sender {
    way: Way,
    outbox: Arc<Outbox>,
    task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Link {
    sender: Option<Sender>,
    /// When the first and the last of the unanswered messages were sent.
    unanswered: Option<(Moment, Moment)>,
    /// Until when messages go by call, and whether it was this side that found the lane stuck.
    detour: Option<(Moment, bool)>,
}

impl Link {
    /// Notes that a message is being sent, and chooses its way.
    fn way(&mut self, now: Moment) -> Way {
        let running = self.unanswered.filter(|(_, last)| now - *last < PAUSE);
        let first = running.map_or(now, |(first, _)| first);
        self.unanswered = Some((first, now));
        if now - first >= UNANSWERED {
            self.detour = Some((now + DETOUR, true));
        }
        match self.detour.filter(|(until, _)| now < *until) {
            Some((_, stuck)) => Way::Calls { stuck },
            None => Way::Lane,
        }
    }
}

impl Cluster {
    pub fn send(self: &Arc<Self>, to: &NodeName, message: &ServiceMessage) {
        let links = &mut self.state.lock().links;
        let link = links.entry(to.clone()).or_default();
        let way = link.way(clock::now());
        self.enqueue(link, to, way, message);
    }

    /// Uses the connection that heartbeats do, whichever side opened it.
    pub fn send_by_call(self: &Arc<Self>, to: &NodeName, message: &ServiceMessage) {
        let links = &mut self.state.lock().call_links;
        let link = links.entry(to.clone()).or_default();
        self.enqueue(link, to, Way::Calls { stuck: false }, message);
    }

    /// With `stuck`, the sender has had no answers by lane.
    pub fn messages_arrived(&self, from: &NodeName, stuck: bool) {
        let (now, mut state) = (clock::now(), self.state.lock());
        let link = state.links.entry(from.clone()).or_default();
        link.unanswered = None;
        if stuck && link.detour.is_none_or(|(until, _)| until <= now) {
            link.detour = Some((now + DETOUR, false));
        }
    }

    fn enqueue(
        self: &Arc<Self>,
        link: &mut Link,
        to: &NodeName,
        way: Way,
        message: &ServiceMessage,
    ) {
        (link.sender).take_if(|sender| sender.way != way || sender.task.is_finished());
        let sender = link.sender.get_or_insert_with(|| {
            let outbox = Arc::new(Outbox::default());
            let sending = self.clone().empty(outbox.clone(), to.clone(), way);
            let task = AbortOnDropHandle::new(tokio::spawn(sending));
            Sender { way, outbox, task }
        });
        let backlog = match way {
            Way::Lane => LANE_BACKLOG,
            Way::Calls { .. } => CALL_BACKLOG,
        };
        sender.outbox.push(message, backlog);
    }

    async fn empty(self: Arc<Self>, outbox: Arc<Outbox>, to: NodeName, way: Way) {
        match way {
            Way::Lane => {
                if let Err(error) = self.empty_into_lane(&outbox, &to).await {
                    tracing::debug!("messages to {to} were dropped: {error}");
                }
            }
            Way::Calls { stuck } => {
                let callers =
                    (0..CALLS_UNDER_WAY).map(|_| self.empty_into_calls(&outbox, &to, stuck));
                futures::future::join_all(callers).await;
            }
        }
    }

    async fn empty_into_lane(&self, outbox: &Outbox, to: &NodeName) -> Result<(), ConnectError> {
        let mut channel = self
            .open(to, LaneClass::Control, &Purpose::Messages)
            .await?;
        loop {
            let frames = outbox.take().await;
            let length = (frames.len() as u32).to_be_bytes();
            channel
                .lane
                .write_all(&[&length, &frames[..]].concat())
                .await?;
            channel.lane.flush().await?;
        }
    }

    async fn empty_into_calls(&self, outbox: &Outbox, to: &NodeName, stuck: bool) {
        loop {
            let frames = outbox.take().await.into();
            let call = Call::Messages { frames, stuck };
            self.endpoint.call(to, call, CALL_LIMIT.into()).await.ok();
        }
    }
}
