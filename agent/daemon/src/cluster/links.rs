//! Services' messages to other nodes: in order, on one lasting channel to each.
//!
//! A call costs a new stream and its negotiation, which a round of two dozen messages cannot
//! afford. The rules repeat whatever matters, so a message that cannot be sent is dropped.
//! When the repeats go unanswered, the lane may be what has failed, and messages go by call.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Moment, NodeName, Span};
use zwerm_net::ConnectError;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Purpose, ServiceMessage};

use super::Cluster;
use crate::batches;
use crate::clock;

const QUEUE: usize = 4_096;
/// A lane is taken to be stuck when messages have gone unanswered this long, with no pause in them.
const UNANSWERED: Span = Span::millis(1_500);
const PAUSE: Span = Span::secs(1);
/// How long messages then go by call, before a new lane is tried.
const DETOUR: Span = Span::secs(30);
const CALL_LIMIT: Span = Span::secs(2);

#[derive(Default)]
pub struct Link {
    lane: Option<(mpsc::Sender<ServiceMessage>, AbortOnDropHandle<()>)>,
    /// When the first and the last of the unanswered messages were sent.
    unanswered: Option<(Moment, Moment)>,
    /// Until when messages go by call, and whether it was this side that found the lane stuck.
    detour: Option<(Moment, bool)>,
}

impl Cluster {
    pub fn send(self: &Arc<Self>, to: &NodeName, message: ServiceMessage) {
        let (now, mut state) = (clock::now(), self.state.lock());
        let link = state.links.entry(to.clone()).or_default();
        let running = link.unanswered.filter(|(_, last)| now - *last < PAUSE);
        let first = running.map_or(now, |(first, _)| first);
        link.unanswered = Some((first, now));
        if now - first >= UNANSWERED {
            link.detour = Some((now + DETOUR, true));
        }
        if let Some((_, stuck)) = link.detour.filter(|(until, _)| now < *until) {
            link.lane = None;
            return self.send_by_call(to, message, stuck);
        }
        link.lane.take_if(|(queue, _)| queue.is_closed());
        let (queue, _) = link.lane.get_or_insert_with(|| {
            let (queue, messages) = mpsc::channel(QUEUE);
            let (cluster, node) = (self.clone(), to.clone());
            let writer = tokio::spawn(async move {
                if let Err(error) = cluster.carry(&node, messages).await {
                    tracing::debug!("messages to {node} were dropped: {error}");
                }
            });
            (queue, AbortOnDropHandle::new(writer))
        });
        queue.try_send(message).ok();
    }

    /// Uses the connection that heartbeats do, whichever side opened it.
    pub fn send_by_call(&self, to: &NodeName, message: ServiceMessage, stuck: bool) {
        let (endpoint, to, message) = (self.endpoint.clone(), to.clone(), Box::new(message));
        let call = Call::Message { message, stuck };
        tokio::spawn(async move { endpoint.call(&to, call, CALL_LIMIT.into()).await });
    }

    /// With `stuck`, the sender has had no answers by lane.
    pub fn message_arrived(&self, from: &NodeName, stuck: bool) {
        let (now, mut state) = (clock::now(), self.state.lock());
        let link = state.links.entry(from.clone()).or_default();
        link.unanswered = None;
        if stuck && link.detour.is_none_or(|(until, _)| until <= now) {
            link.detour = Some((now + DETOUR, false));
        }
    }

    async fn carry(
        &self,
        to: &NodeName,
        mut messages: mpsc::Receiver<ServiceMessage>,
    ) -> Result<(), ConnectError> {
        let mut channel = self
            .open(to, LaneClass::Control, &Purpose::Messages)
            .await?;
        Ok(batches::write_all(&mut channel.lane, &mut messages).await?)
    }
}
