//! Carries out what the sharing state machine asks for.

use std::sync::Arc;

use tokio::task::JoinSet;
use zwerm_core::cluster::MemberId;
use zwerm_core::sharing::Output;
use zwerm_proto::peer::{ServiceMessage, topic};

use super::buffers::{MemberBuffers, Sum};
use super::{SharingService, State};
use crate::node::clock;

impl SharingService {
    /// Carries out every output that the machine has, and then announces its members if they have
    /// changed.
    pub(super) fn handle_outputs(&self, state: &mut State) {
        let mut infos_changed = false;
        while let Some(output) = state.machine.poll() {
            infos_changed |= output == Output::AnnouncementChanged;
            self.handle_output(state, output);
        }
        if infos_changed {
            self.cluster
                .announcements
                .announce(topic::SHARING_MEMBERS, &state.machine.infos());
            self.cluster.announcements.gossip_now();
            self.cluster.announcements.announce_soon();
        }
    }

    /// Carries out one output. Returns `None`, and does nothing, if its member has left.
    fn handle_output(&self, state: &mut State, output: Output) -> Option<()> {
        match output {
            Output::Send(message) => {
                let to = message.to.node.name.clone();
                self.cluster
                    .messages
                    .send(&to, &ServiceMessage::Sharing(*message));
            }
            Output::Pack {
                member,
                attempt,
                slot,
                publish,
            } => {
                let local_member = state.local_members.get_mut(&member)?;
                let service = self.this.upgrade()?;
                let buffers = local_member.buffers.clone();
                local_member.packing += 1;
                self.control_runtime
                    .spawn(service.pack(member, buffers, attempt, slot, publish));
            }
            Output::Restart { member, kept } => {
                let local_member = state.local_members.get_mut(&member)?;
                // Dropping the old set aborts its pulls, here and for `Halt`.
                local_member.pulls = JoinSet::new();
                local_member.sum = Some(Arc::new(Sum::new(kept)));
            }
            Output::Halt { member } => {
                let local_member = state.local_members.get_mut(&member)?;
                local_member.pulls = JoinSet::new();
                local_member.sum = None;
            }
            Output::Pull(pull) => {
                let local_member = state.local_members.get_mut(&pull.request.asker)?;
                let buffers = local_member.buffers.clone();
                let sum = local_member.sum.clone()?;
                let pulling = self.this.upgrade()?.pull(buffers, sum, *pull);
                local_member.last_pull_started = Some(clock::now());
                local_member.pulls.spawn_on(pulling, &self.control_runtime);
            }
            Output::Instruction(member) => state
                .local_members
                .get(&member)?
                .instruction_changed
                .notify_waiters(),
            Output::AnnouncementChanged => {}
            Output::Event { level, kind, text } => self.cluster.events.log(level, kind, text),
        }
        Some(())
    }

    /// Prepares a slot's tensors for sending, and reports the result to the state machine.
    async fn pack(
        self: Arc<Self>,
        member: MemberId,
        buffers: Arc<MemberBuffers>,
        attempt: u64,
        slot: usize,
        publish: bool,
    ) {
        let result = match buffers.is_small() {
            true => buffers.pack(attempt, &mut *buffers.slots[slot].write().await, publish),
            false => {
                let pack = move || {
                    buffers.pack(attempt, &mut buffers.slots[slot].blocking_write(), publish)
                };
                let Ok(result) = self.bulk_runtime.spawn_blocking(pack).await else {
                    return;
                };
                result
            }
        };
        self.drive_machine(|machine, now| machine.packed(now, &member, attempt, result.map(drop)));
        let interval = self.cluster.announcements.interval();
        let state = &mut *self.state.lock();
        if let Some(local_member) = state.local_members.get_mut(&member) {
            local_member.packing -= 1;
            local_member.instruction_changed.notify_waiters();
            if let (Ok(sketch), Some((_, round))) = (result, state.machine.source(&member, attempt))
            {
                local_member
                    .sketches
                    .record(clock::now(), round, sketch, interval);
            }
        }
    }
}
