//! This node's tasks: the stored record of each, and what its runner is doing now.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{TaskName, sanitize, shorten};
use zwerm_core::tasks::{Crash, Lifecycle, RestartPolicy, StopCounts, TaskState, TaskStatus};
use zwerm_proto::task::{Environment, TaskSpec};
use zwerm_proto::{Failure, FailureKind};

use super::folders::Folders;
use crate::node::state::{StateDir, StateFile};
use crate::node::supervisor::keeper::ProcessId;
use crate::node::supervisor::leases::Lease;
use crate::services::framework::MAX_COMMAND_CHARS;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub spec: TaskSpec,
    pub environment: Environment,
    /// Who launched it.
    pub by: String,
    pub gpus: Vec<Lease>,
    pub lifecycle: Lifecycle,
    /// When its attempt last changed.
    pub since_unix_ms: i64,
    pub last_crash: Option<Crash>,
    pub stops: StopCounts,
}

impl Record {
    /// The process that should run, if the task has not ended.
    pub fn process_id(&self) -> ProcessId {
        ProcessId {
            launch: self.spec.launch,
            attempt: self.lifecycle.attempt,
        }
    }

    pub fn wants(&self, id: ProcessId) -> bool {
        self.spec.launch == id.launch && self.lifecycle.wants(id.attempt)
    }

    /// Takes in the higher counts of the launches that this record knows.
    pub fn merge_stops(&mut self, stops: &StopCounts) {
        for (launch, count) in &mut self.stops {
            *count = stops.get(launch).map_or(*count, |other| *other.max(count));
        }
    }
}

/// What a task's runner is doing.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Phase {
    /// It has not looked yet whether a process has outlived an earlier agent.
    #[default]
    Unknown,
    /// There is no process. The text says what a start waits for.
    Idle { waiting_for: Option<String> },
    /// There is no process, and one of that generation would start if the gang's peers were ready.
    Ready {
        generation: u32,
        waiting_for: Option<String>,
    },
    Process {
        id: ProcessId,
        pid: Option<u32>,
        is_setup: bool,
    },
}

pub struct Task {
    pub record: Record,
    pub phase: Phase,
    runner: Option<AbortOnDropHandle<()>>,
}

impl Task {
    /// Whether it has ended, and nothing of it runs.
    pub fn is_over(&self) -> bool {
        self.record.lifecycle.outcome.is_some() && matches!(self.phase, Phase::Idle { .. })
    }

    pub fn status(&self, folders: &Folders) -> TaskStatus {
        let Record {
            spec, lifecycle, ..
        } = &self.record;
        let resting = lifecycle.outcome.unwrap_or(TaskState::Starting);
        let (state, waiting_for, pid) = match &self.phase {
            Phase::Process { id, pid, .. } if !self.record.wants(*id) => {
                let state = if lifecycle.outcome.is_some() {
                    TaskState::Running
                } else {
                    TaskState::Starting
                };
                (state, Some("its processes to end".to_owned()), *pid)
            }
            Phase::Process {
                pid,
                is_setup: true,
                ..
            } => (TaskState::Starting, Some("its setup".to_owned()), *pid),
            Phase::Process { pid: None, .. } => (TaskState::Starting, None, None),
            Phase::Process { pid, .. } => (TaskState::Running, None, *pid),
            Phase::Idle { waiting_for } | Phase::Ready { waiting_for, .. }
                if !resting.has_ended() =>
            {
                (resting, waiting_for.clone(), None)
            }
            _ => (resting, None, None),
        };
        let is_ready = match &self.phase {
            Phase::Ready { generation, .. } => {
                *generation == lifecycle.generation && lifecycle.outcome.is_none()
            }
            Phase::Process { id, is_setup, .. } => self.record.wants(*id) && !is_setup,
            Phase::Idle { .. } | Phase::Unknown => false,
        };
        let command = self.record.environment.mask_words(&spec.command);
        TaskStatus {
            name: spec.name.clone(),
            launch: spec.launch,
            state,
            waiting_for,
            since_unix_ms: self.record.since_unix_ms,
            pid,
            restarts: lifecycle.restarts,
            restart: spec.restart,
            command: shorten(&sanitize(&command), MAX_COMMAND_CHARS),
            by: self.record.by.clone(),
            folder: folders.work(&spec.name).display().to_string(),
            gpus: self.record.gpus.iter().map(|lease| lease.index).collect(),
            last_crash: self.record.last_crash.clone(),
            gang: if spec.restart == RestartPolicy::Gang {
                spec.nodes.clone()
            } else {
                Vec::new()
            },
            generation: lifecycle.generation,
            is_ready: is_ready || state == TaskState::Done,
            stops: self.record.stops.clone(),
        }
    }
}

/// What becomes of a change that cannot be written to disk. It is an error in either case.
#[derive(Clone, Copy, PartialEq)]
pub enum IfUnsaved {
    Discard,
    /// It takes effect, and is written once there is room.
    Apply,
}

#[derive(Default, Serialize, Deserialize)]
struct TasksFile {
    tasks: Vec<Record>,
}

