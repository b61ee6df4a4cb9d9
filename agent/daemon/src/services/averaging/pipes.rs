//! The two-way pipe between a contributor and a reducer, and how it finds its reducer.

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
const MAX_DESKS: usize = 4_096;
/// A pipe is closed if its reducer has not come for it by then.
const UNCLAIMED: Duration = Duration::from_secs(10);
/// How many aborted attempts are remembered, so that their late pipes are closed at once.
const MAX_ABORTED: usize = 64;

pub enum Pipe {
    Lane(Box<Channel>),
    Memory(Neighbour),
}

/// A contributor on the reducer's own agent.
pub struct Neighbour {
    pub buffers: Arc<AttemptBuffers>,
    pub meter: Meter,
    /// Its buffer for this slice, for as long as it stays in the attempt.
    pub mean: Weak<Mutex<Window>>,
    pub done: oneshot::Sender<()>,
}

pub struct Arrival {
    pub from: NodeId,
    pub header: PartHeader,
    pub pipe: Pipe,
}

struct Desk {
    sender: mpsc::Sender<Arrival>,
    /// Here until the reducer claims it.
    receiver: Option<mpsc::Receiver<Arrival>>,
    opened: Moment,
}

impl Default for Desk {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_GROUP);
        Self {
            sender,
            receiver: Some(receiver),
            opened: clock::now(),
        }
    }
}

/// A pipe may arrive before its reducer has heard that the exchange is on, or after.
#[derive(Default)]
pub struct PipeRouter {
    desks: Mutex<HashMap<(AttemptId, usize), Desk>>,
    aborted: Mutex<VecDeque<AttemptId>>,
}

impl PipeRouter {
    pub fn deliver(&self, from: NodeId, header: PartHeader, pipe: Pipe) {
        let mut desks = self.desks.lock();
        if self.aborted.lock().contains(&header.attempt) {
            return;
        }
        let key = (header.attempt.clone(), header.to);
        if desks.len() < MAX_DESKS || desks.contains_key(&key) {
            desks
                .entry(key)
                .or_default()
                .sender
                .try_send(Arrival { from, header, pipe })
                .ok();
        }
    }

    pub fn claim(&self, attempt: &AttemptId, rank: usize) -> Option<mpsc::Receiver<Arrival>> {
        self.remove_expired();
        self.desks
            .lock()
            .entry((attempt.clone(), rank))
            .or_default()
            .receiver
            .take()
    }

    /// Closes the pipes that have come for an attempt which was aborted, and those still to come.
    pub fn abort(&self, attempt: &AttemptId) {
        let (mut desks, mut aborted) = (self.desks.lock(), self.aborted.lock());
        desks.retain(|(of, _), _| of != attempt);
        aborted.truncate(MAX_ABORTED - 1);
        aborted.push_front(attempt.clone());
    }

    /// Clears the desks that are done with, or that nobody came for.
    pub fn remove_expired(&self) {
        let now = clock::now();
        self.desks.lock().retain(|_, desk| match desk.receiver {
            Some(_) => now - desk.opened < UNCLAIMED,
            None => !desk.sender.is_closed(),
        });
    }
}
