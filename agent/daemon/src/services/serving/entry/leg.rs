//! One hop of a chain as the entry node sees it: the session on its server, and the inputs it has had.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Moment, NodeState, RequestId};
use zwerm_core::serving::{Hop, Shape};
use zwerm_proto::peer::Purpose;
use zwerm_proto::serving::{FromHop, Opening, Rows, ToHop};

use crate::node::clock;
use crate::services::serving::{Serving, TICK, talk};

const OPEN_LIMIT: Duration = Duration::from_secs(10);
const REPLIES: usize = 256;

pub struct Leg {
    pub hop: Hop,
    pub session: RequestId,
    /// It has room for every row of the sequence on its own, and twice.
    inputs: mpsc::Sender<ToHop>,
    pub replies: mpsc::Receiver<FromHop>,
    pub log: Log,
    /// The inputs that it says it has, and the outputs that have come.
    pub has: usize,
    pub done: usize,
    pub heard: Moment,
    /// How far the log reached at its last two pulses.
    pub expected: [usize; 2],
    /// The server before passes to it.
    pub is_fed: bool,
}

/// Rows from `start` on.
#[derive(Default)]
pub struct Log {
    start: usize,
    pub end: usize,
    pub bytes: Vec<u8>,
}

impl Log {
    /// Adds what is new of them. It is false if they are malformed, or would leave a gap.
    pub fn add(&mut self, rows: &Rows, row_bytes: usize) -> bool {
        let length = rows
            .end
            .checked_sub(rows.position)
            .and_then(|n| n.checked_mul(row_bytes));
        let is_sound = rows.position <= self.end && length == Some(rows.data.len());
        if is_sound && rows.end > self.end {
            (self.bytes).extend_from_slice(&rows.data[(self.end - rows.position) * row_bytes..]);
            self.end = rows.end;
        }
        is_sound
    }

    pub fn forget_before(&mut self, row: usize, row_bytes: usize) {
        let row = row.clamp(self.start, self.end);
        self.bytes.drain(..(row - self.start) * row_bytes);
        self.start = row;
    }
}

impl Leg {
    /// The error is the server's refusal, or what kept it from answering.
    pub async fn open(serving: &Arc<Serving>, hop: Hop, opening: Opening) -> Result<Self, FromHop> {
        let (node, session) = (hop.server.node.clone(), opening.session.clone());
        let (inputs, mut queue) = mpsc::channel(4 * opening.tokens + REPLIES);
        let connecting = async {
            let mut replies = if node == serving.cluster.node {
                let (local, replies) = serving.host_session(opening);
                tokio::spawn(async move {
                    while let Some(input) = queue.recv().await {
                        local.send(input).await.ok();
                    }
                });
                replies
            } else {
                let channel = serving.dial(&node.name, Purpose::Hop(opening.into())).await;
                let channel =
                    channel.map_err(|e| FromHop::Lost(format!("it cannot be reached: {e}")))?;
                let (sender, replies) = mpsc::channel(REPLIES);
                tokio::spawn(talk::carry(channel, queue, sender));
                replies
            };
            match replies.recv().await {
                Some(FromHop::Opened) => Ok(replies),
                refusal => {
                    Err(refusal.unwrap_or(FromHop::Lost("its connection closed".to_owned())))
                }
            }
        };
        let silence = async {
            let until = clock::now() + OPEN_LIMIT;
            while serving.state_of(&node) == NodeState::Up && clock::now() < until {
                clock::sleep(TICK).await;
            }
        };
        let replies = tokio::select! {
            replies = connecting => replies?,
            () = silence => return Err(FromHop::Lost("it does not answer".to_owned())),
        };
        Ok(Self {
            hop,
            session,
            inputs,
            replies,
            log: Log::default(),
            has: 0,
            done: 0,
            heard: clock::now(),
            expected: [0; 2],
            is_fed: true,
        })
    }

    pub fn close(self) -> (Hop, Log) {
        (self.hop, self.log)
    }

    pub fn send(&self, message: ToHop) {
        self.inputs.try_send(message).ok();
    }

    /// Has its outputs go straight to the next.
    pub fn join(&self, next: &Self) {
        let to = (next.hop.server.node.name.clone(), next.session.clone());
        self.send(ToHop::Pass(Some(to)));
    }

    /// Sends all of the log that it has not said it has.
    pub fn catch_up(&self, shape: &Shape) {
        let (row, first) = (
            shape.row_bytes(),
            self.has.clamp(self.log.start, self.log.end),
        );
        let chunks =
            self.log.bytes[(first - self.log.start) * row..].chunks(shape.chunk_rows() * row);
        for (position, chunk) in (first..).step_by(shape.chunk_rows()).zip(chunks) {
            let (end, data) = (position + chunk.len() / row, chunk.to_vec().into());
            self.send(ToHop::Rows(Rows {
                position,
                end,
                data,
            }));
        }
    }
}
