//! Attaching and detaching sharing members, and telling a member's trainer what to do next.

use std::sync::Arc;

use tokio::task::JoinSet;
use zwerm_core::cluster::{Duration, MemberId, MemberName, RunName, StepId};
use zwerm_core::sharing::{
    Instruction, MemberSpec, Rejection, SketchSampler, Vertex, Wait, WaitKind,
};
use zwerm_local::Process;
use zwerm_proto::Failure;
use zwerm_proto::local::WAIT_LIMIT;

use super::buffers::MemberBuffers;
use super::{LocalMember, SharingService, to_failure};
use crate::node::clock;
use crate::services::framework::{LeaveReason, watchdog};

/// A drain stops waiting for a step that has made no progress for this long.
const DRAIN_GRACE: Duration = Duration::from_secs(5);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl SharingService {
    /// Adds a member to its run. Returns its id, its name and its vertex.
    pub(super) fn attach(
        &self,
        spec: MemberSpec,
        buffers: &Arc<MemberBuffers>,
    ) -> Result<(MemberId, MemberName, Vertex), Rejection> {
        let run = spec.run.clone();
        let member = MemberId {
            node: self.cluster.node.clone(),
            serial: self.ids.next_serial(),
        };
        let (name, vertex) =
            self.drive_machine(|machine, now| machine.attach(now, member.clone(), spec))?;
        let local_member = LocalMember {
            run,
            name: name.clone(),
            buffers: buffers.clone(),
            step_number: 0,
            step: None,
            packing: 0,
            sum: None,
            pulls: JoinSet::new(),
            sketches: SketchSampler::default(),
            last_pull_started: None,
            completed_round: None,
            instruction_changed: Arc::default(),
        };
        self.state
            .lock()
            .local_members
            .insert(member.clone(), local_member);
        Ok((member, name, vertex))
    }

    pub(super) fn detach(&self, member: &MemberId, reason: LeaveReason) {
        self.drive_machine(|machine, now| machine.detach(now, member));
        let local_member = self.state.lock().local_members.remove(member);
        if let Some(local_member) = local_member {
            self.round_log
                .detached((&local_member.run, &local_member.name), reason);
            local_member.instruction_changed.notify_waiters();
        }
    }

    /// Waits until the node is drained and the member is not mixing, and detaches it.
    pub(super) async fn detach_when_drained(&self, member: &MemberId) {
        loop {
            self.cluster.drains.until_drained().await;
            if !self.is_mixing(member) {
                return self.detach(member, LeaveReason::Drained);
            }
            clock::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    /// Tells the machine when the trainer's process freezes, and detaches the member when it exits.
    pub(super) async fn watch_trainer(
        self: Arc<Self>,
        member: MemberId,
        run: RunName,
        name: MemberName,
        process: Process,
    ) {
        let set_frozen = |is_frozen| {
            self.drive_machine(|machine, now| machine.trainer_frozen(now, &member, is_frozen))
        };
        watchdog::watch_trainer(
            &self.cluster,
            &self.round_log,
            (&run, &name),
            process,
            set_frozen,
        )
        .await;
        self.detach(&member, LeaveReason::TrainerGone);
    }

    pub(super) fn with_local_member<T>(
        &self,
        member: &MemberId,
        access: impl FnOnce(&mut LocalMember) -> T,
    ) -> Result<T, Failure> {
        match self.state.lock().local_members.get_mut(member) {
            Some(local_member) => Ok(access(local_member)),
            None => Err(to_failure(Rejection::NoMember(member.clone()))),
        }
    }

    /// Returns as soon as the trainer has something to do. After [`WAIT_LIMIT`], it returns what
    /// the step is waiting for.
    pub(super) async fn next_instruction(
        &self,
        member: &MemberId,
        step: &StepId,
    ) -> Result<Instruction, Failure> {
        let deadline = clock::now() + WAIT_LIMIT;
        let changes = self.with_local_member(member, |local_member| {
            local_member.instruction_changed.clone()
        })?;
        loop {
            let changed = changes.notified();
            let now = clock::now();
            let instruction = self.instruction(member, step)?;
            if !matches!(instruction, Instruction::Wait { .. }) || now >= deadline {
                return Ok(instruction);
            }
            tokio::time::timeout((deadline - now).into(), changed)
                .await
                .ok();
        }
    }

    /// What the member's trainer should do now.
    fn instruction(&self, member: &MemberId, step: &StepId) -> Result<Instruction, Failure> {
        let state = &mut *self.state.lock();
        let mut is_packing = false;
        if let Some(local_member) = state.local_members.get(member) {
            local_member.report_traffic(&mut state.machine, member);
            is_packing = local_member.packing > 0;
        }
        match state
            .machine
            .instruction(clock::now(), member, step)
            .map_err(to_failure)?
        {
            // The trainer must not load a slot that a task may still write to.
            Instruction::Load { .. } if is_packing => Ok(Instruction::Wait {
                wait: Wait {
                    kind: WaitKind::Tensors,
                    who: Vec::new(),
                    text: "its agent to let go of its last tensors".to_owned(),
                },
            }),
            instruction => Ok(instruction),
        }
    }

    /// Whether the member has a step that is making progress.
    fn is_mixing(&self, member: &MemberId) -> bool {
        let runs = self.state.lock().machine.status(clock::now());
        let mut members = runs.iter().flat_map(|run| &run.members);
        let step = members
            .find(|each| each.id == *member)
            .and_then(|each| each.step.as_ref());
        step.is_some_and(|step| step.still_for < DRAIN_GRACE)
    }
}
