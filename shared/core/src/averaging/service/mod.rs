//! One agent's averaging: its members, their steps, and the runs that it makes groups for.
//!
//! Methods fall into three families: commands from trainers and operators, inputs from the network
//! and the clock, and outputs to poll.

mod links;
mod messages;
mod training;

use std::collections::{BTreeMap, VecDeque};

pub use self::training::Outlook;
use super::commit::Verdicts;
use super::config::RESEND;
use super::context::Context;
use super::gauge::WORTH_MEASURING;
use super::history::{History, last_step};
use super::matchmaking::Matchmaker;
use super::member::{MAX_MEMBERS, Member};
use super::step::Step;
use super::{
    CancelScope, Config, Fault, FaultKind, MAX_GROUP, MemberCard, MemberSpec, MemberStatus,
    Message, Outcome, Output, Rejection, Status, Steering, StepChange, StepOptions, StepStatus,
    Timer, Traffic,
};
use crate::cluster::{AttemptId, MemberId, MemberName, Moment, NodeId, RunName, StepId};

/// Members that have left, and can still answer for their attempts.
const MAX_DEPARTED: usize = 64;

struct Attached {
    member: Member,
    step: Option<Step>,
}

pub struct Averaging {
    cx: Context,
    members: BTreeMap<MemberId, Attached>,
    matchmakers: BTreeMap<RunName, Matchmaker>,
    history: History,
    departed: VecDeque<(MemberId, Verdicts)>,
    /// The context's version when the members' cuts were last worked out.
    reviewed: u64,
}

/// Commands.
impl Averaging {
    pub fn new(now: Moment, node: NodeId, config: Config) -> Self {
        Self {
            cx: Context::new(now, node, config),
            members: BTreeMap::new(),
            matchmakers: BTreeMap::new(),
            history: History::default(),
            departed: VecDeque::new(),
            reviewed: 0,
        }
    }

    pub fn attach(&mut self, now: Moment, mut spec: MemberSpec) -> Result<MemberCard, Rejection> {
        spec.check()?;
        if self.members.len() >= MAX_MEMBERS {
            return Err(Rejection::TooManyMembers);
        }
        self.set_time(now);
        let cx = &mut self.cx;
        let free = |name: &MemberName| cx.directory.live(&spec.run).all(|card| card.name != *name);
        let former = spec
            .resume
            .name
            .clone()
            .filter(|name| name.node() == cx.node.name);
        let numbered = (1..=u16::MAX).map(|number| MemberName::nth(&cx.node.name, number));
        let name = former.into_iter().chain(numbered).find(free);
        let name = name.ok_or(Rejection::TooManyMembers)?;
        let turn = cx
            .directory
            .live(&spec.run)
            .map(|card| card.turn)
            .max()
            .unwrap_or(0);
        let id = MemberId {
            node: cx.node.clone(),
            serial: cx.serial(),
        };
        if spec.bytes() >= WORTH_MEASURING {
            cx.gauge.doubt(now);
        }
        let lineage = spec.lineage.clone();
        if let Some(own) = &mut spec.lineage {
            let live = cx.directory.live(&spec.run);
            if live.clone().count() >= MAX_GROUP {
                return Err(Rejection::RunIsFull);
            }
            let earlier = live.filter_map(|card| Some(card.lineage.as_ref()?.seniority));
            own.seniority = earlier.max().unwrap_or(0).saturating_add(1);
        }
        let mut member = Member::new(id.clone(), name, spec, turn);
        lineage.map_or(Ok(()), |lineage| member.declare(lineage))?;
        let card = member.card();
        cx.directory.set_card(card.clone());
        cx.outputs.push_back(Output::CardsChanged);
        self.members.insert(id, Attached { member, step: None });
        self.settle();
        Ok(card)
    }

