//! Sends services' messages to other nodes, in batches, on one long-lived channel to each node.
//! Start at `Messenger::send`.
//!
//! A call needs a new stream and its negotiation, which is too slow for the two dozen messages of a
//! round. Delivery is not guaranteed: the state machines repeat whatever matters. If the repeats go
//! unanswered, the lane may have failed, so batches fall back to calls for a while.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, HealthChange, Moment, NodeName, NodeState};
use zwerm_net::ConnectError;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Purpose, ServiceMessage};

use super::local_node::LocalNode;
use super::network::Network;
use super::observer::Observer;
use crate::node::clock;

/// A message is dropped while this many bytes wait for its node.
const LANE_BACKLOG: usize = 8 << 20;
/// The same limit for calls. It is lower, since they share a connection with heartbeats.
const CALL_BACKLOG: usize = 512 << 10;
/// A lane counts as stuck when an unbroken series of messages has had no answer for this long.
const STUCK_AFTER: Duration = Duration::from_millis(1_500);
/// A pause this long between two messages ends such a series.
const SERIES_GAP: Duration = Duration::from_secs(1);
/// How long messages then go by call, before a new lane is tried.
const FALLBACK_PERIOD: Duration = Duration::from_secs(30);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// Several calls may be in flight, so that a batch need not wait a round trip for the previous
/// batch.
const CONCURRENT_CALLS: usize = 3;

pub struct Messenger {
    local: Arc<LocalNode>,
    network: Arc<Network>,
    links: Mutex<BTreeMap<NodeName, Link>>,
    /// The links of `send_by_call`, which never use a lane.
    call_links: Mutex<BTreeMap<NodeName, Link>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Lane,
    /// With `stuck`, the other side is asked to use calls too.
    Calls {
        stuck: bool,
    },
}

/// The state of sending to one node.
#[derive(Default)]
struct Link {
    sender: Option<Sender>,
    unanswered: Option<Series>,
    fallback: Option<Fallback>,
}

/// When the first and the last of some unanswered messages were sent.
#[derive(Clone, Copy)]
struct Series {
    first: Moment,
    last: Moment,
}

/// A period in which messages go by call.
#[derive(Clone, Copy)]
struct Fallback {
    until: Moment,
    /// It was this side that found the lane stuck.
    found_stuck_here: bool,
}

/// A task that empties an outbox over one transport. Dropping it stops the task, and loses the
/// messages that wait.
struct Sender {
    transport: Transport,
    outbox: Arc<Outbox>,
    task: AbortOnDropHandle<()>,
}

/// The encoded messages that wait to be sent to one node.
#[derive(Default)]
struct Outbox {
    frames: Mutex<Vec<u8>>,
    filled: Notify,
}

impl Messenger {
    pub fn new(local: &Arc<LocalNode>, network: &Arc<Network>) -> Self {
        Self {
            local: local.clone(),
            network: network.clone(),
            links: Mutex::default(),
            call_links: Mutex::default(),
        }
    }

    /// Queues a message for that node. It goes by lane, unless that has been found stuck.
    pub fn send(&self, to: &NodeName, message: &ServiceMessage) {
        let mut links = self.links.lock();
        let link = links.entry(to.clone()).or_default();
        let transport = link.choose_transport(clock::now());
        self.enqueue(link, to, transport, message);
    }

    /// Queues a message to go by call, on the connection that heartbeats use. That works whichever
    /// side opened the connection.
    pub fn send_by_call(&self, to: &NodeName, message: &ServiceMessage) {
        let mut links = self.call_links.lock();
        let link = links.entry(to.clone()).or_default();
        self.enqueue(link, to, Transport::Calls { stuck: false }, message);
    }

