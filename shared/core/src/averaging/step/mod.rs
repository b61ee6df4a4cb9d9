//! The step: one member's try at one round, through as many attempts as it takes.
//!
//! It is `looking_for_group` while it has a [`Search`], and `awaiting_trigger` and then
//! `running_allreduce` while it has an [`Attempt`]. A failed attempt leads to a new search.
//!
//! Start at [`Step::advance`].

mod attempts;
mod report;

use std::sync::Arc;

use super::attempt::{Attempt, Ending};
use super::context::Context;
use super::link_estimator::MIN_MEASURED_BYTES;
use super::member::Member;
use super::messages::{Answer, GroupRequest, Report, Ticket};
use super::options::{StepChange, StepOptions};
use super::search::Search;
use super::{
    Fault, FaultKind, Gathered, MAX_GATHER, MemberRole, Outcome, Participant, Rejection, Stage,
    Steering, StepStatus, Timer,
};
use crate::cluster::{AttemptId, Duration, MemberId, Moment, StepId};

/// The most warnings that a step keeps. Later ones are dropped.
const MAX_WARNINGS: usize = 8;

/// Whether a step is searching for a group, or has one.
#[expect(clippy::large_enum_variant, reason = "a member has one")]
enum Phase {
    Looking(Search),
    Grouped(Box<Attempt>),
}

/// The effect that a report had on a step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReportEffect {
    /// The step may now have something to do.
    Changed,
    /// The report was kept, and changes nothing yet.
    Noted,
    /// The report is about no ticket or attempt of this step.
    Stale,
}

/// One member's try at one round.
pub(super) struct Step {
    pub id: StepId,
    options: StepOptions,
    phase: Phase,
    triggered: bool,
    /// The trainer has handed over the tensors.
    has_tensors: bool,
    /// The member is a training member, which waits for nobody before it has its tensors.
    trains: bool,
    began_allreduce: bool,
    retries: u32,
    last_fault: Option<Fault>,
    warnings: Vec<String>,
    started: Moment,
    /// The time from the member's last group to `started`.
    pace: Duration,
    /// When a group should start, even if it is not full.
    scheduled: Option<Moment>,
    /// When the trainer itself will end the step.
    pub trainer_deadline: Option<Moment>,
    stage: Stage,
    stage_began: Moment,
    /// The furthest stage that the step has reached, with a count of its progress there. Only
    /// getting further extends its patience, so endless retries do not keep a step alive.
    furthest: (Stage, u64),
    /// When `furthest` last grew.
    progressed_at: Moment,
}

impl Step {
    /// Creates a step that is looking for a group. It sends nothing before the first `advance`.
    pub fn start(
        cx: &mut Context,
        member: &Member,
        options: StepOptions,
    ) -> Result<Self, Rejection> {
        if options.gather.len() > MAX_GATHER {
            return Err(Rejection::Gather(options.gather.len()));
        }
        let initial = StepChange {
            weight: Some(options.weight),
            scheduled_in: options.scheduled_in,
        };
        let mut step = Self {
            id: StepId {
                node: cx.node.clone(),
                serial: cx.serial(),
            },
            phase: Phase::Looking(Search::new(
                cx,
                &member.spec.run,
                &member.id,
                Duration::ZERO,
            )),
            triggered: !options.require_trigger,
            has_tensors: !options.require_trigger,
            trains: member.trains(),
            trainer_deadline: options.trainer_timeout.map(|timeout| cx.now + timeout),
            options,
            began_allreduce: false,
            retries: 0,
            last_fault: None,
            warnings: Vec::new(),
            started: cx.now,
            pace: member.grouped.map_or(Duration::ZERO, |at| cx.now - at),
            scheduled: None,
            stage: Stage::Idle,
            stage_began: cx.now,
            furthest: (Stage::Idle, 0),
            progressed_at: cx.now,
        };
        step.change(cx.now, initial)?;
        Ok(step)
    }

    /// Sets the weight or the scheduled time, unless an exchange has begun.
    pub fn change(&mut self, now: Moment, change: StepChange) -> Result<(), Rejection> {
        if let Some(weight) = change
            .weight
            .filter(|weight| !weight.is_finite() || *weight < 0.0)
        {
            return Err(Rejection::Weight(weight));
        }
        if self.began_allreduce {
            return Err(Rejection::Began(self.id.clone()));
        }
        self.options.weight = change.weight.unwrap_or(self.options.weight);
        if let Some(span) = change.scheduled_in {
            self.scheduled = Some(now + span);
            if let Some(deadline) = self.deadline().filter(|&deadline| now + span > deadline) {
                let late = now + span - deadline;
                self.warn([format!(
                    "the scheduled time is {late} past the step's deadline"
                )]);
            }
            self.request_changed(now);
        }
        Ok(())
    }

