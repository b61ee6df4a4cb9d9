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

/// The device of a model's first server, until the node's devices have been found.
pub const DEVICE_NOT_CHOSEN: &str = "";

/// What [`Serving::launch`] does about devices.
#[derive(Clone, Copy, PartialEq)]
pub enum Devices {
    /// It finds the node's devices, gives the server the first, and adds a server for each other.
    Discover,
    /// The server has its device already.
    Known,
}

/// A model's options, and its servers on this node: one for each device.
pub struct ServedModel {
    pub job: ServeJob,
    pub local_servers: Vec<Arc<LocalServer>>,
}

impl Serving {
    pub(super) fn local_servers(&self) -> Vec<Arc<LocalServer>> {
        let models = self.served_models.lock();
        models
            .values()
            .flat_map(|model| model.local_servers.clone())
            .collect()
    }

    pub(super) fn local_server(&self, id: &ServerId) -> Option<Arc<LocalServer>> {
        self.local_servers()
            .into_iter()
            .find(|local_server| local_server.id == *id)
    }

    /// Makes a change to this node's servers or endpoints, and has it saved and announced.
    pub(super) fn apply(&self, change: impl FnOnce() -> CommandResult) -> CommandResult {
        let _runtime = self.bulk_runtime.enter();
        let result = change();
        self.file.save_soon();
        self.notify_changed();
        result
    }

    pub(super) fn stop_model(&self, model: &ModelName, only_failed: bool) -> CommandResult {
        for local_server in self.local_servers_of(model)? {
            if !only_failed || local_server.status().state == ServerState::Failed {
                self.remove_server(&local_server);
            }
        }
        Ok(format!(
            "{} has stopped serving {model}",
            self.cluster.node.name
        ))
    }

    pub(super) fn drain_model(&self, model: &ModelName) -> CommandResult {
        for local_server in self.local_servers_of(model)? {
            match local_server.status().state {
                ServerState::Failed => self.remove_server(&local_server),
                _ => local_server.drain(),
            }
        }
        Ok(format!(
            "{} takes no new request for {model}",
            self.cluster.node.name
        ))
    }

    pub(super) fn request_rebalance(&self, model: &ModelName) -> CommandResult {
        for local_server in self.local_servers_of(model)? {
            local_server.request_rebalance();
        }
        Ok(format!("asked for a rebalance of {model}"))
    }

    /// Drains every server, and remembers the models for [`Serving::resume_all`].
    pub(super) fn suspend_all(&self) {
        for local_server in self.local_servers() {
            if !matches!(
                local_server.status().state,
                ServerState::Draining | ServerState::Failed
            ) {
                let suspended = &mut *self.suspended.lock();
                suspended.retain(|job| job.model != local_server.job.model);
                suspended.push(local_server.job.clone());
            }
        }
        let models: Vec<_> = self.served_models.lock().keys().cloned().collect();
        for model in models {
            self.apply(|| self.drain_model(&model)).ok();
        }
    }

    /// Serves the suspended models again. Returns the failure of each that could not start.
    pub(super) fn resume_all(self: &Arc<Self>) -> Vec<Failure> {
        let suspended = std::mem::take(&mut *self.suspended.lock());
        let restart = |job: ServeJob| {
            let only_failed = false;
            self.apply(|| self.stop_model(&job.model, only_failed)).ok();
            self.apply(|| self.start_model(job)).err()
        };
        suspended.into_iter().filter_map(restart).collect()
    }

    fn local_servers_of(&self, model: &ModelName) -> Result<Vec<Arc<LocalServer>>, Failure> {
        let node = &self.cluster.node.name;
        let local_servers = self
            .served_models
            .lock()
            .get(model)
            .map(|served| served.local_servers.clone());
        local_servers
            .ok_or_else(|| FailureKind::Failed.because(format!("{node} does not serve {model}")))
    }

