//! A member: one attached trainer, and the state that outlasts each of its steps.
//!
//! [`MemberSpec`] is what the trainer asks for, and [`Member`] is what the agent keeps.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::commit::AttemptLog;
use super::context::Context;
use super::grid::GridLine;
use super::link_estimator::MIN_MEASURED_BYTES;
use super::rejection::Rejection;
use super::role::MemberRole;
use super::{Cuts, Lineage, MAX_GROUP, MemberInfo, Outcome, Quorum, Schema, StepStatus};
use crate::cluster::{AttemptId, Duration, MAX_BRANCHES, MemberId, MemberName, Moment, RunName};
use crate::codec::DenseCodec;
use crate::tensor::{Dtype, Layout};

/// What a trainer remembers of its member, for an agent that has restarted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resume {
    /// The member's former name, which it keeps if that is free.
    pub name: Option<MemberName>,
    /// The last round that the member committed, or 0.
    pub round: u64,
    /// The attempt that committed `round`.
    pub parent: Option<AttemptId>,
    /// The member could not learn how an attempt ended, and has committed none since.
    #[serde(rename = "behind")]
    pub is_outcome_unknown: bool,
}

/// What a trainer asks for when it attaches.
#[derive(Clone, Debug)]
pub struct MemberSpec {
    pub run: RunName,
    /// The tensors and the codec. An auxiliary member ignores this, and adopts each group's.
    pub schema: Schema,
    pub role: MemberRole,
    /// The size at which a group starts at once. Without one, a group takes all members.
    pub target: Option<usize>,
    /// The size below which no group starts.
    pub min: usize,
    /// A declared bandwidth in bytes a second, used in place of a measurement.
    pub bandwidth: Option<u64>,
    pub resume: Resume,
    /// The state that the member holds, if it is a training member.
    pub lineage: Option<Lineage>,
    /// The member may stay in the run when fewer than `min` members are left. It then continues if
    /// it has a quorum or, where none is needed, once all others have left or are frozen. A lost
    /// member does not count as having left, since it may be on the other side of a partition.
    pub may_go_below_min: bool,
}

impl MemberSpec {
    pub fn new(run: RunName, layout: Arc<Layout>) -> Self {
        Self {
            run,
            schema: Schema {
                layout,
                codec: DenseCodec::None,
            },
            role: MemberRole::Full,
            target: None,
            min: 2,
            bandwidth: None,
            resume: Resume::default(),
            lineage: None,
            may_go_below_min: false,
        }
    }

    pub fn auxiliary(run: RunName) -> Self {
        let layout = Layout::vector(Dtype::F32, 1).expect("one value is a layout");
        Self {
            role: MemberRole::Auxiliary,
            ..Self::new(run, Arc::new(layout))
        }
    }

    /// The size of the member's tensors, in bytes.
    pub fn bytes(&self) -> u64 {
        match self.role {
            MemberRole::Auxiliary => 0,
            _ => self.schema.layout.bytes() as u64,
        }
    }

    /// Whether the member's slices depend on a measurement of its node's link.
    pub(super) fn needs_measurement(&self) -> bool {
        self.bandwidth.is_none()
            && match self.role {
                MemberRole::Full => self.bytes() >= MIN_MEASURED_BYTES,
                MemberRole::Auxiliary => true,
                MemberRole::Client => false,
            }
    }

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

/// One attached trainer.
pub(super) struct Member {
    pub id: MemberId,
    pub name: MemberName,
    pub spec: MemberSpec,
    /// The last round that the member committed, or 0.
    pub round: u64,
    /// The attempt that committed `round`.
    pub parent: Option<AttemptId>,
    /// The line of the Moshpit grid that the member joins in its next round.
    pub grid_line: Option<GridLine>,
    /// When the member last had a group.
    pub grouped: Option<Moment>,
    /// The fraction of the tensors that the member reduced in that group.
    pub share: Option<f64>,
    /// The longest pause in the member's recent exchanges.
    pub pause: Duration,
    /// The members of a group whose exchange failed since the last round, and whether each reduced.
    pub failed_with: Vec<(MemberName, bool)>,
    /// The run's nodes that this member's node does not exchange with.
    pub cuts: Cuts,
    /// The member's trainer is stopped or evicted, and nobody waits for it.
    pub frozen: bool,
    /// When the member committed `round`, and how long the exchange took.
    pub committed: Option<(Moment, Duration)>,
    /// See [`MemberInfo::sequence`].
    pub sequence: u64,
    /// See [`MemberInfo::skipped`].
    pub skipped: bool,
    /// See [`super::messages::GroupRequest::has_had_group`].
    pub has_had_group: bool,
    /// See [`super::messages::GroupRequest::saw_all`].
    pub saw_all_attach: bool,
    /// The member could not learn how an attempt ended, and has committed none since.
    pub is_outcome_unknown: bool,
    /// An operator has asked for a round, and the member has not stepped since.
    pub requested: bool,
    /// How the member's latest attempts ended, for peers that ask late.
    pub attempt_log: AttemptLog,
    /// The last finished step, and when it ended.
    pub last: Option<(StepStatus, Moment)>,
}

impl Member {
    pub fn new(id: MemberId, name: MemberName, spec: MemberSpec, sequence: u64) -> Self {
        Self {
            id,
            name,
            round: spec.resume.round,
            parent: spec.resume.parent.clone(),
            grid_line: None,
            grouped: None,
            share: None,
            pause: Duration::ZERO,
            failed_with: Vec::new(),
            cuts: Cuts::new(),
            frozen: false,
            committed: None,
            sequence,
            skipped: false,
            has_had_group: spec.resume.round > 0,
            saw_all_attach: false,
            is_outcome_unknown: spec.resume.is_outcome_unknown,
            requested: false,
            attempt_log: AttemptLog::default(),
            last: None,
            spec,
        }
    }

