//! Operators' commands about tasks: who may give each, and what it waits for before it answers.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use zwerm_core::cluster::TaskName;
use zwerm_core::tasks::{StopCounts, TaskState, TaskStatus};
use zwerm_proto::Failure;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::task::TaskAction;

use super::table::{IfUnsaved, Phase, Task, no_task};
use super::{THREADS, TaskService, streams};
use crate::cluster::Observer;
use crate::services::framework::{Caller, Handler, Stream};

pub fn handler(service: Arc<TaskService>, action: TaskAction, caller: Caller) -> Handler {
    use TaskAction::{Launch, Logs, Prepare, Remove, Restart, Stacks, Stop, Upload};
    let starts_work = matches!(action, Prepare(_) | Launch(_) | Restart { .. });
    let runs_code = starts_work || matches!(action, Upload { .. });
    let is_audited = matches!(
        action,
        Launch(_) | Restart { .. } | Stop { .. } | Remove { .. }
    );
    let is_read = matches!(action, Logs { .. } | Stacks { .. });
    let refusal = service.check_enabled().err().filter(|_| runs_code);
    let is_signed = caller.signed.is_some();
    let stops_everywhere = matches!(&action, Stop { stops, .. } if !stops.is_empty());

    let mut handler = Handler::streamed(move || {
        let waiting_for = move || {
            if is_read {
                "its output"
            } else {
                "its disk or its processes"
            }
            .to_owned()
        };
        let capacity = 2;
        Stream::spawn(
            &Handle::current(),
            capacity,
            waiting_for,
            async move |parts| carry_out(service, action, caller.name, &parts).await,
        )
    });
    handler.is_audited = is_audited;
    handler.needs_launch_right = runs_code;
    handler.is_refused_when_drained = starts_work;
    handler.denial = refusal;
    handler.beyond_this_node(
        (stops_everywhere && !is_signed).then(|| "and that stop is for all nodes".to_owned()),
    )
}

async fn carry_out(
    service: Arc<TaskService>,
    action: TaskAction,
    by: String,
    parts: &mpsc::Sender<ReplyPart>,
) -> Result<(), Failure> {
    let on_disk = service.clone();
    let reply = match action {
        TaskAction::Prepare(launch) => {
            let files = THREADS.run(move || on_disk.prepare(&launch)).await?;
            ReplyPart::MissingFiles { files }
        }
        TaskAction::Upload { name, chunks } => {
            let store = move || {
                let stored = chunks
                    .iter()
                    .try_for_each(|chunk| on_disk.files.add(&name, chunk));
                stored.map_err(|error| {
                    on_disk.failure(&name, &anyhow::anyhow!("cannot store its files: {error}"))
                })
            };
            return THREADS.run(store).await;
        }
        TaskAction::Launch(launch) => {
            let name = launch.spec.name.clone();
            let launching = THREADS.run(move || {
                let name = launch.spec.name.clone();
                let log_offset = on_disk.launch(*launch, by)?;
                on_disk.start_runner(&name);
                Ok(log_offset)
            });
            let log_offset = launching.await?;
            service.reply_when_begun(&name, log_offset).await?
        }
        TaskAction::Restart {
            name,
            generation,
            stops,
        } => {
            let task = name.clone();
            THREADS
                .run(move || on_disk.restart(&task, generation, &stops))
                .await?;
            service.reply_when_begun(&name, 0).await?
        }
        TaskAction::Stop { name, stops } => service.stop(name, stops).await?,
        TaskAction::Remove { name } => {
            THREADS.run(move || on_disk.remove(&name)).await?;
            service.announce();
            return Ok(());
        }
        TaskAction::Logs {
            name,
            start,
            follow,
        } => streams::send_log(&service, &name, start, follow, parts).await?,
        TaskAction::Stacks { name } => streams::stacks(&service, &name).await?,
    };
    parts.send(reply).await.ok();
    Ok(())
}

/// Whether the runner has acted on the record: its process has started or ended, or must wait.
fn has_begun(task: &Task) -> bool {
    match &task.phase {
        Phase::Process { id, pid, .. } => task.record.wants(*id) && pid.is_some(),
        Phase::Idle { waiting_for } => waiting_for.is_some() || task.is_over(),
        Phase::Ready { .. } => true,
        Phase::Unknown => false,
    }
}

impl TaskService {
    /// Stops a task even if the disk is full, and answers when nothing of it runs.
    async fn stop(
        self: &Arc<Self>,
        name: TaskName,
        stops: StopCounts,
    ) -> Result<ReplyPart, Failure> {
        let (table, task) = (self.table.clone(), name.clone());
        let saving = THREADS.run(move || {
            table.update(&task, IfUnsaved::Apply, |record| {
                record.merge_stops(&stops);
                if !matches!(
                    record.lifecycle.outcome,
                    Some(TaskState::Done | TaskState::Stopped)
                ) {
                    record.lifecycle.end(TaskState::Stopped);
                }
            })
        });
        let saved = saving.await;
        let status = self.status_when(&name, Task::is_over).await?;
        self.round_log.forget_task(&name);
        saved.map(|()| ReplyPart::Task {
            status,
            log_offset: 0,
        })
    }

    /// Answers once a process has been started. Fails if none could be.
    async fn reply_when_begun(
        &self,
        name: &TaskName,
        log_offset: u64,
    ) -> Result<ReplyPart, Failure> {
        let status = self.status_when(name, has_begun).await?;
        if let Some(crash) = status
            .last_crash
            .as_ref()
            .filter(|crash| crash.never_started)
        {
            let hint = "give a program on that node's PATH, or `sh -c` for a shell line";
            return Err(self
                .failure(name, &anyhow::anyhow!("{}", crash.cause))
                .hint(hint));
        }
        Ok(ReplyPart::Task { status, log_offset })
    }

    /// Waits for a condition, and returns the task's status then.
    async fn status_when(
        &self,
        name: &TaskName,
        is_met: fn(&Task) -> bool,
    ) -> Result<Box<TaskStatus>, Failure> {
        let mut changes = self.table.own_changes();
        loop {
            let status = self.table.read(name, |task| {
                is_met(task).then(|| task.status(&self.folders))
            });
            if let Some(status) = status.ok_or_else(|| no_task(name))? {
                self.announce();
                return Ok(Box::new(status));
            }
            changes.changed().await.ok();
        }
    }
}
