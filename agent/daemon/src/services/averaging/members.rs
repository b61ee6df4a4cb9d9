//! Attaching and detaching members: trainers', jobs', and the agent's own auxiliary ones.

use std::sync::Arc;

use zwerm_core::averaging::{MemberInfo, MemberSpec, Outcome, Stage, StepOptions, StepStatus};
use zwerm_core::cluster::{Duration, Level, MemberName, RunName, show_size};
use zwerm_local::{Buffers, Process};
use zwerm_proto::Failure;
use zwerm_proto::peer::topic;

use super::buffers::AttemptBuffers;
use super::{AveragingService, LocalMember};
use crate::node::clock;
use crate::services::framework::{LeaveReason, watchdog};

/// How long an auxiliary member waits after a step that failed.
const AUXILIARY_BACKOFF: Duration = Duration::from_millis(250);
/// How long a stopping agent lets an exchange go on, so that the round is not wasted.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// For the trainers to take their last results, and for the last messages to leave.
const FLUSH_DELAY: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Keeps a member attached until it is dropped.
pub struct Membership {
    service: Arc<AveragingService>,
    pub info: MemberInfo,
    /// What is reported when this is dropped.
    pub leave_reason: LeaveReason,
}

impl Membership {
    /// Returns when the node is drained and this member is in no exchange.
    pub async fn drained(&mut self) {
        loop {
            self.service.cluster.drains.until_drained().await;
            if !self.service.is_exchanging(&self.info) {
                self.leave_reason = LeaveReason::Drained;
                return;
            }
            clock::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.service.detach(&self.info, self.leave_reason);
    }
}

impl AveragingService {
    /// Adds a member to its run. It returns once this node knows of the other nodes' members and
    /// they know of this one, so that no group that forms afterwards overlooks anyone. An auxiliary
    /// member has no `buffers`.
    pub(super) async fn attach(
        self: &Arc<Self>,
        mut spec: MemberSpec,
        buffers: Option<Arc<Buffers>>,
    ) -> Result<Membership, Failure> {
        self.cluster.sync.initial_sync().await;
        self.cluster.drains.check_not_stopping()?;
        spec.bandwidth = spec.bandwidth.or(self.bandwidth);
        let how = match (spec.bytes(), spec.resume.name.is_some()) {
            (0, _) => "as an auxiliary".to_owned(),
            (bytes, false) => format!("with {} of tensors", show_size(bytes)),
            (_, true) => "again".to_owned(),
        };
        let info = self.apply_request(|machine, now| machine.attach(now, spec))?;
        let local_member = LocalMember {
            buffers: Arc::new(AttemptBuffers::new(buffers)),
            exchange: None,
            last_start: None,
        };
        self.state
            .lock()
            .local_members
            .insert(info.id.clone(), local_member);
        let text = format!("{} joined run {} {how}", info.name, info.run);
        self.cluster
            .events
            .log(Level::Info, "member_attached", text);

        let membership = Membership {
            service: self.clone(),
            info,
            leave_reason: LeaveReason::TrainerGone,
        };
        self.cluster.announcements.push_topic(topic::MEMBERS).await;
        Ok(membership)
    }

    /// Tells the machine when the trainer's process freezes, and detaches the member when it exits.
    pub(super) async fn watch_trainer(self: Arc<Self>, info: MemberInfo, process: Process) {
        // The machine is asked each time, since a step between two checks clears its mark.
        let set_frozen = |is_frozen: bool| {
            self.drive_machine(|machine, now| {
                if machine.is_frozen(&info.id) == Some(!is_frozen) {
                    machine.trainer_frozen(now, &info.id, is_frozen);
                }
            })
        };
        let member = (&info.run, &info.name);
        watchdog::watch_trainer(&self.cluster, &self.round_log, member, process, set_frozen).await;
        self.detach(&info, LeaveReason::TrainerGone);
    }

    /// Detaches every member of a stopping agent, each as soon as it is in no exchange.
    pub(super) async fn detach_all(self: &Arc<Self>) {
        let deadline = clock::now() + STOP_GRACE;
        loop {
            let step_finished = self.step_finished.notified();
            let mut members = self.drive_machine(|machine, _| machine.infos());
            if members.is_empty() {
                break;
            }
            members.retain(|member| clock::now() >= deadline || !self.is_exchanging(member));
            for member in &members {
                self.detach(member, LeaveReason::AgentStopped);
            }
            if members.is_empty() {
                tokio::time::timeout(POLL_INTERVAL.into(), step_finished)
                    .await
                    .ok();
            }
        }
        self.start_saving_records().await;
        clock::sleep(FLUSH_DELAY).await;
    }

    /// Reduces for a run as an auxiliary member, whenever the node is not drained.
    pub(super) async fn assist(self: Arc<Self>, run: RunName) {
        let failure = loop {
            self.cluster.drains.until_resumed().await;
            if let Err(failure) = self.assist_until_drained(&run).await {
                break failure;
            }
        };
        if self.cluster.drains.check_not_stopping().is_ok() {
            let text = format!("run {run} cannot be assisted: {failure}");
            self.cluster.events.log(Level::Error, "assist_failed", text);
        }
    }

    /// Attaches an auxiliary member, and takes one step after another with it.
    async fn assist_until_drained(self: &Arc<Self>, run: &RunName) -> Result<(), Failure> {
        let mut spec = MemberSpec::auxiliary(run.clone());
        // The node's plain name stays free for its trainer.
        spec.resume.name = Some(MemberName::nth(&self.cluster.node.name, 0));
        let buffers = None;
        let mut membership = self.attach(spec, buffers).await?;
        let options = StepOptions {
            timeout: Some(Duration::from_secs(86_400)),
            ..StepOptions::default()
        };
        loop {
            // Only a trainer numbers its starts.
            let start_number = None;
            let step = self.start_step(&membership.info.id, options.clone(), start_number)?;
            let stop_early = |_: &StepStatus| false;
            let ended = tokio::select! {
                biased;
                () = membership.drained() => return Ok(()),
                ended = self.wait(&step.id, Duration::MAX, stop_early) => ended?,
            };
            if !matches!(ended.outcome, Some(Outcome::Done(_))) {
                clock::sleep(AUXILIARY_BACKOFF).await;
            }
        }
    }

    /// Takes a member out of its run. One whose agent is drained or stopped is only suspended,
    /// since it will come back.
    fn detach(&self, info: &MemberInfo, reason: LeaveReason) {
        self.drive_machine(|machine, now| match reason {
            LeaveReason::Drained | LeaveReason::AgentStopped => {
                machine.suspend(now, &info.id, reason.as_str())
            }
            _ => machine.detach(now, &info.id, reason.as_str()),
        });
        let was_attached = self.state.lock().local_members.remove(&info.id).is_some();
        if was_attached {
            self.round_log.detached((&info.run, &info.name), reason);
        }
    }

    fn is_exchanging(&self, info: &MemberInfo) -> bool {
        let status = self.drive_machine(|machine, now| machine.member(now, &info.id));
        let step = status.ok().and_then(|status| status.step);
        step.is_some_and(|step| step.stage == Stage::RunningAllreduce)
    }
}
