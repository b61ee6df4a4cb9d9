//! Carrying out what the averaging machine asks for.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;
use zwerm_core::averaging::commit::Standing;
use zwerm_core::averaging::{FaultKind, Outcome, Output, Steering, StepStatus};
use zwerm_core::cluster::{Level, MishapKind, NodeName, list};
use zwerm_proto::peer::{ServiceMessage, topic};
use zwerm_proto::units::show_bandwidth;

use super::{AveragingService, Inner, exchange};
use crate::clock;

impl AveragingService {
    pub(super) fn carry_out_all(&self, inner: &mut Inner) {
        let mut cards_changed = false;
        while let Some(output) = inner.machine.poll() {
            match &output {
                Output::CardsChanged => cards_changed = true,
                Output::Steered { step, .. } => inner.wake(step),
                Output::Finished(status) => inner.wake(&status.id),
                _ => {}
            }
            self.carry_out(inner, output);
        }
        if cards_changed {
            self.cluster.announce(topic::MEMBERS, &inner.machine.roll());
            self.cluster.spread();
        }
    }

    fn carry_out(&self, inner: &mut Inner, output: Output) {
        match output {
            Output::Send { to, message } => {
                let message = ServiceMessage::Averaging(message);
                match inner.machine.is_client(&to) {
                    true => self.cluster.send_by_call(&to, &message),
                    false => self.cluster.send(&to, &message),
                }
            }
            Output::Survey { helpers } => {
                let service = self.this.upgrade().filter(|_| !helpers.is_empty());
                let task = service.map(|service| tokio::spawn(service.survey(helpers)));
                inner.survey = task.map(AbortOnDropHandle::new);
            }
            // A step that this agent cancels by stopping may start again on the next one.
            Output::Steered {
                steering: Steering::Cancelled,
                ..
            } if inner.leaving || self.cluster.check_undrained().is_err() => {}
            Output::Steered {
                member, steering, ..
            } => {
                let buffers = inner
                    .attachments
                    .get(&member)
                    .and_then(|attachment| attachment.supplies.buffers.as_ref());
                if let Some(Err(error)) =
                    buffers.and_then(|buffers| Some(buffers.slate.as_ref()?.note(steering)))
                {
                    tracing::warn!("cannot write to the shared memory of {member}: {error}");
                }
            }
            Output::Note { kind, text } => self.cluster.events.log(Level::Warning, kind, text),
            Output::Exchange(plan) => {
                // The two would share the link, and the figure would be wrong.
                if !plan.is_small() && inner.survey.take().is_some() {
                    inner.machine.surveyed(clock::now(), None);
                }
                if let Some((attachment, service)) = inner
                    .attachments
                    .get_mut(plan.member())
                    .zip(self.this.upgrade())
                {
                    let task =
                        tokio::spawn(exchange::run(service, plan, attachment.supplies.clone()));
                    attachment.exchange = Some(AbortOnDropHandle::new(task));
                }
            }
            Output::AttemptEnded {
                member,
                run,
                attempt,
                standing,
                fault,
                ..
            } => {
                if let Some(attachment) = inner.attachments.get_mut(&member) {
                    attachment.exchange = None;
                    attachment.supplies = Arc::new(
                        attachment
                            .supplies
                            .following(standing == Standing::Committed),
                    );
                }
                if standing == Standing::Aborted {
                    self.switchboard.clear(&attempt);
                }
                fault.inspect(|fault| inner.journal.attempt_failed(&run, fault));
            }
            Output::Finished(status) => {
                inner.journal.step_finished(&status);
                self.time(&status);
                self.step_finished.notify_waiters();
                self.cluster.mark_stale();
            }
            Output::RecordsChanged => self.records_file.save_soon(),
            Output::CardsChanged => {}
        }
    }

    fn time(&self, step: &StepStatus) {
        let who = (&step.run, &step.member);
        match &step.outcome {
            Some(Outcome::Done(round)) => {
                return (self.timekeeper).ended(who, Some((round.number, round.seconds)));
            }
            Some(Outcome::Failed { fault, .. }) if fault.member.as_ref() == Some(who.1) => {
                let kind = match fault.kind {
                    FaultKind::NotFinite => Some(MishapKind::NotFinite),
                    FaultKind::Mismatch => Some(MishapKind::Mismatch),
                    FaultKind::Drifted => Some(MishapKind::Drifted),
                    _ => None,
                };
                kind.inspect(|kind| self.timekeeper.failed(who, *kind, &fault.text));
            }
            _ => {}
        }
        self.timekeeper.ended(who, None);
    }

    async fn survey(self: Arc<Self>, helpers: Vec<NodeName>) {
        let (service, with) = (self.clone(), list(&helpers));
        let measuring = async move { service.surveyor.measure(&service.cluster, helpers).await };
        let rate = match AbortOnDropHandle::new(self.bulk.spawn(measuring)).await {
            Ok(Ok(rate)) => Some(rate),
            Ok(Err(error)) => {
                tracing::info!("the link could not be measured with {with}: {error}");
                None
            }
            Err(_) => None,
        };
        if let Some(rate) = rate {
            let text = format!(
                "{} measured its link at {}, with {with}",
                self.cluster.node.name,
                show_bandwidth(rate)
            );
            self.cluster.events.log(Level::Info, "link_measured", text);
        }
        self.drive(|machine, now| machine.surveyed(now, rate));
    }
}
