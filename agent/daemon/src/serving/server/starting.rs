//! Starting a server's worker and hearing what it makes of the model, for good or for a dry run.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::serving::Progress;
use zwerm_proto::console::Said;
use zwerm_proto::serving::ServeJob;
use zwerm_proto::worker::{Description, FromWorker};
use zwerm_proto::{Failure, FailureKind};

use super::reservation::Described;
use crate::serving::Serving;
use crate::serving::pipe::{News, Pipe, Task};
use crate::stream::Stream;

/// A node's further CPU workers are `cpu:1`, `cpu:2` and so on.
pub fn is_cpu(device: &str) -> bool {
    device.starts_with("cpu")
}

/// Among how many of this job's workers the CPU is divided.
pub fn cpu_sharers(job: &ServeJob) -> usize {
    (job.devices.iter().filter(|device| is_cpu(device)).count()).max(1)
}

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

    /// Says what each device would hold. It fetches no weights.
    pub fn check_fit(self: &Arc<Self>, job: ServeJob) -> Stream {
        let serving = self.clone();
        let wait = || "its worker to read the model's description".to_owned();
        let check = async move |said: mpsc::Sender<Said>| {
            job.check().map_err(Failure::usage)?;
            for (index, device) in serving.devices(&job).await?.iter().enumerate() {
                let (pipe, mut news) = serving.start_server(&job, device)?;
                let description = described(&mut news, |_, _| {}).await?;
                let mut worker = Described {
                    pipe: &pipe,
                    news: &mut news,
                    description: &description,
                };
                let planned = serving.plan_memory(&job, device, index == 0, &mut worker);
                said.send(Said::Fit(planned.await?.fit)).await.ok();
            }
            Ok(())
        };
        Stream::spawn(&self.bulk, 1, wait, check)
    }
}
