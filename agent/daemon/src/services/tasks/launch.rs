//! Launches, restarts and removes a task on this node. The methods block.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Context;
use zwerm_core::cluster::{TaskName, list};
use zwerm_core::tasks::{Lifecycle, StopCounts};
use zwerm_local::files;
use zwerm_proto::manifest::{FileHash, Manifest};
use zwerm_proto::task::{Launch, TaskSpec};
use zwerm_proto::{Failure, FailureKind};

use super::TaskService;
use super::folders::Folders;
use super::table::{IfUnsaved, Record, Task, no_task};
use super::workdir::Workdir;
use crate::node::supervisor::leases::{self, Lease};

/// The most tasks that a node keeps, with those that have ended.
const MAX_TASKS: usize = 64;
/// How many earlier launches of a name are remembered as stopped.
const MAX_REMEMBERED_STOPS: usize = 32;
/// How long to wait for the first reading of the GPUs, on an agent that has just started.
const GPU_READING_TIMEOUT: Duration = Duration::from_secs(10);

impl TaskService {
    /// Checks that the task could be launched, and returns the files that must be sent first.
    pub(super) fn prepare(&self, launch: &Launch) -> Result<Vec<FileHash>, Failure> {
        self.check_launch(launch)?;
        Ok(self.files.expect(&launch.spec.name, &launch.manifest))
    }

    /// Writes the task's folder and its record. Returns the end of its log before that.
    pub(super) fn launch(&self, launch: Launch, by: String) -> Result<u64, Failure> {
        let _changing = self.changing.lock();
        let gpus = self.check_launch(&launch)?;
        let Launch {
            spec,
            environment,
            manifest,
        } = launch;
        let name = spec.name.clone();
        let log_offset = self.folders.keeper(&name).log().end();
        self.write_workdir(&spec, &manifest)
            .map_err(|error| self.failure(&name, &error))?;

        // The counts of earlier launches are passed on, for a node that was away when they were stopped.
        let earlier = self
            .table
            .record(&name)
            .map(|last| last.stops)
            .unwrap_or_default();
        let stopped = earlier.into_iter().rev().filter(|(_, count)| *count > 0);
        let mut stops: StopCounts = stopped.take(MAX_REMEMBERED_STOPS).collect();
        stops.insert(spec.launch, 0);
        let mut lifecycle = Lifecycle::default();
        lifecycle.is_set_up = spec.setup.is_none();
        let record = Record {
            spec,
            environment,
            by,
            gpus,
            lifecycle,
            since_unix_ms: jiff::Timestamp::now().as_millisecond(),
            last_crash: None,
            stops,
        };
        self.table.replace(&name, Some(record))?;
        self.files.finish(&name, self.files_in_use());
        Ok(log_offset)
    }

    pub(super) fn restart(
        &self,
        name: &TaskName,
        generation: u32,
        stops: &StopCounts,
    ) -> Result<(), Failure> {
        let _changing = self.changing.lock();
        self.check_enabled()?;
        let task = self
            .table
            .read(name, |task| (task.record.clone(), task.is_over()));
        let (record, is_over) = task.ok_or_else(|| no_task(name))?;
        let gpus = if is_over {
            self.lease_gpus(&record.spec)?
        } else {
            record.gpus
        };
        self.table.update(name, IfUnsaved::Discard, |record| {
            record.merge_stops(stops);
            record.gpus = gpus;
            record.last_crash = None;
            // The gang's peers may have brought it to that generation already.
            if record.lifecycle.generation != generation || record.lifecycle.outcome.is_some() {
                record.lifecycle.restart_afresh(generation);
            }
        })
    }

    pub(super) fn remove(&self, name: &TaskName) -> Result<(), Failure> {
        let _changing = self.changing.lock();
        self.table.record(name).ok_or_else(|| no_task(name))?;
        self.check_is_over(name)?;
        // The folder goes first, since nothing could delete it once the record is gone.
        let folder = self.folders.task(name);
        if folder.exists() {
            let removed = fs::remove_dir_all(&folder)
                .with_context(|| format!("cannot delete {}", folder.display()));
            removed.map_err(|error| self.failure(name, &error))?;
        }
        self.table.replace(name, None)?;
        self.round_log.forget_task(name);
        self.files.finish(name, self.files_in_use());
        Ok(())
    }

