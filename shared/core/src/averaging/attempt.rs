//! One member's part in one group: waiting for all to be ready, exchanging, and deciding.

use std::sync::Arc;

use super::commit::{Mate, Move, Standing, Verdict};
use super::config::{RESEND, SILENCE};
use super::context::Context;
use super::member::Member;
use super::messages::{Report, Ticket};
use super::status::Blocker;
use super::transfer::Transfer;
use super::{
    Cut, Exchange, Fault, FaultKind, Group, MAX_GROUP, MemberRole, Message, Output, Round, Seat,
    Timer, Traffic, WaitKind, partition,
};
use crate::cluster::{MemberName, Moment, NodeId, Span, list};

/// How an attempt ended.
pub(super) enum Ending {
    Committed,
    Aborted(Fault),
    /// This member had reported, and does not know what the others decided.
    Unknown(Fault),
}

struct Peer {
    standing: Standing,
    heard: Moment,
    moved: u64,
    lost: Option<Fault>,
}

pub(super) struct Attempt {
    pub group: Arc<Group>,
    rank: usize,
    /// Its weight is filled in when it starts.
    exchange: Exchange,
    /// The bytes that this member sends and receives if no weight is 0.
    pub expected: u64,
    /// By rank, this member included.
    peers: Vec<Peer>,
    transfer: Option<Transfer>,
    /// The sum of the weights.
    weight: Option<f64>,
    /// This agent has been paused, so the others may have given up on it.
    wary: bool,
    resend_at: Moment,
    ending: Option<Ending>,
}

impl Attempt {
    /// `None` if the group has no seat for that ticket, or its slices do not fit the tensors.
    pub fn join(now: Moment, group: Arc<Group>, ticket: &Ticket, member: &Member) -> Option<Self> {
        let rank = group.seats.iter().position(|seat| seat.ticket == *ticket)?;
        let schema = match member.spec.role {
            MemberRole::Auxiliary => group.outline.as_ref()?.schema()?,
            _ => member.spec.schema.clone(),
        };
        let slices = group.seats.iter().map(|seat| &seat.slice);
        let miscast = (group.seats[rank].role == MemberRole::Auxiliary)
            != (member.spec.role == MemberRole::Auxiliary);
        if miscast
            || group.seats.len() > MAX_GROUP
            || !partition::tile(slices, schema.layout.bytes())
        {
            return None;
        }
        let peer = |ready| Peer {
            standing: if ready {
                Standing::Ready
            } else {
                Standing::Waiting
            },
            heard: now,
            moved: 0,
            lost: None,
        };
        let exchange = Exchange {
            group: group.clone(),
            rank,
            weight: 0.0,
            schema,
        };
        Some(Self {
            peers: group.seats.iter().map(|seat| peer(seat.ready)).collect(),
            group,
            rank,
            expected: exchange.expected(),
            exchange,
            transfer: None,
            weight: None,
            wary: false,
            resend_at: now + RESEND,
            ending: None,
        })
    }

    /// The fraction of the tensors that this member reduces.
    pub fn share(&self) -> f64 {
        self.exchange.slice(self.rank).len() as f64 / self.exchange.schema.layout.bytes() as f64
    }

    pub fn ticket(&self) -> &Ticket {
        &self.group.seats[self.rank].ticket
    }

    pub fn is_exchanging(&self) -> bool {
        self.transfer.is_some()
    }

    /// Whether others may already be committing on this member's word.
    pub fn has_reported(&self) -> bool {
        self.standing() >= Standing::Holding
    }