    /// Gives permission to exchange. `has_tensors` says that the tensors are in place as well.
    pub fn trigger(&mut self, now: Moment, has_tensors: bool) {
        self.triggered = true;
        if has_tensors && !self.has_tensors {
            self.has_tensors = true;
            self.request_changed(now);
            if self.trains {
                self.stage_began = now;
                self.progressed_at = now;
            }
        }
    }

    pub fn set_gather(&mut self, gather: Gathered) -> Result<(), Rejection> {
        if gather.len() > MAX_GATHER {
            return Err(Rejection::Gather(gather.len()));
        }
        if !self.has_tensors {
            self.options.gather = gather;
        }
        Ok(())
    }

    /// Whether the step has a group, and `member` is not in it.
    pub fn is_grouped_without(&self, member: &MemberId) -> bool {
        let is_other = |participant: &Participant| participant.ticket.member != *member;
        matches!(&self.phase, Phase::Grouped(attempt) if attempt.group.participants.iter().all(is_other))
    }

    pub fn steering(&self) -> Steering {
        Steering::Running {
            weight: self.options.weight,
            triggered: self.triggered,
        }
    }

    /// Whether the tensors are in place, so that the step continues even if its trainer is frozen.
    pub fn has_tensors(&self) -> bool {
        self.has_tensors
    }

    /// Whether the step has a group or is retrying, when a link measurement would delay it.
    pub fn is_urgent(&self) -> bool {
        self.retries > 0 || matches!(self.phase, Phase::Grouped(_))
    }

    /// Whether the member has told its peers that it holds the result. It is then too late to
    /// cancel.
    pub fn has_reported(&self) -> bool {
        matches!(&self.phase, Phase::Grouped(attempt) if attempt.has_reported())
    }

    /// Ends the step without a result. `fault` is what its peers hear.
    pub fn abandon(
        &mut self,
        cx: &mut Context,
        member: &mut Member,
        fault: Fault,
        outcome: Outcome,
    ) -> StepStatus {
        match &mut self.phase {
            Phase::Looking(search) => search.withdraw(cx),
            Phase::Grouped(attempt) => {
                member.is_outcome_unknown |= attempt.has_reported();
                let ending = match attempt.has_reported() {
                    true => Ending::Unknown(fault),
                    false => Ending::Aborted(fault),
                };
                attempt.conclude(cx, member, &ending);
            }
        }
        self.finished(cx, member, outcome)
    }

    /// Takes the matchmaker's answer. Returns the final status if that ends the step.
    pub fn answer(
        &mut self,
        cx: &mut Context,
        member: &mut Member,
        ticket: &Ticket,
        answer: Answer,
    ) -> Option<StepStatus> {
        let search = match &mut self.phase {
            Phase::Looking(search) if search.ticket == *ticket => search,
            _ => return None,
        };
        match answer {
            Answer::Pending(mut pending) => {
                member.sequence = member.sequence.max(pending.sequence);
                let warnings = std::mem::take(&mut pending.warnings);
                search.set_pending(cx.now, pending);
                self.warn(warnings);
            }
            Answer::Group { group, warnings } => {
                let mut attempt = Attempt::join(cx.now, group, ticket, member)?;
                for report in search.early.drain(..) {
                    if report.attempt == attempt.group.attempt {
                        attempt.receive(cx.now, &report);
                    }
                }
                member.sequence = member.sequence.max(attempt.group.sequence);
                member.has_had_group = true;
                member.grouped = Some(cx.now);
                member.share = Some(attempt.share());
                self.phase = Phase::Grouped(Box::new(attempt));
                self.warn(warnings);
            }
            Answer::Refused { fault } => {
                return Some(self.finished(cx, member, Outcome::failed(fault)));
            }
        }
        None
    }

    /// Takes a peer's report, which is addressed to this member's ticket of that number.
    pub fn receive(&mut self, now: Moment, ticket: u64, report: &Arc<Report>) -> ReportEffect {
        match &mut self.phase {
            Phase::Looking(search) if search.ticket.number == ticket => {
                search.keep_early(report.clone());
                ReportEffect::Noted
            }
            Phase::Grouped(attempt) if attempt.group.attempt == report.attempt => {
                match attempt.receive(now, report) {
                    true => ReportEffect::Changed,
                    false => ReportEffect::Noted,
                }
            }
            _ => ReportEffect::Stale,
        }
    }

