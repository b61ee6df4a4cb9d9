//! Reserves a server's memory before it is given a span, so that no byte is promised twice.
//!
//! A worker on a GPU allocates its share at once. Main memory is only taken as it is touched, and a
//! head starts with its first request, so what those have yet to take is counted here.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::Duration;
use zwerm_core::serving::{Server, ServerState};
use zwerm_local::memory;
use zwerm_proto::serving::{Fit, ServeJob};
use zwerm_proto::worker::{Description, FromWorker, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use super::LocalServer;
use super::devices::{cpu_sharers, is_cpu};
use super::fit::{fit, lower_budget};
use super::starting::next_message;
use crate::services::serving::Serving;
use crate::services::serving::worker::{Worker, WorkerEvent};

/// Other servers wait while a worker answers, so it has this long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Reservation {
    pub fit: Fit,
    /// For the model's head, if this server's device is the one that it will use.
    head_bytes: u64,
    /// The process id of the last worker that has allocated it.
    taken_by: Option<u32>,
}

impl Reservation {
    /// The server's memory now. That is more than was reserved while it moves, or covers a hole.
    fn bytes(&self, status: &Server) -> u64 {
        let spans = [status.target, status.span, status.former];
        let is_held = |&block: &usize| spans.iter().flatten().any(|span| span.has(block));
        let held = self.fit.shape.all().range().filter(is_held).count() as u64;
        let in_use = held * self.fit.block_bytes + status.cache_total;
        in_use.min(self.fit.memory).max(self.fit.reserved())
    }
}

/// A worker that has described its model.
pub struct StartedWorker<'a> {
    pub worker: &'a Worker,
    pub events: &'a mut mpsc::Receiver<WorkerEvent>,
    pub description: &'a Description,
}

impl StartedWorker<'_> {
    async fn ask(&mut self, request: ToWorker) -> Result<FromWorker, Failure> {
        self.worker.send(request).await;
        let answer = tokio::time::timeout(ANSWER_TIMEOUT.into(), next_message(self.events)).await;
        let silent = format!("its worker did not answer for {ANSWER_TIMEOUT}");
        answer.map_err(|_| FailureKind::Failed.because(silent))?
    }
}

impl Serving {
    /// Works out the server's share of the memory that is free now, without taking it.
    pub(super) async fn plan_memory(
        &self,
        job: &ServeJob,
        device: &str,
        has_head: bool,
        worker: &mut StartedWorker<'_>,
    ) -> Result<Reservation, Failure> {
        let FromWorker::Free(free) = worker.ask(ToWorker::ReadFree).await? else {
            return Err(FailureKind::Failed.because("its worker is of another release"));
        };
        let description = worker.description;
        let head_bytes = if has_head { description.head_bytes } else { 0 };
        let others = self.other_servers_on(job, device);
        let promised: u64 = others
            .iter()
            .map(|local_server| self.outstanding(local_server))
            .sum();
        let sharers = if is_cpu(device) { cpu_sharers(job) } else { 1 };
        let share = free.saturating_sub(promised) / sharers as u64;
        let fit = fit(job, device, description, share.saturating_sub(head_bytes))?;
        Ok(Reservation {
            fit,
            head_bytes,
            taken_by: None,
        })
    }

    /// Has the worker allocate the server's share. A restarted worker takes what the first one had.
    pub(super) async fn reserve(
        &self,
        local_server: &LocalServer,
        mut worker: StartedWorker<'_>,
    ) -> Result<Fit, Failure> {
        let _turn = self.reserving.lock().await;
        let earlier = local_server.state.lock().reservation.clone();
        let Description {
            block_bytes,
            token_bytes,
            ..
        } = *worker.description;
        let mut reservation = match earlier {
            Some(Reservation { fit, .. })
                if (fit.block_bytes, fit.token_bytes) != (block_bytes, token_bytes) =>
            {
                let cause = "its new worker computes another way, and needs other memory";
                return Err(FailureKind::Failed.because(cause));
            }
            Some(earlier) => earlier,
            None => {
                let device = local_server.status().device;
                let has_head = (self.server_beside_head(&local_server.job.model))
                    .is_some_and(|other| other.id == local_server.id);
                let planned =
                    (self.plan_memory(&local_server.job, &device, has_head, &mut worker)).await?;
                for other in self.other_servers_on(&local_server.job, &device) {
                    other.release_unreserved();
                }
                self.notify_changed();
                planned
            }
        };
        let fit = reservation.fit.clone();
        let bytes = reservation.bytes(&local_server.status());
        worker.ask(ToWorker::Reserve(bytes)).await?;
        reservation.taken_by = Some(worker.worker.pid);
        local_server.state.lock().reservation = Some(reservation);
        Ok(fit)
    }

    /// The servers of other models on that device.
    fn other_servers_on(&self, job: &ServeJob, device: &str) -> Vec<Arc<LocalServer>> {
        let mut local_servers = self.local_servers();
        local_servers.retain(|local_server| {
            let status = local_server.status();
            let is_here = status.device == device || (is_cpu(&status.device) && is_cpu(device));
            is_here && status.model != job.model && status.state != ServerState::Failed
        });
        local_servers
    }

    /// What that server has been promised of its device, and has not taken yet.
    fn outstanding(&self, local_server: &LocalServer) -> u64 {
        let status = local_server.status();
        let Some(reservation) = local_server.state.lock().reservation.clone() else {
            return 0;
        };
        let promised = reservation.bytes(&status);
        let untaken = match status.pid {
            Some(pid) if is_cpu(&status.device) => promised.saturating_sub(memory::resident(pid)),
            Some(_) if status.pid == reservation.taken_by => 0,
            _ => promised,
        };
        match self.is_head_ready(&status.model) {
            true => untaken,
            false => untaken + reservation.head_bytes,
        }
    }
}

impl LocalServer {
    /// Gives up the memory that it has neither reserved nor used, so that another model can have
    /// it.
    fn release_unreserved(&self) {
        let state = &mut *self.state.lock();
        if let Some(reservation) = &mut state.reservation {
            let bytes = reservation.bytes(&state.status);
            lower_budget(&mut reservation.fit, &self.job, bytes);
        }
    }
}
