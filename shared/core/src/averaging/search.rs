//! A member's side of matchmaking: asking the run's matchmaker for a group until it has one.
//!
//! Start at [`Search::advance`].

use std::sync::Arc;

use super::config::{RESEND_INTERVAL, SILENCE_LIMIT};
use super::context::Context;
use super::messages::{GroupRequest, Pending, Report, Ticket};
use super::status::Blocker;
use super::{MAX_GROUP, Message, WaitKind};
use crate::cluster::{Duration, MemberId, MemberName, Moment, NodeId, RunName, count, list};

/// One step's search for a group.
pub(super) struct Search {
    run: RunName,
    pub ticket: Ticket,
    /// The node that was asked, or `None` during the backoff before a retry.
    matchmaker: Option<NodeId>,
    /// The end of the backoff before a retry.
    not_before: Moment,
    /// When the request is next sent.
    pub ask_at: Moment,
    /// The matchmaker's last `Pending` answer, and when it came.
    pending: Option<(Pending, Moment)>,
    /// Reports from peers that heard of the group before this member did. Reports beyond the limit
    /// are dropped, and their senders repeat them.
    pub early: Vec<Arc<Report>>,
}

impl Search {
    /// Begins a search on a new ticket. It sends its first request after the backoff `pause`.
    pub fn new(cx: &mut Context, run: &RunName, member: &MemberId, pause: Duration) -> Self {
        Self {
            run: run.clone(),
            ticket: Ticket {
                member: member.clone(),
                number: cx.serial(),
            },
            matchmaker: None,
            not_before: cx.now + pause,
            ask_at: cx.now + pause,
            pending: None,
            early: Vec::new(),
        }
    }

    /// Sends the request if a resend is due, or if the run has another matchmaker now.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        request: impl FnOnce(&Context, Ticket) -> GroupRequest,
    ) {
        if cx.now < self.not_before {
            return;
        }
        let matchmaker = cx
            .directory
            .matchmaker(&self.run)
            .unwrap_or_else(|| cx.node.clone());
        if self
            .matchmaker
            .as_ref()
            .is_some_and(|asked| *asked != matchmaker)
        {
            // Take a new ticket, so that a group from the old matchmaker cannot claim this member
            // too.
            self.withdraw(cx);
            *self = Self::new(cx, &self.run, &self.ticket.member, Duration::ZERO);
        }
        if cx.now >= self.ask_at {
            let request = Box::new(request(cx, self.ticket.clone()));
            cx.send(&matchmaker, Message::GroupRequest(request));
            self.matchmaker = Some(matchmaker);
            self.ask_at = cx.now + RESEND_INTERVAL;
        }
    }

    /// Stops asking, until the next `advance`.
    pub fn suspend(&mut self, cx: &mut Context) {
        if self.matchmaker.is_some() {
            self.withdraw(cx);
            *self = Self::new(cx, &self.run, &self.ticket.member, Duration::ZERO);
        }
        self.ask_at = cx.now + RESEND_INTERVAL;
    }

    /// Makes the next request due at once, because its contents have changed.
    pub fn ask_again(&mut self, now: Moment) {
        self.ask_at = now.max(self.not_before);
    }

    /// Tells the matchmaker, if one was asked, to close the ticket.
    pub fn withdraw(&self, cx: &mut Context) {
        if let Some(matchmaker) = &self.matchmaker {
            let run = self.run.clone();
            let ticket = self.ticket.clone();
            cx.send(matchmaker, Message::Withdraw { run, ticket });
        }
    }

    pub fn set_pending(&mut self, now: Moment, pending: Pending) {
        self.pending = Some((pending, now));
    }

    /// Keeps a report that arrived before the group did.
    pub fn keep_early(&mut self, report: Arc<Report>) {
        if self.early.len() < 2 * MAX_GROUP {
            self.early.push(report);
        }
    }

    /// How many members the matchmaker last said were in its pool.
    pub fn pool_size(&self) -> usize {
        self.pending.as_ref().map_or(0, |(pending, _)| pending.have)
    }

    /// Describes what the search is waiting for.
    pub fn blocker(&self, now: Moment) -> Blocker {
        let Some((pending, heard_at)) = self
            .pending
            .as_ref()
            .filter(|(_, at)| now - *at < SILENCE_LIMIT)
        else {
            let node = self.matchmaker.as_ref().map(|matchmaker| &matchmaker.name);
            let text = match node {
                Some(node) => format!("an answer from the matchmaker on {node}"),
                None => "its turn to ask for a group".to_owned(),
            };
            let who = node
                .map(|node| MemberName::nth(node, 1))
                .into_iter()
                .collect();
            return Blocker {
                kind: WaitKind::Matchmaker,
                who,
                text,
            };
        };
        let whom = match pending.missing.is_empty() {
            true => count(pending.need.saturating_sub(pending.have), "more member"),
            false => format!("{} to step", list(&pending.missing)),
        };
        let start = match pending.starts_in {
            Some(span) => format!(", starts anyway in {}", span - (now - *heard_at)),
            None => String::new(),
        };
        let usual = || format!("{whom} (has {} of {}{start})", pending.have, pending.need);
        let text = pending.obstacle.clone().unwrap_or_else(usual);
        Blocker {
            kind: match pending.obstacle {
                Some(_) if pending.lacks_quorum => WaitKind::Quorum,
                Some(_) if pending.starts_in.is_some() && !pending.missing.is_empty() => {
                    WaitKind::Members
                }
                Some(_) => WaitKind::Links,
                None => WaitKind::Members,
            },
            who: pending.missing.clone(),
            text,
        }
    }
}
