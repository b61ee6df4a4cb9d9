//! The two-way pipe between a contributor and a reducer, and how it finds its reducer.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::sync::mpsc;
use zwerm_core::averaging::MAX_GROUP;
use zwerm_core::cluster::{AttemptId, Moment, NodeId, Span};
use zwerm_net::Channel;
use zwerm_proto::peer::PartHeader;

use crate::clock;

/// The most reducers for which pipes are waiting. A pipe for a further one is closed.
const MAX_DESKS: usize = 4_096;
/// A pipe is closed if its reducer has not come for it by then.
const UNCLAIMED: Span = Span::secs(30);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub enum Pipe {
    Lane(Box<Channel>),
    /// Between two members of this agent.
    Memory(DuplexStream),
}

impl Pipe {
    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Lane(channel) => &mut channel.lane,
            Self::Memory(stream) => stream,
        }
    }

    pub fn release(self) {
        if let Self::Lane(channel) = self {
            channel.release();
        }
    }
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
pub struct Switchboard {
    desks: Mutex<HashMap<(AttemptId, usize), Desk>>,
}

impl Switchboard {
    pub fn deliver(&self, from: NodeId, header: PartHeader, pipe: Pipe) {
        let mut desks = self.desks.lock();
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
        self.sweep();
        self.desks
            .lock()
            .entry((attempt.clone(), rank))
            .or_default()
            .receiver
            .take()
    }

    /// Clears the desks that are done with, or that nobody came for.
    pub fn sweep(&self) {
        let now = clock::now();
        self.desks.lock().retain(|_, desk| match desk.receiver {
            Some(_) => now - desk.opened < UNCLAIMED,
            None => !desk.sender.is_closed(),
        });
    }
}
