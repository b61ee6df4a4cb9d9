//! What training members declare and ask: their lineage, and who holds the leading state.

use super::{Attached, Averaging};
use crate::averaging::lineage::{Claim, Footing, leader};
use crate::averaging::{Gathered, Lineage, MemberCard, Output, Rejection};
use crate::cluster::{MemberId, Moment, RunName, Span, StepId};

/// A training member's place in its run, as far as its agent knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outlook {
    pub footing: Footing,
    /// Unless it is level, those that hold the leading state, the senior first.
    pub donors: Vec<MemberCard>,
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
            && before.lineage.map(|lineage| lineage.round) < Some(card.round);
        self.cx.directory.set_card(card);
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
    pub fn set_trainer_timeout(&mut self, now: Moment, id: &StepId, timeout: Span) {
        if let Ok((_, step)) = self.running(id) {
            step.trainer_gives_up = Some(now + timeout);
        }
    }

    pub fn outlook(&self, id: &MemberId) -> Result<Outlook, Rejection> {
        let attached = self.members.get(id);
        let card = attached.ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        let card = card.member.card();
        let own = card.lineage.as_ref().ok_or(Rejection::NotTraining)?;
        let own = Claim {
            id,
            name: &card.name,
            role: card.role,
            lineage: own,
        };
        let others = self.cx.claims(&card.run, card.fingerprint);
        let mut claims: Vec<_> = others.filter(|claim| claim.id != id).collect();
        claims.push(own);
        let leader = leader(&claims).unwrap_or(own);
        let footing = own.footing(&leader);
        claims.retain(|claim| footing != Footing::Level && claim.lineage.is_like(leader.lineage));
        claims.sort_by_key(|claim| (claim.lineage.digest.is_none(), claim.precedence()));
        let live = self.cx.directory.live(&card.run);
        let card_of = |claim: &Claim| live.clone().find(|card| card.id == *claim.id).cloned();
        Ok(Outlook {
            footing,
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
        Some(lineage.round == member.round && !excludes)
    }
}