    pub fn receive(&mut self, now: Moment, report: Report) {
        let Some(rank) = self
            .mates()
            .find(|&rank| self.group.seats[rank].ticket == report.from)
        else {
            return;
        };
        self.peers[rank].heard = now;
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

    pub fn progress(&mut self, now: Moment, traffic: Traffic) {
        self.weight = self.weight.or(traffic.weight);
        if let Some(transfer) = &mut self.transfer {
            transfer.update(now, traffic);
        }
    }

    pub fn exchange_ended(&mut self, cx: &mut Context, result: Result<(), Fault>) {
        let reported = self.has_reported();
        let Some(transfer) = self.transfer.as_mut().filter(|_| !reported) else {
            return;
        };
        match result {
            Ok(()) if self.ending.is_none() => self.announce(cx, Standing::Holding, None),
            Ok(()) => {}
            Err(fault) if fault.kind == FaultKind::Transfer => transfer.lane_broke(cx.now, fault),
            Err(fault) => self.abort(fault),
        }
    }

    /// Only for a member that has not reported.
    pub fn abort(&mut self, fault: Fault) {
        self.ending.get_or_insert(Ending::Aborted(fault));
    }

    /// This agent was not running for a while, so the silence of the others proves nothing.
    pub fn forgive_silence(&mut self, now: Moment) {
        self.peers.iter_mut().for_each(|peer| peer.heard = now);
        if let Some(transfer) = &mut self.transfer {
            transfer.moved_at = now;
            self.wary = true;
        }
    }

    /// `weight` is `None` until this member is triggered and has its tensors.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        weight: Option<f64>,
        member: &Member,
    ) -> Option<Ending> {
        self.notice_losses(cx);
        let ending = self.ending.take().or_else(|| match self.has_reported() {
            true => self.decide(cx),
            false => self.obstacle(cx).map(Ending::Aborted),
        });
        if ending.is_some() {
            return ending;
        }
        if let Some(weight) = weight {
            self.get_ready(cx, weight, member.pause);
        }
        if cx.now >= self.resend_at {
            self.announce(cx, self.standing(), None);
        }
        None
    }

    /// Tells the groupmates who need to know, and leaves with the member what it must remember.
    pub fn conclude(&mut self, cx: &mut Context, member: &mut Member, ending: &Ending) {
        let pause = self
            .transfer
            .as_ref()
            .map_or(member.pause, |t| t.longest_pause(cx.now));
        match ending {
            Ending::Committed => {
                member.trail.clone_from(&self.group.seats[self.rank].trail);
                member.pause = pause * 0.5;
            }
            Ending::Aborted(fault) if fault.kind == FaultKind::Transfer => {
                self.blame_lanes(cx, fault);
                // Other lanes deserve no more patience. The same ones may only be slow.
                let seats = self.group.seats.iter();
                let lanes: Vec<_> = seats
                    .map(|seat| (seat.name.clone(), !seat.slice.is_empty()))
                    .collect();
                if lanes == member.failed_with {
                    member.pause = pause;
                }
                member.failed_with = lanes;
            }
            _ => {}
        }
        let (standing, fault) = match ending {
            Ending::Committed => (Standing::Committed, None),
            Ending::Aborted(fault) => (Standing::Aborted, Some(fault.clone())),
            Ending::Unknown(fault) => (Standing::Gone, Some(fault.clone())),
        };
        // In a quiet round all commit by themselves. One that cannot will ask.
        let fenced = self
            .peers
            .iter()
            .any(|peer| peer.standing == Standing::Fenced);
        if standing != Standing::Committed || fenced {
            self.announce(cx, standing, fault.as_ref());
        }
        cx.outputs.push_back(Output::AttemptEnded {
            member: self.ticket().member.clone(),
            run: member.spec.run.clone(),
            attempt: self.group.attempt.clone(),
            standing,
            fault: fault.clone(),
            lost: self.names(|peer| peer.lost.is_some()),
        });
        member.verdicts.record(Verdict {
            attempt: self.group.attempt.clone(),
            ticket: self.ticket().number,
            standing,
            fault,
            weight: self.weight,
        });
    }

    pub fn round(&self, now: Moment) -> Round {
        let seats = self.group.seats.iter();
        let (auxiliaries, members): (Vec<&Seat>, Vec<_>) =
            seats.partition(|seat| seat.role == MemberRole::Auxiliary);
        let names = |seats: &[&Seat]| seats.iter().map(|seat| seat.name.clone()).collect();
        Round {
            number: self.group.round,
            attempt: self.group.attempt.clone(),
            members: names(&members),
            auxiliaries: names(&auxiliaries),
            gathered: members.iter().map(|seat| seat.gather.clone()).collect(),
            parents: members.iter().map(|seat| seat.parent.clone()).collect(),
            weight: self.weight,
            seconds: self
                .transfer
                .as_ref()
                .map_or(Span::ZERO, |transfer| now - transfer.began),
        }
    }

