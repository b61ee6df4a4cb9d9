//! A request's chain of sessions. Rows go in at the first, and come out of the last once and in order.
//!
//! Each server passes its outputs to the next, with a copy to here. That copy is the next one's
//! input: it is sent on if it did not arrive, and replayed to whoever takes over a lost hop.

use std::future::poll_fn;
use std::task::Poll;

use tokio::sync::OwnedSemaphorePermit;
use zwerm_core::cluster::{Duration, Moment, NodeName, NodeState, list};
use zwerm_core::serving::{Blocks, Hop};
use zwerm_proto::Failure;
use zwerm_proto::serving::{FromHop, Mode, Rows, ToHop};

use super::leg::Leg;
use super::seeking::{Gap, Seeker};
use crate::node::clock;
use crate::services::serving::TICK;

/// A session's lane is taken to be dead after this silence, even if its node is up.
const SILENCE: Duration = Duration::from_secs(30);
const SMOOTHING: f64 = 0.2;

pub enum Break {
    /// A hop is lost whose inputs were not kept. The caller must begin again.
    Restart,
    Failed(Failure),
}

impl From<Failure> for Break {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// How long the hops' inputs are kept.
pub enum Keeping {
    Always,
    /// While there is memory for them.
    Within(#[expect(dead_code, reason = "it is held for its drop")] OwnedSemaphorePermit),
    UntilReceived,
}

pub struct Chain<'a, 'b> {
    seeker: &'a mut Seeker<'b>,
    pub legs: Vec<Leg>,
    mode: Mode,
    keeping: Keeping,
    /// The rows that have come out.
    pub done: usize,
    checked: Moment,
}

impl<'a, 'b> Chain<'a, 'b> {
    pub fn new(seeker: &'a mut Seeker<'b>, legs: Vec<Leg>, mode: Mode, keeping: Keeping) -> Self {
        legs.windows(2).for_each(|pair| pair[0].join(&pair[1]));
        let chain = Self {
            seeker,
            legs,
            mode,
            keeping,
            done: 0,
            checked: clock::now(),
        };
        chain.show();
        chain
    }

    pub fn pushed(&self) -> usize {
        self.legs[0].log.end
    }

    pub fn nodes(&self) -> Vec<NodeName> {
        (self.legs.iter().map(|leg| leg.hop.server.node.name.clone())).collect()
    }

    /// At most a chunk.
    pub fn push(&mut self, data: Vec<u8>) {
        let (position, row) = (self.pushed(), self.seeker.shape.row_bytes());
        let (end, data) = (position + data.len() / row, data.into());
        let rows = Rows {
            position,
            end,
            data,
        };
        self.legs[0].log.add(&rows, row);
        self.legs[0].send(ToHop::Rows(rows));
    }

