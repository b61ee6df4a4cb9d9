//! The heads of the models whose requests enter here. A head has the tokenizer, the embeddings and
//! the sampler. It is a worker of its own, so it outlives this node's servers, and a node that
//! serves no block can have one.

use std::sync::Arc;

use tokio::sync::watch;
use zwerm_core::cluster::{Duration, ModelName};
use zwerm_core::serving::{Fallback, ModelFingerprint, Server, ServerState};
use zwerm_proto::worker::Description;
use zwerm_proto::{Failure, FailureKind};

use super::requests::RequestHandle;
use crate::node::clock;
use crate::services::serving::Serving;
use crate::services::serving::server::{LocalServer, is_cpu, read_description};
use crate::services::serving::worker::{Worker, WorkerEvent, WorkerSpec};

/// A head ends when it has had no request for this long, unless its model has an endpoint here.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How often a head checks whether it is idle or outdated.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Follows the state of one head's worker.
pub struct Head {
    stage: watch::Receiver<Stage>,
}

#[derive(Clone)]
enum Stage {
    Starting(String),
    Ready(Arc<Worker>, Arc<Description>),
    Failed(Failure),
}

impl Serving {
    /// Waits for the model's head, and starts one if necessary. It fails if the head's weights are
    /// not those of the model's servers.
    pub(super) async fn head(
        self: &Arc<Self>,
        handle: &RequestHandle,
    ) -> Result<(Arc<Worker>, Arc<Description>), Failure> {
        let node = &self.cluster.node.name;
        let model = &handle.model;
        let server = self.reference_server(model)?;
        let fingerprint = self.weights_of(&server.id).map(|claim| claim.fingerprint);
        let head = self.get_or_start_head(&server, fingerprint.as_ref());
        let mut stage = head.stage.clone();
        loop {
            let now = stage.borrow_and_update().clone();
            match now {
                Stage::Starting(text) => {
                    handle.show_waiting_for(format!("the head on {node}: {text}"))
                }
                Stage::Failed(failure) => {
                    return Err(self.explain_head(model, failure));
                }
                Stage::Ready(worker, description) => {
                    return match fingerprint
                        .and_then(|fingerprint| fingerprint.difference(&description.fingerprint))
                    {
                        None => Ok((worker, description)),
                        Some(difference) => {
                            let failure = FailureKind::Failed.because(format!(
                                "{node} has other weights of {model} than {}: they differ in {difference}",
                                server.label()
                            ));
                            self.head_failed(model, &failure);
                            Err(failure)
                        }
                    };
                }
            }
            stage.changed().await.ok();
        }
    }

    /// The local server whose device and threads the model's head shares. With none, the head is on
    /// the CPU.
    pub(in crate::services::serving) fn server_beside_head(
        &self,
        model: &ModelName,
    ) -> Option<Arc<LocalServer>> {
        let mut local_servers = self.local_servers().into_iter();
        local_servers.find(|local_server| {
            local_server.job.model == *model && local_server.status().state != ServerState::Failed
        })
    }

    pub(in crate::services::serving) fn is_head_ready(&self, model: &ModelName) -> bool {
        let heads = self.entry.heads.lock();
        (heads.get(model)).is_some_and(|head| matches!(*head.stage.borrow(), Stage::Ready(..)))
    }

    pub(in crate::services::serving) fn head_fallbacks(&self) -> Vec<Fallback> {
        let of_head = |(model, head): (&ModelName, &Arc<Head>)| match &*head.stage.borrow() {
            Stage::Ready(_, description) if !description.fallbacks.is_empty() => Some(Fallback {
                model: model.clone(),
                worker: "head".to_owned(),
                causes: description.fallbacks.clone(),
            }),
            _ => None,
        };
        self.entry.heads.lock().iter().filter_map(of_head).collect()
    }

    fn explain_head(&self, model: &ModelName, failure: Failure) -> Failure {
        let node = &self.cluster.node.name;
        let message = format!("{node} cannot run the head of {model}: {failure}");
        Failure { message, ..failure }
    }

