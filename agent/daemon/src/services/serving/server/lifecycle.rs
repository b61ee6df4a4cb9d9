//! A server's lifecycle: it runs one worker after another, until it is stopped or a restart cannot
//! help.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Level, Moment, ServerId};
use zwerm_core::serving::{Blocks, ModelFingerprint, Progress, Server, ServerState, WeightsInfo};
use zwerm_proto::serving::Fit;
use zwerm_proto::worker::{Description, FromWorker, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use super::LocalServer;
use super::moving::SpanMover;
use super::reservation::StartedWorker;
use super::starting::read_description;
use crate::node::clock;
use crate::node::supervisor::{Ending, Exit, Supervised, supervise};
use crate::services::serving::worker::{Worker, WorkerEvent};
use crate::services::serving::{Serving, TICK};

/// A worker that stays frozen this long is replaced.
const FROZEN_TIMEOUT: Duration = Duration::from_secs(60);

enum WorkerExit {
    /// Another worker may do better.
    Lost(String),
    Failed(Failure),
}

impl From<Failure> for WorkerExit {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A server's workers, as the supervisor sees them.
struct ServerWorkers<'a> {
    local_server: &'a LocalServer,
    serving: &'a Serving,
    /// What the first worker found to fit on the device, once it has been measured.
    measured_fit: Option<Fit>,
}

impl Supervised for ServerWorkers<'_> {
    type Output = Failure;

    async fn run(&mut self) -> Exit<Failure> {
        tokio::select! {
            Err(end) = self.local_server.run_worker(self.serving, &mut self.measured_fit) => match end {
                WorkerExit::Lost(cause) => Exit::Crashed(cause),
                WorkerExit::Failed(failure) => Exit::Final(failure),
            },
            () = self.local_server.hung.notified() => Exit::Crashed("its worker has stopped answering".to_owned()),
        }
    }

    fn crashed(&mut self, cause: String) {
        let Self {
            local_server,
            serving,
            ..
        } = self;
        if local_server.status().state == ServerState::Draining {
            serving.remove_server(local_server);
        }
        let text = format!(
            "{}, a server of {}, is restarted: {cause}",
            local_server.status().label(),
            local_server.job.model
        );
        serving
            .cluster
            .events
            .log(Level::Warning, "worker_failed", text);
        local_server.clear_worker(ServerState::Restarting, cause);
        serving.notify_changed();
    }

    fn restarting(&mut self) {
        self.local_server.state.lock().status.restarts += 1;
    }
}

impl LocalServer {
    /// Returns when the server is stopped, has been drained, or has failed for good.
    pub async fn run(self: Arc<Self>, serving: Arc<Serving>) {
        let workers = ServerWorkers {
            local_server: &self,
            serving: &serving,
            measured_fit: None,
        };
        let is_drained = || {
            let state = self.state.lock();
            state.status.state == ServerState::Draining && state.sessions.is_empty()
        };
        let drained = async {
            while !is_drained() {
                clock::sleep(TICK).await;
            }
        };
        tokio::select! {
            ending = supervise(workers, &self.stop) => match ending {
                Ending::Final(failure) => self.fail(&serving, &failure),
                Ending::GaveUp(cause) => self.fail(&serving, &FailureKind::Failed.because(cause)),
                Ending::Stopped => {}
            },
            () = drained => serving.remove_server(&self),
            () = self.stop.cancelled() => {}
        }
    }

