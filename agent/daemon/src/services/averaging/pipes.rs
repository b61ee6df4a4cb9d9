//! The *pipe* that carries a contributor's part to a reducer and the mean back, which is a lane or
//! shared memory, and the router that hands each pipe to its reducer.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use zwerm_core::averaging::MAX_GROUP;
use zwerm_core::cluster::{AttemptId, Duration, Moment, NodeId};
use zwerm_local::Window;
use zwerm_net::Channel;
use zwerm_proto::peer::PartHeader;

use super::buffers::AttemptBuffers;
use super::meter::Meter;
use crate::node::clock;

/// The most reducers for which pipes are waiting. A pipe for a further one is closed.
const MAX_MAILBOXES: usize = 4_096;
/// A pipe is closed if its reducer has not claimed it by then.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);
/// How many aborted attempts are remembered, so that their late pipes are closed at once.
const MAX_ABORTED: usize = 64;

pub enum Pipe {
    Lane(Box<Channel>),
    Memory(LocalContributor),
}

/// A contributor on the reducer's own agent.
pub struct LocalContributor {
    pub buffers: Arc<AttemptBuffers>,
    pub meter: Meter,
    /// Its buffer for this slice, for as long as it stays in the attempt.
    pub mean: Weak<Mutex<Window>>,
    /// Signalled once the whole mean is in that buffer. Dropping it fails the contributor.
    pub done: oneshot::Sender<()>,
}

pub struct Arrival {
    pub from: NodeId,
    pub header: PartHeader,
    pub pipe: Pipe,
}

/// The pipes that have arrived for one reducer in one attempt.
struct Mailbox {
    sender: mpsc::Sender<Arrival>,
    /// Here until the reducer claims it.
    receiver: Option<mpsc::Receiver<Arrival>>,
    opened: Moment,
}

impl Default for Mailbox {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_GROUP);
        Self {
            sender,
            receiver: Some(receiver),
            opened: clock::now(),
        }
    }
}

/// Holds pipes until their reducer claims them: one may arrive before the reducer has heard that
/// the exchange is on.
#[derive(Default)]
pub struct PipeRouter {
    /// By attempt, and the reducer's rank.
    mailboxes: Mutex<HashMap<(AttemptId, usize), Mailbox>>,
    aborted: Mutex<VecDeque<AttemptId>>,
}

impl PipeRouter {
    /// Puts a pipe in its reducer's mailbox. One that cannot be delivered is closed.
    pub fn deliver(&self, from: NodeId, header: PartHeader, pipe: Pipe) {
        let mut mailboxes = self.mailboxes.lock();
        if self.aborted.lock().contains(&header.attempt) {
            return;
        }
        let key = (header.attempt.clone(), header.to);
        if mailboxes.len() < MAX_MAILBOXES || mailboxes.contains_key(&key) {
            mailboxes
                .entry(key)
                .or_default()
                .sender
                .try_send(Arrival { from, header, pipe })
                .ok();
        }
    }

    /// The queue of pipes for that reducer. It can be claimed once.
    pub fn claim(&self, attempt: &AttemptId, rank: usize) -> Option<mpsc::Receiver<Arrival>> {
        self.remove_expired();
        self.mailboxes
            .lock()
            .entry((attempt.clone(), rank))
            .or_default()
            .receiver
            .take()
    }

    /// Closes the pipes that have come for an attempt which was aborted, and those still to come.
    pub fn abort(&self, attempt: &AttemptId) {
        let mut mailboxes = self.mailboxes.lock();
        let mut aborted = self.aborted.lock();
        mailboxes.retain(|(of, _), _| of != attempt);
        aborted.truncate(MAX_ABORTED - 1);
        aborted.push_front(attempt.clone());
    }

    /// Removes the mailboxes whose reducer has finished, or never came.
    pub fn remove_expired(&self) {
        let now = clock::now();
        self.mailboxes
            .lock()
            .retain(|_, mailbox| match mailbox.receiver {
                Some(_) => now - mailbox.opened < CLAIM_TIMEOUT,
                None => !mailbox.sender.is_closed(),
            });
    }
}