    /// Starts the head now, so that an endpoint's first request need not wait for it.
    pub(in crate::services::serving) fn warm_head(self: &Arc<Self>, model: &ModelName) {
        if let Ok(server) = self.reference_server(model) {
            self.get_or_start_head(&server, None);
        }
    }

    /// Returns the head of that server's model, and starts one if there is none. A head that has
    /// ended, or whose weights do not match `fingerprint`, is replaced.
    fn get_or_start_head(
        self: &Arc<Self>,
        server: &Server,
        fingerprint: Option<&ModelFingerprint>,
    ) -> Arc<Head> {
        let is_usable = |head: &&Arc<Head>| match &*head.stage.borrow() {
            Stage::Starting(_) => true,
            Stage::Ready(worker, description) => {
                !worker.has_ended()
                    && fingerprint.is_none_or(|p| p.difference(&description.fingerprint).is_none())
            }
            Stage::Failed(_) => false,
        };
        let heads = &mut *self.entry.heads.lock();
        if let Some(head) = heads.get(&server.model).filter(is_usable) {
            return head.clone();
        }
        let (stage, receiver) = watch::channel(Stage::Starting("starting".to_owned()));
        let head = Arc::new(Head { stage: receiver });
        let serving = self.clone();
        let server = server.clone();
        heads.insert(server.model.clone(), head.clone());
        self.bulk_runtime.spawn(async move {
            let ended = serving.run_head(&server, &stage).await;
            if let Err(failure) = &ended {
                let model = &server.model;
                serving.head_failed(model, &serving.explain_head(model, failure.clone()));
            }
            stage.send_replace(Stage::Failed(
                ended
                    .err()
                    .unwrap_or(FailureKind::Failed.because("it has ended")),
            ));
            (serving.entry.heads.lock())
                .retain(|_, head| !matches!(*head.stage.borrow(), Stage::Failed(_)));
        });
        head
    }

    /// Runs the head's worker until it is lost, idle or outdated.
    async fn run_head(&self, server: &Server, stage: &watch::Sender<Stage>) -> Result<(), Failure> {
        let model = &server.model;
        let beside = self.server_beside_head(model);
        let gpu = beside.as_ref().map(|local_server| local_server.status());
        let gpu = gpu.filter(|status| !status.device.is_empty() && !is_cpu(&status.device));
        let (worker, mut events) = self.start_worker(WorkerSpec {
            role: "head",
            model,
            device: gpu.map_or("cpu".to_owned(), |status| {
                status.gpu.unwrap_or(status.device)
            }),
            precision: server.precision,
            threads: beside.and_then(|local_server| local_server.job.threads),
            workers_sharing_cpu: 1,
        })?;
        let show_progress = |text, progress: Option<zwerm_core::serving::Progress>| {
            let percent = progress.map_or(String::new(), |p| format!(" ({}%)", p.percent()));
            stage.send_replace(Stage::Starting(format!("{text}{percent}")));
        };
        let description = read_description(&mut events, show_progress).await?;
        let description = Arc::new(description);
        stage.send_replace(Stage::Ready(worker.clone(), description.clone()));
        let label = format!("{}/head", self.cluster.node.name);
        self.log_fallbacks(&label, model, &description);
        let mut last_used = clock::now();
        loop {
            if let Ok(None | Some(WorkerEvent::Ended(_) | WorkerEvent::Frozen)) =
                tokio::time::timeout(CHECK_INTERVAL.into(), events.recv()).await
            {
                return Ok(());
            }
            let is_current = self
                .reference_server(model)
                .is_ok_and(|now| now.precision == server.precision);
            if worker.is_used() {
                last_used = clock::now();
            } else if stage.is_closed()
                || !is_current
                || (clock::now() - last_used >= IDLE_TIMEOUT && !self.endpoints.has(model))
            {
                return Ok(());
            }
        }
    }
}