    /// Starts a worker, reserves its memory and, if it is the first, measures its speed. It then
    /// keeps the worker on the span that the server should hold. Only an error ends it.
    async fn run_worker(
        &self,
        serving: &Serving,
        measured_fit: &mut Option<Fit>,
    ) -> Result<Infallible, WorkerExit> {
        // A GPU that drops out renumbers those after it, so later workers go by the UUID.
        let status = self.status();
        let (worker, mut events) =
            serving.start_server_worker(&self.job, &status.gpu.unwrap_or(status.device))?;
        self.state.lock().status.pid = Some(worker.pid);
        let description = read_description(&mut events, |text, progress| {
            self.set_progress(serving, text, progress)
        })
        .await;
        // If an earlier worker got this far, a failure is worth another try.
        let description = match description {
            Err(failure) if measured_fit.is_some() => {
                return Err(WorkerExit::Lost(failure.message));
            }
            description => description?,
        };
        self.check_model_unchanged(&description)?;
        self.record_description(serving, &description);
        let started = StartedWorker {
            worker: &worker,
            events: &mut events,
            description: &description,
        };
        let fit = match serving.reserve(self, started).await {
            Err(failure) if measured_fit.is_some() => {
                return Err(WorkerExit::Lost(failure.message));
            }
            fit => fit?,
        };
        let mut bandwidth = None;
        if measured_fit.is_none() {
            self.set_progress(serving, "measuring its link".to_owned(), None);
            bandwidth = serving.bandwidth().await;
            self.set_progress(serving, "measuring its speed".to_owned(), None);
            worker.send(ToWorker::Measure(fit.room)).await;
        }
        self.state.lock().worker = Some(worker.clone());
        self.attend_to_worker(serving, &worker, &mut events, fit, bandwidth, measured_fit)
            .await
    }

    /// Follows a started worker's events, and tells it which spans to hold. `fit` is stored in
    /// `measured_fit`, and `bandwidth` is announced, once the worker has measured its speed.
    async fn attend_to_worker(
        &self,
        serving: &Serving,
        worker: &Worker,
        events: &mut mpsc::Receiver<WorkerEvent>,
        fit: Fit,
        bandwidth: Option<u64>,
        measured_fit: &mut Option<Fit>,
    ) -> Result<Infallible, WorkerExit> {
        let mut mover = SpanMover::new(fit.clone());
        let mut changes = serving.changed.subscribe();
        let mut frozen_since = None::<Moment>;
        loop {
            let servers = serving.servers(&self.job.model);
            self.check_weights(serving, &servers)?;
            let is_frozen = frozen_since.is_some();
            if measured_fit.is_some()
                && let Some(spans) = mover.update(self, serving, &servers, is_frozen)
            {
                worker.send(ToWorker::Hold(spans)).await;
            }
            if frozen_since.is_some_and(|since| clock::now() - since >= FROZEN_TIMEOUT) {
                return Err(WorkerExit::Lost(format!(
                    "its worker was frozen for {FROZEN_TIMEOUT}"
                )));
            }
            let event = tokio::select! {
                Some(event) = events.recv() => event,
                _ = changes.changed() => continue,
                () = clock::sleep(TICK) => continue,
            };
            match event {
                WorkerEvent::Ended(cause) => return Err(WorkerExit::Lost(cause)),
                WorkerEvent::Frozen if measured_fit.is_none() => {
                    return Err(WorkerExit::Lost("its worker froze".to_owned()));
                }
                WorkerEvent::Frozen => frozen_since = Some(clock::now()),
                WorkerEvent::Thawed => frozen_since = None,
                WorkerEvent::Message(FromWorker::Failed(failure)) => return Err(failure.into()),
                WorkerEvent::Message(FromWorker::Doing(text, progress)) => {
                    self.set_progress(serving, text, progress)
                }
                WorkerEvent::Message(FromWorker::Measured(rate)) => {
                    self.announce_capacity(measured_fit.insert(fit.clone()), rate);
                    self.set_bandwidth(bandwidth);
                    serving.notify_changed();
                }
                WorkerEvent::Message(FromWorker::Held(spans, fingerprint)) => {
                    self.state.lock().fingerprint = Some(fingerprint);
                    mover.held(spans);
                }
                WorkerEvent::Message(FromWorker::NotHeld(failure)) => {
                    mover.not_held(self, serving, failure)?
                }
                WorkerEvent::Message(_) => {}
            }
        }
    }

