//! Carries out what the averaging state machine asks for.
//!
//! A step is *steered* when it is triggered, changed or cancelled after its start.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;
use zwerm_core::averaging::commit::CommitState;
use zwerm_core::averaging::{Exchange, FaultKind, Message, Outcome, Output, Steering, StepStatus};
use zwerm_core::cluster::{IncidentKind, Level, MemberId, NodeName, list};
use zwerm_proto::peer::{ServiceMessage, topic};
use zwerm_proto::units::show_bandwidth;

use super::{AveragingService, LocalMember, State, exchange};
use crate::node::clock;

impl LocalMember {
    /// Stops the member's exchange, and keeps its quantization errors if the attempt committed.
    fn end_attempt(&mut self, commit_state: CommitState) {
        let is_committed = commit_state == CommitState::Committed;
        let next = self.buffers.for_next_attempt(is_committed);
        self.exchange = None;
        self.buffers = Arc::new(next);
    }
}

impl AveragingService {
    /// Carries out every output that the machine has, and then announces its members if they have
    /// changed.
    pub(super) fn handle_outputs(&self, state: &mut State) {
        let mut members_changed = false;
        while let Some(output) = state.machine.poll() {
            match output {
                Output::Send { to, message } => self.send(state, &to, message),
                Output::MeasureLink { helpers } => {
                    state.measurement = self.start_measurement(helpers);
                }
                Output::CancelMeasurement => state.measurement = None,
                Output::Steered {
                    step,
                    member,
                    steering,
                } => {
                    // Dropping the sender wakes whoever waits for the step.
                    state.waiters.remove(&step);
                    self.record_steering(state, &member, steering);
                }
                Output::Event { kind, text } => self.cluster.events.log(Level::Warning, kind, text),
                Output::Exchange(plan) => self.start_exchange(state, plan),
                Output::AttemptEnded {
                    member,
                    run,
                    attempt,
                    commit_state,
                    fault,
                    ..
                } => {
                    if let Some(local_member) = state.local_members.get_mut(&member) {
                        local_member.end_attempt(commit_state);
                    }
                    if commit_state == CommitState::Aborted {
                        self.pipes.abort(&attempt);
                    }
                    if let Some(fault) = fault {
                        state.step_events.attempt_failed(&run, &fault);
                    }
                }
                Output::Finished(step) => {
                    state.waiters.remove(&step.id);
                    state.step_events.step_finished(&step);
                    self.log_round(&step);
                    self.step_finished.notify_waiters();
                    self.cluster.announcements.announce_soon();
                }
                Output::RecordsChanged => self.records_file.save_soon(),
                Output::AnnouncementChanged => members_changed = true,
            }
        }
        if members_changed {
            self.cluster
                .announcements
                .announce(topic::MEMBERS, &state.machine.member_list());
            self.cluster.announcements.gossip_now();
        }
    }

    /// Sends a message of the machine to another node. The node of a client member may accept no
    /// lane, so its messages go by call.
    fn send(&self, state: &State, to: &NodeName, message: Message) {
        let message = ServiceMessage::Averaging(message);
        match state.machine.is_client(to) {
            true => self.cluster.messages.send_by_call(to, &message),
            false => self.cluster.messages.send(to, &message),
        }
    }

    /// Writes to the member's shared memory that its step was steered. If this agent then dies,
    /// the trainer knows not to start that step again.
    fn record_steering(&self, state: &State, member: &MemberId, steering: Steering) {
        // A step that a stop or a drain cancels may start again later.
        if steering == Steering::Cancelled && self.cluster.drains.check_accepting().is_err() {
            return;
        }
        if let Some(local_member) = state.local_members.get(member)
            && let Some(shared) = &local_member.buffers.shared
            && let Some(status_record) = &shared.status_record
            && let Err(error) = status_record.set_steering(steering)
        {
            tracing::warn!("cannot write to the shared memory of {member}: {error}");
        }
    }

    /// Starts moving a member's tensors in the background.
    fn start_exchange(&self, state: &mut State, plan: Exchange) {
        // A measurement would share the link with the exchange, and its result would be wrong.
        if !plan.is_small() && state.measurement.take().is_some() {
            let rate = None;
            state.machine.link_measured(clock::now(), rate);
        }
        if let Some(local_member) = state.local_members.get_mut(plan.member())
            && let Some(service) = self.this.upgrade()
        {
            let task = tokio::spawn(exchange::run(service, plan, local_member.buffers.clone()));
            local_member.exchange = Some(AbortOnDropHandle::new(task));
        }
    }

    /// Starts measuring this node's link, unless there is no node to help with that.
    fn start_measurement(&self, helpers: Vec<NodeName>) -> Option<AbortOnDropHandle<()>> {
        let service = self.this.upgrade()?;
        let task = tokio::spawn(service.measure_bandwidth(helpers));
        Some(AbortOnDropHandle::new(task))
    }

    /// Records the step's timing, or that its own member made it fail.
    fn log_round(&self, step: &StepStatus) {
        let member = (&step.run, &step.member);
        let mut round = None;
        match &step.outcome {
            Some(Outcome::Done(done)) => round = Some((done.number, done.seconds)),
            Some(Outcome::Failed { fault, .. }) if fault.member.as_ref() == Some(&step.member) => {
                let kind = match fault.kind {
                    FaultKind::NotFinite => Some(IncidentKind::NotFinite),
                    FaultKind::Mismatch => Some(IncidentKind::Mismatch),
                    FaultKind::Drifted => Some(IncidentKind::Drifted),
                    _ => None,
                };
                if let Some(kind) = kind {
                    self.round_log.failed(member, kind, &fault.text);
                }
            }
            _ => {}
        }
        self.round_log.step_ended(member, round);
    }

    /// Measures this node's link, and tells the machine the result.
    async fn measure_bandwidth(self: Arc<Self>, helpers: Vec<NodeName>) {
        let helper_names = list(&helpers);
        let meter = self.cluster.bandwidth.clone();
        let measuring = self
            .bulk_runtime
            .spawn(async move { meter.measure(helpers).await });
        let rate = match AbortOnDropHandle::new(measuring).await {
            Ok(Ok(rate)) => Some(rate),
            Ok(Err(error)) => {
                tracing::info!("the link could not be measured with {helper_names}: {error}");
                None
            }
            Err(_) => None,
        };
        if let Some(rate) = rate {
            let node = &self.cluster.node.name;
            let text = format!(
                "{node} measured its link at {}, with {helper_names}",
                show_bandwidth(rate)
            );
            self.cluster.events.log(Level::Info, "link_measured", text);
        }
        self.drive_machine(|machine, now| machine.link_measured(now, rate));
    }
}
