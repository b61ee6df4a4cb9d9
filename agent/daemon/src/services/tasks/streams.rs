//! Reads a task's log and its stacks for a console.

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, TaskName};
use zwerm_core::tasks::TaskState;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::task::LogStart;
use zwerm_proto::{Failure, FailureKind};

use super::TaskService;
use super::table::{Task, no_task};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Sends the log up to its present end, or with `follow` until the task has ended. Returns the last
/// part, which has the task's status.
pub async fn send_log(
    service: &TaskService,
    name: &TaskName,
    start: LogStart,
    follow: bool,
    parts: &mpsc::Sender<ReplyPart>,
) -> Result<ReplyPart, Failure> {
    let keeper = service.folders.keeper(name);
    let unreadable =
        |error| service.failure(name, &anyhow::anyhow!("cannot read its log: {error}"));
    let log = keeper.log();
    let (mut offset, end) = blocking(move || {
        Ok(match start {
            LogStart::Offset(offset) => (offset.min(log.end()), log.end()),
            LogStart::LastLines(count) => (log.offset_of_last(count), log.end()),
        })
    })
    .await
    .map_err(unreadable)?;

    let mut changes = service.table.own_changes();
    loop {
        // This is read before the log, so that the last lines of a task that ends are not missed.
        let task = service.table.read(name, |task| {
            (task.status(&service.folders), has_ended(service, task))
        });
        let (status, has_ended) = task.ok_or_else(|| no_task(name))?;
        let log = keeper.log();
        let read = blocking(move || log.read(offset))
            .await
            .map_err(unreadable)?;
        let is_at_end = read.lines.is_empty();
        offset = offset.max(read.next);
        let has_reader =
            (is_at_end && read.skipped == 0) || parts.send(ReplyPart::TaskLog(read)).await.is_ok();
        let is_complete = if follow {
            is_at_end && has_ended
        } else {
            is_at_end || offset >= end
        };
        if is_complete || !has_reader {
            let status = Box::new(status);
            return Ok(ReplyPart::Task {
                status,
                log_offset: offset,
            });
        }
        if is_at_end {
            tokio::time::timeout(POLL_INTERVAL.into(), changes.changed())
                .await
                .ok();
        }
    }
}

/// Whether no more output can come. A node of a gang that is done may still restart with the others.
fn has_ended(service: &TaskService, task: &Task) -> bool {
    let record = &task.record;
    let are_peers_over = || {
        service
            .peers
            .with_gang(&record.spec, &service.cluster.node.name, |peers| {
                let mut statuses = peers.iter().filter_map(|(_, status)| *status);
                statuses.all(|status| status.state.has_ended())
            })
    };
    task.is_over() && (record.lifecycle.outcome != Some(TaskState::Done) || are_peers_over())
}

pub async fn stacks(service: &TaskService, name: &TaskName) -> Result<ReplyPart, Failure> {
    let task = service.table.read(name, |task| {
        (
            task.status(&service.folders).pid,
            task.record.environment.clone(),
        )
    });
    let (pid, environment) = task.ok_or_else(|| no_task(name))?;
    if pid.is_none() {
        let text = format!(
            "task {name} has no process on {}",
            service.cluster.node.name
        );
        return Err(FailureKind::Failed.because(text));
    }
    let keeper = service.folders.keeper(name);
    let taken = blocking(move || keeper.stacks()).await;
    let mut stacks = taken.map_err(|error| service.failure(name, &error.into()))?;
    for stack in &mut stacks {
        let words: Vec<_> = stack.command.split('\0').map(str::to_owned).collect();
        stack.command = environment.mask_words(&words);
    }
    Ok(ReplyPart::Stacks { stacks })
}