    /// Ends the member's step too. `deed` says what it did, as in "was closed by its trainer".
    pub fn detach(&mut self, now: Moment, id: &MemberId, deed: &str) {
        self.set_time(now);
        self.abandon(id, FaultKind::Left, deed);
        let Some(Attached { member, .. }) = self.members.remove(id) else {
            return;
        };
        if self.departed.len() == MAX_DEPARTED {
            self.departed.pop_front();
        }
        self.departed.push_back((member.id, member.verdicts));
        self.cx.directory.remove_card(id);
        self.cx.outputs.push_back(Output::CardsChanged);
        self.settle();
    }

    pub fn start(
        &mut self,
        now: Moment,
        id: &MemberId,
        options: StepOptions,
    ) -> Result<StepId, Rejection> {
        self.set_time(now);
        // A trainer that steps runs again, and must be waited for from this round on.
        if self.members.get(id).is_some_and(|own| own.member.frozen) {
            self.trainer_frozen(now, id, false);
        }
        let attached = self
            .members
            .get_mut(id)
            .ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        if let Some(step) = &attached.step {
            return Err(Rejection::Busy(step.id.clone()));
        }
        let step = attached
            .step
            .insert(Step::start(&mut self.cx, &attached.member, options)?);
        if std::mem::take(&mut attached.member.requested) && attached.member.trains() {
            step.trigger(now, false);
        }
        let step = step.id.clone();
        self.settle();
        Ok(step)
    }

    /// Lets the step exchange once it has its tensors; `loaded` says that it has them now.
    pub fn trigger(&mut self, now: Moment, id: &StepId, loaded: bool) -> Result<(), Rejection> {
        self.set_time(now);
        let (member, step) = self.running(id)?;
        step.trigger(now, loaded);
        self.steered(member);
        self.settle();
        Ok(())
    }

    pub fn change(
        &mut self,
        now: Moment,
        id: &StepId,
        change: StepChange,
    ) -> Result<(), Rejection> {
        self.set_time(now);
        let (member, step) = self.running(id)?;
        step.change(now, change)?;
        self.steered(member);
        self.settle();
        Ok(())
    }

    /// Says whether the cancel came in time, which a repeat of one that did also does.
    pub fn cancel(
        &mut self,
        now: Moment,
        id: &StepId,
        scope: CancelScope,
        by: &str,
    ) -> Result<bool, Rejection> {
        self.set_time(now);
        match self.running(id) {
            Ok((_, step)) if step.has_reported() => {}
            Ok((member, _)) => {
                let (kind, deed) = match scope {
                    CancelScope::Step => {
                        (FaultKind::Left, format!("had its step cancelled by {by}"))
                    }
                    CancelScope::Group => (
                        FaultKind::CalledOff,
                        format!("and its run had their steps cancelled by {by}"),
                    ),
                };
                self.abandon(&member, kind, &deed);
                self.settle();
            }
            Err(Rejection::Finished(_)) => {}
            Err(rejection) => return Err(rejection),
        }
        Ok(matches!(
            self.step(now, id)?.outcome,
            Some(Outcome::Cancelled { .. })
        ))
    }

    /// Asks a member's trainer to average at its next safe point.
    pub fn request(&mut self, now: Moment, id: &MemberId) -> Result<(), Rejection> {
        self.set_time(now);
        let attached = self
            .members
            .get_mut(id)
            .ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        match &mut attached.step {
            Some(step) => step.trigger(now, false),
            None => attached.member.requested = true,
        }
        self.steered(id.clone());
        self.settle();
        Ok(())
    }
}

/// Inputs.
impl Averaging {
    pub fn receive(&mut self, now: Moment, from: &NodeId, message: Message) {
        self.set_time(now);
        self.dispatch(from, message);
        self.settle();
    }

    /// A member's trainer has been stopped, or runs again.
    pub fn trainer_frozen(&mut self, now: Moment, id: &MemberId, frozen: bool) {
        self.set_time(now);
        if let Some(Attached { member, step }) = self.members.get_mut(id) {
            member.frozen = frozen;
            step.iter_mut().for_each(|step| step.wishes_changed(now));
            self.cx.directory.set_card(member.card());
            self.cx.outputs.push_back(Output::CardsChanged);
        }
        self.settle();
    }

