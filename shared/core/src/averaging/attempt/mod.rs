//! An attempt: one member's part in one group. The member waits until all are ready, exchanges
//! tensors, and then commits or aborts by the protocol in [`super::commit`].
//!
//! Start at [`Attempt::advance`]. A *rank* here is a member's index in the group.

mod obstacles;
mod progress;
mod reports;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::progress::Progress;
use super::commit::{AttemptRecord, CommitState, Decision, Peer};
use super::config::RESEND_INTERVAL;
use super::context::Context;
use super::member::Member;
use super::messages::Ticket;
use super::{
    Exchange, Fault, FaultKind, Gathered, Group, MAX_GROUP, MemberRole, Output, Participant, Round,
    StepOptions, Timer, Traffic, partition,
};
use crate::cluster::{Duration, MemberName, Moment, NodeId, list};

/// How an attempt ended.
pub(super) enum Ending {
    Committed,
    /// Nobody can have committed, so the step may be retried.
    Aborted(Fault),
    /// This member had reported that it holds the result, and could not learn what the others
    /// decided.
    Unknown(Fault),
}

/// What this member has heard from one member of the group.
struct PeerProgress {
    /// When the peer's last report arrived.
    heard_at: Moment,
    /// The bytes that the peer last said it had sent and received.
    moved: u64,
    /// The data that the peer gathers, if it has changed since the group formed.
    gather: Option<Gathered>,
}

/// One member's state in one group's try at a round.
pub(super) struct Attempt {
    pub group: Arc<Group>,
    rank: usize,
    /// The plan of the exchange. Its weight is filled in when the exchange starts.
    exchange: Exchange,
    /// The bytes that this member sends and receives if no weight is 0.
    pub expected: u64,
    /// How far each member has come, by rank, including this member.
    peers: Vec<PeerProgress>,
    /// Each member's commit state, by rank. Every report scans these, so they are kept apart from
    /// `peers`.
    commit_states: Vec<CommitState>,
    /// The ranks that this member has given up on, and why.
    lost: BTreeMap<usize, Fault>,
    /// The context's health version and the number of losses when `notice_losses` last ran.
    checked: Option<(u64, usize)>,
    /// The exchange, once it has begun.
    progress: Option<Progress>,
    /// The sum of all members' weights, once it is known.
    weight: Option<f64>,
    /// This agent has been paused, so the others may have given up on it.
    was_paused: bool,
    /// When this member next repeats its report.
    resend_at: Moment,
    /// An ending that has been decided, and that the next `advance` returns.
    ending: Option<Ending>,
}

impl Attempt {
    /// Joins `group`. Returns `None` if the group does not list `ticket`, or its slices do not fit
    /// the member's tensors.
    pub fn join(now: Moment, group: Arc<Group>, ticket: &Ticket, member: &Member) -> Option<Self> {
        let rank = group
            .participants
            .iter()
            .position(|participant| participant.ticket == *ticket)?;
        let schema = match member.spec.role {
            MemberRole::Auxiliary => group.outline.as_ref()?.schema()?,
            _ => member.spec.schema.clone(),
        };
        let slices = group
            .participants
            .iter()
            .map(|participant| &participant.slice);
        let has_wrong_role = (group.participants[rank].role == MemberRole::Auxiliary)
            != (member.spec.role == MemberRole::Auxiliary);
        if has_wrong_role
            || group.participants.len() > MAX_GROUP
            || !partition::cover_exactly(slices, schema.layout.bytes())
        {
            return None;
        }
        let peer = |_| PeerProgress {
            heard_at: now,
            moved: 0,
            gather: None,
        };
        let commit_state = |participant: &Participant| match participant.ready {
            true => CommitState::Ready,
            false => CommitState::Waiting,
        };
        let exchange = Exchange {
            group: group.clone(),
            rank,
            weight: 0.0,
            schema,
            saves_first: false,
        };
        Some(Self {
            peers: group.participants.iter().map(peer).collect(),
            commit_states: group.participants.iter().map(commit_state).collect(),
            lost: BTreeMap::new(),
            checked: None,
            group,
            rank,
            expected: exchange.expected(),
            exchange,
            progress: None,
            weight: None,
            was_paused: false,
            resend_at: now + RESEND_INTERVAL,
            ending: None,
        })
    }

    /// The fraction of the tensors that this member reduces.
    pub fn share(&self) -> f64 {
        self.exchange.slice(self.rank).len() as f64 / self.exchange.schema.layout.bytes() as f64
    }

    pub fn ticket(&self) -> &Ticket {
        &self.group.participants[self.rank].ticket
    }

    pub fn is_exchanging(&self) -> bool {
        self.progress.is_some()
    }

    /// Whether this member has reported that it holds the result. Others may then be committing.
    pub fn has_reported(&self) -> bool {
        self.commit_state() >= CommitState::Holding
    }

    /// Takes the exchange's latest byte counts from the driver.
    pub fn progress(&mut self, now: Moment, traffic: Traffic) {
        self.weight = self.weight.or(traffic.weight);
        if let Some(progress) = &mut self.progress {
            progress.update(now, traffic);
        }
    }