    /// The next outputs, or with [`Mode::Last`] the last row of them. Some must be due.
    pub async fn next(&mut self) -> Result<Vec<u8>, Break> {
        let began = clock::now();
        loop {
            let replies = poll_fn(|cx| {
                let legs = self.legs.iter_mut().enumerate();
                let mut polled =
                    legs.map(|(index, leg)| leg.replies.poll_recv(cx).map(|r| (index, r)));
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            let taken = match tokio::time::timeout(TICK.into(), replies).await {
                Ok((index, reply)) => self.take(index, reply).map_err(|cause| (index, cause)),
                Err(_) => Ok(None),
            };
            match taken {
                Ok(Some(data)) => return Ok(data),
                Ok(None) => {
                    if let Some((index, cause)) = self.check(began) {
                        self.replace(index, &cause).await?;
                    }
                }
                Err((index, cause)) => self.replace(index, &cause).await?,
            }
        }
    }

    /// The error is why that hop is lost.
    fn take(&mut self, index: usize, reply: Option<FromHop>) -> Result<Option<Vec<u8>>, String> {
        let (row, leg) = (self.seeker.shape.row_bytes(), &mut self.legs[index]);
        leg.heard = clock::now();
        let (rows, passed, seconds) = match reply.ok_or("its connection closed")? {
            FromHop::Output {
                rows,
                passed,
                seconds,
            } => (rows, passed, seconds),
            FromHop::Has(rows) => {
                self.confirm(index, rows);
                return Ok(None);
            }
            FromHop::Lost(cause) | FromHop::Busy(cause) => return Err(cause),
            FromHop::Opened => return Ok(None),
        };
        let malformed = || Err("it sent rows that do not fit".to_owned());
        if rows.position >= rows.end || rows.end > self.seeker.tokens {
            return malformed();
        }
        let recent = leg
            .hop
            .seconds
            .filter(|_| rows.end - rows.position == 1 && rows.position == leg.done);
        let recent = recent.map_or(seconds, |old| {
            old.min(seconds * 4.0) * (1.0 - SMOOTHING) + seconds * SMOOTHING
        });
        (leg.hop.seconds, leg.done) = (Some(recent), rows.end);
        if let Some(next) = self.legs.get_mut(index + 1) {
            if !next.log.add(&rows, row) {
                return malformed();
            } else if passed.as_ref() != Some(&next.session) || !next.is_fed {
                next.send(ToHop::Rows(rows));
            }
            return Ok(None);
        }
        let sent = if self.mode == Mode::Last {
            1
        } else {
            rows.end - rows.position
        };
        if rows.data.len() != sent * row || rows.position > self.done || rows.end > self.pushed() {
            return malformed();
        } else if rows.end <= self.done {
            return Ok(None);
        }
        let mut data = rows.data.into_vec();
        data.drain(..sent.saturating_sub(rows.end - self.done) * row);
        (self.done, self.seeker.losses) = (rows.end, 0);
        self.show();
        Ok(Some(data))
    }

    /// A hop that still lacks what was passed to it a second ago is fed from here instead.
    fn confirm(&mut self, index: usize, rows: usize) {
        let leg = &mut self.legs[index];
        let is_late = index > 0 && rows < leg.expected[0];
        (leg.has, leg.expected) = (rows, [leg.expected[1], leg.log.end]);
        if let Keeping::UntilReceived = self.keeping {
            leg.log.forget_before(rows, self.seeker.shape.row_bytes());
        }
        if is_late && std::mem::take(&mut leg.is_fed) {
            leg.catch_up(&self.seeker.shape);
            self.legs[index - 1].send(ToHop::Pass(None));
        }
    }

    /// Finds a hop to give up, and says whom the request waits for. A node that is only suspect is
    /// given up if another can take its place at once.
    fn check(&mut self, began: Moment) -> Option<(usize, String)> {
        let (now, ticket) = (clock::now(), self.seeker.ticket);
        if now - self.checked.max(began) < TICK {
            return None;
        }
        self.checked = now;
        if let Some(Leg { hop, .. }) = self
            .legs
            .iter()
            .find(|leg| leg.done < self.pushed().min(self.seeker.tokens))
        {
            ticket.wait_for(format!("{} to compute blocks {}", hop.label, hop.blocks));
        }
        let trouble = |(index, leg): (usize, &Leg)| {
            let has_spare = || {
                self.seeker
                    .route(&self.gap(index, &self.ends(index)))
                    .is_ok()
            };
            let cause = match ticket.serving.state_of(&leg.hop.server.node) {
                NodeState::Down => "its node is down",
                NodeState::Suspect if has_spare() => "its node has fallen silent",
                _ if now - leg.heard.max(began) >= SILENCE => "its lane has fallen silent",
                _ => return None,
            };
            Some((index, cause.to_owned()))
        };
        self.legs.iter().enumerate().find_map(trouble)
    }

    fn ends(&self, index: usize) -> [NodeName; 2] {
        let own = &self.seeker.ticket.serving.cluster.node.name;
        let node = |index| {
            self.legs
                .get(index)
                .map_or(own, |leg: &Leg| &leg.hop.server.node.name)
        };
        [index.wrapping_sub(1), index + 1].map(|index| node(index).clone())
    }

    fn gap<'c>(&self, index: usize, [from, to]: &'c [NodeName; 2]) -> Gap<'c> {
        let next = self.legs.get(index + 1);
        Gap {
            blocks: self.legs[index].hop.blocks,
            ends: (from, to),
            mode: next.map_or(self.mode, |_| Mode::Forward),
            known: next.map_or(self.done, |next| next.log.end),
        }
    }

    async fn replace(&mut self, index: usize, cause: &str) -> Result<(), Break> {
        let (ticket, ends) = (self.seeker.ticket, self.ends(index));
        let (gap, lost) = (self.gap(index, &ends), self.legs.remove(index));
        let (hop, log) = lost.close();
        self.seeker.blame(&hop, cause)?;
        ticket.update(|request| request.failovers += 1);
        let tell = |how: String| {
            ticket.note(
                "failover",
                &format!(
                    "{} was lost with blocks {} ({cause}); {how}",
                    hop.label, hop.blocks
                ),
            );
        };
        if let Keeping::UntilReceived = self.keeping {
            tell("its inputs were not kept, so all blocks are computed again".to_owned());
            return Err(Break::Restart);
        }
        let mut legs = self.seeker.seek(&gap, clock::now()).await?;
        tell(format!(
            "{} went on",
            list(legs.iter().map(|leg| &leg.hop.label))
        ));
        legs[0].log = log;
        let count = legs.len();
        self.legs.splice(index..index, legs);
        let changed = &self.legs[index.saturating_sub(1)..(index + count + 1).min(self.legs.len())];
        changed.windows(2).for_each(|pair| pair[0].join(&pair[1]));
        for leg in self.legs.iter_mut().skip(index).take(count + 1) {
            leg.is_fed = true;
            leg.catch_up(&self.seeker.shape);
        }
        self.legs
            .iter_mut()
            .for_each(|leg| leg.heard = clock::now());
        self.show();
        Ok(())
    }

    /// Returns when every hop's inputs are here: copies may come after the last hop's output.
    pub async fn into_inputs(mut self) -> Result<Vec<(Blocks, Vec<u8>)>, Break> {
        let began = clock::now();
        while let Some(index) = (1..self.legs.len())
            .find(|&i| self.legs[i].log.end < self.done)
            .map(|i| i - 1)
        {
            let lost =
                match tokio::time::timeout(TICK.into(), self.legs[index].replies.recv()).await {
                    Ok(reply) => self.take(index, reply).err().map(|cause| (index, cause)),
                    Err(_) => self.check(began),
                };
            if let Some((index, cause)) = lost {
                self.replace(index, &cause).await?;
            }
        }
        let legs = self.legs.into_iter().map(Leg::close);
        Ok(legs.map(|(hop, log)| (hop.blocks, log.bytes)).collect())
    }

    fn show(&self) {
        let route: Vec<Hop> = self.legs.iter().map(|leg| leg.hop.clone()).collect();
        self.seeker.ticket.update(|request| request.route = route);
        self.seeker.ticket.moved();
    }
}
