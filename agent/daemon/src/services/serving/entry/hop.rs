//! One hop of a chain, as the entry node sees it: the session on its server, and the inputs that it
//! has had.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Moment, NodeState, RequestId};
use zwerm_core::serving::{Hop, Shape};
use zwerm_proto::peer::Purpose;
use zwerm_proto::serving::{FromHop, Rows, SessionRequest, ToHop};

use crate::node::clock;
use crate::services::serving::{Serving, TICK, bridge};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_CAPACITY: usize = 256;

pub struct HopSession {
    pub hop: Hop,
    pub session: RequestId,
    /// It has room for every row of the sequence, sent singly and twice, so it is never full.
    inputs: mpsc::Sender<ToHop>,
    pub replies: mpsc::Receiver<FromHop>,
    pub log: InputLog,
    /// How many input rows the hop has confirmed.
    pub confirmed: usize,
    /// How many output rows have come from it.
    pub output_rows: usize,
    /// When it last said anything.
    pub heard: Moment,
    /// How many input rows had been logged at its last keep-alive.
    pub logged_at_last_ack: usize,
    /// The same count at the keep-alive before that. The hop should have those rows by now.
    pub rows_due: usize,
    /// The previous hop sends it its inputs. Otherwise the entry node does.
    pub is_fed_by_previous: bool,
}

/// The hop's input rows, from `start` to `end`.
#[derive(Default)]
pub struct InputLog {
    start: usize,
    pub end: usize,
    pub bytes: Vec<u8>,
}

impl InputLog {
    /// Appends the rows that are new. Returns `false` if they are malformed, or would leave a gap.
    pub fn add(&mut self, rows: &Rows, row_bytes: usize) -> bool {
        let length = rows
            .end
            .checked_sub(rows.position)
            .and_then(|n| n.checked_mul(row_bytes));
        let is_valid = rows.position <= self.end && length == Some(rows.data.len());
        if is_valid && rows.end > self.end {
            (self.bytes).extend_from_slice(&rows.data[(self.end - rows.position) * row_bytes..]);
            self.end = rows.end;
        }
        is_valid
    }

    pub fn forget_before(&mut self, row: usize, row_bytes: usize) {
        let row = row.clamp(self.start, self.end);
        self.bytes.drain(..(row - self.start) * row_bytes);
        self.start = row;
    }
}

impl HopSession {
    /// Opens a session on the hop's server. The error is its refusal, or what kept it from
    /// answering.
    pub async fn open(
        serving: &Arc<Serving>,
        hop: Hop,
        opening: SessionRequest,
    ) -> Result<Self, FromHop> {
        let node = hop.server.node.clone();
        let session = opening.session.clone();
        let (inputs, mut queue) = mpsc::channel(4 * opening.tokens + REPLY_CAPACITY);
        let connecting = async {
            let mut replies = if node == serving.cluster.node {
                let (local, replies) = serving.admit_session(opening);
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
                let (sender, replies) = mpsc::channel(REPLY_CAPACITY);
                tokio::spawn(bridge::carry(channel, queue, sender));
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
            let until = clock::now() + OPEN_TIMEOUT;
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
            log: InputLog::default(),
            confirmed: 0,
            output_rows: 0,
            heard: clock::now(),
            logged_at_last_ack: 0,
            rows_due: 0,
            is_fed_by_previous: true,
        })
    }

    pub fn close(self) -> (Hop, InputLog) {
        (self.hop, self.log)
    }

    pub fn send(&self, message: ToHop) {
        self.inputs.try_send(message).ok();
    }

    /// Has this hop send its outputs straight to the next.
    pub fn forward_to(&self, next: &Self) {
        let to = (next.hop.server.node.name.clone(), next.session.clone());
        self.send(ToHop::ForwardTo(Some(to)));
    }

    /// Sends the logged rows that the hop has not confirmed.
    pub fn replay_inputs(&self, shape: &Shape) {
        let row_bytes = shape.row_bytes();
        let first = self.confirmed.clamp(self.log.start, self.log.end);
        let chunks = self.log.bytes[(first - self.log.start) * row_bytes..]
            .chunks(shape.chunk_rows() * row_bytes);
        for (position, chunk) in (first..).step_by(shape.chunk_rows()).zip(chunks) {
            let end = position + chunk.len() / row_bytes;
            let data = chunk.to_vec().into();
            self.send(ToHop::Rows(Rows {
                position,
                end,
                data,
            }));
        }
    }
}