    /// What the agent announces about this member.
    pub fn info(&self) -> MemberInfo {
        MemberInfo {
            id: self.id.clone(),
            name: self.name.clone(),
            run: self.spec.run.clone(),
            fingerprint: self.spec.schema.fingerprint(),
            round: self.round,
            sequence: self.sequence,
            skipped: self.skipped,
            role: self.spec.role,
            bytes: self.spec.bytes(),
            frozen: self.frozen,
            cuts: self.cuts.clone(),
            lineage: self.spec.lineage.clone(),
        }
    }

    pub fn trains(&self) -> bool {
        self.spec.lineage.is_some()
    }

    /// Whether this is a training member that is catching up.
    pub fn follows(&self) -> bool {
        (self.spec.lineage.as_ref()).is_some_and(|lineage| lineage.follows)
    }

    /// The id that the member votes under, if its run keeps a history.
    pub fn voter(&self) -> Option<&MemberId> {
        self.spec.lineage.as_ref()?.voter.as_ref()
    }

    /// Whether a quorum, rather than a minimum group size, decides if the member may continue.
    fn goes_by_quorum(&self) -> bool {
        (self.spec.lineage.as_ref()).is_some_and(|own| {
            let was_alone = own.position.voters.len() == 1;
            own.quorum == Some(Quorum::Majority) && (own.is_voter() || was_alone)
        })
    }

    /// The smallest group that the member accepts now.
    pub fn min(&self, cx: &Context) -> usize {
        let is_last = || {
            let mut members = cx.directory.live(&self.spec.run);
            let others_left =
                members.all(|info| info.id == self.id || info.frozen || info.claim().is_none());
            self.grouped.is_some() && self.cuts.is_empty() && others_left
        };
        let is_closing = self.spec.lineage.as_ref().is_some_and(|own| own.closing);
        let can_go_on_alone = || self.follows() || self.goes_by_quorum() || is_last();
        let waives_min = self.spec.may_go_below_min && can_go_on_alone();
        match is_closing || waives_min {
            true => 1,
            false => self.spec.min,
        }
    }

    /// Replaces the member's lineage with the lineage that its trainer has declared.
    pub fn declare(&mut self, lineage: Lineage) -> Result<(), Rejection> {
        let own = self.spec.lineage.as_mut().ok_or(Rejection::NotTraining)?;
        let position = &lineage.position;
        if position.voters.len() > MAX_GROUP || position.branches.len() > MAX_BRANCHES {
            return Err(Rejection::Voters);
        }
        self.round = position.round;
        self.parent = position.attempt.clone();
        self.is_outcome_unknown = lineage.unsure;
        self.skipped &= !lineage.follows;
        *own = Lineage {
            seniority: own.seniority,
            voter: own.voter.take(),
            ..lineage
        };
        Ok(())
    }

    /// Records a finished step: uses up its sequence number, and adopts its round if it committed
    /// one.
    pub fn end_step(&mut self, now: Moment, status: StepStatus) {
        self.sequence = self.sequence.saturating_add(1);
        // Others must keep waiting for a follower: a round that it missed would undo its catching
        // up.
        self.skipped = !self.follows();
        if let Some(Outcome::Done(round)) = &status.outcome {
            self.skipped = false;
            self.is_outcome_unknown = false;
            self.requested = false;
            self.round = round.number;
            self.parent = Some(round.attempt.clone());
            self.committed = Some((now, round.seconds));
        }
        self.last = Some((status, now));
    }
}
