//! The models that this node serves: starting and stopping their servers.

use std::sync::Arc;

use futures::future::join_all;
use zwerm_core::cluster::{ModelName, ServerId};
use zwerm_core::serving::{Blocks, ServerState};
use zwerm_proto::command::CommandResult;
use zwerm_proto::serving::ServeJob;
use zwerm_proto::{Failure, FailureKind};

use super::Serving;
use super::server::LocalServer;

const MAX_MODELS: usize = 16;

/// A model's settings, and its servers on this node: one for each device.
pub struct ServedModel {
    pub settings: ServeJob,
    pub local_servers: Vec<Arc<LocalServer>>,
}

impl Serving {
    pub(super) fn local_servers(&self) -> Vec<Arc<LocalServer>> {
        let jobs = self.jobs.lock();
        jobs.values()
            .flat_map(|job| job.local_servers.clone())
            .collect()
    }

    pub(super) fn host(&self, id: &ServerId) -> Option<Arc<LocalServer>> {
        self.local_servers().into_iter().find(|host| host.id == *id)
    }

    /// Makes a change to this node's servers or endpoints, and has it saved and announced.
    pub(super) fn apply(&self, change: impl FnOnce() -> CommandResult) -> CommandResult {
        let _runtime = self.bulk.enter();
        let result = change();
        self.file.save_soon();
        self.notify_changed();
        result
    }

    pub(super) fn stop_model(&self, model: &ModelName, only_failed: bool) -> CommandResult {
        for host in self.hosts_of(model)? {
            if !only_failed || host.card().state == ServerState::Failed {
                self.remove(&host);
            }
        }
        Ok(format!(
            "{} has stopped serving {model}",
            self.cluster.node.name
        ))
    }

    pub(super) fn drain_model(&self, model: &ModelName) -> CommandResult {
        for host in self.hosts_of(model)? {
            match host.card().state {
                ServerState::Failed => self.remove(&host),
                _ => host.drain(),
            }
        }
        Ok(format!(
            "{} takes no new request for {model}",
            self.cluster.node.name
        ))
    }

    pub(super) fn request_rebalance(&self, model: &ModelName) -> CommandResult {
        for host in self.hosts_of(model)? {
            host.request_rebalance();
        }
        Ok(format!("asked for a rebalance of {model}"))
    }

    /// Drains every server, and remembers the models for [`Serving::resume_all`].
    pub(super) fn suspend_all(&self) {
        for host in self.local_servers() {
            if !matches!(
                host.card().state,
                ServerState::Draining | ServerState::Failed
            ) {
                let suspended = &mut *self.suspended.lock();
                suspended.retain(|job| job.model != host.job.model);
                suspended.push(host.job.clone());
            }
        }
        let models: Vec<_> = self.jobs.lock().keys().cloned().collect();
        for model in models {
            self.apply(|| self.drain_model(&model)).ok();
        }
    }

    /// Returns why any of the models could not be served again.
    pub(super) fn resume_all(self: &Arc<Self>) -> Vec<Failure> {
        let jobs = std::mem::take(&mut *self.suspended.lock());
        let restart = |job: ServeJob| {
            self.apply(|| self.stop_model(&job.model, false)).ok();
            self.apply(|| self.start_model(job)).err()
        };
        jobs.into_iter().filter_map(restart).collect()
    }

    fn hosts_of(&self, model: &ModelName) -> Result<Vec<Arc<LocalServer>>, Failure> {
        let node = &self.cluster.node.name;
        let local_servers = self
            .jobs
            .lock()
            .get(model)
            .map(|job| job.local_servers.clone());
        local_servers
            .ok_or_else(|| FailureKind::Failed.because(format!("{node} does not serve {model}")))
    }