    pub fn next_deadline(&self) -> (Moment, Timer) {
        let broken = self
            .transfer
            .as_ref()
            .and_then(|transfer| transfer.broken.as_ref());
        match broken {
            Some((_, at)) if *at < self.resend_at && !self.has_reported() => {
                (*at, Timer::LaneGrace)
            }
            _ => (self.resend_at, Timer::Resend),
        }
    }

    /// How many members are ready.
    pub fn ready(&self) -> usize {
        self.peers
            .iter()
            .filter(|peer| peer.standing >= Standing::Ready)
            .count()
    }

    pub fn moved_at(&self) -> Option<Moment> {
        self.transfer.as_ref().map(|transfer| transfer.moved_at)
    }

    /// The bytes moved so far, and since when.
    pub fn moved(&self) -> Option<(u64, Moment)> {
        self.transfer
            .as_ref()
            .map(|transfer| (transfer.traffic.moved(), transfer.began))
    }

    pub fn blocker(&self, triggered: bool) -> Blocker {
        let short_of = |standing| self.names(|p| p.standing < standing && p.lost.is_none());
        let (kind, who) = match (self.standing(), &self.transfer) {
            (Standing::Waiting, _) if triggered => (WaitKind::Trainer, short_of(Standing::Ready)),
            (Standing::Waiting, _) => (WaitKind::Trigger, short_of(Standing::Ready)),
            (Standing::Ready, None) => (WaitKind::Mates, short_of(Standing::Ready)),
            (Standing::Ready, Some(transfer)) => (WaitKind::Parts, self.laggards(transfer)),
            (Standing::Holding, _) => (WaitKind::Reports, short_of(Standing::Holding)),
            _ => (WaitKind::Fences, short_of(Standing::Fenced)),
        };
        let text = match kind {
            WaitKind::Trigger => "its trigger".to_owned(),
            WaitKind::Trainer => "its trainer to hand over the tensors".to_owned(),
            WaitKind::Mates => format!("{} to get a trigger and hand over the tensors", list(&who)),
            WaitKind::Parts if who.is_empty() => "its own work on the tensors".to_owned(),
            WaitKind::Parts => format!("tensors from {}", list(&who)),
            WaitKind::Reports => format!("{} to confirm the result", list(&who)),
            _ => format!("{} to say whether the round was committed", list(&who)),
        };
        Blocker { kind, who, text }
    }

    fn standing(&self) -> Standing {
        self.peers[self.rank].standing
    }

    fn name(&self, rank: usize) -> &MemberName {
        &self.group.seats[rank].name
    }

    fn names(&self, chosen: impl Fn(&Peer) -> bool) -> Vec<MemberName> {
        let seats = self.group.seats.iter().zip(&self.peers);
        seats
            .filter(|(_, peer)| chosen(peer))
            .map(|(seat, _)| seat.name.clone())
            .collect()
    }

    fn mates(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank;
        (0..self.peers.len()).filter(move |&rank| rank != own)
    }

    fn laggards(&self, transfer: &Transfer) -> Vec<MemberName> {
        transfer
            .traffic
            .laggards()
            .into_iter()
            .map(|rank| self.name(rank).clone())
            .collect()
    }

