//! Handles members of one run whose tensors differ. The matchmaker decides whose schema is the
//! run's, and refuses the others with a description of the first difference.
//!
//! Start at [`Matchmaker::refuse_mismatched`]. A *fingerprint* here is the hash of a schema, and
//! the *leader* is the schema that counts as the run's.

use std::collections::BTreeMap;

use super::Matchmaker;
use super::assessment::{Assessment, Candidate};
use crate::averaging::config::RESEND_INTERVAL;
use crate::averaging::context::Context;
use crate::averaging::messages::Answer;
use crate::averaging::{Fault, FaultKind, MemberRole, Message, Schema};
use crate::cluster::{MemberId, MemberName, Moment, RunName, list};
use crate::tensor::Fingerprint;

/// The most refusals of others that a member is told about.
const MAX_NOTICES: usize = 4;

/// A run's live members, grouped by schema.
#[derive(Default)]
pub(super) struct Cohorts {
    cohorts: BTreeMap<Fingerprint, Cohort>,
}

/// The members that have one schema.
#[derive(Default)]
struct Cohort {
    members: BTreeMap<MemberId, MemberName>,
    /// One of these members has committed a round.
    has_rounds: bool,
}

impl Cohorts {
    pub fn add(&mut self, of: Fingerprint, member: &MemberId, name: &MemberName, round: u64) {
        let cohort = self.cohorts.entry(of).or_default();
        cohort.members.insert(member.clone(), name.clone());
        cohort.has_rounds |= round > 0;
    }

    /// The schema with the most members. A tie goes to the only tied schema that has had a round,
    /// and otherwise there is no leader.
    pub fn leader(&self) -> Option<Fingerprint> {
        let strength = |cohort: &Cohort| (cohort.members.len(), cohort.has_rounds);
        let most = self.cohorts.values().map(strength).max()?;
        let mut strongest = self
            .cohorts
            .iter()
            .filter(|(_, cohort)| strength(cohort) == most);
        strongest
            .next()
            .filter(|_| strongest.next().is_none())
            .map(|(&leader, _)| leader)
    }

    pub fn members(&self, of: Fingerprint) -> impl Iterator<Item = (&MemberId, &MemberName)> {
        self.cohorts
            .get(&of)
            .into_iter()
            .flat_map(|cohort| &cohort.members)
    }

    /// The schema with the most members, other than `of`.
    pub fn rival(&self, of: Fingerprint) -> Option<Fingerprint> {
        let others = self.cohorts.iter().filter(|(other, _)| **other != of);
        others
            .max_by_key(|(_, cohort)| cohort.members.len())
            .map(|(&rival, _)| rival)
    }
}

/// Layouts fetched from members' agents. They travel only when there is a difference to explain.
#[derive(Default)]
pub(super) struct Layouts {
    /// Each schema, or the time at which it was asked for.
    known: BTreeMap<Fingerprint, Result<Schema, Moment>>,
}

impl Layouts {
    pub fn learn(&mut self, schema: Schema) {
        if let Some(slot) = self.known.get_mut(&schema.fingerprint()) {
            *slot = Ok(schema);
        }
    }

    /// Drops the schemas that no live member has.
    pub fn prune(&mut self, cohorts: &Cohorts) {
        self.known
            .retain(|fingerprint, _| cohorts.cohorts.contains_key(fingerprint));
    }

    /// Why `member` cannot join the members of `theirs`; `None` until both layouts are here.
    pub fn explain(
        &mut self,
        cx: &mut Context,
        run: &RunName,
        cohorts: &Cohorts,
        (member, ours): (&MemberName, Fingerprint),
        theirs: Fingerprint,
    ) -> Option<Fault> {
        let [our_layout, their_layout] = [ours, theirs].map(|of| self.fetch(cx, run, cohorts, of));
        let difference = our_layout?.first_difference(&their_layout?)?;
        let others: Vec<_> = cohorts.members(theirs).map(|(_, name)| name).collect();
        let have = if others.len() == 1 { "has" } else { "have" };
        let text = format!(
            "{member} cannot join run \"{run}\": {}, {} {have} {}",
            difference.ours,
            list(others),
            difference.theirs
        );
        Some(Fault::of(FaultKind::Mismatch, member, text))
    }