    /// Starts the model's servers. If it has some, only those that have failed are replaced.
    pub(super) fn start_model(self: &Arc<Self>, job: ServeJob) -> CommandResult {
        let (node, model) = (&self.cluster.node.name, job.model.clone());
        job.check().map_err(Failure::usage)?;
        self.workers.program()?;
        self.origin(&model)?;
        let earlier = self
            .local_servers()
            .into_iter()
            .filter(|h| h.job.model == model);
        let (failed, running): (Vec<_>, Vec<_>) =
            earlier.partition(|h| h.card().state == ServerState::Failed);
        if running
            .iter()
            .any(|h| h.card().state == ServerState::Draining)
        {
            let text = format!("{node} is still draining {model}");
            return Err(FailureKind::Failed
                .because(text)
                .hint("`zwerm serve stop` ends that at once"));
        }
        failed.iter().for_each(|host| self.remove(host));
        if let Some(first) = running.first() {
            for host in failed {
                self.launch(self.add(&first.job, host.card().device, None), false);
            }
            let options = if first.job == job {
                ""
            } else {
                ", with its earlier options"
            };
            return Ok(format!("{node} serves {model} already{options}"));
        } else if self.jobs.lock().len() >= MAX_MODELS {
            let text = format!("{node} serves {MAX_MODELS} models, the most it takes");
            return Err(FailureKind::Failed.because(text));
        }
        self.launch(self.add(&job, String::new(), None), true);
        Ok(format!("{node} starts serving {model}"))
    }

    /// Lists a new server, which `launch` then starts. `span` is where it was before a restart.
    pub(super) fn add(
        &self,
        settings: &ServeJob,
        device: String,
        span: Option<Blocks>,
    ) -> Arc<LocalServer> {
        let (node, serial) = (self.cluster.node.clone(), self.serial());
        let host = LocalServer::new(ServerId { node, serial }, settings.clone(), device, span);
        let jobs = &mut *self.jobs.lock();
        let job = jobs
            .entry(settings.model.clone())
            .or_insert_with(|| ServedModel {
                settings: settings.clone(),
                local_servers: Vec::new(),
            });
        job.local_servers.push(host.clone());
        host
    }

    /// Runs a server in the background. With `is_first`, it first finds the node's devices, and
    /// adds a server for each of the others.
    pub(super) fn launch(self: &Arc<Self>, host: Arc<LocalServer>, is_first: bool) {
        let serving = self.clone();
        self.bulk.spawn(async move {
            let mut local_servers = vec![host.clone()];
            if is_first {
                let devices = match serving.devices(&host.job).await {
                    Ok(_) if host.stop.is_cancelled() => return,
                    Ok(devices) => devices,
                    Err(failure) => return host.fail(&serving, &failure),
                };
                host.set_device(devices[0].clone());
                local_servers.extend(
                    devices
                        .into_iter()
                        .skip(1)
                        .map(|d| serving.add(&host.job, d, None)),
                );
                serving.file.save_soon();
            }
            serving.cluster.sync.initial_sync().await;
            join_all(
                local_servers
                    .into_iter()
                    .map(|host| host.run(serving.clone())),
            )
            .await;
        });
    }

    /// The devices to serve on, at least one. Further CPU workers are `cpu:1`, `cpu:2` and so on.
    pub(super) async fn devices(&self, job: &ServeJob) -> Result<Vec<String>, Failure> {
        if job.devices.is_empty() {
            self.workers.program()?;
            let found = self.workers.probe().await;
            self.cluster.announcements.mark_stale();
            return found
                .map(|devices| devices.usable)
                .map_err(|cause| self.workers.unusable(&cause));
        }
        let mut cpus = 0..;
        let name = |device: &String| match (device == "cpu").then(|| cpus.next()).flatten() {
            Some(number @ 1..) => format!("cpu:{number}"),
            _ => device.clone(),
        };
        Ok(job.devices.iter().map(name).collect())
    }

    /// Stops a server, and takes it off the list.
    pub(super) fn remove(&self, host: &LocalServer) {
        host.stop.cancel();
        self.jobs.lock().retain(|_, job| {
            job.local_servers.retain(|other| other.id != host.id);
            !job.local_servers.is_empty()
        });
        self.file.save_soon();
        self.notify_changed();
    }
}