    /// Takes the result of the exchange: on success, reports that this member holds the mean.
    pub fn exchange_ended(&mut self, cx: &mut Context, result: Result<(), Fault>) {
        let reported = self.has_reported();
        let Some(progress) = self.progress.as_mut().filter(|_| !reported) else {
            return;
        };
        match result {
            Ok(()) if self.ending.is_none() => self.announce(cx, CommitState::Holding, None),
            Ok(()) => {}
            Err(fault) if fault.kind == FaultKind::Transfer => progress.lane_broke(cx.now, fault),
            Err(fault) => self.abort(fault),
        }
    }

    /// Aborts the attempt. This is only safe before the member has reported.
    pub fn abort(&mut self, fault: Fault) {
        self.ending.get_or_insert(Ending::Aborted(fault));
    }

    /// Restarts the silence timers after this agent was paused, when it could hear nobody.
    pub fn reset_silence(&mut self, now: Moment) {
        for peer in &mut self.peers {
            peer.heard_at = now;
        }
        if let Some(progress) = &mut self.progress {
            progress.moved_at = now;
            self.was_paused = true;
        }
    }

    /// Does whatever is due, and returns the ending once the attempt has ended.
    ///
    /// It gives up on lost peers, and then checks for an ending: by the commit rule if this member
    /// holds the result, and otherwise by looking for a reason to abort. If the attempt goes on, it
    /// reports ready, starts the exchange once all are ready, and repeats its last report.
    ///
    /// `offer` is `None` until this member is triggered and has its tensors.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        offer: Option<&StepOptions>,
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
        if let Some(offer) = offer {
            self.get_ready(cx, offer, member);
        }
        if cx.now >= self.resend_at {
            self.announce(cx, self.commit_state(), None);
        }
        None
    }

    /// Ends the attempt: tells the peers that need to know, and records the outcome in `member`.
    pub fn conclude(&mut self, cx: &mut Context, member: &mut Member, ending: &Ending) {
        let pause = self
            .progress
            .as_ref()
            .map_or(member.pause, |t| t.longest_pause(cx.now));
        match ending {
            Ending::Committed => {
                member.grid_line = self.group.participants[self.rank].grid_line;
                member.pause = pause * 0.5;
                member.failed_with.clear();
            }
            Ending::Aborted(fault) if fault.kind == FaultKind::Transfer => {
                self.blame_lanes(cx, fault);
                // The stall limit grows only if the same lanes failed again, since they may just be
                // slow.
                let participants = self.group.participants.iter();
                let lanes: Vec<_> = participants
                    .map(|participant| (participant.name.clone(), !participant.slice.is_empty()))
                    .collect();
                if lanes == member.failed_with {
                    member.pause = pause;
                }
                member.failed_with = lanes;
            }
            Ending::Aborted(fault) if fault.kind == FaultKind::Left => self.blame_lanes(cx, fault),
            _ => {}
        }
        let (commit_state, fault) = match ending {
            Ending::Committed => (CommitState::Committed, None),
            Ending::Aborted(fault) => (CommitState::Aborted, Some(fault.clone())),
            Ending::Unknown(fault) => (CommitState::Gone, Some(fault.clone())),
        };
        if let Some((next, id)) = self.group.next.as_ref().zip(member.voter()) {
            let may_count =
                commit_state == CommitState::Gone && self.commit_state() == CommitState::Prepared;
            (cx.registry).leave(&member.spec.run, id, may_count.then_some(next));
            if commit_state == CommitState::Committed {
                cx.registry.advance(&member.spec.run, next);
            }
        }
        // Without faults, every member commits by itself, so a commit need not be announced. A
        // member that misses a report will ask.
        let fenced = self.commit_states.contains(&CommitState::Fenced);
        if commit_state != CommitState::Committed || fenced {
            self.announce(cx, commit_state, fault.as_ref());
        }
        cx.outputs.push_back(Output::AttemptEnded {
            member: self.ticket().member.clone(),
            run: member.spec.run.clone(),
            attempt: self.group.attempt.clone(),
            commit_state,
            fault: fault.clone(),
            lost: self.names(|rank| self.is_lost(rank)),
        });
        member.attempt_log.record(AttemptRecord {
            attempt: self.group.attempt.clone(),
            ticket: self.ticket().number,
            commit_state,
            fault,
            weight: self.weight,
        });
    }

    /// Describes the committed round.
    pub fn round(&self, now: Moment) -> Round {
        let participants = self.group.participants.iter();
        let (auxiliaries, members): (Vec<&Participant>, Vec<_>) =
            participants.partition(|participant| participant.role == MemberRole::Auxiliary);
        let names = |participants: &[&Participant]| {
            participants
                .iter()
                .map(|participant| participant.name.clone())
                .collect()
        };
        Round {
            number: self.group.round,
            attempt: self.group.attempt.clone(),
            members: names(&members),
            auxiliaries: names(&auxiliaries),
            gathered: (self.group.participants.iter().zip(&self.peers))
                .filter(|(participant, _)| participant.role != MemberRole::Auxiliary)
                .map(|(participant, peer)| {
                    peer.gather.as_ref().unwrap_or(&participant.gather).clone()
                })
                .collect(),
            parents: members
                .iter()
                .map(|participant| participant.parent.clone())
                .collect(),
            position: self.group.next.clone().map(Box::new),
            weight: self.weight,
            seconds: self
                .progress
                .as_ref()
                .map_or(Duration::ZERO, |progress| now - progress.began),
        }
    }

    pub fn next_deadline(&self) -> (Moment, Timer) {
        let broken = self
            .progress
            .as_ref()
            .and_then(|progress| progress.broken.as_ref());
        match broken {
            Some((_, at)) if *at < self.resend_at && !self.has_reported() => {
                (*at, Timer::LaneGrace)
            }
            _ => (self.resend_at, Timer::Resend),
        }
    }

    /// The number of members that are ready.
    pub fn ready(&self) -> usize {
        let commit_states = self.commit_states.iter();
        commit_states
            .filter(|&&it| it >= CommitState::Ready)
            .count()
    }

    /// When any member last moved a byte, or `None` before the exchange.
    pub fn moved_at(&self) -> Option<Moment> {
        self.progress.as_ref().map(|progress| progress.moved_at)
    }

    /// The bytes moved so far, and when the exchange began.
    pub fn moved(&self) -> Option<(u64, Moment)> {
        self.progress
            .as_ref()
            .map(|progress| (progress.traffic.moved(), progress.began))
    }

    fn commit_state(&self) -> CommitState {
        self.commit_states[self.rank]
    }

    fn is_lost(&self, rank: usize) -> bool {
        self.lost.contains_key(&rank)
    }

    fn name(&self, rank: usize) -> &MemberName {
        &self.group.participants[rank].name
    }

    /// The names of the members whose rank is `chosen`.
    fn names(&self, chosen: impl Fn(usize) -> bool) -> Vec<MemberName> {
        let ranks = (0..self.peers.len()).filter(|&rank| chosen(rank));
        ranks.map(|rank| self.name(rank).clone()).collect()
    }

    fn other_ranks(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank;
        (0..self.peers.len()).filter(move |&rank| rank != own)
    }

    fn node(&self, rank: usize) -> &NodeId {
        &self.group.participants[rank].ticket.member.node
    }

    /// Reports that this member is ready, and starts the exchange once all members are.
    fn get_ready(&mut self, cx: &mut Context, offer: &StepOptions, member: &Member) {
        if self.commit_state() == CommitState::Waiting {
            let changed = offer.gather != self.group.participants[self.rank].gather;
            self.peers[self.rank].gather = changed.then(|| offer.gather.clone());
            self.announce(cx, CommitState::Ready, None);
        }
        if self.progress.is_none() && self.ready() == self.peers.len() {
            self.exchange.weight = if self.exchange.has_tensors(self.rank) {
                offer.weight
            } else {
                0.0
            };
            if let Some((next, id)) = self.group.next.as_ref().zip(member.voter()) {
                self.exchange.saves_first = cx.registry.enter(&member.spec.run, id, next);
            }
            self.progress = Some(Progress::new(cx.now, self.exchange.traffic(), member.pause));
            cx.outputs
                .push_back(Output::Exchange(self.exchange.clone()));
        }
    }

    /// Applies the commit rule. Only called once this member holds the result.
    fn decide(&mut self, cx: &mut Context) -> Option<Ending> {
        // What the peers reported before the pause may be out of date. A fence makes them answer
        // again.
        if std::mem::take(&mut self.was_paused)
            && self.peers.len() > 1
            && self.group.electorate.is_none()
        {
            self.announce(cx, CommitState::Fenced, None);
        }
        let peer = |&commit_state| Peer {
            commit_state,
            lost: false,
        };
        let mut peers: Vec<_> = self.commit_states.iter().map(peer).collect();
        for &rank in self.lost.keys() {
            peers[rank].lost = true;
        }
        let decision = match &self.group.electorate {
            Some(electorate) => electorate.decide(self.rank, &peers, cx.config.commit_rule),
            None => {
                peers.swap_remove(self.rank);
                (cx.config.commit_rule)(self.commit_state(), &peers)
            }
        };
        match decision {
            Decision::Prepare => {
                self.announce(cx, CommitState::Prepared, None);
                self.decide(cx)
            }
            Decision::Stay => None,
            Decision::Commit => Some(Ending::Committed),
            Decision::Fence if self.commit_state() == CommitState::Fenced => None,
            Decision::Fence => {
                self.announce(cx, CommitState::Fenced, None);
                self.decide(cx)
            }
            Decision::Retry => Some(Ending::Aborted(self.first_loss().unwrap_or_else(|| {
                let text = "the members lost touch with one another as the round ended";
                Fault::general(FaultKind::Lost, text.to_owned())
            }))),
            Decision::GiveUp => {
                let own = self.name(self.rank);
                let lost = self.names(|rank| self.is_lost(rank));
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