    /// Returns the schema if it is known, and otherwise asks a member's agent for it.
    fn fetch(
        &mut self,
        cx: &mut Context,
        run: &RunName,
        cohorts: &Cohorts,
        fingerprint: Fingerprint,
    ) -> Option<Schema> {
        match self.known.get(&fingerprint) {
            Some(Ok(layout)) => return Some(layout.clone()),
            Some(Err(asked)) if cx.now - *asked < RESEND_INTERVAL => return None,
            _ => {}
        }
        let (member, _) = cohorts.members(fingerprint).next()?;
        cx.send(
            &member.node,
            Message::Describe {
                run: run.clone(),
                fingerprint,
            },
        );
        self.known.insert(fingerprint, Err(cx.now));
        None
    }
}

impl Matchmaker {
    /// Groups the run's members by schema, and forgets what is kept for members that have left.
    pub(super) fn cohorts(&mut self, cx: &Context) -> Cohorts {
        let mut cohorts = Cohorts::default();
        let live = cx.directory.live(&self.run);
        for info in live
            .clone()
            .filter(|info| info.role != MemberRole::Auxiliary)
        {
            cohorts.add(info.fingerprint, &info.id, &info.name, info.round);
        }
        for request in self.candidates() {
            cohorts.add(
                request.fingerprint,
                &request.ticket.member,
                &request.name,
                request.round,
            );
        }
        self.layouts.prune(&cohorts);
        let attached = |member: &MemberId| live.clone().any(|info| info.id == *member);
        self.notices.retain(|member, _| attached(member));
        self.idle.retain(attached);
        cohorts
    }

    /// Refuses the candidates whose schema is not `leader`, or all of them if there is no leader.
    /// Returns false while the schemas are still being fetched.
    pub(super) fn refuse_mismatched(
        &mut self,
        cx: &mut Context,
        cohorts: &Cohorts,
        leader: Option<Fingerprint>,
    ) -> bool {
        let unlike = self
            .pool
            .iter()
            .filter(|candidate| Some(candidate.request.fingerprint) != leader);
        let explain = |candidate: &Candidate| {
            let ours = (&candidate.request.name, candidate.request.fingerprint);
            let theirs = leader.or(cohorts.rival(ours.1))?;
            let fault = self.layouts.explain(cx, &self.run, cohorts, ours, theirs)?;
            Some((candidate.request.ticket.clone(), fault))
        };
        let explained: Vec<_> = unlike.map(explain).collect();
        let Some(refusals) = explained.into_iter().collect::<Option<Vec<_>>>() else {
            self.pending_due = None;
            return false;
        };
        for (ticket, fault) in refusals {
            for (member, _) in leader
                .into_iter()
                .flat_map(|leader| cohorts.members(leader))
            {
                let notices = self.notices.entry(member.clone()).or_default();
                if notices.len() < MAX_NOTICES && notices.iter().all(|n| n.member != fault.member) {
                    notices.push(fault.clone());
                }
            }
            self.close(cx, &ticket, Answer::Refused { fault });
        }
        true
    }

    /// Refuses a pool that is below its minimum only because others were refused.
    pub(super) fn refuse_if_stranded(&mut self, cx: &mut Context, assessment: &Assessment) -> bool {
        let have = self.pool.len();
        let notices =
            |candidate: &Candidate| self.notices.get(candidate.member()).map_or(0, Vec::len);
        let refused = self.pool.iter().map(notices).min().unwrap_or(0);
        if !assessment.missing.is_empty() || !(have + 1..=have + refused).contains(&assessment.min)
        {
            return false;
        }
        for candidate in std::mem::take(&mut self.pool) {
            if let Some(mut fault) = self.notices.get_mut(candidate.member()).and_then(Vec::pop) {
                fault.text +=
                    &format!("; without it, fewer than {} members remain", assessment.min);
                self.close(cx, &candidate.request.ticket, Answer::Refused { fault });
            }
        }
        true
    }
}
