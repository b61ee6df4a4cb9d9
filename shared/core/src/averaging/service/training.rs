//! What training members declare and ask: their lineage, and who holds the leading state.

use crate::averaging::{Gathered, Lineage, MemberCard, Output, Rejection};
use crate::averaging::leader::Lead;
use crate::averaging::lineage::{Claim, Footing};
use crate::cluster::{Duration, MemberId, Moment, NodeName, Position, RunName, StepId};
use super::Averaging;
use super::members::Attached;

/// A training member's place in its run, as far as its agent knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outlook {
    pub footing: Footing,
    pub leading: Position,
    /// Unless it is level, those that hold the leading state, the senior first.
    pub donors: Vec<MemberCard>,
    /// If none does, the nodes that keep it as a checkpoint.
    pub keepers: Vec<NodeName>,
    /// The members that hold a state, are not frozen, and whose scripts have not finished.
    pub working: usize,
    /// All members have closed, with the state that this one has.
    pub has_ended: bool,
    /// The last round that any agent knows the run to have had, and whether it ended there.
    pub reached: (u64, bool),
    /// It is the senior one of those that hold a state, and so gives the checkpoints.
    pub is_senior: bool,
    /// The run's live members, this one included, and how many of them are catching up.
    pub members: usize,
    pub followers: usize,
}

impl Averaging {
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
        let before = member.card();
        member.declare(lineage)?;
        let card = member.card();
        // The others learn of an ordinary round by having been in it.
        let ordinary = before.round == card.round
            && before.follows() == card.follows()
            && before.lineage.map(|lineage| lineage.position.round) < Some(card.round);
        let run = card.run.clone();
        self.cx.directory.set_card(card);
        self.learn_of(&run);
        self.cx
            .outputs
            .extend((!ordinary).then_some(Output::CardsChanged));
        self.settle();
        Ok(())
    }

    /// Replaces what a step gathers, unless it has its tensors already.
    pub fn set_gather(&mut self, id: &StepId, gather: Gathered) -> Result<(), Rejection> {
        self.running(id)?.1.set_gather(gather)
    }

    /// See [`crate::averaging::StepOptions::trainer_timeout`].
    pub fn set_trainer_timeout(&mut self, now: Moment, id: &StepId, timeout: Duration) {
        if let Ok((_, step)) = self.running(id) {
            step.trainer_gives_up = Some(now + timeout);
        }
    }

    pub fn outlook(&self, id: &MemberId) -> Result<Outlook, Rejection> {
        self.outlook_at(id, None)
    }

    /// With a position, as if the member had loaded a checkpoint of it.
    pub fn outlook_at(&self, id: &MemberId, at: Option<Position>) -> Result<Outlook, Rejection> {
        let attached = self.members.get(id);
        let card = attached.ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        let card = card.member.card();
        let mut lineage = card.lineage.clone().ok_or(Rejection::NotTraining)?;
        let is_supposed = at.is_some();
        if let Some(position) = at {
            (lineage.position, lineage.digest) = (position, None);
        }
        let others = self.cx.claims(&card.run, card.fingerprint);
        let mut claims: Vec<_> = others.filter(|claim| claim.id != id).collect();
        claims.push(Claim {
            id,
            name: &card.name,
            role: card.role,
            lineage: &lineage,
        });
        // A state that it has from this run is not given up for one of another.
        let is_of_run =
            |own: &Claim| is_supposed && own.lineage.position.run.as_ref() == Some(&card.run);
        claims.extend(card.claim().filter(is_of_run));
        let working = claims.iter().filter(|own| !own.lineage.closing).count();
        let lead = Lead::among(&self.cx, &card.run, &claims).ok_or(Rejection::NotTraining)?;
        let footing = lead.footing(&lineage);
        // A card may be some rounds old, so a member's round says nothing of its rank.
        let senior = claims.iter().min_by_key(|own| own.precedence());
        let is_senior = senior.is_some_and(|own| own.id == id);
        claims
            .retain(|own| footing != Footing::Level && lead.footing(own.lineage) == Footing::Level);
        claims.sort_by_key(|claim| (claim.lineage.digest.is_none(), claim.precedence()));
        let live = self.cx.directory.live(&card.run);
        let card_of = |claim: &Claim| live.clone().find(|card| card.id == *claim.id).cloned();
        let ended_at = |position: &Position| {
            (self.cx.records(&card.run)).any(|own| own.ended && own.tip.is_same(position))
        };
        Ok(Outlook {
            reached: (self.tip(&card.run)).map_or((0, false), |tip| (tip.round, ended_at(tip))),
            footing,
            leading: lead.position.without_voters(),
            keepers: lead.keepers.into_iter().cloned().collect(),
            working,
            has_ended: ended_at(&lineage.position),
            is_senior,
            donors: claims.iter().filter_map(card_of).collect(),
            members: live.clone().filter(|card| card.lineage.is_some()).count(),
            followers: live.clone().filter(|card| card.follows()).count(),
        })
    }

    /// Whether that member, on any node, is alive and catching up.
    pub fn is_following(&self, run: &RunName, id: &MemberId) -> bool {
        (self.cx.directory.live(run)).any(|card| card.id == *id && card.follows())
    }

    /// Whether a state that `donor` gave now would be of use to `asker`, who can replay only the
    /// rounds that it takes part in. `None` if `donor` has no state to give.
    pub fn can_donate(&self, donor: &MemberId, asker: &MemberId) -> Option<bool> {
        let Attached { member, step } = self.members.get(donor)?;
        let lineage = member.spec.lineage.as_ref();
        let lineage = lineage.filter(|lineage| !lineage.follows && !member.frozen)?;
        let excludes = step
            .as_ref()
            .is_some_and(|step| step.is_grouped_without(asker));
        Some(lineage.position.round == member.round && !excludes)
    }
}
