//! Connects jobs to the rest of the agent: the hooks of [`Service`] and [`Observer`].

use std::sync::Arc;

use zwerm_core::cluster::NodeId;
use zwerm_net::Channel;
use zwerm_proto::FailureKind;
use zwerm_proto::command::{Action, Source};
use zwerm_proto::data::Task;
use zwerm_proto::peer::Purpose;

use super::JobService;
use crate::cluster::Observer;
use crate::services::framework::{Caller, Handler, Service};

impl Service for JobService {
    fn command(self: Arc<Self>, action: Action, _: Caller) -> Option<Handler> {
        let node = self.cluster.node.name.clone();
        Some(match action {
            Action::Allreduce(job) => {
                let source = job.source.clone();
                let answer = format!("started job {} on {node}", job.id);
                let start = move || self.start_allreduce(job).map(|()| answer);
                match source {
                    Source::File { input, output, .. } => {
                        Handler::blocking_on(vec![input, output], start)
                    }
                    _ => Handler::immediate(start),
                }
                .refused_when_drained()
            }
            Action::Data(mut job) => {
                let paths = job
                    .task
                    .paths(&node)
                    .into_iter()
                    .map(|path| path.display().to_string())
                    .collect();
                let is_scatter = matches!(job.task, Task::Scatter(_));
                let answer = format!("started job {} on {node}", job.id);
                let handler =
                    Handler::blocking_on(paths, move || self.start_data(*job).map(|()| answer));
                // A drained node still takes a scatter, since that is how its data leaves it.
                if is_scatter {
                    handler
                } else {
                    handler.refused_when_drained()
                }
            }
            Action::CancelJob { job } => Handler::immediate(move || match self.cancel(&job) {
                true => Ok(format!("cancelled job {job} on {node}")),
                false => {
                    Err(FailureKind::Failed.because(format!("job {job} is not running on {node}")))
                }
            }),
            Action::AskData { query } => Handler::streamed(move || self.answer_query(query)),
            _ => return None,
        })
    }

    fn accept(
        self: Arc<Self>,
        from: &NodeId,
        purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        let Purpose::Scatter { job } = purpose else {
            return Some(channel);
        };
        self.accept_receiver(&from.name, job, channel);
        None
    }
}

impl Observer for JobService {
    fn announce(&self) {
        self.announce_jobs();
    }
}
