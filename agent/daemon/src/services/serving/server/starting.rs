//! Starting a server's worker and hearing what it makes of the model.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::serving::Progress;
use zwerm_proto::serving::ServeJob;
use zwerm_proto::worker::{Description, FromWorker};
use zwerm_proto::{Failure, FailureKind};

use super::devices::{cpu_sharers, is_cpu};
use crate::services::serving::Serving;
use crate::services::serving::pipe::{News, Pipe, Task};

/// Of a worker that is starting.
pub async fn next_word(news: &mut mpsc::Receiver<News>) -> Result<FromWorker, Failure> {
    loop {
        match news.recv().await {
            Some(News::Word(FromWorker::Failed(failure))) => return Err(failure),
            Some(News::Word(word)) => return Ok(word),
            Some(News::Ended(cause)) => return Err(FailureKind::Failed.because(cause)),
            Some(News::Frozen(true)) | None => {
                return Err(FailureKind::Failed.because("its worker froze as it started"));
            }
            Some(News::Frozen(false)) => {}
        }
    }
}

/// Waits for a worker's first word on its model.
pub async fn described(
    news: &mut mpsc::Receiver<News>,
    mut doing: impl FnMut(String, Option<Progress>),
) -> Result<Description, Failure> {
    loop {
        match next_word(news).await? {
            FromWorker::Described(described) => return Ok(*described),
            FromWorker::Doing(text, progress) => doing(text, progress),
            _ => {}
        }
    }
}

impl Serving {
    /// `device` is `cpu`, `cuda:N` or a GPU's UUID.
    pub(super) fn start_server(
        &self,
        job: &ServeJob,
        device: &str,
    ) -> Result<(Arc<Pipe>, mpsc::Receiver<News>), Failure> {
        self.start_worker(Task {
            role: "serve",
            model: &job.model,
            device: if is_cpu(device) { "cpu" } else { device }.to_owned(),
            precision: job.precision,
            threads: job.threads,
            sharers: cpu_sharers(job),
        })
    }
}
