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
use crate::services::serving::server::{LocalServer, is_cpu, read_description};
use crate::services::serving::worker::{Worker, WorkerEvent, WorkerSpec};
use crate::services::serving::{Serving, TICK};

/// A head ends when it has had no request for this long, unless its model has an endpoint here.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// Follows the state of one head's worker.
pub struct Head(watch::Receiver<Stage>);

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
        let (node, model) = (&self.cluster.node.name, &handle.model);
        let server = self.reference_server(model)?;
        let fingerprint = self.weights_of(&server.id).map(|claim| claim.fingerprint);
        let head = self.get_or_start_head(&server, fingerprint.as_ref());
        let mut stage = head.0.clone();
        loop {
            let now = stage.borrow_and_update().clone();
            match now {
                Stage::Starting(text) => handle.wait_for(format!("the head on {node}: {text}")),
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
    pub(in crate::services::serving) fn head_host(
        &self,
        model: &ModelName,
    ) -> Option<Arc<LocalServer>> {
        let mut local_servers = self.local_servers().into_iter();
        local_servers
            .find(|host| host.job.model == *model && host.card().state != ServerState::Failed)
    }

    pub(in crate::services::serving) fn is_head_ready(&self, model: &ModelName) -> bool {
        let heads = self.entry.heads.lock();
        (heads.get(model)).is_some_and(|head| matches!(*head.0.borrow(), Stage::Ready(..)))
    }

    pub(in crate::services::serving) fn head_fallbacks(&self) -> Vec<Fallback> {
        let of_head = |(model, head): (&ModelName, &Arc<Head>)| match &*head.0.borrow() {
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

    /// A head that has ended, or whose weights do not match `fingerprint`, is replaced.
    fn get_or_start_head(
        self: &Arc<Self>,
        server: &Server,
        fingerprint: Option<&ModelFingerprint>,
    ) -> Arc<Head> {
        let is_usable = |head: &&Arc<Head>| match &*head.0.borrow() {
            Stage::Starting(_) => true,
            Stage::Ready(worker, own) => {
                !worker.has_ended()
                    && fingerprint.is_none_or(|p| p.difference(&own.fingerprint).is_none())
            }
            Stage::Failed(_) => false,
        };
        let heads = &mut *self.entry.heads.lock();
        if let Some(head) = heads.get(&server.model).filter(is_usable) {
            return head.clone();
        }
        let (stage, receiver) = watch::channel(Stage::Starting("starting".to_owned()));
        let (head, serving, server) = (Arc::new(Head(receiver)), self.clone(), server.clone());
        heads.insert(server.model.clone(), head.clone());
        self.bulk.spawn(async move {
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
                .retain(|_, head| !matches!(*head.0.borrow(), Stage::Failed(_)));
        });
        head
    }

    /// Runs the head's worker until it is lost, idle or outdated.
    async fn run_head(&self, server: &Server, stage: &watch::Sender<Stage>) -> Result<(), Failure> {
        let model = &server.model;
        let own = self.head_host(model);
        let gpu = own.as_ref().map(|host| host.card());
        let gpu = gpu.filter(|card| !card.device.is_empty() && !is_cpu(&card.device));
        let (worker, mut events) = self.start_worker(WorkerSpec {
            role: "head",
            model,
            device: gpu.map_or("cpu".to_owned(), |card| card.gpu.unwrap_or(card.device)),
            precision: server.precision,
            threads: own.and_then(|host| host.job.threads),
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
        let mut used = clock::now();
        loop {
            if let Ok(None | Some(WorkerEvent::Ended(_) | WorkerEvent::Frozen(true))) =
                tokio::time::timeout((TICK * 4.0).into(), events.recv()).await
            {
                return Ok(());
            }
            let is_current = self
                .reference_server(model)
                .is_ok_and(|now| now.precision == server.precision);
            if worker.is_used() {
                used = clock::now();
            } else if stage.is_closed()
                || !is_current
                || clock::now() - used >= IDLE_TIMEOUT && !self.endpoints.has(model)
            {
                return Ok(());
            }
        }
    }
}
