//! The members that are attached to one agent, found by id, by run or by their step.

use std::collections::{BTreeMap, BTreeSet};

use crate::averaging::member::Member;
use crate::averaging::step::Step;
use crate::cluster::{MemberId, NodeId, RunName, StepId};

/// A member, and its step under way.
pub(super) struct Attached {
    pub member: Member,
    pub step: Option<Step>,
}

/// The attached members, keyed by the serial of their ids, since all share the node.
pub(super) struct Members {
    node: NodeId,
    attached: BTreeMap<u64, Attached>,
    /// The serials of each run's members.
    runs: BTreeMap<RunName, BTreeSet<u64>>,
    /// The member of each step under way, both as serials.
    owners: BTreeMap<u64, u64>,
}

impl Members {
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            attached: BTreeMap::new(),
            runs: BTreeMap::new(),
            owners: BTreeMap::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.attached.len()
    }

    pub fn values(&self) -> impl Iterator<Item = &Attached> {
        self.attached.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Attached> {
        self.attached.values_mut()
    }

    pub fn get(&self, id: &MemberId) -> Option<&Attached> {
        (self.attached.get(&id.serial)).filter(|_| id.node == self.node)
    }

    pub fn get_mut(&mut self, id: &MemberId) -> Option<&mut Attached> {
        (self.attached.get_mut(&id.serial)).filter(|_| id.node == self.node)
    }

    pub fn by_serial(&mut self, serial: u64) -> Option<&mut Attached> {
        self.attached.get_mut(&serial)
    }

    pub fn runs(&self) -> impl Iterator<Item = &RunName> {
        self.runs.keys()
    }

    pub fn serials_in(&self, run: &RunName) -> Vec<u64> {
        self.runs.get(run).into_iter().flatten().copied().collect()
    }

    /// The member that owns `step`, while that step is under way.
    pub fn owner(&self, step: &StepId) -> Option<&Attached> {
        let serial = self.owners.get(&step.serial)?;
        self.attached.get(serial).filter(|_| step.node == self.node)
    }

    pub fn insert(&mut self, member: Member) {
        let serial = member.id.serial;
        let run = member.spec.run.clone();
        self.runs.entry(run).or_default().insert(serial);
        self.attached
            .insert(serial, Attached { member, step: None });
    }

    /// Removes a member, whose step must have ended.
    pub fn remove(&mut self, id: &MemberId) -> Option<Member> {
        self.get(id)?;
        let Attached { member, .. } = self.attached.remove(&id.serial)?;
        let peers = self.runs.get_mut(&member.spec.run)?;
        peers.remove(&id.serial);
        if peers.is_empty() {
            self.runs.remove(&member.spec.run);
        }
        Some(member)
    }

    pub fn step_began(&mut self, step: &StepId, member: &MemberId) {
        self.owners.insert(step.serial, member.serial);
    }

    pub fn step_ended(&mut self, step: &StepId) {
        self.owners.remove(&step.serial);
    }
}
