//! One member's part in one group: waiting for all to be ready, exchanging, and deciding.

use std::sync::Arc;

use super::commit::{Mate, Move, Standing, Verdict};
use super::config::{RESEND, SILENCE};
use super::context::Context;
use super::messages::{Report, Ticket};
use super::status::Blocker;
use super::{
    Exchange, Fault, FaultKind, Group, MAX_GROUP, Message, Output, Round, Timer, Traffic, WaitKind,
    partition,
};
use crate::cluster::{MemberName, Moment, RunName, Span, list};
use crate::tensor::Layout;

/// A broken lane is nearly always a symptom. The cause is given this long to arrive.
const LANE_GRACE: Span = Span::millis(300);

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
    lost: Option<Fault>,
}

struct Transfer {
    began: Moment,
    /// When a byte last moved.
    moved_at: Moment,
    traffic: Traffic,
    broken: Option<(Fault, Moment)>,
}

pub(super) struct Attempt {
    pub group: Arc<Group>,
    rank: usize,
    /// By rank, this member included.
    peers: Vec<Peer>,
    transfer: Option<Transfer>,
    resend_at: Moment,
    ending: Option<Ending>,
}

impl Attempt {
    /// `None` if the group has no seat for that ticket, or its slices do not fit the layout.
    pub fn join(now: Moment, group: Arc<Group>, ticket: &Ticket, layout: &Layout) -> Option<Self> {
        let rank = group.seats.iter().position(|seat| seat.ticket == *ticket)?;
        let slices = group.seats.iter().map(|seat| &seat.slice);
        if group.seats.len() > MAX_GROUP || !partition::tile(slices, layout.bytes()) {
            return None;
        }
        let peer = |ready| Peer {
            standing: if ready {
                Standing::Ready
            } else {
                Standing::Waiting
            },
            heard: now,
            lost: None,
        };
        let peers = group.seats.iter().map(|seat| peer(seat.ready)).collect();
        Some(Self {
            group,
            rank,
            peers,
            transfer: None,
            resend_at: now + RESEND,
            ending: None,
        })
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
        if let Some(transfer) = &mut self.transfer {
            if traffic.moved() > transfer.traffic.moved() {
                transfer.moved_at = now;
            }
            transfer.traffic = traffic;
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
            Err(fault) if fault.kind == FaultKind::Transfer => {
                transfer.broken.get_or_insert((fault, cx.now + LANE_GRACE));
            }
            Err(fault) => {
                self.ending.get_or_insert(Ending::Aborted(fault));
            }
        }
    }

    /// This agent was not running for a while, so the silence of the others proves nothing.
    pub fn forgive_silence(&mut self, now: Moment) {
        self.peers.iter_mut().for_each(|peer| peer.heard = now);
        if let Some(transfer) = &mut self.transfer {
            transfer.moved_at = now;
        }
    }

    /// `weight` is `None` until this member is triggered and has its tensors.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        weight: Option<f64>,
        layout: &Arc<Layout>,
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
            self.get_ready(cx, weight, layout);
        }
        if cx.now >= self.resend_at {
            self.announce(cx, self.standing(), None);
        }
        None
    }

    /// Tells the groupmates who need to know, and returns what to remember.
    pub fn conclude(&mut self, cx: &mut Context, run: &RunName, ending: &Ending) -> Verdict {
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
            run: run.clone(),
            attempt: self.group.attempt.clone(),
            standing,
            fault: fault.clone(),
            lost: self.names(|peer| peer.lost.is_some()),
        });
        Verdict {
            attempt: self.group.attempt.clone(),
            ticket: self.ticket().number,
            standing,
            fault,
        }
    }

    pub fn round(&self, now: Moment) -> Round {
        Round {
            number: self.group.round,
            attempt: self.group.attempt.clone(),
            members: self.names(|_| true),
            gathered: self
                .group
                .seats
                .iter()
                .map(|seat| seat.gather.clone())
                .collect(),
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

    /// The bytes that this member sends and receives if no weight is 0.
    pub fn expected(&self) -> u64 {
        let own = self.group.seats[self.rank].slice.len();
        self.mates()
            .map(|rank| 2 * (own + self.group.seats[rank].slice.len()) as u64)
            .sum()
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

    fn announce(&mut self, cx: &mut Context, standing: Standing, fault: Option<&Fault>) {
        self.peers[self.rank].standing = standing;
        self.resend_at = cx.now + RESEND;
        for rank in self.mates() {
            let to = &self.group.seats[rank].ticket;
            let report = Report {
                attempt: self.group.attempt.clone(),
                from: self.ticket().clone(),
                to: to.clone(),
                standing,
                fault: fault.cloned(),
            };
            cx.send(&to.member.node, Message::Report(report));
        }
    }

    fn lose(&mut self, rank: usize, reason: &str) {
        let name = self.name(rank);
        let fault = Fault::of(FaultKind::Lost, name, format!("{name} was lost: {reason}"));
        self.peers[rank].lost.get_or_insert(fault);
    }

    fn notice_losses(&mut self, cx: &Context) {
        for rank in self.mates() {
            if let Some(reason) = cx
                .directory
                .loss(&self.group.seats[rank].ticket.member.node)
            {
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
            (cx.now - transfer.moved_at >= cx.config.stall).then(|| {
                let (own, laggards) = (self.name(self.rank), self.laggards(transfer));
                let (from, stall) = (list(&laggards), cx.config.stall);
                let text = format!("{own} received nothing from {from} for {stall}");
                Fault {
                    kind: FaultKind::Transfer,
                    member: laggards.into_iter().next(),
                    text,
                }
            })
        })
    }

    fn get_ready(&mut self, cx: &mut Context, weight: f64, layout: &Arc<Layout>) {
        if self.standing() == Standing::Waiting {
            self.announce(cx, Standing::Ready, None);
        }
        if self.transfer.is_none() && self.ready() == self.peers.len() {
            let (group, layout) = (self.group.clone(), layout.clone());
            let exchange = Exchange {
                group,
                rank: self.rank,
                weight,
                layout,
            };
            let traffic = Traffic {
                owed: exchange.owed(),
                ..Traffic::default()
            };
            self.transfer = Some(Transfer {
                began: cx.now,
                moved_at: cx.now,
                traffic,
                broken: None,
            });
            cx.outputs.push_back(Output::Exchange(exchange));
        }
    }

    fn decide(&mut self, cx: &mut Context) -> Option<Ending> {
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
            Move::Retry => self.first_loss().map(Ending::Aborted),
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
