//! The operator's commands about the models that this node serves.

use std::sync::Arc;

use futures::future::join_all;
use zwerm_core::cluster::{ModelName, ServerId};
use zwerm_core::serving::{Blocks, ServerState};
use zwerm_proto::command::{CommandResult, ServeDeed};
use zwerm_proto::serving::ServeJob;
use zwerm_proto::{Failure, FailureKind};

use super::Serving;
use super::server::Host;
use crate::worker;

const MAX_MODELS: usize = 16;

/// Its servers share its settings.
pub struct Job {
    pub settings: ServeJob,
    pub hosts: Vec<Arc<Host>>,
}

impl Serving {
    pub(super) fn hosts(&self) -> Vec<Arc<Host>> {
        let jobs = self.jobs.lock();
        jobs.values().flat_map(|job| job.hosts.clone()).collect()
    }

    pub(super) fn host(&self, id: &ServerId) -> Option<Arc<Host>> {
        self.hosts().into_iter().find(|host| host.id == *id)
    }

    /// But for a rebalance, it waits for the disk.
    pub fn command(self: &Arc<Self>, deed: ServeDeed) -> CommandResult {
        match deed {
            ServeDeed::Rebalance { .. } => return self.carry_out(deed),
            // Nothing is begun while the disk takes no write. What ends something is never held up.
            ServeDeed::Start(_) | ServeDeed::Listen(_) => self.save()?,
            _ => {}
        }
        let done = self.carry_out(deed)?;
        self.save().map_err(|failure| Failure {
            message: format!("{done}, but a restart would undo that: {failure}"),
            hint: Some("make room on that disk: the agent then stores it by itself".to_owned()),
            ..failure
        })?;
        Ok(done)
    }

    fn carry_out(self: &Arc<Self>, deed: ServeDeed) -> CommandResult {
        let node = &self.cluster.node.name;
        let _runtime = self.bulk.enter();
        let each = |model: &ModelName, act: &dyn Fn(&Arc<Host>)| {
            let hosts = self.jobs.lock().get(model).map(|job| job.hosts.clone());
            let absent = || FailureKind::Failed.because(format!("{node} does not serve {model}"));
            hosts
                .ok_or_else(absent)
                .map(|hosts| hosts.iter().for_each(act))
        };
        let result = match deed {
            ServeDeed::Start(job) => self.begin(job),
            ServeDeed::Stop { model, only_failed } => each(&model, &|host| {
                if !only_failed || host.card().state == ServerState::Failed {
                    self.remove(host);
                }
            })
            .map(|()| format!("{node} has stopped serving {model}")),
            ServeDeed::Drain { model } => each(&model, &|host| match host.card().state {
                ServerState::Failed => self.remove(host),
                _ => host.drain(),
            })
            .map(|()| format!("{node} takes no new request for {model}")),
            ServeDeed::Rebalance { model } => each(&model, &|host| host.nudge())
                .map(|()| format!("asked for a rebalance of {model}")),
            ServeDeed::Listen(listen) => self.listen(listen),
            ServeDeed::Unlisten { model } => self.unlisten(&model),
            ServeDeed::Unknown => {
                Err(FailureKind::Failed.because(format!("{node} is too old for that command")))
            }
        };
        self.file.save_soon();
        self.stir();
        result
    }

    /// Drains every server, and remembers the models.
    pub fn set_aside(self: &Arc<Self>) {
        for host in self.hosts() {
            let (model, state) = (host.job.model.clone(), host.card().state);
            if !matches!(state, ServerState::Draining | ServerState::Failed) {
                let aside = &mut *self.aside.lock();
                aside.retain(|job| job.model != model);
                aside.push(host.job.clone());
            }
        }
        let models: Vec<_> = self.jobs.lock().keys().cloned().collect();
        for model in models {
            self.carry_out(ServeDeed::Drain { model }).ok();
        }
    }

    pub fn take_up(self: &Arc<Self>) -> Vec<Failure> {
        let jobs = std::mem::take(&mut *self.aside.lock());
        let start = |job: ServeJob| {
            let (model, only_failed) = (job.model.clone(), false);
            self.carry_out(ServeDeed::Stop { model, only_failed }).ok();
            self.carry_out(ServeDeed::Start(job)).err()
        };
        jobs.into_iter().filter_map(start).collect()
    }

    fn begin(self: &Arc<Self>, job: ServeJob) -> CommandResult {
        let (node, model) = (&self.cluster.node.name, job.model.clone());
        job.check().map_err(Failure::usage)?;
        self.program()?;
        self.origin(&model)?;
        let earlier = self.hosts().into_iter().filter(|h| h.job.model == model);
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

    pub(super) fn add(
        &self,
        settings: &ServeJob,
        device: String,
        span: Option<Blocks>,
    ) -> Arc<Host> {
        let (node, serial) = (self.cluster.node.clone(), self.serial());
        let host = Host::new(ServerId { node, serial }, settings.clone(), device, span);
        let jobs = &mut *self.jobs.lock();
        let job = jobs.entry(settings.model.clone()).or_insert_with(|| Job {
            settings: settings.clone(),
            hosts: Vec::new(),
        });
        job.hosts.push(host.clone());
        host
    }

    /// A server that `is_first` finds out the devices, and brings the servers of the others.
    pub(super) fn launch(self: &Arc<Self>, host: Arc<Host>, is_first: bool) {
        let serving = self.clone();
        self.bulk.spawn(async move {
            let mut hosts = vec![host.clone()];
            if is_first {
                let devices = match serving.devices(&host.job).await {
                    Ok(_) if host.stop.is_cancelled() => return,
                    Ok(devices) => devices,
                    Err(failure) => return host.fail(&serving, &failure),
                };
                host.set_device(devices[0].clone());
                hosts.extend(
                    devices
                        .into_iter()
                        .skip(1)
                        .map(|d| serving.add(&host.job, d, None)),
                );
                serving.file.save_soon();
            }
            serving.cluster.acquainted().await;
            join_all(hosts.into_iter().map(|host| host.run(serving.clone()))).await;
        });
    }

    /// At least one. Further CPU workers are `cpu:1`, `cpu:2` and so on.
    pub(super) async fn devices(&self, job: &ServeJob) -> Result<Vec<String>, Failure> {
        let node = &self.cluster.node.name;
        if job.devices.is_empty() {
            let found = worker::probe(&self.program()?, &self.cluster).await;
            return found.map(|devices| devices.usable).map_err(|cause| {
                let failure = FailureKind::Failed.because(format!("{node} has no worker: {cause}"));
                failure.hint(worker::REMEDY)
            });
        }
        let mut cpus = 0..;
        let name = |device: &String| match (device == "cpu").then(|| cpus.next()).flatten() {
            Some(number @ 1..) => format!("cpu:{number}"),
            _ => device.clone(),
        };
        Ok(job.devices.iter().map(name).collect())
    }

    pub(super) fn remove(&self, host: &Host) {
        host.stop.cancel();
        self.jobs.lock().retain(|_, job| {
            job.hosts.retain(|other| other.id != host.id);
            !job.hosts.is_empty()
        });
        self.file.save_soon();
        self.stir();
    }
}
