//! What averaging provides for other services: [`IdSource`] for sharing, [`AllReduce`] for jobs,
//! and [`RunTracker`] for training. The methods are documented with the traits, in
//! `framework::handles`.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_core::averaging::{
    Lineage, MemberInfo, MemberSpec, MemberStatus, Outcome, RunRecord, RunView, StepOptions,
    StepStatus, StoredCheckpoint,
};
use zwerm_core::cluster::{Duration, MemberId, Position, RunName};
use zwerm_local::Buffers;
use zwerm_proto::{Failure, FailureKind};

use super::{AveragingService, to_failure};
use crate::services::framework::LeaveReason;
use crate::services::framework::handles::{AllReduce, IdSource, RunTracker};

impl IdSource for AveragingService {
    fn next_serial(&self) -> u64 {
        self.drive_machine(|machine, _| machine.serial())
    }
}

impl AllReduce for AveragingService {
    /// Attaches a member, runs one step with it, and waits for that step's outcome.
    fn all_reduce(
        self: Arc<Self>,
        member: MemberSpec,
        buffers: Arc<Buffers>,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, Result<Outcome, Failure>> {
        let averaging = async move {
            // Dropping `membership` leaves the run: when this future ends, or is dropped.
            let mut membership = self.attach(member, Some(buffers)).await?;
            membership.leave_reason = LeaveReason::JobEnded;
            let options = StepOptions {
                timeout,
                allow_retries: false,
                ..StepOptions::default()
            };
            // Only a trainer numbers its starts.
            let start_number = None;
            let step = self.start_step(&membership.info.id, options, start_number)?;
            let stop_early = |_: &StepStatus| false;
            let ended = self.wait(&step.id, Duration::MAX, stop_early).await?;
            // `wait` gives no outcome only if its own limit passes, which here is a century. The
            // step's `timeout` ends it with `Outcome::TimedOut` instead.
            ended
                .outcome
                .ok_or_else(|| FailureKind::TimedOut.because("the step has not ended"))
        };
        averaging.boxed()
    }
}

impl RunTracker for AveragingService {
    fn members(&self) -> Vec<MemberInfo> {
        self.read(|machine, _| machine.infos())
    }

    fn member(&self, id: &MemberId) -> Result<MemberStatus, Failure> {
        self.read(|machine, now| machine.member(now, id))
            .map_err(to_failure)
    }

    fn run_view(&self, id: &MemberId, supposed: Option<Position>) -> Result<RunView, Failure> {
        self.read(|machine, _| machine.run_view_at(id, supposed))
            .map_err(to_failure)
    }

    fn can_donate(&self, donor: &MemberId, joiner: &MemberId) -> Option<bool> {
        self.read(|machine, _| machine.can_donate(donor, joiner))
    }

    fn is_following(&self, run: &RunName, member: &MemberId) -> bool {
        self.read(|machine, _| machine.is_following(run, member))
    }

    fn tip(&self, run: &RunName) -> Option<Position> {
        self.read(|machine, _| machine.tip(run).cloned())
    }

    fn records(&self) -> Vec<RunRecord> {
        self.read(|machine, _| machine.records().to_vec())
    }

    fn declare(&self, id: &MemberId, lineage: Lineage) -> Result<(), Failure> {
        self.apply_request(|machine, now| machine.declare(now, id, lineage))
    }

    fn set_checkpoints(&self, checkpoints: Vec<StoredCheckpoint>) {
        self.drive_machine(|machine, now| machine.set_stored(now, checkpoints));
    }

    fn end_run(&self, run: &RunName, position: &Position) {
        self.drive_machine(|machine, now| machine.end_run(now, run, position));
    }

    fn forget_run(&self, run: &RunName) -> Result<(), Failure> {
        self.drive_machine(|machine, now| machine.forget_run(now, run));
        self.save_records()
    }
}
