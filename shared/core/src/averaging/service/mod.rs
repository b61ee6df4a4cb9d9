//! One agent's averaging: its members, their steps, and the runs that it makes groups for.
//!
//! Methods fall into three families: `commands`, inputs from the network and the clock, and outputs
//! to poll.

mod commands;
mod links;
mod messages;
mod status;
mod training;

use std::collections::{BTreeMap, VecDeque};

pub use self::training::Outlook;
use super::commit::Verdicts;
use super::config::RESEND;
use super::context::Context;
use super::history::History;
use super::matchmaking::Matchmaker;
use super::member::Member;
use super::step::Step;
use super::{Config, Fault, Message, Outcome, Output, Steering, StepStatus, Timer, Traffic};
use crate::cluster::{AttemptId, MemberId, Moment, NodeId, RunName};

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
