//! Checks whether a model would fit on this node, without serving it.

use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_proto::Failure;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::ServeJob;

use super::reservation::StartedWorker;
use super::starting::read_description;
use crate::services::framework::Stream;
use crate::services::serving::Serving;

impl Serving {
    /// Says what each device would hold. It fetches no weights.
    pub fn check_fit(self: &Arc<Self>, job: ServeJob) -> Stream {
        let serving = self.clone();
        let wait = || "its worker to read the model's description".to_owned();
        let check = async move |parts: mpsc::Sender<ReplyPart>| {
            job.check().map_err(Failure::usage)?;
            for (index, device) in serving.devices(&job).await?.iter().enumerate() {
                let (worker, mut events) = serving.start_server_worker(&job, device)?;
                let description = read_description(&mut events, |_, _| {}).await?;
                let mut started = StartedWorker {
                    worker: &worker,
                    events: &mut events,
                    description: &description,
                };
                let has_head = index == 0;
                let planned = serving.plan_memory(&job, device, has_head, &mut started);
                parts.send(ReplyPart::Fit(planned.await?.fit)).await.ok();
            }
            Ok(())
        };
        Stream::spawn(&self.bulk_runtime, 1, wait, check)
    }
}
