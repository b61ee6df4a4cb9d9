//! Connects training to the rest of the agent: the hooks of [`Service`] and [`Observer`].

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_core::cluster::{Duration, HealthChange, NodeId, NodeName, RunName};
use zwerm_core::training::Status;
use zwerm_net::Channel;
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::console::{ReplyPart, Request};
use zwerm_proto::peer::{Announcement, Purpose, topic};

use super::trainer::TrainerSession;
use super::{TrainingService, commands};
use crate::cluster::Observer;
use crate::services::framework::handles::LossRecorder;
use crate::services::framework::{Caller, Handler, LocalSession, Service, Stream};

/// How long a stopping agent waits for its disk.
const SAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The least time between two announcements of curves, as a share of the summaries' interval. It is
/// just under 1, so that they go out with each summary.
const MIN_CURVE_GAP: f64 = 0.9;

impl Service for TrainingService {
    fn command(self: Arc<Self>, action: Action, _: Caller) -> Option<Handler> {
        commands::handler(self, action)
    }

    fn query(self: Arc<Self>, request: &Request) -> Option<Stream> {
        let Request::PastRuns { .. } = request else {
            return None;
        };
        let runs = commands::past_runs(&self);
        Some(Stream::once(ReplyPart::PastRuns { runs }))
    }

    fn accept(
        self: Arc<Self>,
        from: &NodeId,
        purpose: &Purpose,
        channel: Channel,
    ) -> Option<Channel> {
        match purpose {
            Purpose::State(request) => self.serve_joiner(from, request.clone(), channel),
            Purpose::Checkpoint(id) => self.checkpoints.serve_download(id.clone(), channel),
            _ => return Some(channel),
        }
        None
    }

    fn local_session(self: Arc<Self>, _: Option<i32>) -> Option<Box<dyn LocalSession>> {
        Some(Box::new(TrainerSession { service: self }))
    }

    fn drain(self: Arc<Self>) {
        self.builtins.suspend_all();
    }

    fn resume(self: Arc<Self>) -> Vec<Failure> {
        self.builtins.resume_all()
    }

    fn save(self: Arc<Self>) -> BoxFuture<'static, ()> {
        let saving = tokio::task::spawn_blocking(move || self.curves.save());
        tokio::time::timeout(SAVE_TIMEOUT.into(), saving)
            .map(drop)
            .boxed()
    }
}

impl Observer for TrainingService {
    fn announce(&self) {
        let announcements = &self.cluster.announcements;
        let attached = self.runs.members();
        let status = Status {
            builtin: self.builtins.status(),
            devices: self.workers.devices(),
            loading: self.retain_members(&attached),
        };
        announcements.announce(topic::TRAINING, &status);
        let is_attached = |run: &RunName| attached.iter().any(|member| member.run == *run);
        if let Some(curves) = self
            .curves
            .tick(announcements.interval() * MIN_CURVE_GAP, is_attached)
        {
            announcements.announce(topic::CURVES, &curves);
        }
        self.checkpoints.announce();
    }

    fn announced(&self, announcement: &Announcement) {
        self.checkpoints.announced(announcement);
    }

    fn health_changed(&self, _: &HealthChange) {
        self.checkpoints.review_soon();
    }

    fn records_changed(&self) {
        self.checkpoints.review_soon();
    }

    fn forget(&self, node: &NodeName) {
        self.checkpoints.forget_node(node);
    }
}

impl LossRecorder for TrainingService {
    fn record(&self, run: &RunName, compute_time: Duration, samples: f64, loss: Option<f64>) {
        self.curves.record(run, compute_time, samples, loss);
    }
}
