//! The picture by run rather than by node.

use std::collections::BTreeMap;

use super::{NodePicture, Picture};
use crate::averaging::{MemberRole, MemberStatus, Stage, StepStatus};
use crate::cluster::{NodeState, RunName, Span};

#[derive(Clone, Copy)]
pub struct RunMember<'a> {
    pub node: &'a NodePicture,
    pub status: &'a MemberStatus,
}

impl<'a> RunMember<'a> {
    pub fn is_lost(&self) -> bool {
        self.node.state == NodeState::Down
    }

    pub fn step(&self) -> Option<&'a StepStatus> {
        self.status.step.as_ref().filter(|_| !self.is_lost())
    }
}

pub struct Run<'a> {
    pub name: &'a RunName,
    /// Those on nodes that are down included, for as long as their last announcement lasts.
    pub members: Vec<RunMember<'a>>,
}

impl<'a> Run<'a> {
    pub fn live(&self) -> impl Iterator<Item = &RunMember<'a>> {
        self.members.iter().filter(|member| !member.is_lost())
    }

    /// Those that the run's progress depends on. An auxiliary member may wait for ever.
    pub fn steps(&self) -> impl Iterator<Item = &'a StepStatus> {
        self.members.iter().filter_map(|member| {
            let helps = member.status.role == MemberRole::Auxiliary;
            let is_aside = |step: &StepStatus| {
                (helps || member.status.frozen) && step.stage == Stage::LookingForGroup
            };
            member.step().filter(|step| !is_aside(step))
        })
    }

    pub fn round(&self) -> u64 {
        self.members
            .iter()
            .map(|member| member.status.round)
            .max()
            .unwrap_or(0)
    }

    /// How long ago its newest round was committed, and how long that round's exchange took.
    pub fn last_round(&self) -> Option<(Span, Span)> {
        let of = |member: &RunMember| {
            Some((
                member.status.round_ago? + member.node.averaging_age,
                member.status.round_seconds?,
            ))
        };
        self.members.iter().filter_map(of).min()
    }

    /// The furthest stage of any member, and how many are in it.
    pub fn stage(&self) -> (Stage, usize) {
        match self.steps().map(|step| step.stage).max() {
            Some(stage) => (
                stage,
                self.steps().filter(|step| step.stage == stage).count(),
            ),
            None => (Stage::Idle, self.live().count()),
        }
    }
}

impl Picture {
    /// By name.
    pub fn runs(&self) -> Vec<Run<'_>> {
        let mut runs = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            for status in &node.averaging.members {
                runs.entry(&status.run)
                    .or_default()
                    .push(RunMember { node, status });
            }
        }
        runs.into_iter()
            .map(|(name, members)| Run { name, members })
            .collect()
    }
}
