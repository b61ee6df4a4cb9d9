//! The reports that an attempt's members send each other, and how a member gives up on a peer.
//!
//! [`Attempt::announce`] sends a report, and [`Attempt::receive`] takes one. These go straight to
//! the peers, and are not the announcements that agents gossip.

use std::collections::BTreeMap;

use super::{Attempt, Ending};
use crate::averaging::commit::CommitState;
use crate::averaging::config::{RESEND_INTERVAL, SILENCE_LIMIT};
use crate::averaging::context::Context;
use crate::averaging::messages::{Recipient, Report};
use crate::averaging::{Fault, FaultKind, MAX_GATHER, MemberRole, Message};
use crate::cluster::{Moment, NodeId};

impl Attempt {
    /// Takes a peer's report. Returns whether it changed anything that this member may have to act
    /// on.
    pub fn receive(&mut self, now: Moment, report: &Report) -> bool {
        let rank = report.rank;
        let size = self.peers.len();
        if rank == self.rank || rank >= size || self.group.participants[rank].ticket != report.from
        {
            return false;
        }
        let before = (self.commit_states[rank], self.lost.len());
        self.peers[rank].heard_at = now;
        if let Some(gather) = (report.gather.as_ref()).filter(|gather| gather.len() <= MAX_GATHER) {
            self.peers[rank].gather = Some(gather.clone());
        }
        self.weight = self
            .weight
            .or(report.weight.filter(|weight| weight.is_finite()));
        if report.moved > self.peers[rank].moved {
            self.peers[rank].moved = report.moved;
            if let Some(progress) = &mut self.progress {
                progress.note_movement(now);
            }
        }
        for &lost in &report.lost {
            if lost < size && self.are_apart(self.rank, lost) {
                self.lose(lost, &format!("{} has given up on it", self.name(rank)));
            }
        }
        let name = self.name(rank);
        match report.commit_state {
            // Others may be committing because this member is prepared, so it cannot abort.
            CommitState::Aborted if self.commit_state() == CommitState::Prepared => {
                self.lose(rank, "it has given up the attempt")
            }
            CommitState::Aborted => {
                let fault = report.fault.clone().unwrap_or_else(|| {
                    let text = format!("{name} had moved on before it heard of the group");
                    Fault::of(FaultKind::NotJoined, name, text)
                });
                self.ending.get_or_insert(Ending::Aborted(fault));
            }
            CommitState::Gone => self.lose(rank, "it has left the attempt"),
            commit_state => self.commit_states[rank] = self.commit_states[rank].max(commit_state),
        }
        self.ending.is_some() || before != (self.commit_states[rank], self.lost.len())
    }

    /// Sets this member's commit state, and sends one report to each agent that has peers.
    pub(super) fn announce(
        &mut self,
        cx: &mut Context,
        commit_state: CommitState,
        fault: Option<&Fault>,
    ) {
        self.commit_states[self.rank] = commit_state;
        self.resend_at = cx.now + RESEND_INTERVAL;
        // Gathered data travels only with `Ready`. That is enough, since no member can hold the
        // result before it has heard `Ready` from every other.
        let gather = self.peers[self.rank].gather.clone();
        let gather = gather.filter(|_| commit_state == CommitState::Ready);
        let mut recipients = BTreeMap::<_, Vec<_>>::new();
        for rank in self.other_ranks() {
            let way = (self.node(rank), self.relay_for(rank));
            let recipient = Recipient::new(rank, &self.group.participants[rank].ticket);
            recipients.entry(way).or_default().push(recipient);
        }
        for ((node, via), to) in recipients {
            let report = Report {
                attempt: self.group.attempt.clone(),
                from: self.ticket().clone(),
                rank: self.rank,
                node: node.clone(),
                to,
                commit_state,
                fault: fault.cloned(),
                moved: self.moved().map_or(0, |(bytes, _)| bytes),
                weight: self.weight,
                lost: self.lost.keys().copied().collect(),
                via: via.cloned(),
                gather: gather.clone(),
            };
            cx.send(&report.first_hop(), Message::Report(report.into()));
        }
    }

    /// Gives up on the peers that are down or silent. This runs only when a node's health or the
    /// set of losses has changed, or a resend is due.
    pub(super) fn notice_losses(&mut self, cx: &Context) {
        let seen = Some((cx.health_version(), self.lost.len()));
        if std::mem::replace(&mut self.checked, seen) == seen && cx.now < self.resend_at {
            return;
        }
        for rank in self.other_ranks() {
            let verdict = cx.directory.why_lost(self.node(rank));
            if let Some(reason) = verdict.filter(|_| self.relay_for(rank).is_none()) {
                self.lose(rank, reason);
            } else if cx.now - self.peers[rank].heard_at >= SILENCE_LIMIT {
                self.lose(rank, &format!("it has not answered for {SILENCE_LIMIT}"));
            }
        }
    }

    /// The fault of the lowest rank that this member has given up on.
    pub(super) fn first_loss(&self) -> Option<Fault> {
        self.lost.values().next().cloned()
    }

    /// Gives up on the member of that rank.
    fn lose(&mut self, rank: usize, reason: &str) {
        let name = &self.group.participants[rank].name;
        let fault = || Fault::of(FaultKind::Lost, name, format!("{name} was lost: {reason}"));
        self.lost.entry(rank).or_insert_with(fault);
    }

    /// Whether two members cannot speak to each other directly.
    fn are_apart(&self, one: usize, other: usize) -> bool {
        let participants = &self.group.participants;
        let clients = [one, other]
            .iter()
            .all(|&rank| participants[rank].role == MemberRole::Client);
        // Clients accept no connections, so neither of two clients can call the other.
        let has_no_link = clients || participants[one].cut_from.contains(&other);
        has_no_link && self.node(one) != self.node(other)
    }

    /// The node that relays this member's reports to `rank`, if the two cannot speak directly.
    fn relay_for(&self, rank: usize) -> Option<&NodeId> {
        let serves = |&hub: &usize| {
            let near = |end| self.node(hub) != self.node(end) && !self.are_apart(hub, end);
            !self.is_lost(hub) && near(self.rank) && near(rank)
        };
        let hub = self
            .are_apart(self.rank, rank)
            .then(|| self.other_ranks().find(serves))??;
        Some(self.node(hub))
    }
}
