//! A view of the cluster state by run rather than by node.
//!
//! Start at [`Run`], which [`ClusterState::runs`] builds.

use std::collections::BTreeMap;

use super::{ClusterState, NodeInfo};
use crate::averaging::{MemberRole, MemberStatus, Stage, StepStatus};
use crate::cluster::{Duration, MemberName, NodeName, NodeState, RoundTiming, RunName};
use crate::inspection::Trainer;
use crate::training::{ChartPoint, Curve, Loading, NodeCurve, resample};

/// One member of a run, with its node.
#[derive(Clone, Copy)]
pub struct RunMember<'a> {
    pub node: &'a NodeInfo,
    pub status: &'a MemberStatus,
}

impl<'a> RunMember<'a> {
    pub fn is_lost(&self) -> bool {
        self.node.state == NodeState::Down
    }

    pub fn step(&self) -> Option<&'a StepStatus> {
        self.status.step.as_ref().filter(|_| !self.is_lost())
    }

    pub fn is_catching_up(&self) -> bool {
        (self.status.lineage.as_ref()).is_some_and(|lineage| lineage.follows)
    }

    pub fn is_evicted(&self) -> bool {
        let MemberStatus { run, name, .. } = self.status;
        self.node.member_log.eviction(run, name).is_some()
    }

    /// The member's process, if its agent can see it.
    pub fn trainer(&self) -> Option<&'a Trainer> {
        let MemberStatus { run, name, .. } = self.status;
        let mut trainers = self.node.trainers.iter();
        trainers.find(|trainer| trainer.run == *run && trainer.member == *name)
    }

    /// Whether a task has started the member's trainer.
    pub fn is_of_task(&self) -> bool {
        self.trainer().is_some_and(|trainer| trainer.task.is_some())
    }

    /// Whether its task cannot run without those nodes: it is on one, or in a gang with one.
    pub fn depends_on(&self, is_meant: impl Fn(&NodeName) -> bool) -> bool {
        let name = self.trainer().and_then(|trainer| trainer.task.as_ref());
        let task = self.node.tasks.iter().find(|task| Some(&task.name) == name);
        is_meant(&self.node.name) || task.is_some_and(|task| task.gang.iter().any(is_meant))
    }

    pub fn loading(&self) -> Option<&'a Loading> {
        let MemberStatus { run, name, .. } = self.status;
        let mut loads = self.node.training.loading.iter();
        loads.find(|load| load.run == *run && load.member == *name)
    }

    /// The timings of the member's latest rounds, oldest first.
    pub fn timings(&self) -> impl DoubleEndedIterator<Item = &'a RoundTiming> + use<'a> {
        let MemberStatus { run, name, .. } = self.status;
        self.node
            .member_log
            .timings(run, name)
            .into_iter()
            .flatten()
    }

    /// The curve of the member's node, which covers all the run's members there.
    pub fn curve(&self) -> Option<&'a Curve> {
        let mut curves = self.node.curves.iter();
        curves.find(|curve| curve.run == self.status.run)
    }
}

/// One run, with its members on all nodes.
pub struct Run<'a> {
    pub name: &'a RunName,
    /// The members, including those on nodes that are down, for as long as their last announcement
    /// lasts.
    pub members: Vec<RunMember<'a>>,
}

impl<'a> Run<'a> {
    pub fn live(&self) -> impl Iterator<Item = &RunMember<'a>> {
        self.members.iter().filter(|member| !member.is_lost())
    }

    /// The live members that have tensors.
    pub fn trainers(&self) -> impl Iterator<Item = &RunMember<'a>> {
        (self.live()).filter(|member| member.status.role != MemberRole::Auxiliary)
    }

    /// Whether the trainers that are not frozen could form a group without the members in `absent`.
    pub fn goes_on_without(&self, absent: &[&MemberName]) -> bool {
        let is_present = |m: &&RunMember| !m.status.frozen && !absent.contains(&&m.status.name);
        let rest: Vec<_> = self.trainers().filter(is_present).collect();
        let needed = rest.iter().filter_map(|member| member.status.needs).max();
        rest.len() >= needed.unwrap_or(1)
    }

    /// The steps that the run's progress depends on. This leaves out an auxiliary or frozen member
    /// that is looking for a group, which it may do for ever.
    pub fn steps(&self) -> impl Iterator<Item = &'a StepStatus> {
        self.members.iter().filter_map(|member| {
            let helps = member.status.role == MemberRole::Auxiliary;
            let is_aside = |step: &StepStatus| {
                (helps || member.status.frozen) && step.stage == Stage::LookingForGroup
            };
            member.step().filter(|step| !is_aside(step))
        })
    }

    /// Whether this is a training run: a member holds a training state.
    pub fn trains(&self) -> bool {
        self.members
            .iter()
            .any(|member| member.status.lineage.is_some())
    }

    /// Whether the members mix with their neighbours, rather than average.
    pub fn shares(&self) -> bool {
        (self.members.iter()).any(|member| member.status.shares.is_some())
    }

    /// The latest loss, weighted by the nodes' samples, and the samples a second of all nodes.
    pub fn pace(&self) -> (Option<f64>, Option<f64>) {
        let by_node: BTreeMap<_, _> = (self.live())
            .filter_map(|member| Some((&member.node.name, member.curve()?)))
            .collect();
        let rates = by_node
            .values()
            .filter_map(|curve| curve.rate.map(f64::from));
        let (sum, weights) = by_node.values().fold((0.0, 0.0), |(sum, weights), curve| {
            let weight = f64::from(curve.rate.unwrap_or(0.0)).max(1e-9);
            let add = |loss| (sum + f64::from(loss) * weight, weights + weight);
            curve.loss.map_or((sum, weights), add)
        });
        let loss = Some(sum / weights).filter(|loss| loss.is_finite());
        (loss, rates.reduce(|sum, rate| sum + rate))
    }

    /// The latest round that any member has committed.
    pub fn round(&self) -> u64 {
        self.members
            .iter()
            .map(|member| member.status.round)
            .max()
            .unwrap_or(0)
    }

    /// How long ago the newest round was committed, and how long its exchange took.
    pub fn last_round(&self) -> Option<(Duration, Duration)> {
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

impl ClusterState {
    /// A run's loss and samples a second from its start, in `columns` points for a chart. Nodes
    /// that have left the run are included.
    pub fn history(&self, run: &RunName, columns: usize) -> Vec<ChartPoint> {
        let curves = self.nodes.iter().filter_map(|node| {
            let curve = node.curves.iter().find(|curve| curve.run == *run)?;
            let attached = node
                .averaging
                .members
                .iter()
                .any(|member| member.run == *run);
            Some(NodeCurve {
                curve,
                age: node.curves_age,
                is_growing: attached && node.state != NodeState::Down,
            })
        });
        resample(&curves.collect::<Vec<_>>(), columns)
    }

    /// All runs, by name.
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
