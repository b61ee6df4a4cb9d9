//! A request's chain of sessions. Rows (one token's hidden state each) go in at the first, and come
//! out of the last once and in order.
//!
//! Each server forwards its outputs to the next, and sends a copy to this node. So this node has
//! every hop's inputs, and can resend them if forwarding fails or the hop is replaced.
//!
//! Start at [`Chain::next`].

use std::future::poll_fn;
use std::task::Poll;

use tokio::sync::OwnedSemaphorePermit;
use zwerm_core::cluster::{Duration, Moment, NodeName, NodeState, list};
use zwerm_core::serving::{Blocks, Hop};
use zwerm_proto::Failure;
use zwerm_proto::serving::{FromHop, Mode, Rows, ToHop};

use super::hop::HopSession;
use super::router::{Router, Segment};
use crate::node::clock;
use crate::services::serving::TICK;

/// A session's lane is taken to be dead after this silence, even if its node is up.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// The weight of a new sample in a hop's moving average of its step time.
const SMOOTHING: f64 = 0.2;
/// That average is first cut to this multiple of the new sample, so one slow step soon fades.
const MAX_AVERAGE_TO_SAMPLE: f64 = 4.0;

/// Why a chain cannot go on.
pub enum Interruption {
    /// A hop is lost whose inputs were not kept. The caller must begin again.
    Restart,
    Failed(Failure),
}

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// How long the hops' inputs are kept for a replay.
pub enum Retention {
    Always,
    /// To the end. The permit reserves their size in the node's replay memory.
    Budgeted(#[expect(dead_code, reason = "it is held for its drop")] OwnedSemaphorePermit),
    /// Only until the hop has confirmed them.
    UntilReceived,
}

/// Has each of these hops send its outputs straight to the next.
fn link_hops(sessions: &[HopSession]) {
    for pair in sessions.windows(2) {
        pair[0].forward_to(&pair[1]);
    }
}

fn malformed<T>() -> Result<T, String> {
    Err("it sent rows that do not fit".to_owned())
}

/// One request's sessions, in the order of their blocks.
pub struct Chain<'a, 'b> {
    router: &'a mut Router<'b>,
    pub sessions: Vec<HopSession>,
    mode: Mode,
    retention: Retention,
    /// How many rows have come out of the last hop.
    pub rows_out: usize,
    last_checked: Moment,
}

impl<'a, 'b> Chain<'a, 'b> {
    pub fn new(
        router: &'a mut Router<'b>,
        sessions: Vec<HopSession>,
        mode: Mode,
        retention: Retention,
    ) -> Self {
        link_hops(&sessions);
        let chain = Self {
            router,
            sessions,
            mode,
            retention,
            rows_out: 0,
            last_checked: clock::now(),
        };
        chain.publish_route();
        chain
    }

    /// How many rows have gone into the first hop.
    pub fn rows_in(&self) -> usize {
        self.sessions[0].log.end
    }

    pub fn nodes(&self) -> Vec<NodeName> {
        (self
            .sessions
            .iter()
            .map(|session| session.hop.server.node.name.clone()))
        .collect()
    }

    /// Sends rows to the first hop: at most one chunk.
    pub fn push(&mut self, data: Vec<u8>) {
        let position = self.rows_in();
        let row_bytes = self.router.shape.row_bytes();
        let end = position + data.len() / row_bytes;
        let data = data.into();
        let rows = Rows {
            position,
            end,
            data,
        };
        self.sessions[0].log.add(&rows, row_bytes);
        self.sessions[0].send(ToHop::Rows(rows));
    }

