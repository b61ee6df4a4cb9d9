//! One agent's averaging state machine: its members, their steps, and its matchmakers.
//!
//! The driver calls a command (see `commands`) or an input with the current time, takes the outputs
//! from [`Averaging::poll`], and calls [`Averaging::tick`] at the next deadline.
//!
//! Each input ends in [`Averaging::settle`], which is the main loop.

mod bandwidth;
mod commands;
mod departed;
mod members;
mod membership;
mod messages;
mod records;
mod scheduler;
mod status;
#[cfg(test)]
mod tests;
mod training;

use std::collections::BTreeMap;

use self::departed::DepartedLogs;
use self::members::{Attached, Members};
use self::scheduler::Scheduler;
pub use self::training::RunView;
use super::config::RESEND_INTERVAL;
use super::context::Context;
use super::history::History;
use super::matchmaking::Matchmaker;
use super::member::Member;
use super::step::Step;
use super::{Config, Fault, Message, Outcome, Output, Steering, StepStatus, Timer, Traffic};
use crate::cluster::{AttemptId, MemberId, Moment, NodeId, RunName, StepId};

/// The averaging state machine of one agent.
pub struct Averaging {
    cx: Context,
    members: Members,
    matchmakers: BTreeMap<RunName, Matchmaker>,
    /// Schedules the steps, by the serial of their member.
    step_scheduler: Scheduler<u64>,
    matchmaker_scheduler: Scheduler<RunName>,
    history: History,
    departed: DepartedLogs,
    /// [`Context::health_version`] when the members' cuts were last worked out.
    reviewed_health_version: u64,
    /// How many members depend on the measurement of this node's link.
    measuring_members: usize,
    /// See [`super::MemberList::issued`].
    last_serial: u64,
}

impl Averaging {
    pub fn new(now: Moment, node: NodeId, config: Config) -> Self {
        Self {
            members: Members::new(node.clone()),
            cx: Context::new(now, node, config),
            matchmakers: BTreeMap::new(),
            step_scheduler: Scheduler::new(),
            matchmaker_scheduler: Scheduler::new(),
            history: History::default(),
            departed: DepartedLogs::default(),
            reviewed_health_version: 0,
            measuring_members: 0,
            last_serial: 0,
        }
    }
}

/// Inputs.
impl Averaging {
    /// Takes a message from another agent's averaging.
    pub fn receive(&mut self, now: Moment, from: &NodeId, message: Message) {
        self.receive_all(now, from, [message]);
    }

    /// Takes several messages. This is cheaper than one by one, since each step then acts only
    /// once.
    pub fn receive_all(
        &mut self,
        now: Moment,
        from: &NodeId,
        messages: impl IntoIterator<Item = Message>,
    ) {
        self.set_time(now);
        for message in messages {
            self.dispatch(from, message);
        }
        self.settle();
    }

    /// Notes that a member's trainer has been stopped or evicted, or runs again.
    pub fn trainer_frozen(&mut self, now: Moment, id: &MemberId, frozen: bool) {
        self.set_time(now);
        if let Some(Attached { member, step }) = self.members.get_mut(id) {
            member.frozen = frozen;
            if let Some(step) = step {
                step.request_changed(now);
            }
            self.cx.directory.set_info(member.info());
            self.cx.outputs.push_back(Output::AnnouncementChanged);
            self.step_scheduler.wake(id.serial);
        }
        self.settle();
    }

    /// Notes that the trainer of `step` is running, and so no longer frozen.
    pub fn trainer_stepped(&mut self, now: Moment, step: &StepId) {
        if let Some(owner) = self.members.owner(step).filter(|owner| owner.member.frozen) {
            self.trainer_frozen(now, &owner.member.id.clone(), false);
        }
    }

    /// Takes the progress of an exchange. The last call brings its result.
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
            self.step_scheduler.wake(member.serial);
        }
        self.settle();
    }

    /// Advances the clock to `now`, and does whatever has fallen due.
    pub fn tick(&mut self, now: Moment) {
        self.set_time(now);
        self.settle();
    }
}

/// Outputs.
impl Averaging {
    /// Takes the next output. The driver calls this after each input, until it returns `None`.
    pub fn poll(&mut self) -> Option<Output> {
        self.cx.outputs.pop_front()
    }

