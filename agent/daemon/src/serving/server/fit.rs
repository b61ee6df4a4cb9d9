//! How many blocks a device has room for.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::count;
use zwerm_core::serving::Progress;
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Fit, ServeJob};
use zwerm_proto::units::show_size;
use zwerm_proto::worker::{Description, FromWorker};
use zwerm_proto::{Failure, FailureKind};

use crate::memory;
use crate::serving::Serving;
use crate::serving::pipe::{News, Pipe, Task};
use crate::stream::Stream;

/// The share of free memory that a server takes. The rest is for activations and for loading.
const SHARE: f64 = 0.8;
/// A span leaves room for the cache of this many tokens, or of one whole context if that is less.
const CACHED_TOKENS: usize = 4_096;

/// `sharers` is the number of this job's workers on the CPU.
pub fn fit(
    job: &ServeJob,
    device: &str,
    described: &Description,
    sharers: usize,
) -> Result<Fit, Failure> {
    let Description {
        shape,
        block_bytes,
        token_bytes,
        ..
    } = described.clone();
    let free = described
        .free
        .or_else(|| Some(memory::free().ok()? / sharers as u64));
    let free = free.unwrap_or(u64::MAX);
    let memory = job
        .memory
        .map_or((free as f64 * SHARE) as u64, |given| given.min(free));
    let cache = token_bytes * CACHED_TOKENS.min(shape.context) as u64;
    let (fixed, each) = job
        .cache
        .map_or((0, block_bytes.saturating_add(cache)), |all| {
            (all, block_bytes)
        });
    let room = (memory.saturating_sub(fixed) / each.max(1)).min(shape.blocks as u64) as usize;
    let (blocks, length) = (shape.blocks, job.span.map(|span| span.len()).or(job.blocks));
    if job.span.is_some_and(|span| span.end > blocks) || length > Some(blocks) {
        return Err(
            FailureKind::Usage.because(format!("the model has only {}", count(blocks, "block")))
        );
    }
    let length = length.unwrap_or(room.max(1));
    if length > room {
        let (needed, has) = (
            show_size(fixed.saturating_add(each.saturating_mul(length as u64))),
            show_size(memory),
        );
        let text = format!(
            "it does not fit: {} and the cache need {needed}, and {device} has {has} to give",
            count(length, "block")
        );
        return Err(FailureKind::Failed
            .because(text)
            .hint("try fewer --blocks, --dtype int8, a smaller --cache or more --memory"));
    }
    Ok(Fit {
        device: device.to_owned(),
        shape,
        memory,
        block_bytes,
        token_bytes,
        room,
        length,
    })
}

/// Waits for a worker's first word on its model.
pub async fn described(
    news: &mut mpsc::Receiver<News>,
    mut doing: impl FnMut(String, Option<Progress>),
) -> Result<Description, Failure> {
    loop {
        match news.recv().await {
            Some(News::Word(FromWorker::Described(described))) => return Ok(described),
            Some(News::Word(FromWorker::Doing(text, progress))) => doing(text, progress),
            Some(News::Word(FromWorker::Failed(failure))) => return Err(failure),
            Some(News::Ended(cause)) => return Err(FailureKind::Failed.because(cause)),
            Some(News::Frozen(true)) | None => {
                return Err(FailureKind::Failed.because("its worker froze as it started"));
            }
            Some(_) => {}
        }
    }
}

pub fn sharers(job: &ServeJob) -> usize {
    (job.devices.iter().filter(|device| *device == "cpu").count()).max(1)
}

impl Serving {
    pub(super) fn start_server(
        &self,
        job: &ServeJob,
        device: &str,
    ) -> Result<(Arc<Pipe>, mpsc::Receiver<News>), Failure> {
        self.start_worker(Task {
            role: "serve",
            model: &job.model,
            device: if device.starts_with("cpu") {
                "cpu"
            } else {
                device
            }
            .to_owned(),
            precision: job.precision,
            threads: job.threads,
            sharers: sharers(job),
        })
    }

    /// Says what each device would hold. It fetches no weights.
    pub fn check_fit(self: &Arc<Self>, job: ServeJob) -> Stream {
        let serving = self.clone();
        let wait = || "its worker to read the model's description".to_owned();
        Stream::spawn(
            &self.bulk,
            1,
            wait,
            async move |said: mpsc::Sender<Said>| {
                job.check().map_err(Failure::usage)?;
                for device in serving.devices(&job).await? {
                    let (_pipe, mut news) = serving.start_server(&job, &device)?;
                    let described = described(&mut news, |_, _| {}).await?;
                    said.send(Said::Fit(fit(&job, &device, &described, sharers(&job))?))
                        .await
                        .ok();
                }
                Ok(())
            },
        )
    }
}