    /// Stores a new worker's fingerprint, and fails if it differs from the last worker's.
    fn check_model_unchanged(&self, description: &Description) -> Result<(), Failure> {
        let earlier = self
            .state
            .lock()
            .fingerprint
            .replace(description.fingerprint.clone());
        if let Some(difference) =
            earlier.and_then(|earlier| earlier.difference(&description.fingerprint))
        {
            let text = format!("the model has changed since this server started, in {difference}");
            return Err(FailureKind::Failed.because(text));
        }
        Ok(())
    }

    fn record_description(&self, serving: &Serving, description: &Description) {
        let state = &mut *self.state.lock();
        state.status.gpu = description.gpu.clone();
        state.status.weights = Some(description.weights.clone());
        state.fallbacks = description.fallbacks.clone();
        serving.log_fallbacks(&state.status.label(), &self.job.model, description);
    }

    fn set_progress(&self, serving: &Serving, text: String, progress: Option<Progress>) {
        let status = &mut self.state.lock().status;
        status.text = text;
        status.progress = progress;
        serving.cluster.announcements.announce_soon();
    }

    /// Announces how many blocks the server can hold and how fast it is, so that it gets a span.
    fn announce_capacity(&self, fit: &Fit, rate: f64) {
        let state = &mut *self.state.lock();
        let fits = |span: &Blocks| fit.shape.all().covers(*span) && span.len() == fit.length;
        let resumed = state.last_span.filter(fits);
        let status = &mut state.status;
        status.target = self.job.span.or(resumed);
        status.reason = if status.pinned {
            "it is pinned"
        } else {
            "it resumed"
        }
        .to_owned();
        status.shape = Some(fit.shape.clone());
        status.length = fit.length;
        status.room = fit.room;
        status.token_bytes = fit.token_bytes;
        status.speed.compute = rate;
        status.pace = rate.recip();
        status.text = "waiting for its span".to_owned();
        status.progress = None;
    }

    /// Fails if this server's weights differ from those of a senior server. One that has served is
    /// senior, and then the one with the lower id. A server that must give way itself displaces
    /// nobody.
    fn check_weights(&self, serving: &Serving, servers: &[Server]) -> Result<(), Failure> {
        let Some((id, own_weights)) = self.fingerprint() else {
            return Ok(());
        };
        let others = servers
            .iter()
            .filter(|s| s.state.serves_now_or_soon() && s.id != id);
        let mut senior: Vec<_> = others
            .map(|other| (other, serving.weights_of(&other.id)))
            .collect();
        let rank = |id: &ServerId, weights: Option<&WeightsInfo>| {
            (
                !weights.is_some_and(|weights| weights.has_served),
                id.clone(),
            )
        };
        senior.retain(|(other, weights)| {
            rank(&other.id, weights.as_ref()) < rank(&id, Some(&own_weights))
        });
        senior.sort_by_key(|(other, weights)| rank(&other.id, weights.as_ref()));
        let mut accepted = Vec::<ModelFingerprint>::new();
        for (other, weights) in senior {
            let theirs = match weights {
                Some(weights) => weights.fingerprint,
                // Its fingerprint is not known yet, and may displace later ones. This server can
                // wait until it has a span.
                None if self.state.lock().status.target.is_none() => break,
                None => continue,
            };
            if accepted
                .iter()
                .any(|fingerprint| fingerprint.difference(&theirs).is_some())
            {
                continue;
            } else if let Some(difference) = own_weights.fingerprint.difference(&theirs) {
                let text = format!(
                    "its weights are not those of {}: they differ in {difference}",
                    other.label()
                );
                return Err(FailureKind::Failed.because(text).hint(
                    "give every node the same files, or stop the model's other servers first",
                ));
            }
            accepted.push(theirs);
        }
        Ok(())
    }
}
