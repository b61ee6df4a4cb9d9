//! Starting a member's step, abandoning one, and waiting for one.

use zwerm_core::averaging::{StepOptions, StepStatus};
use zwerm_core::cluster::{Duration, MemberId, StepId};
use zwerm_proto::{Failure, FailureKind};

use super::{AveragingService, Start, to_failure};
use crate::node::clock;

impl AveragingService {
    /// Starts a step of the member. With the trainer's `number` for this start, it is refused if
    /// the trainer has already abandoned it.
    pub(super) fn start_step(
        &self,
        member: &MemberId,
        options: StepOptions,
        number: Option<u64>,
    ) -> Result<StepStatus, Failure> {
        self.cluster.drains.check_not_stopping()?;
        if number.is_some() && self.last_start_number(member) >= number {
            return Err(FailureKind::Failed.because("that step was abandoned before it began"));
        }
        let status = self.apply_request(|machine, now| {
            let step = machine.start(now, member, options)?;
            machine.step(now, &step)
        })?;
        if let Some(number) = number
            && let Some(local_member) = self.state.lock().local_members.get_mut(member)
        {
            let step = Some(status.id.clone());
            local_member.last_start = Some(Start { number, step });
        }
        Ok(status)
    }

    /// Returns the step of that start if it has begun. Otherwise, it makes sure that it never does.
    pub(super) fn abandon(&self, member: &MemberId, number: u64) -> Option<StepId> {
        let mut state = self.state.lock();
        let last_start = &mut state.local_members.get_mut(member)?.last_start;
        match last_start {
            Some(last) if last.number == number => last.step.clone(),
            Some(last) if last.number > number => None,
            _ => {
                *last_start = Some(Start { number, step: None });
                None
            }
        }
    }

    /// Waits until the step ends, or `is_ready` holds, or `timeout` has passed. Only in the first
    /// case does the status have an outcome. It checks again whenever the step is triggered,
    /// changed or cancelled.
    pub(super) async fn wait(
        &self,
        step: &StepId,
        timeout: Duration,
        is_ready: impl Fn(&StepStatus) -> bool,
    ) -> Result<StepStatus, Failure> {
        let deadline = clock::now() + timeout;
        loop {
            let now = clock::now();
            let mut changes = {
                let state = &mut *self.state.lock();
                let status = state.machine.step(now, step).map_err(to_failure)?;
                if status.outcome.is_some() || is_ready(&status) || now >= deadline {
                    return Ok(status);
                }
                state.waiters.entry(step.clone()).or_default().subscribe()
            };
            tokio::time::timeout((deadline - now).into(), changes.changed())
                .await
                .ok();
        }
    }

    fn last_start_number(&self, member: &MemberId) -> Option<u64> {
        let state = self.state.lock();
        Some(state.local_members.get(member)?.last_start.as_ref()?.number)
    }
}