pub struct Table {
    tasks: Mutex<BTreeMap<TaskName, Task>>,
    file: Arc<StateFile>,
    /// Held from reading a record until its change is applied.
    updating: Mutex<()>,
    own_changes: watch::Sender<()>,
    /// Fires on every change here, and whenever else a runner should look again.
    wakeups: watch::Sender<()>,
}

impl Table {
    pub fn load(state_dir: &Arc<StateDir>) -> Result<Self> {
        let file = StateFile::new(
            state_dir,
            "tasks.json",
            "its tasks, which it has stopped; their folders are kept",
        );
        let records = file.load::<TasksFile>()?.tasks.into_iter();
        let task = |record: Record| {
            let name = record.spec.name.clone();
            (
                name,
                Task {
                    record,
                    phase: Phase::Unknown,
                    runner: None,
                },
            )
        };
        Ok(Self {
            tasks: Mutex::new(records.map(task).collect()),
            file,
            updating: Mutex::default(),
            own_changes: watch::Sender::default(),
            wakeups: watch::Sender::default(),
        })
    }

    pub fn names(&self) -> Vec<TaskName> {
        self.tasks.lock().keys().cloned().collect()
    }

    pub fn read<T>(&self, name: &TaskName, read: impl FnOnce(&Task) -> T) -> Option<T> {
        self.tasks.lock().get(name).map(read)
    }

    pub fn record(&self, name: &TaskName) -> Option<Record> {
        self.read(name, |task| task.record.clone())
    }

    pub fn statuses(&self, folders: &Folders) -> Vec<TaskStatus> {
        self.tasks
            .lock()
            .values()
            .map(|task| task.status(folders))
            .collect()
    }

    /// The GPUs of all tasks that are not over, apart from that one's.
    pub fn leases_except(&self, name: &TaskName) -> Vec<Lease> {
        let tasks = self.tasks.lock();
        let others = tasks
            .iter()
            .filter(|(other, task)| *other != name && !task.is_over());
        others
            .flat_map(|(_, task)| task.record.gpus.clone())
            .collect()
    }

    /// Changes a record. Like `replace`, it blocks until that is on disk.
    pub fn update(
        &self,
        name: &TaskName,
        if_unsaved: IfUnsaved,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Failure> {
        let _updating = self.updating.lock();
        let old = self.record(name).ok_or_else(|| no_task(name))?;
        let mut new = old.clone();
        change(&mut new);
        if new.lifecycle.attempt != old.lifecycle.attempt {
            new.since_unix_ms = jiff::Timestamp::now().as_millisecond();
        }
        if new == old {
            return Ok(());
        }
        self.store(name, Some(new), if_unsaved)
    }

    /// Sets a task's record, or with `None` removes it.
    pub fn replace(&self, name: &TaskName, record: Option<Record>) -> Result<(), Failure> {
        let _updating = self.updating.lock();
        self.store(name, record, IfUnsaved::Discard)
    }

    pub fn set_phase(&self, name: &TaskName, phase: Phase) {
        let set = |task: &mut Task| std::mem::replace(&mut task.phase, phase.clone()) != phase;
        if self.tasks.lock().get_mut(name).is_some_and(set) {
            self.changed();
        }
    }

    pub fn ensure_runner(&self, name: &TaskName, start: impl FnOnce() -> JoinHandle<()>) {
        if let Some(task) = self.tasks.lock().get_mut(name) {
            task.runner
                .get_or_insert_with(|| AbortOnDropHandle::new(start()));
        }
    }

    pub fn wake(&self) {
        self.wakeups.send_replace(());
    }

    pub fn wakeups(&self) -> watch::Receiver<()> {
        self.wakeups.subscribe()
    }

    pub fn own_changes(&self) -> watch::Receiver<()> {
        self.own_changes.subscribe()
    }

    /// Writes the file again after a write has failed.
    pub async fn keep_saved(self: Arc<Self>) {
        let file = self.file.clone();
        let save = move || {
            let _updating = self.updating.lock();
            self.file.save(|| self.contents())
        };
        file.keep_saved(save).await;
    }

    fn contents(&self) -> TasksFile {
        let tasks = self
            .tasks
            .lock()
            .values()
            .map(|task| task.record.clone())
            .collect();
        TasksFile { tasks }
    }

    fn store(
        &self,
        name: &TaskName,
        record: Option<Record>,
        if_unsaved: IfUnsaved,
    ) -> Result<(), Failure> {
        let saved = self.file.save(|| {
            let mut contents = self.contents();
            contents.tasks.retain(|other| other.spec.name != *name);
            contents.tasks.extend(record.clone());
            contents
        });
        if saved.is_ok() || if_unsaved == IfUnsaved::Apply {
            let tasks = &mut *self.tasks.lock();
            let old = tasks.remove(name);
            if let Some(record) = record {
                let (phase, runner) = old
                    .map(|task| (task.phase, task.runner))
                    .unwrap_or_default();
                tasks.insert(
                    name.clone(),
                    Task {
                        record,
                        phase,
                        runner,
                    },
                );
            }
            self.changed();
        }
        saved
    }

    fn changed(&self) {
        self.own_changes.send_replace(());
        self.wake();
    }
}

pub fn no_task(name: &TaskName) -> Failure {
    FailureKind::Failed
        .because(format!("there is no task \"{name}\""))
        .hint("`zwerm task list` shows them")
}
