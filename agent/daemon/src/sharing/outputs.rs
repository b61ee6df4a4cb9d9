//! Carrying out what the sharing machine asks for.

use std::sync::Arc;

use tokio::task::JoinSet;
use zwerm_core::cluster::MemberId;
use zwerm_core::sharing::Output;
use zwerm_proto::peer::{ServiceMessage, topic};

use super::supplies::{Sum, Supplies};
use super::{Inner, SharingService};
use crate::clock;

impl SharingService {
    pub(super) fn carry_out_all(&self, inner: &mut Inner) {
        let mut cards_changed = false;
        while let Some(output) = inner.machine.poll() {
            cards_changed |= output == Output::CardsChanged;
            self.carry_out(inner, output);
        }
        if cards_changed {
            self.cluster.announce(topic::SEATS, &inner.machine.cards());
            self.cluster.spread();
            self.cluster.mark_stale();
        }
    }

    fn carry_out(&self, inner: &mut Inner, output: Output) -> Option<()> {
        match output {
            Output::Send(message) => {
                let to = message.to.node.name.clone();
                self.cluster.send(&to, &ServiceMessage::Sharing(*message));
            }
            Output::Pack {
                member,
                turn,
                slot,
                publish,
            } => {
                let attachment = inner.attachments.get_mut(&member)?;
                let (service, supplies) = (self.this.upgrade()?, attachment.supplies.clone());
                attachment.packs += 1;
                self.control
                    .spawn(service.pack(member, supplies, (turn, slot), publish));
            }
            Output::Restart { member, kept } => {
                let attachment = inner.attachments.get_mut(&member)?;
                (attachment.pulls, attachment.sum) =
                    (JoinSet::new(), Some(Arc::new(Sum::new(kept))));
            }
            Output::Halt { member } => {
                let attachment = inner.attachments.get_mut(&member)?;
                (attachment.pulls, attachment.sum) = (JoinSet::new(), None);
            }
            Output::Pull(pull) => {
                let attachment = inner.attachments.get_mut(&pull.request.asker)?;
                let (supplies, sum) = (attachment.supplies.clone(), attachment.sum.clone()?);
                let pulling = self.this.upgrade()?.pull(supplies, sum, *pull);
                attachment.pulled = Some(clock::now());
                attachment.pulls.spawn_on(pulling, &self.control);
            }
            Output::Cue(member) => inner.attachments.get(&member)?.cue_changed.notify_waiters(),
            Output::CardsChanged => {}
            Output::Note { level, kind, text } => self.cluster.events.log(level, kind, text),
        }
        Some(())
    }

    async fn pack(
        self: Arc<Self>,
        member: MemberId,
        supplies: Arc<Supplies>,
        (turn, slot): (u64, usize),
        publish: bool,
    ) {
        let result = match supplies.is_small() {
            true => supplies.pack(turn, &mut *supplies.slots[slot].write().await, publish),
            false => {
                let pack = move || {
                    supplies.pack(turn, &mut supplies.slots[slot].blocking_write(), publish)
                };
                let Ok(result) = self.bulk.spawn_blocking(pack).await else {
                    return;
                };
                result
            }
        };
        self.drive(|machine, now| machine.packed(now, &member, turn, result.map(drop)));
        let (interval, inner) = (self.cluster.summary_interval(), &mut *self.inner.lock());
        if let Some(attachment) = inner.attachments.get_mut(&member) {
            attachment.packs -= 1;
            attachment.cue_changed.notify_waiters();
            if let (Ok(sketch), Some((_, round))) = (result, inner.machine.source(&member, turn)) {
                attachment
                    .trail
                    .record(clock::now(), round, sketch, interval);
            }
        }
    }
}