    /// Starts the model's servers. If it has some, only those that have failed are replaced.
    pub(super) fn start_model(self: &Arc<Self>, job: ServeJob) -> CommandResult {
        let node = &self.cluster.node.name;
        let model = job.model.clone();
        job.check().map_err(Failure::usage)?;
        self.workers.program()?;
        self.origin(&model)?;
        let earlier = self
            .local_servers()
            .into_iter()
            .filter(|server| server.job.model == model);
        let (failed, running): (Vec<_>, Vec<_>) =
            earlier.partition(|server| server.status().state == ServerState::Failed);
        if running
            .iter()
            .any(|server| server.status().state == ServerState::Draining)
        {
            let text = format!("{node} is still draining {model}");
            return Err(FailureKind::Failed
                .because(text)
                .hint("`zwerm serve stop` ends that at once"));
        }
        for local_server in &failed {
            self.remove_server(local_server);
        }
        if let Some(first) = running.first() {
            for local_server in failed {
                self.launch(
                    self.add_server(&first.job, local_server.status().device, None),
                    Devices::Known,
                );
            }
            let options = if first.job == job {
                ""
            } else {
                ", with its earlier options"
            };
            return Ok(format!("{node} serves {model} already{options}"));
        } else if self.served_models.lock().len() >= MAX_MODELS {
            let text = format!("{node} serves {MAX_MODELS} models, the most it takes");
            return Err(FailureKind::Failed.because(text));
        }
        self.launch(
            self.add_server(&job, DEVICE_NOT_CHOSEN.to_owned(), None),
            Devices::Discover,
        );
        Ok(format!("{node} starts serving {model}"))
    }

    /// Lists a new server, which `launch` then starts. `span` is where it was before a restart.
    pub(super) fn add_server(
        &self,
        job: &ServeJob,
        device: String,
        span: Option<Blocks>,
    ) -> Arc<LocalServer> {
        let node = self.cluster.node.clone();
        let serial = self.serial();
        let local_server = LocalServer::new(ServerId { node, serial }, job.clone(), device, span);
        let models = &mut *self.served_models.lock();
        let served = models
            .entry(job.model.clone())
            .or_insert_with(|| ServedModel {
                job: job.clone(),
                local_servers: Vec::new(),
            });
        served.local_servers.push(local_server.clone());
        local_server
    }

    /// Runs a server in the background.
    pub(super) fn launch(self: &Arc<Self>, local_server: Arc<LocalServer>, devices: Devices) {
        let serving = self.clone();
        self.bulk_runtime.spawn(async move {
            let mut local_servers = vec![local_server.clone()];
            if devices == Devices::Discover {
                let devices = match serving.devices(&local_server.job).await {
                    Ok(_) if local_server.stop.is_cancelled() => return,
                    Ok(devices) => devices,
                    Err(failure) => return local_server.fail(&serving, &failure),
                };
                local_server.set_device(devices[0].clone());
                local_servers.extend(
                    devices
                        .into_iter()
                        .skip(1)
                        .map(|d| serving.add_server(&local_server.job, d, None)),
                );
                serving.file.save_soon();
            }
            serving.cluster.sync.initial_sync().await;
            join_all(
                local_servers
                    .into_iter()
                    .map(|local_server| local_server.run(serving.clone())),
            )
            .await;
        });
    }

    /// The devices to serve on, at least one. Further CPU workers are `cpu:1`, `cpu:2` and so on.
    pub(super) async fn devices(&self, job: &ServeJob) -> Result<Vec<String>, Failure> {
        if job.devices.is_empty() {
            self.workers.program()?;
            let found = self.workers.probe().await;
            self.cluster.announcements.announce_soon();
            return found
                .map(|devices| devices.usable)
                .map_err(|cause| self.workers.unusable(&cause));
        }
        let mut devices = job.devices.clone();
        let cpus = devices.iter_mut().filter(|device| *device == "cpu");
        for (number, device) in cpus.enumerate().skip(1) {
            *device = format!("cpu:{number}");
        }
        Ok(devices)
    }

    /// Stops a server, and takes it off the list.
    pub(super) fn remove_server(&self, local_server: &LocalServer) {
        local_server.stop.cancel();
        self.served_models.lock().retain(|_, served| {
            served
                .local_servers
                .retain(|other| other.id != local_server.id);
            !served.local_servers.is_empty()
        });
        self.file.save_soon();
        self.notify_changed();
    }
}
