//! A member: one attached trainer, and what outlasts each of its steps.

use std::sync::Arc;

use super::commit::Verdicts;
use super::{MAX_GATHER, MAX_GROUP, MemberCard, Outcome, StepStatus};
use crate::cluster::{MemberId, MemberName, Moment, RunName, Span, StepId};
use crate::tensor::Layout;

/// The most members of one agent.
pub(super) const MAX_MEMBERS: usize = 256;

/// Why a command was not carried out. Nothing has changed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("min_group_size is {0}, and must be 1 to {MAX_GROUP}")]
    MinSize(usize),
    #[error("target_group_size is {0}, and must be from min_group_size ({1}) to {MAX_GROUP}")]
    TargetSize(usize, usize),
    #[error("this agent already has {MAX_MEMBERS} members, the most it takes")]
    TooManyMembers,
    #[error("the weight is {0}, and must be finite and not negative")]
    Weight(f64),
    #[error("gather holds {0} bytes, and may hold {MAX_GATHER} at most")]
    Gather(usize),
    #[error("member {0} is not attached")]
    NoSuchMember(MemberId),
    #[error("there is no step {0}: it never existed, or ended long ago")]
    NoSuchStep(StepId),
    #[error("step {0} is still under way, and a member takes one step at a time")]
    Busy(StepId),
    #[error("step {0} has begun its exchange, so its weight and scheduled time are fixed")]
    Began(StepId),
    #[error("step {0} has finished")]
    Finished(StepId),
}

#[derive(Clone, Debug)]
pub struct MemberSpec {
    pub run: RunName,
    pub layout: Arc<Layout>,
    pub target: Option<usize>,
    pub min: usize,
}

impl MemberSpec {
    pub(super) fn check(&self) -> Result<(), Rejection> {
        if !(1..=MAX_GROUP).contains(&self.min) {
            return Err(Rejection::MinSize(self.min));
        }
        match self.target {
            Some(target) if !(self.min..=MAX_GROUP).contains(&target) => {
                Err(Rejection::TargetSize(target, self.min))
            }
            _ => Ok(()),
        }
    }
}

pub(super) struct Member {
    pub id: MemberId,
    pub name: MemberName,
    pub spec: MemberSpec,
    pub round: u64,
    /// When it committed that round, and how long the exchange took.
    pub committed: Option<(Moment, Span)>,
    pub turn: u64,
    pub passed: bool,
    pub seasoned: bool,
    pub behind: bool,
    pub requested: bool,
    pub verdicts: Verdicts,
    pub last: Option<(StepStatus, Moment)>,
}

impl Member {
    pub fn new(id: MemberId, name: MemberName, spec: MemberSpec, turn: u64) -> Self {
        Self {
            id,
            name,
            spec,
            round: 0,
            committed: None,
            turn,
            passed: false,
            seasoned: false,
            behind: false,
            requested: false,
            verdicts: Verdicts::default(),
            last: None,
        }
    }

    pub fn card(&self) -> MemberCard {
        MemberCard {
            id: self.id.clone(),
            name: self.name.clone(),
            run: self.spec.run.clone(),
            fingerprint: self.spec.layout.fingerprint(),
            round: self.round,
            turn: self.turn,
            passed: self.passed,
        }
    }

    pub fn end_step(&mut self, now: Moment, status: StepStatus) {
        self.turn = self.turn.saturating_add(1);
        self.passed = true;
        if let Some(Outcome::Done(round)) = &status.outcome {
            (self.passed, self.behind, self.requested) = (false, false, false);
            self.round = round.number;
            self.committed = Some((now, round.seconds));
        }
        self.last = Some((status, now));
    }
}