    /// Waits for the next output rows, or with [`Mode::Last`] the last of them. Lost hops are
    /// replaced meanwhile. Call it only while outputs are due.
    pub async fn next(&mut self) -> Result<Vec<u8>, Interruption> {
        let began = clock::now();
        loop {
            let replies = poll_fn(|cx| {
                let sessions = self.sessions.iter_mut().enumerate();
                let mut polled = sessions
                    .map(|(index, session)| session.replies.poll_recv(cx).map(|r| (index, r)));
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            let handled = match tokio::time::timeout(TICK.into(), replies).await {
                Ok((index, reply)) => self
                    .handle_reply(index, reply)
                    .map_err(|cause| (index, cause)),
                Err(_) => Ok(None),
            };
            match handled {
                Ok(Some(data)) => return Ok(data),
                Ok(None) => {
                    if let Some((index, cause)) = self.find_lost_hop(began) {
                        self.replace(index, &cause).await?;
                    }
                }
                Err((index, cause)) => self.replace(index, &cause).await?,
            }
        }
    }

    /// Returns new output rows if the reply is the last hop's. The error is why that hop is lost.
    fn handle_reply(
        &mut self,
        index: usize,
        reply: Option<FromHop>,
    ) -> Result<Option<Vec<u8>>, String> {
        let row_bytes = self.router.shape.row_bytes();
        let session = &mut self.sessions[index];
        session.heard = clock::now();
        let (rows, forwarded_to, seconds) = match reply.ok_or("its connection closed")? {
            FromHop::Output {
                rows,
                forwarded_to,
                seconds,
            } => (rows, forwarded_to, seconds),
            FromHop::Received(rows) => {
                self.confirm(index, rows);
                return Ok(None);
            }
            FromHop::Lost(cause) | FromHop::Busy(cause) => return Err(cause),
            FromHop::Opened => return Ok(None),
        };

        if rows.position >= rows.end || rows.end > self.router.tokens {
            return malformed();
        }
        let is_next_decode_step =
            rows.end - rows.position == 1 && rows.position == session.output_rows;
        session.hop.seconds = Some(match session.hop.seconds {
            Some(average) if is_next_decode_step => {
                average.min(seconds * MAX_AVERAGE_TO_SAMPLE) * (1.0 - SMOOTHING)
                    + seconds * SMOOTHING
            }
            _ => seconds,
        });
        session.output_rows = rows.end;
        if let Some(next) = self.sessions.get_mut(index + 1) {
            if !next.log.add(&rows, row_bytes) {
                return malformed();
            } else if forwarded_to.as_ref() != Some(&next.session) || !next.is_fed_by_previous {
                next.send(ToHop::Rows(rows));
            }
            return Ok(None);
        }
        self.take_final_output(rows)
    }

    /// Returns those of the last hop's output rows that have not come before.
    fn take_final_output(&mut self, rows: Rows) -> Result<Option<Vec<u8>>, String> {
        let row_bytes = self.router.shape.row_bytes();
        let sent = if self.mode == Mode::Last {
            1
        } else {
            rows.end - rows.position
        };
        if rows.data.len() != sent * row_bytes
            || rows.position > self.rows_out
            || rows.end > self.rows_in()
        {
            return malformed();
        } else if rows.end <= self.rows_out {
            return Ok(None);
        }
        let mut data = rows.data.into_vec();
        let duplicate_rows = sent.saturating_sub(rows.end - self.rows_out);
        data.drain(..duplicate_rows * row_bytes);
        self.rows_out = rows.end;
        self.router.losses = 0;
        self.publish_route();
        Ok(Some(data))
    }

    /// The hop says that it has that many input rows. If it still lacks what the previous hop sent
    /// it a second ago, it is fed from here instead.
    fn confirm(&mut self, index: usize, rows: usize) {
        let session = &mut self.sessions[index];
        let is_late = index > 0 && rows < session.rows_due;
        session.confirmed = rows;
        session.rows_due = session.logged_at_last_ack;
        session.logged_at_last_ack = session.log.end;
        if let Retention::UntilReceived = self.retention {
            session
                .log
                .forget_before(rows, self.router.shape.row_bytes());
        }
        if is_late && session.is_fed_by_previous {
            session.is_fed_by_previous = false;
            session.replay_inputs(&self.router.shape);
            self.sessions[index - 1].send(ToHop::ForwardTo(None));
        }
    }

    /// Returns a hop to give up, and why. A node that is only suspect is given up if another can
    /// take its place at once. It also records whom the request waits for.
    fn find_lost_hop(&mut self, began: Moment) -> Option<(usize, String)> {
        let now = clock::now();
        let handle = self.router.handle;
        if now - self.last_checked.max(began) < TICK {
            return None;
        }
        self.last_checked = now;
        if let Some(HopSession { hop, .. }) = self
            .sessions
            .iter()
            .find(|session| session.output_rows < self.rows_in().min(self.router.tokens))
        {
            handle.show_waiting_for(format!("{} to compute blocks {}", hop.label, hop.blocks));
        }
        let is_lost = |(index, session): (usize, &HopSession)| {
            let has_spare = || {
                self.router
                    .route(&self.segment(index, &self.ends(index)))
                    .is_ok()
            };
            let cause = match handle.serving.state_of(&session.hop.server.node) {
                NodeState::Down => "its node is down",
                NodeState::Suspect if has_spare() => "its node has fallen silent",
                _ if now - session.heard.max(began) >= SILENCE_TIMEOUT => {
                    "its lane has fallen silent"
                }
                _ => return None,
            };
            Some((index, cause.to_owned()))
        };
        self.sessions.iter().enumerate().find_map(is_lost)
    }

    /// The nodes before and after that hop. At either end of the chain, that is this node.
    fn ends(&self, index: usize) -> [NodeName; 2] {
        let this_node = &self.router.handle.serving.cluster.node.name;
        let previous = self.sessions[..index].last();
        let next = self.sessions.get(index + 1);
        [previous, next].map(|session| {
            let node = session.map(|session| &session.hop.server.node.name);
            node.unwrap_or(this_node).clone()
        })
    }

    /// What must be routed anew if that hop is lost.
    fn segment<'c>(&self, index: usize, [from, to]: &'c [NodeName; 2]) -> Segment<'c> {
        let next = self.sessions.get(index + 1);
        Segment {
            blocks: self.sessions[index].hop.blocks,
            ends: (from, to),
            mode: next.map_or(self.mode, |_| Mode::Forward),
            skip_rows: next.map_or(self.rows_out, |next| next.log.end),
        }
    }