    /// The attempt under way. If `id` is given, it must be that attempt.
    pub fn attempt(&mut self, id: Option<&AttemptId>) -> Option<&mut Attempt> {
        match &mut self.phase {
            Phase::Grouped(attempt) if id.is_none_or(|id| attempt.group.attempt == *id) => {
                Some(attempt)
            }
            _ => None,
        }
    }

    /// Does whatever is due: advances the attempt if there is a group, times the step out, or else
    /// keeps asking the matchmaker for a group. Returns the final status if the step ends.
    pub fn advance(&mut self, cx: &mut Context, member: &mut Member) -> Option<StepStatus> {
        // Past its deadline a step may still learn that it was committed, and starts nothing new.
        let overdue = self.deadline().is_some_and(|deadline| cx.now >= deadline);
        let may_advance = !overdue || self.has_reported();
        if may_advance && let Some(outcome) = self.advance_attempt(cx, member) {
            return Some(self.finished(cx, member, outcome));
        }
        self.note_progress(cx.now);
        let timeout_at = self.timeout_at(cx);
        if cx.now >= timeout_at {
            let outcome = Outcome::TimedOut {
                text: self.timeout_text(cx, member),
            };
            let fault = Fault::of(
                FaultKind::Left,
                &member.name,
                format!("{} timed out", member.name),
            );
            return Some(self.abandon(cx, member, fault, outcome));
        }
        let Phase::Looking(search) = &mut self.phase else {
            return None;
        };
        if member.frozen && !self.has_tensors {
            search.suspend(cx);
            return None;
        }
        let spec = &member.spec;
        search.advance(cx, |cx, ticket| GroupRequest {
            run: spec.run.clone(),
            ticket,
            name: member.name.clone(),
            fingerprint: spec.schema.fingerprint(),
            bytes: spec.bytes() as usize,
            target: spec.target,
            min: member.min(cx),
            round: if member.follows() { 0 } else { member.round },
            sequence: member.sequence,
            has_had_group: member.has_had_group,
            saw_all: member.saw_all_attach,
            ready: self.has_tensors,
            scheduled_in: self.scheduled.map(|time| time - cx.now),
            time_left: self
                .trainer_deadline
                .map_or(timeout_at, |at| at.min(timeout_at))
                - cx.now,
            gather: self.options.gather.clone(),
            role: spec.role,
            outline: cx
                .directory
                .live(&spec.run)
                .any(|info| info.role == MemberRole::Auxiliary)
                .then(|| spec.schema.outline()),
            bandwidth: spec.bandwidth.or(cx.link_estimator.rate()),
            measuring: cx.link_estimator.is_measuring()
                && !(1..MIN_MEASURED_BYTES).contains(&spec.bytes()),
            cuts: cx.cuts(&spec.run),
            parent: member.parent.clone(),
            grid_line: member.grid_line,
            pace: self.pace,
            lineage: spec.lineage.clone(),
            record: (member.voter().and(cx.registry.get(&spec.run)).cloned()).map(Box::new),
        });
        None
    }

    pub fn next_deadline(&self, cx: &Context) -> (Moment, Timer) {
        let of_phase = match &self.phase {
            Phase::Looking(search) => (search.ask_at, Timer::Resend),
            Phase::Grouped(attempt) => attempt.next_deadline(),
        };
        of_phase.min((self.timeout_at(cx), Timer::StepDeadline))
    }

    fn note_progress(&mut self, now: Moment) {
        let reached = match &self.phase {
            Phase::Looking(search) => (Stage::LookingForGroup, search.pool_size() as u64),
            Phase::Grouped(attempt) => match attempt.moved() {
                None => (Stage::AwaitingTrigger, attempt.ready() as u64),
                Some((bytes, _)) => (Stage::RunningAllreduce, bytes),
            },
        };
        let (stage, _) = reached;
        if stage != self.stage {
            self.stage = stage;
            self.stage_began = now;
        }
        if reached > self.furthest {
            self.furthest = reached;
            self.progressed_at = now;
        }
    }

    /// The hard deadline, if the step has a timeout.
    fn deadline(&self) -> Option<Moment> {
        self.options.timeout.map(|timeout| self.started + timeout)
    }

    /// When the step times out: at its deadline or, without one, when its patience runs out.
    fn timeout_at(&self, cx: &Context) -> Moment {
        let progress = self.progressed_at.max(self.scheduled.unwrap_or_default());
        self.deadline().unwrap_or(progress + cx.config.patience)
    }

    /// Makes the step send its group request again at once, because the contents have changed.
    pub fn request_changed(&mut self, now: Moment) {
        if let Phase::Looking(search) = &mut self.phase {
            search.ask_again(now);
        }
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}