    /// When `tick` is due.
    pub fn next_deadline(&self) -> Option<(Moment, Timer)> {
        let ban = self.cx.bans.next_deadline().map(|at| (at, Timer::Ban));
        let steps = &self.step_scheduler;
        let matchmakers = &self.matchmaker_scheduler;
        let vacancy = (self.cx.registry.next_deadline()).map(|at| (at, Timer::Vacancy));
        [
            steps.next_deadline(),
            matchmakers.next_deadline(),
            ban,
            vacancy,
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl Averaging {
    /// Advances the clock, and notices if this agent was paused.
    fn set_time(&mut self, now: Moment) {
        // While a step runs, something happens at least every `RESEND_INTERVAL`, unless this agent
        // is frozen.
        if now - self.cx.now > RESEND_INTERVAL * 5.0 {
            let steps = self
                .members
                .values_mut()
                .filter_map(|attached| attached.step.as_mut());
            for attempt in steps.filter_map(|step| step.attempt(None)) {
                attempt.reset_silence(now);
            }
        }
        self.cx.now = now;
    }

    /// Lets `act` work on the step of the member with that serial, and retires the step if that
    /// ends it.
    fn drive(
        &mut self,
        serial: u64,
        act: impl FnOnce(&mut Context, &mut Member, &mut Step) -> Option<StepStatus>,
    ) {
        let Some(Attached { member, step }) = self.members.by_serial(serial) else {
            return;
        };
        let Some(running) = step else { return };
        let Some(status) = act(&mut self.cx, member, running) else {
            let deadline = running.next_deadline(&self.cx);
            return self.step_scheduler.schedule(serial, Some(deadline));
        };
        *step = None;
        self.step_scheduler.schedule(serial, None);
        if let Some(Outcome::Cancelled { .. }) = status.outcome {
            self.cx.outputs.push_back(Output::Steered {
                member: member.id.clone(),
                step: status.id.clone(),
                steering: Steering::Cancelled,
            });
        }
        let before = member.info();
        if let (Some((_, last)), Some(Outcome::Done(round))) = (member.committed, &status.outcome) {
            self.cx
                .link_estimator
                .compare(self.cx.now, last, round.seconds);
        }
        member.end_step(self.cx.now, status.clone());
        self.cx.directory.set_info(member.info());
        // After an ordinary round, the others need not hear of the change at once.
        if member.skipped || before.skipped || before.round == 0 {
            self.cx.outputs.push_back(Output::AnnouncementChanged);
        }
        self.members.step_ended(&status.id);
        self.history.record(self.cx.now, status.clone());
        self.cx
            .outputs
            .push_back(Output::Finished(Box::new(status)));
    }

    /// The main loop. Repeats until nothing changes: reviews the records and the directory,
    /// advances the steps and matchmakers that are due, and delivers this agent's messages to
    /// itself.
    fn settle(&mut self) {
        loop {
            self.review_records();
            self.review_network();
            for serial in self.step_scheduler.take_due(self.cx.now) {
                self.drive(serial, |cx, member, step| step.advance(cx, member));
            }
            for run in self.matchmaker_scheduler.take_due(self.cx.now) {
                self.advance_matchmaker(run);
            }
            self.cx.send_answers();
            let node = self.cx.node.clone();
            for message in std::mem::take(&mut self.cx.loopback) {
                self.dispatch(&node, message);
            }
            self.cx.send_answers();
            if self.is_settled() {
                return;
            }
        }
    }

    /// Acts on changes to the other nodes and to this node's link. The main loop calls this on
    /// every pass, so it is where bans and overdue measurements end.
    fn review_network(&mut self) {
        self.cx.bans.expire(self.cx.now);
        let was_measuring = self.cx.link_estimator.is_measuring();
        self.cx.end_measurement_if_stuck();
        let cuts_changed = self.review_directory();
        if self.measuring_members > 0 {
            self.measure_link_if_due();
        }
        // The matchmaker learns of both from the group requests.
        if cuts_changed || was_measuring != self.cx.link_estimator.is_measuring() {
            self.resend_group_requests();
        }
    }

    /// Makes every step that is looking for a group send its request to the matchmaker again now.
    fn resend_group_requests(&mut self) {
        for Attached { member, step } in self.members.values_mut() {
            if let Some(step) = step {
                step.request_changed(self.cx.now);
                self.step_scheduler.wake(member.id.serial);
            }
        }
    }

    /// Whether another pass of the main loop would find nothing to do.
    fn is_settled(&self) -> bool {
        self.cx.loopback.is_empty()
            && self.cx.directory.changes.is_empty()
            && !self.cx.registry.is_dirty
            && self.reviewed_health_version == self.cx.health_version()
            && !self.step_scheduler.has_woken()
            && !self.matchmaker_scheduler.has_woken()
    }

    fn advance_matchmaker(&mut self, run: RunName) {
        let Some(matchmaker) = self.matchmakers.get_mut(&run) else {
            return;
        };
        matchmaker.advance(&mut self.cx);
        let mut deadline = matchmaker.next_deadline();
        if matchmaker.is_idle() {
            self.matchmakers.remove(&run);
            deadline = None;
        }
        let deadline = deadline.map(|at| (at, Timer::Matchmaking));
        self.matchmaker_scheduler.schedule(run, deadline);
    }
}