    pub(super) fn check_enabled(&self) -> Result<(), Failure> {
        if self.is_enabled {
            return Ok(());
        }
        let text = format!(
            "denied: {} runs no tasks, since tasks.enabled is off",
            self.cluster.node.name
        );
        Err(FailureKind::Denied
            .because(text)
            .hint("start its agent with --set tasks.enabled=true"))
    }

    pub(super) fn failure(&self, name: &TaskName, error: &anyhow::Error) -> Failure {
        FailureKind::Failed.because(format!(
            "task {name} on {}: {error:#}",
            self.cluster.node.name
        ))
    }

    /// Returns the GPUs that the launch would get.
    fn check_launch(&self, launch: &Launch) -> Result<Vec<Lease>, Failure> {
        self.check_enabled()?;
        launch.check()?;
        let name = &launch.spec.name;
        self.check_is_over(name)?;
        let names = self.table.names();
        if names.len() >= MAX_TASKS && !names.contains(name) {
            let text = format!("{} keeps {MAX_TASKS} tasks already", self.cluster.node.name);
            return Err(FailureKind::Failed
                .because(text)
                .hint("`zwerm task remove` deletes one that has ended"));
        }
        self.lease_gpus(&launch.spec)
    }

    fn check_is_over(&self, name: &TaskName) -> Result<(), Failure> {
        if self.table.read(name, Task::is_over) != Some(false) {
            return Ok(());
        }
        let text = format!("task {name} is running on {}", self.cluster.node.name);
        Err(FailureKind::Failed
            .because(text)
            .hint("`zwerm task stop` ends it"))
    }

    fn lease_gpus(&self, spec: &TaskSpec) -> Result<Vec<Lease>, Failure> {
        let node = &self.cluster.node.name;
        let began = Instant::now();
        let gpus = loop {
            match self
                .cluster
                .summaries
                .with_own(|summary| summary.readings.as_ref()?.gpus.clone())
            {
                Some(gpus) => break gpus,
                None if began.elapsed() < GPU_READING_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                None => {
                    return Err(
                        FailureKind::Busy.because(format!("{node} has not read its GPUs yet"))
                    );
                }
            }
        };
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let taken = self.table.leases_except(&spec.name);
        leases::lease(&gpus.devices, visible.as_deref(), &taken, spec.gpus).map_err(|shortage| {
            let hint = "stop another task, or ask for fewer with --gpus, which may be 0";
            FailureKind::Failed
                .because(format!("{node} has {shortage}"))
                .hint(hint)
        })
    }

    fn write_workdir(&self, spec: &TaskSpec, manifest: &Manifest) -> anyhow::Result<()> {
        let name = &spec.name;
        let workdir = Workdir {
            root: self.folders.work(name),
            aside: self
                .folders
                .task(name)
                .join("replaced")
                .join(String::from(spec.launch)),
            files: &self.files,
        };
        Folders::create(&workdir.root)
            .with_context(|| format!("cannot make {}", workdir.root.display()))?;
        let last = self.stored_manifest(name);
        let moved = workdir.update(&last, manifest)?;
        if !moved.is_empty() {
            let text = format!(
                "{} had changed on this node; the old contents are in {}",
                list(moved),
                workdir.aside.display()
            );
            self.folders.keeper(name).log().writer().note(&text);
        }
        if last != *manifest {
            files::replace(
                &self.folders.manifest(name),
                files::SECRET,
                &serde_json::to_vec(manifest)?,
            )?;
        }
        Ok(())
    }

    /// What the task's last launch sent. If that is not known, no file counts as sent, and so none
    /// is deleted or overwritten.
    fn stored_manifest(&self, name: &TaskName) -> Manifest {
        let bytes = fs::read(self.folders.manifest(name)).unwrap_or_default();
        let manifest = serde_json::from_slice::<Manifest>(&bytes).ok();
        manifest
            .filter(|manifest| manifest.check().is_ok())
            .unwrap_or_default()
    }

    fn files_in_use(&self) -> BTreeSet<FileHash> {
        let names = self.table.names().into_iter();
        names
            .flat_map(|name| self.stored_manifest(&name).files().into_keys())
            .collect()
    }
}