    /// Tells how far an exchange has come. Its result comes with the last call.
    pub fn exchange_progress(
        &mut self,
        now: Moment,
        (member, attempt): (&MemberId, &AttemptId),
        traffic: Traffic,
        result: Option<Result<(), Fault>>,
    ) {
        // A step whose deadline passed while this agent was frozen must not report a result.
        self.tick(now);
        let step = self
            .members
            .get_mut(member)
            .and_then(|attached| attached.step.as_mut());
        if let Some(attempt) = step.and_then(|step| step.attempt(Some(attempt))) {
            attempt.progress(now, traffic);
            if let Some(result) = result {
                attempt.exchange_ended(&mut self.cx, result);
            }
        }
        self.settle();
    }

    pub fn tick(&mut self, now: Moment) {
        self.set_time(now);
        self.settle();
    }
}

/// Outputs.
impl Averaging {
    pub fn poll(&mut self) -> Option<Output> {
        self.cx.outputs.pop_front()
    }

    /// When `tick` is due.
    pub fn next_deadline(&self) -> Option<(Moment, Timer)> {
        let steps = self
            .members
            .values()
            .filter_map(|attached| attached.step.as_ref());
        let pools = self
            .matchmakers
            .values()
            .filter_map(Matchmaker::next_deadline);
        let pools = pools.map(|at| (at, Timer::Matchmaking));
        let ban = self.cx.bans.next_deadline().map(|at| (at, Timer::Ban));
        steps
            .map(|step| step.next_deadline(&self.cx))
            .chain(pools)
            .chain(ban)
            .min()
    }

    pub fn cards(&self) -> Vec<MemberCard> {
        self.members
            .values()
            .map(|attached| attached.member.card())
            .collect()
    }

    /// The live members, on any node, of the runs that this agent takes part in.
    pub fn colleagues(&self) -> impl Iterator<Item = &MemberCard> {
        self.members
            .values()
            .flat_map(|attached| self.cx.directory.live(&attached.member.spec.run))
    }

    pub fn step(&self, now: Moment, id: &StepId) -> Result<StepStatus, Rejection> {
        let running = self.members.values().find_map(|Attached { member, step }| {
            Some(
                step.as_ref()
                    .filter(|step| step.id == *id)?
                    .status(&self.cx, member, now),
            )
        });
        let status = running.or_else(|| self.find_finished(id).cloned());
        status.ok_or_else(|| Rejection::NoSuchStep(id.clone()))
    }

    pub fn member(&self, now: Moment, id: &MemberId) -> Result<MemberStatus, Rejection> {
        let Attached { member, step } = self
            .members
            .get(id)
            .ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        Ok(MemberStatus {
            id: member.id.clone(),
            name: member.name.clone(),
            run: member.spec.run.clone(),
            bytes: member.spec.bytes(),
            round: member.round,
            round_ago: member.committed.map(|(at, _)| now - at),
            round_seconds: member.committed.map(|(_, seconds)| seconds),
            behind: member.behind,
            requested: member.requested,
            step: step.as_ref().map(|step| step.status(&self.cx, member, now)),
            last: member.last.as_ref().map(|last| last_step(now, last)),
            role: member.spec.role,
            codec: member.spec.schema.codec,
            bandwidth: member.spec.bandwidth.or(self.cx.gauge.rate()),
            bandwidth_declared: member.spec.bandwidth.is_some(),
            share: member.share,
            frozen: member.frozen,
            cuts: member.cuts.clone(),
            lineage: member.spec.lineage.clone(),
            shares: None,
            needs: Some(if member.spec.may_remain {
                1
            } else {
                member.spec.min
            }),
        })
    }

    pub fn status(&self, now: Moment) -> Status {
        Status {
            members: self
                .members
                .keys()
                .filter_map(|id| self.member(now, id).ok())
                .collect(),
            recent: self.history.recent(now),
        }
    }
}

