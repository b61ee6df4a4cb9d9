//! Commands and queries of training members: declaring a lineage, and finding the leading state.
//!
//! Start at [`Averaging::run_view_at`], which tells a trainer whether it must catch up, and from
//! whom.

use super::Averaging;
use super::members::Attached;
use crate::averaging::leader::LeadingState;
use crate::averaging::lineage::{Relation, StateClaim};
use crate::averaging::{Gathered, Lineage, MemberInfo, Output, Rejection};
use crate::cluster::{Duration, MemberId, Moment, NodeName, Position, RunName, StepId};

/// A training member's place in its run, as far as its agent knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunView {
    /// How the member's state compares with the leading state.
    pub relation: Relation,
    /// The position of the state that the run continues from.
    pub leading: Position,
    /// The members that hold the leading state, the senior first. This is empty if the member is up
    /// to date.
    pub donors: Vec<MemberInfo>,
    /// The nodes that keep the leading state as a checkpoint, if no member holds it.
    pub replicas: Vec<NodeName>,
    /// How many members hold a state, are not frozen, and have not finished their scripts.
    pub working: usize,
    /// All members have closed, with the state that this member has.
    pub has_ended: bool,
    /// The last round that any agent knows of, and whether the run ended there.
    pub reached: (u64, bool),
    /// This member is the most senior of the members that hold a state, and so writes the
    /// checkpoints.
    pub is_senior: bool,
    /// The number of live members, including this member. `followers` of them are catching up.
    pub members: usize,
    pub followers: usize,
}

impl Averaging {
    /// Sets a training member's lineage, between steps.
    pub fn declare(
        &mut self,
        now: Moment,
        id: &MemberId,
        lineage: Lineage,
    ) -> Result<(), Rejection> {
        self.set_time(now);
        let attached = self.members.get_mut(id);
        let Attached { member, step } =
            attached.ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        if let Some(step) = step {
            return Err(Rejection::Busy(step.id.clone()));
        }
        let before = member.info();
        member.declare(lineage)?;
        let info = member.info();
        // The others learn of an ordinary round by having been in it.
        let is_ordinary_round = before.round == info.round
            && before.follows() == info.follows()
            && before.lineage.map(|lineage| lineage.position.round) < Some(info.round);
        let run = info.run.clone();
        self.cx.directory.set_info(info);
        self.update_record(&run);
        if !is_ordinary_round {
            self.cx.outputs.push_back(Output::AnnouncementChanged);
        }
        self.settle();
        Ok(())
    }

    /// Replaces the metadata that a step sends to its group, unless it has its tensors already.
    pub fn set_gather(&mut self, id: &StepId, gather: Gathered) -> Result<(), Rejection> {
        self.running(id)?.1.set_gather(gather)
    }

    /// See [`crate::averaging::StepOptions::trainer_timeout`].
    pub fn set_trainer_timeout(&mut self, now: Moment, id: &StepId, timeout: Duration) {
        if let Ok((_, step)) = self.running(id) {
            step.trainer_deadline = Some(now + timeout);
        }
    }

    /// Compares a training member's state with its run's.
    pub fn run_view(&self, id: &MemberId) -> Result<RunView, Rejection> {
        self.run_view_at(id, None)
    }

    /// As `run_view`. If `at` is given, it answers as if the member had loaded a checkpoint of that
    /// position.
    pub fn run_view_at(&self, id: &MemberId, at: Option<Position>) -> Result<RunView, Rejection> {
        let attached = self.members.get(id);
        let info = attached.ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        let info = info.member.info();
        let mut lineage = info.lineage.clone().ok_or(Rejection::NotTraining)?;
        let is_hypothetical = at.is_some();
        if let Some(position) = at {
            lineage.position = position;
            lineage.digest = None;
        }
        let others = self.cx.claims(&info.run, info.fingerprint);
        let mut claims: Vec<_> = others.filter(|claim| claim.id != id).collect();
        claims.push(StateClaim {
            id,
            name: &info.name,
            role: info.role,
            lineage: &lineage,
        });
        // A state that the member has from this run is not given up for a checkpoint of another
        // run.
        let is_of_this_run = |own: &StateClaim| {
            is_hypothetical && own.lineage.position.run.as_ref() == Some(&info.run)
        };
        claims.extend(info.claim().filter(is_of_this_run));
        let working = claims.iter().filter(|own| !own.lineage.closing).count();
        let leading_state =
            LeadingState::among(&self.cx, &info.run, &claims).ok_or(Rejection::NotTraining)?;
        let relation = leading_state.relation(&lineage);
        // An announcement may be some rounds old, so the senior member is chosen without regard to
        // rounds.
        let senior = claims.iter().min_by_key(|own| own.precedence());
        let is_senior = senior.is_some_and(|own| own.id == id);
        // From here on, `claims` holds only the possible donors.
        claims.retain(|own| {
            relation != Relation::UpToDate
                && leading_state.relation(own.lineage) == Relation::UpToDate
        });
        claims.sort_by_key(|claim| (claim.lineage.digest.is_none(), claim.precedence()));
        let live = self.cx.directory.live(&info.run);
        let info_of = |claim: &StateClaim| live.clone().find(|info| info.id == *claim.id).cloned();
        let ended_at = |position: &Position| {
            (self.cx.records(&info.run)).any(|own| own.ended && own.tip.is_same(position))
        };
        Ok(RunView {
            reached: (self.tip(&info.run)).map_or((0, false), |tip| (tip.round, ended_at(tip))),
            relation,
            leading: leading_state.position.without_voters(),
            replicas: leading_state.replicas.into_iter().cloned().collect(),
            working,
            has_ended: ended_at(&lineage.position),
            is_senior,
            donors: claims.iter().filter_map(info_of).collect(),
            members: live.clone().filter(|info| info.lineage.is_some()).count(),
            followers: live.clone().filter(|info| info.follows()).count(),
        })
    }

    /// Whether that member, on any node, is alive and catching up.
    pub fn is_following(&self, run: &RunName, id: &MemberId) -> bool {
        (self.cx.directory.live(run)).any(|info| info.id == *id && info.follows())
    }

    /// Whether a state that `donor` gave now would be of use to `asker`, who can replay only the
    /// rounds that it takes part in. `None` if `donor` has no state to give.
    pub fn can_donate(&self, donor: &MemberId, asker: &MemberId) -> Option<bool> {
        let Attached { member, step } = self.members.get(donor)?;
        let lineage = member.spec.lineage.as_ref();
        let lineage = lineage.filter(|lineage| !lineage.follows && !member.frozen)?;
        let is_grouped_without_asker = step
            .as_ref()
            .is_some_and(|step| step.is_grouped_without(asker));
        Some(lineage.position.round == member.round && !is_grouped_without_asker)
    }
}
