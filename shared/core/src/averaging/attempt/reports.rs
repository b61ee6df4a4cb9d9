//! What the members of an attempt tell one another, by which way, and whom they give up on.

use super::{Attempt, Ending};
use crate::averaging::commit::Standing;
use crate::averaging::config::{RESEND, SILENCE};
use crate::averaging::context::Context;
use crate::averaging::messages::Report;
use crate::averaging::{Fault, FaultKind, MAX_GATHER, MemberRole, Message};
use crate::cluster::{Moment, NodeId};

impl Attempt {
    pub fn receive(&mut self, now: Moment, report: Report) {
        let Some(rank) = self
            .mates()
            .find(|&rank| self.group.seats[rank].ticket == report.from)
        else {
            return;
        };
        self.peers[rank].heard = now;
        if let Some(gather) = report.gather.filter(|gather| gather.len() <= MAX_GATHER) {
            self.peers[rank].gather = Some(gather);
        }
        self.weight = self
            .weight
            .or(report.weight.filter(|weight| weight.is_finite()));
        if report.moved > self.peers[rank].moved {
            self.peers[rank].moved = report.moved;
            self.transfer
                .iter_mut()
                .for_each(|transfer| transfer.moved(now));
        }
        for lost in self.mates().filter(|lost| report.lost.contains(lost)) {
            if self.are_apart(self.rank, lost) {
                self.lose(lost, &format!("{} has given up on it", self.name(rank)));
            }
        }
        let name = self.name(rank);
        match report.standing {
            Standing::Aborted => {
                let fault = report.fault.unwrap_or_else(|| {
                    let text = format!("{name} had moved on before it heard of the group");
                    Fault::of(FaultKind::NotJoined, name, text)
                });
                self.ending.get_or_insert(Ending::Aborted(fault));
            }
            Standing::Gone => self.lose(rank, "it has left the attempt"),
            standing => self.peers[rank].standing = self.peers[rank].standing.max(standing),
        }
    }

    pub(super) fn announce(&mut self, cx: &mut Context, standing: Standing, fault: Option<&Fault>) {
        self.peers[self.rank].standing = standing;
        self.resend_at = cx.now + RESEND;
        let lost: Vec<_> = self
            .mates()
            .filter(|&rank| self.peers[rank].lost.is_some())
            .collect();
        // Nobody can hold the result before all have heard that all are ready.
        let gather = self.peers[self.rank].gather.clone();
        let gather = gather.filter(|_| standing == Standing::Ready);
        for rank in self.mates() {
            let report = Report {
                attempt: self.group.attempt.clone(),
                from: self.ticket().clone(),
                to: self.group.seats[rank].ticket.clone(),
                standing,
                fault: fault.cloned(),
                moved: self.moved().map_or(0, |(bytes, _)| bytes),
                weight: self.weight,
                lost: lost.clone(),
                via: self.go_between(rank),
                gather: gather.clone(),
            };
            cx.send(&report.first_hop(), Message::Report(report));
        }
    }

    pub(super) fn notice_losses(&mut self, cx: &Context) {
        for rank in self.mates() {
            let verdict = cx.directory.loss(self.node(rank));
            if let Some(reason) = verdict.filter(|_| self.go_between(rank).is_none()) {
                self.lose(rank, reason);
            } else if cx.now - self.peers[rank].heard >= SILENCE {
                self.lose(rank, &format!("it has not answered for {SILENCE}"));
            }
        }
    }

    pub(super) fn first_loss(&self) -> Option<Fault> {
        self.peers.iter().find_map(|peer| peer.lost.clone())
    }

    fn lose(&mut self, rank: usize, reason: &str) {
        let name = self.name(rank);
        let fault = Fault::of(FaultKind::Lost, name, format!("{name} was lost: {reason}"));
        self.peers[rank].lost.get_or_insert(fault);
    }

    /// Whether two members cannot speak to each other directly.
    fn are_apart(&self, one: usize, other: usize) -> bool {
        let seats = &self.group.seats;
        let clients = [one, other]
            .iter()
            .all(|&rank| seats[rank].role == MemberRole::Client);
        self.node(one) != self.node(other) && (clients || seats[one].cut_from.contains(&other))
    }

    /// The node that passes on this member's reports to that one, if any must.
    fn go_between(&self, rank: usize) -> Option<NodeId> {
        let serves = |&hub: &usize| {
            let near = |end| self.node(hub) != self.node(end) && !self.are_apart(hub, end);
            self.peers[hub].lost.is_none() && near(self.rank) && near(rank)
        };
        let hub = self
            .are_apart(self.rank, rank)
            .then(|| self.mates().find(serves))??;
        Some(self.node(hub).clone())
    }
}
