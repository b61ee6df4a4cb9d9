//! Read-only queries about members and their steps.
//!
//! [`Averaging::status`] is for people, and is made of [`Averaging::member`] for each member.
//! [`Averaging::member_list`] is for other agents' matchmaking.

use super::Averaging;
use super::members::Attached;
use crate::averaging::history::last_step;
use crate::averaging::{MemberInfo, MemberList, MemberStatus, Rejection, Status, StepStatus};
use crate::cluster::{MemberId, Moment, StepId};

impl Averaging {
    /// What matchmaking needs to know of each member that is attached to this agent.
    pub fn infos(&self) -> Vec<MemberInfo> {
        self.members
            .values()
            .map(|attached| attached.member.info())
            .collect()
    }

    /// What this agent announces for matchmaking.
    pub fn member_list(&self) -> MemberList {
        MemberList {
            infos: self.infos(),
            issued: self.last_serial,
            records: self
                .records()
                .iter()
                .filter(|own| own.is_own)
                .cloned()
                .collect(),
            stored: self.cx.registry.stored.clone(),
        }
    }

    /// The live members, on any node, of the runs that this agent takes part in.
    pub fn run_peers(&self) -> impl Iterator<Item = &MemberInfo> {
        (self.members.runs()).flat_map(|run| self.cx.directory.live(run))
    }

    /// Whether the member's trainer is stopped or evicted, or `None` if the member is not attached.
    pub fn is_frozen(&self, id: &MemberId) -> Option<bool> {
        Some(self.members.get(id)?.member.frozen)
    }

    /// The status of a step of this agent, whether it is under way or has lately finished.
    pub fn step(&self, now: Moment, id: &StepId) -> Result<StepStatus, Rejection> {
        let running = self
            .members
            .owner(id)
            .and_then(|Attached { member, step }| {
                Some(step.as_ref()?.status(&self.cx, member, now))
            });
        let status = running.or_else(|| self.find_finished(id).cloned());
        status.ok_or_else(|| Rejection::NoSuchStep(id.clone()))
    }

    /// The full status of one attached member, with its current and its last step.
    pub fn member(&self, now: Moment, id: &MemberId) -> Result<MemberStatus, Rejection> {
        let Attached { member, step } = self
            .members
            .get(id)
            .ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        // Allow one round of lag: the member's step may be about to commit it, or its group may be
        // later than others.
        let slack = u64::from(step.is_some() || member.spec.target.is_some());
        let is_ahead = |info: &MemberInfo| {
            info.fingerprint == member.spec.schema.fingerprint()
                && info.round > member.round.saturating_add(slack)
        };
        Ok(MemberStatus {
            missed_rounds: self.cx.directory.live(&member.spec.run).any(is_ahead),
            id: member.id.clone(),
            name: member.name.clone(),
            run: member.spec.run.clone(),
            bytes: member.spec.bytes(),
            round: member.round,
            round_ago: member.committed.map(|(at, _)| now - at),
            round_seconds: member.committed.map(|(_, seconds)| seconds),
            is_outcome_unknown: member.is_outcome_unknown,
            requested: member.requested,
            step: step.as_ref().map(|step| step.status(&self.cx, member, now)),
            last: member.last.as_ref().map(|last| last_step(now, last)),
            role: member.spec.role,
            codec: member.spec.schema.codec.to_string(),
            bandwidth: member.spec.bandwidth.or(self.cx.link_estimator.rate()),
            bandwidth_declared: member.spec.bandwidth.is_some(),
            share: member.share,
            frozen: member.frozen,
            cuts: member.cuts.clone(),
            lineage: member.spec.lineage.clone(),
            shares: None,
            needs: Some(if member.spec.may_go_below_min {
                1
            } else {
                member.spec.min
            }),
        })
    }

    /// The status of all of this agent's members, and its latest finished steps, as the console
    /// shows them.
    pub fn status(&self, now: Moment) -> Status {
        Status {
            members: self
                .members
                .values()
                .filter_map(|attached| self.member(now, &attached.member.id).ok())
                .collect(),
            recent: self.history.recent(now),
        }
    }

    /// Looks for a finished step in the history, and then among the members' last steps.
    pub(super) fn find_finished(&self, id: &StepId) -> Option<&StepStatus> {
        let last = self
            .members
            .values()
            .filter_map(|attached| attached.member.last.as_ref());
        (self.history.newest_first())
            .chain(last.map(|(step, _)| step))
            .find(|step| step.id == *id)
    }
}