    /// Fails over: finds servers for a lost hop's blocks, and replays its inputs to them.
    async fn replace(&mut self, index: usize, cause: &str) -> Result<(), Interruption> {
        let handle = self.router.handle;
        let ends = self.ends(index);
        let segment = self.segment(index, &ends);
        let lost = self.sessions.remove(index);
        let (hop, log) = lost.close();
        self.router.report_loss(&hop, cause)?;
        handle.update(|request| request.failovers += 1);
        let log_failover = |how: String| {
            handle.note(
                "failover",
                &format!(
                    "{} was lost with blocks {} ({cause}); {how}",
                    hop.label, hop.blocks
                ),
            );
        };
        if let Retention::UntilReceived = self.retention {
            log_failover("its inputs were not kept, so all blocks are computed again".to_owned());
            return Err(Interruption::Restart);
        }
        let mut sessions = self.router.wait_for_route(&segment, clock::now()).await?;
        log_failover(format!(
            "{} went on",
            list(sessions.iter().map(|session| &session.hop.label))
        ));
        sessions[0].log = log;
        let count = sessions.len();
        self.sessions.splice(index..index, sessions);
        let changed =
            &self.sessions[index.saturating_sub(1)..(index + count + 1).min(self.sessions.len())];
        link_hops(changed);
        for session in self.sessions.iter_mut().skip(index).take(count + 1) {
            session.is_fed_by_previous = true;
            session.replay_inputs(&self.router.shape);
        }
        for session in &mut self.sessions {
            session.heard = clock::now();
        }
        self.publish_route();
        Ok(())
    }

    /// Each hop's blocks and inputs. It waits for them, since copies may come after the last hop's
    /// output.
    pub async fn into_inputs(mut self) -> Result<Vec<(Blocks, Vec<u8>)>, Interruption> {
        let began = clock::now();
        while let Some(index) = (1..self.sessions.len())
            .find(|&i| self.sessions[i].log.end < self.rows_out)
            .map(|i| i - 1)
        {
            let lost = match tokio::time::timeout(TICK.into(), self.sessions[index].replies.recv())
                .await
            {
                Ok(reply) => self
                    .handle_reply(index, reply)
                    .err()
                    .map(|cause| (index, cause)),
                Err(_) => self.find_lost_hop(began),
            };
            if let Some((index, cause)) = lost {
                self.replace(index, &cause).await?;
            }
        }
        let sessions = self.sessions.into_iter().map(HopSession::close);
        Ok(sessions.map(|(hop, log)| (hop.blocks, log.bytes)).collect())
    }

    /// Shows the current hops in the request's status, and notes that it has made progress.
    fn publish_route(&self) {
        let route: Vec<Hop> = self
            .sessions
            .iter()
            .map(|session| session.hop.clone())
            .collect();
        self.router.handle.update(|request| request.route = route);
        self.router.handle.progressed();
    }
}