    fn node(&self, rank: usize) -> &NodeId {
        &self.group.seats[rank].ticket.member.node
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

    fn announce(&mut self, cx: &mut Context, standing: Standing, fault: Option<&Fault>) {
        self.peers[self.rank].standing = standing;
        self.resend_at = cx.now + RESEND;
        let lost: Vec<_> = self
            .mates()
            .filter(|&rank| self.peers[rank].lost.is_some())
            .collect();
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
            };
            cx.send(&report.first_hop(), Message::Report(report));
        }
    }

    fn lose(&mut self, rank: usize, reason: &str) {
        let name = self.name(rank);
        let fault = Fault::of(FaultKind::Lost, name, format!("{name} was lost: {reason}"));
        self.peers[rank].lost.get_or_insert(fault);
    }

    fn notice_losses(&mut self, cx: &Context) {
        for rank in self.mates() {
            let verdict = cx.directory.loss(self.node(rank));
            if let Some(reason) = verdict.filter(|_| self.go_between(rank).is_none()) {
                self.lose(rank, reason);
            } else if cx.now - self.peers[rank].heard >= SILENCE {
                self.lose(rank, &format!("it has not answered for {SILENCE}"));
            }
        }
    }

    fn first_loss(&self) -> Option<Fault> {
        self.peers.iter().find_map(|peer| peer.lost.clone())
    }

    /// A reason to abort. A member that has not reported may, since nobody commits without it.
    fn obstacle(&self, cx: &Context) -> Option<Fault> {
        self.first_loss().or_else(|| {
            let transfer = self.transfer.as_ref()?;
            if let Some((fault, at)) = &transfer.broken {
                return (cx.now >= *at).then(|| fault.clone());
            }
            let stuck = self.stuck(transfer);
            transfer
                .has_stalled(cx.now, cx.config.stall, !stuck.is_empty())
                .then(|| {
                    let blamed = match stuck.is_empty() {
                        true => self.laggards(transfer),
                        false => stuck.iter().map(|&rank| self.name(rank).clone()).collect(),
                    };
                    let (own, quiet) = (self.name(self.rank), cx.now - transfer.moved_at);
                    let text = format!(
                        "nothing passed between {own} and {} for {quiet}",
                        list(&blamed)
                    );
                    Fault {
                        kind: FaultKind::Transfer,
                        member: blamed.into_iter().next(),
                        text,
                    }
                })
        })
    }

    fn stuck(&self, transfer: &Transfer) -> Vec<usize> {
        transfer
            .traffic
            .stuck(|rank| self.peers[rank].standing >= Standing::Holding)
    }

    /// Holds a failed transfer against the nodes whose lanes this member saw fail.
    fn blame_lanes(&self, cx: &mut Context, fault: &Fault) {
        let Some(transfer) = self.transfer.as_ref().filter(|_| !self.has_reported()) else {
            return;
        };
        let stalled = transfer.has_nearly_stalled(cx.now, cx.config.stall);
        let broke = transfer
            .broken
            .as_ref()
            .is_some_and(|(own, _)| own == fault);
        let ranks = match broke {
            true => self
                .mates()
                .filter(|&rank| Some(self.name(rank)) == fault.member.as_ref())
                .collect(),
            false if stalled => self.stuck(transfer),
            false => Vec::new(),
        };
        let others = ranks.into_iter().map(|rank| self.node(rank));
        for node in others.filter(|node| *node != self.node(self.rank)) {
            let ban = cx.bans.lane_failed(cx.now, node, stalled);
            cx.note_ban(node, Cut::Lanes, ban);
        }
    }

    fn get_ready(&mut self, cx: &mut Context, weight: f64, pause: Span) {
        if self.standing() == Standing::Waiting {
            self.announce(cx, Standing::Ready, None);
        }
        if self.transfer.is_none() && self.ready() == self.peers.len() {
            self.exchange.weight = if self.exchange.has_tensors(self.rank) {
                weight
            } else {
                0.0
            };
            self.transfer = Some(Transfer::new(cx.now, self.exchange.traffic(), pause));
            cx.outputs
                .push_back(Output::Exchange(self.exchange.clone()));
        }
    }

    fn decide(&mut self, cx: &mut Context) -> Option<Ending> {
        // What the others said before the pause may not be their last word. A fence asks for that.
        if std::mem::take(&mut self.wary) && self.peers.len() > 1 {
            self.announce(cx, Standing::Fenced, None);
        }
        let mate = |peer: &Peer| Mate {
            standing: peer.standing,
            lost: peer.lost.is_some(),
        };
        let mates: Vec<_> = self.mates().map(|rank| mate(&self.peers[rank])).collect();
        match (cx.config.commit_rule)(self.standing(), &mates) {
            Move::Stay => None,
            Move::Commit => Some(Ending::Committed),
            Move::Fence if self.standing() == Standing::Fenced => None,
            Move::Fence => {
                self.announce(cx, Standing::Fenced, None);
                self.decide(cx)
            }
            Move::Retry => Some(Ending::Aborted(self.first_loss().unwrap_or_else(|| {
                let text = "the members lost touch with one another as the round ended";
                Fault::general(FaultKind::Lost, text.to_owned())
            }))),
            Move::GiveUp => {
                let (own, lost) = (self.name(self.rank), self.names(|peer| peer.lost.is_some()));
                let text = format!(
                    "{own} lost touch with {} and cannot tell whether they committed round {}",
                    list(lost),
                    self.group.round
                );
                Some(Ending::Unknown(Fault::of(
                    FaultKind::OutcomeUnknown,
                    own,
                    text,
                )))
            }
        }
    }
}
