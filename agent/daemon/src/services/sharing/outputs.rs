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
            self.cluster.announcements.mark_stale();
        }
    }

    /// An output for a member that has left is ignored, and gives `None`.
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
                let attachment = state.attachments.get_mut(&member)?;
                let (service, buffers) = (self.this.upgrade()?, attachment.buffers.clone());
                attachment.packing += 1;
                self.control
                    .spawn(service.pack(member, buffers, (attempt, slot), publish));
            }
            Output::Restart { member, kept } => {
                let attachment = state.attachments.get_mut(&member)?;
                (attachment.pulls, attachment.sum) =
                    (JoinSet::new(), Some(Arc::new(Sum::new(kept))));
            }
            Output::Halt { member } => {
                let attachment = state.attachments.get_mut(&member)?;
                (attachment.pulls, attachment.sum) = (JoinSet::new(), None);
            }
            Output::Pull(pull) => {
                let attachment = state.attachments.get_mut(&pull.request.asker)?;
                let (buffers, sum) = (attachment.buffers.clone(), attachment.sum.clone()?);
                let pulling = self.this.upgrade()?.pull(buffers, sum, *pull);
                attachment.last_pull_started = Some(clock::now());
                attachment.pulls.spawn_on(pulling, &self.control);
            }
            Output::Instruction(member) => state
                .attachments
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
        (attempt, slot): (u64, usize),
        publish: bool,
    ) {
        let result = match buffers.is_small() {
            true => buffers.pack(attempt, &mut *buffers.slots[slot].write().await, publish),
            false => {
                let pack = move || {
                    buffers.pack(attempt, &mut buffers.slots[slot].blocking_write(), publish)
                };
                let Ok(result) = self.bulk.spawn_blocking(pack).await else {
                    return;
                };
                result
            }
        };
        self.drive(|machine, now| machine.packed(now, &member, attempt, result.map(drop)));
        let (interval, state) = (
            self.cluster.announcements.interval(),
            &mut *self.state.lock(),
        );
        if let Some(attachment) = state.attachments.get_mut(&member) {
            attachment.packing -= 1;
            attachment.instruction_changed.notify_waiters();
            if let (Ok(sketch), Some((_, round))) = (result, state.machine.source(&member, attempt))
            {
                attachment
                    .sketches
                    .record(clock::now(), round, sketch, interval);
            }
        }
    }
}