    /// Records that messages have arrived from `node`. With `stuck`, that node has had no answers
    /// by lane, so this side falls back to calls too.
    pub fn received_from(&self, node: &NodeName, stuck: bool) {
        let now = clock::now();
        let mut links = self.links.lock();
        let link = links.entry(node.clone()).or_default();
        link.unanswered = None;
        if stuck && link.fallback.is_none_or(|fallback| fallback.until <= now) {
            link.fallback = Some(Fallback {
                until: now + FALLBACK_PERIOD,
                found_stuck_here: false,
            });
        }
    }

    /// Closes the lanes to a node, whenever they are in doubt. A lane to a node that has moved or
    /// lost power looks open for many minutes, and new lanes are cheap.
    pub fn drop_lanes(&self, node: &NodeName) {
        self.links.lock().remove(node);
        self.call_links.lock().remove(node);
        self.local.endpoint.close_idle_lanes(node);
        self.local.endpoint.close_circuits(node);
    }

    /// Puts a message in the link's outbox, and starts a sender if none is running on that
    /// transport.
    fn enqueue(
        &self,
        link: &mut Link,
        to: &NodeName,
        transport: Transport,
        message: &ServiceMessage,
    ) {
        link.sender
            .take_if(|sender| sender.transport != transport || sender.task.is_finished());
        let sender = link.sender.get_or_insert_with(|| {
            let outbox = Arc::new(Outbox::default());
            let sending = send_all(self.network.clone(), outbox.clone(), to.clone(), transport);
            let task = AbortOnDropHandle::new(tokio::spawn(sending));
            Sender {
                transport,
                outbox,
                task,
            }
        });
        let backlog = match transport {
            Transport::Lane => LANE_BACKLOG,
            Transport::Calls { .. } => CALL_BACKLOG,
        };
        sender.outbox.push(message, backlog);
    }
}

impl Observer for Messenger {
    fn health_changed(&self, change: &HealthChange) {
        if change.state != NodeState::Up {
            self.drop_lanes(&change.node.name);
        }
    }
}

impl Link {
    /// Notes that a message is being sent now, and chooses how it goes.
    fn choose_transport(&mut self, now: Moment) -> Transport {
        let first = match self.unanswered {
            Some(series) if now - series.last < SERIES_GAP => series.first,
            _ => now,
        };
        self.unanswered = Some(Series { first, last: now });
        if now - first >= STUCK_AFTER {
            self.fallback = Some(Fallback {
                until: now + FALLBACK_PERIOD,
                found_stuck_here: true,
            });
        }
        match self.fallback {
            Some(fallback) if now < fallback.until => Transport::Calls {
                stuck: fallback.found_stuck_here,
            },
            _ => Transport::Lane,
        }
    }
}

impl Outbox {
    fn push(&self, message: &ServiceMessage, backlog: usize) {
        let frames = &mut *self.frames.lock();
        if frames.len() < backlog && Cbor.frame(message, frames).is_ok() {
            self.filled.notify_one();
        }
    }

    /// Waits until there is a message, and takes all that there are.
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

/// Sends whatever comes into the outbox, over that transport.
async fn send_all(network: Arc<Network>, outbox: Arc<Outbox>, to: NodeName, transport: Transport) {
    match transport {
        Transport::Lane => {
            if let Err(error) = send_by_lane(&network, &outbox, &to).await {
                tracing::debug!("messages to {to} were dropped: {error}");
            }
        }
        Transport::Calls { stuck } => {
            let callers =
                (0..CONCURRENT_CALLS).map(|_| send_by_calls(&network, &outbox, &to, stuck));
            join_all(callers).await;
        }
    }
}

/// Opens a lane, and writes each batch to it after its length. Only an error ends it.
async fn send_by_lane(
    network: &Network,
    outbox: &Outbox,
    to: &NodeName,
) -> Result<(), ConnectError> {
    let mut channel = network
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

async fn send_by_calls(network: &Network, outbox: &Outbox, to: &NodeName, stuck: bool) {
    loop {
        let frames = outbox.take().await.into();
        let call = Call::Messages { frames, stuck };
        network
            .endpoint()
            .call(to, call, CALL_TIMEOUT.into())
            .await
            .ok();
    }
}
