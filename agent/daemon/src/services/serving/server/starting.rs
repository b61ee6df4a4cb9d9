//! Starts a server's worker, and reads its description of the model.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::serving::Progress;
use zwerm_proto::serving::ServeJob;
use zwerm_proto::worker::{Description, FromWorker};
use zwerm_proto::{Failure, FailureKind};

use super::devices::{cpu_sharers, is_cpu};
use crate::services::serving::Serving;
use crate::services::serving::worker::{Worker, WorkerEvent, WorkerSpec};

/// The next message of a worker that is starting. It is an error if the worker fails, exits or
/// freezes.
pub async fn next_message(events: &mut mpsc::Receiver<WorkerEvent>) -> Result<FromWorker, Failure> {
    loop {
        match events.recv().await {
            Some(WorkerEvent::Message(FromWorker::Failed(failure))) => return Err(failure),
            Some(WorkerEvent::Message(message)) => return Ok(message),
            Some(WorkerEvent::Ended(cause)) => return Err(FailureKind::Failed.because(cause)),
            Some(WorkerEvent::Frozen) | None => {
                return Err(FailureKind::Failed.because("its worker froze as it started"));
            }
            Some(WorkerEvent::Thawed) => {}
        }
    }
}

/// Waits for a worker's description of its model. `on_progress` is told of its progress meanwhile.
pub async fn read_description(
    events: &mut mpsc::Receiver<WorkerEvent>,
    mut on_progress: impl FnMut(String, Option<Progress>),
) -> Result<Description, Failure> {
    loop {
        match next_message(events).await? {
            FromWorker::Described(description) => return Ok(*description),
            FromWorker::Doing(text, progress) => on_progress(text, progress),
            _ => {}
        }
    }
}

impl Serving {
    /// Starts a worker that will serve blocks of the job's model, and returns it with its events.
    /// `device` is `cpu`, `cuda:N` or a GPU's UUID.
    pub(super) fn start_server_worker(
        &self,
        job: &ServeJob,
        device: &str,
    ) -> Result<(Arc<Worker>, mpsc::Receiver<WorkerEvent>), Failure> {
        self.start_worker(WorkerSpec {
            role: "serve",
            model: &job.model,
            device: if is_cpu(device) { "cpu" } else { device }.to_owned(),
            precision: job.precision,
            threads: job.threads,
            workers_sharing_cpu: cpu_sharers(job),
        })
    }
}