impl Averaging {
    fn set_time(&mut self, now: Moment) {
        // While a step runs, something happens at least every RESEND, unless this agent is frozen.
        if now - self.cx.now > RESEND * 5.0 {
            let steps = self
                .members
                .values_mut()
                .filter_map(|attached| attached.step.as_mut());
            steps
                .filter_map(|step| step.attempt(None))
                .for_each(|a| a.forgive_silence(now));
        }
        self.cx.now = now;
    }

    fn steered(&mut self, member: MemberId) {
        if let Some(step) = self
            .members
            .get(&member)
            .and_then(|attached| attached.step.as_ref())
        {
            let steering = step.steering();
            self.cx
                .outputs
                .push_back(Output::Steered { member, steering });
        }
    }

    fn find_finished(&self, id: &StepId) -> Option<&StepStatus> {
        let last = self
            .members
            .values()
            .filter_map(|attached| attached.member.last.as_ref());
        last.map(|(step, _)| step)
            .chain(self.history.newest_first())
            .find(|step| step.id == *id)
    }

    fn running(&mut self, id: &StepId) -> Result<(MemberId, &mut Step), Rejection> {
        if self.find_finished(id).is_some() {
            return Err(Rejection::Finished(id.clone()));
        }
        let found = self.members.iter_mut().find_map(|(member, attached)| {
            Some((
                member.clone(),
                attached.step.as_mut().filter(|step| step.id == *id)?,
            ))
        });
        found.ok_or_else(|| Rejection::NoSuchStep(id.clone()))
    }

    fn abandon(&mut self, id: &MemberId, kind: FaultKind, deed: &str) {
        self.drive(id, |cx, member, step| {
            let text = format!("{} {deed}", member.name);
            let fault = Fault::of(kind, &member.name, text.clone());
            Some(step.abandon(cx, member, fault, Outcome::Cancelled { text }))
        });
    }

    /// Lets `act` work on a member's step, and retires the step if that ends it.
    fn drive(
        &mut self,
        id: &MemberId,
        act: impl FnOnce(&mut Context, &mut Member, &mut Step) -> Option<StepStatus>,
    ) {
        let Some(Attached { member, step }) = self.members.get_mut(id) else {
            return;
        };
        let Some(status) = step
            .as_mut()
            .and_then(|step| act(&mut self.cx, member, step))
        else {
            return;
        };
        *step = None;
        if let Some(Outcome::Cancelled { .. }) = status.outcome {
            let (member, steering) = (id.clone(), Steering::Cancelled);
            self.cx
                .outputs
                .push_back(Output::Steered { member, steering });
        }
        let before = member.card();
        if let (Some((_, last)), Some(Outcome::Done(round))) = (member.committed, &status.outcome) {
            self.cx.gauge.compare(self.cx.now, last, round.seconds);
        }
        member.end_step(self.cx.now, status.clone());
        self.cx.directory.set_card(member.card());
        // Between ordinary rounds a card changes in nothing that others must know at once.
        if member.passed || before.passed || before.round == 0 {
            self.cx.outputs.push_back(Output::CardsChanged);
        }
        self.history.record(self.cx.now, status.clone());
        self.cx
            .outputs
            .push_back(Output::Finished(Box::new(status)));
    }

    /// Runs everything that is due, and this agent's messages to itself.
    fn settle(&mut self) {
        loop {
            self.review_links();
            let stepping = self
                .members
                .iter()
                .filter(|(_, attached)| attached.step.is_some());
            for id in stepping.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
                self.drive(&id, |cx, member, step| step.advance(cx, member));
            }
            self.matchmakers.retain(|_, matchmaker| {
                matchmaker.advance(&mut self.cx);
                !matchmaker.is_idle()
            });
            if self.cx.loopback.is_empty() && self.reviewed == self.cx.version() {
                return;
            }
            let node = self.cx.node.clone();
            for message in std::mem::take(&mut self.cx.loopback) {
                self.dispatch(&node, message);
            }
        }
    }
}
