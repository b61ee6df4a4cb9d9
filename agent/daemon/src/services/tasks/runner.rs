//! Brings one task's process into line with its record: starts it, stops it, and records how it
//! has ended. Start at `Runner::run`.

use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::watch;
use zwerm_core::cluster::{Duration, Level, Moment, TaskName, list};
use zwerm_core::tasks::gang::{self, Reaction};
use zwerm_core::tasks::{Crash, MAX_FAILURES, Progress, RestartPolicy, TaskState};

use super::table::{IfUnsaved, Phase, Record};
use super::{TaskService, crash, variables};
use crate::node::clock;
use crate::node::supervisor::keeper::{Keeper, KeeperSpec, ProcessId, Report, Termination};

/// How long a drain lets a task's trainers finish their round.
const DRAIN_GRACE: Duration = Duration::from_secs(300);
/// How often a process is checked for progress.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Runner {
    service: Arc<TaskService>,
    name: TaskName,
    keeper: Keeper,
    wakeups: watch::Receiver<()>,
    /// The process that waits out a backoff, and when it may start.
    backoff: Option<(ProcessId, Moment)>,
}

/// Runs work that waits for a disk or a process. It never returns if the agent exits meanwhile.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(_) => std::future::pending().await,
    }
}

impl Runner {
    pub fn new(service: Arc<TaskService>, name: &TaskName) -> Self {
        if let Some(record) = service.table.record(name) {
            service
                .round_log
                .trainers
                .task_begins(name, &record.environment);
        }
        Self {
            name: name.clone(),
            keeper: service.folders.keeper(name),
            wakeups: service.table.wakeups(),
            backoff: None,
            service,
        }
    }

    /// Attends to a process that an earlier agent has left, and then to one after another. It ends
    /// when the task is removed.
    pub async fn run(mut self) -> Option<()> {
        loop {
            self.attend().await?;
            let record = self.await_start().await?;
            self.start(record).await;
        }
    }

    /// Returns when the present process, if any, has ended and that is recorded.
    async fn attend(&mut self) -> Option<()> {
        let keeper = self.keeper.clone();
        let Some((report, is_running)) =
            blocking(move || Some((keeper.report()?, keeper.is_running()))).await
        else {
            return Some(());
        };
        let id = report.id;
        let keeper = self.keeper.clone();
        let ending = blocking(move || {
            keeper.await_end();
            keeper.report()
        });
        let mut ending = ending.boxed();
        if is_running {
            let is_setup = !self.record()?.lifecycle.is_set_up;
            let pid = report.command_pid;
            self.set_phase(Phase::Process { id, pid, is_setup });
        }
        let last_report = tokio::select! {
            last_report = &mut ending => last_report,
            _ = self.await_unwanted(id), if is_running => {
                self.service.round_log.trainers.task_is_being_stopped(&self.name);
                let keeper = self.keeper.clone();
                blocking(move || keeper.stop()).await;
                ending.await
            }
        };
        if self.record()?.wants(id) {
            self.settle(last_report.unwrap_or(report)).await?;
        }
        Some(())
    }

    /// Returns when that process should no longer run.
    async fn await_unwanted(&mut self, id: ProcessId) -> Option<()> {
        let began = clock::now();
        let mut drained_since = None;
        loop {
            let record = self.follow_peers().await?;
            if !record.wants(id) {
                return Some(());
            }
            let (round, _) = self.service.round_log.trainers.task_outcome(&self.name);
            let progress = round.map_or(Progress::Uptime(clock::now() - began), Progress::Round);
            if record.lifecycle.is_redeemed_by(progress) {
                self.update(id, move |record| record.lifecycle.progressed(progress))
                    .await;
            }
            if !self.service.cluster.drains.is_drained()
                || record.spec.restart == RestartPolicy::Never
            {
                drained_since = None;
                tokio::time::timeout(PROGRESS_INTERVAL.into(), self.wakeups.changed())
                    .await
                    .ok();
                continue;
            }
            let is_overdue =
                clock::now() - *drained_since.get_or_insert_with(clock::now) >= DRAIN_GRACE;
            if is_overdue || !self.service.round_log.trainers.task_has_members(&self.name) {
                let restart =
                    |record: &mut Record| record.lifecycle.restart(record.lifecycle.generation + 1);
                self.update(id, restart).await;
            }
            clock::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    /// Returns the record when a process should start.
    async fn await_start(&mut self) -> Option<Record> {
        loop {
            let record = self.follow_peers().await?;
            let backoff = self
                .backoff
                .filter(|(id, until)| record.wants(*id) && clock::now() < *until);
            let idle = |text: &str| Phase::Idle {
                waiting_for: Some(text.to_owned()),
            };
            let phase = if record.lifecycle.outcome.is_some() {
                Phase::Idle { waiting_for: None }
            } else if self.service.cluster.drains.is_drained() {
                idle("its node to be resumed")
            } else if backoff.is_some() {
                idle("the end of its backoff")
            } else if let Some(waiting_for) = self.awaited_peers(&record) {
                let generation = record.lifecycle.generation;
                Phase::Ready {
                    generation,
                    waiting_for: Some(waiting_for),
                }
            } else {
                return Some(record);
            };
            self.set_phase(phase);
            let pause = backoff.map_or(Duration::MAX, |(_, until)| until - clock::now());
            tokio::time::timeout(pause.into(), self.wakeups.changed())
                .await
                .ok();
        }
    }

    /// The nodes of a gang that are not ready yet, in words. The setup waits for none.
    fn awaited_peers(&self, record: &Record) -> Option<String> {
        let this_node = &self.service.cluster.node.name;
        self.service
            .peers
            .with_gang(&record.spec, this_node, |peers| {
                let awaited = gang::awaited(&record.lifecycle, peers);
                (record.lifecycle.is_set_up && !awaited.is_empty())
                    .then(|| format!("{} to be ready", list(awaited)))
            })
    }

    /// Applies what the node's settings and the other nodes call for, and returns the record.
    async fn follow_peers(&mut self) -> Option<Record> {
        self.wakeups.mark_unchanged();
        let record = self.record()?;
        let TaskService {
            peers,
            cluster,
            is_enabled,
            ..
        } = &*self.service;
        let (id, launch) = (record.process_id(), record.spec.launch);
        let is_active = record.lifecycle.outcome.is_none();
        let stops = peers.stop_count(&record.spec);
        let reaction = peers.with_gang(&record.spec, &cluster.node.name, |it| {
            gang::reaction(&record.lifecycle, it)
        });

        if stops > record.stops.get(&launch).copied().unwrap_or(0) || (is_active && !is_enabled) {
            self.update(id, move |record| {
                record.merge_stops(&[(launch, stops)].into());
                if record.lifecycle.outcome != Some(TaskState::Done) {
                    record.lifecycle.end(TaskState::Stopped);
                }
            })
            .await;
            if !is_enabled {
                self.log(
                    Level::Warning,
                    "task_stopped",
                    "is stopped, since tasks.enabled is off",
                );
            }
        } else if let Some(Reaction::Restart { generation, after }) = reaction {
            self.update(id, move |record| record.lifecycle.restart(generation))
                .await;
            self.log(
                Level::Info,
                "task_restarted",
                &format!("restarts with its gang, after {after}"),
            );
        } else if let Some(Reaction::Fail { after }) = reaction {
            self.update(id, |record| record.lifecycle.end(TaskState::Failed))
                .await;
            self.log(
                Level::Warning,
                "task_failed",
                &format!("ends with its gang, which has failed on {after}"),
            );
        }
        self.record()
    }

    /// Starts the setup, or else the command.
    async fn start(&mut self, record: Record) {
        let id = record.process_id();
        let is_setup = !record.lifecycle.is_set_up;
        self.set_phase(Phase::Process {
            id,
            pid: None,
            is_setup,
        });
        self.service
            .round_log
            .trainers
            .task_begins(&self.name, &record.environment);
        let (service, keeper) = (self.service.clone(), self.keeper.clone());
        let started = blocking(move || {
            let spec = &record.spec;
            let command = match &spec.setup {
                Some(setup) if is_setup => ["/bin/sh", "-c", setup].map(str::to_owned).into(),
                _ => spec.command.clone(),
            };
            keeper.start(&KeeperSpec {
                task: spec.name.clone(),
                id,
                command,
                directory: service.folders.work(&spec.name),
                variables: variables::for_task(&service, &record)?,
            })
        });
        if let Err(error) = started.await {
            let never_started = true;
            self.give_up(
                id,
                format!("its keeper could not be started: {error}"),
                never_started,
            )
            .await;
        }
    }

    /// Records the end of a process that was still wanted.
    async fn settle(&mut self, report: Report) -> Option<()> {
        let id = report.id;
        let record = self.record()?;
        let is_setup = !record.lifecycle.is_set_up;
        if report.termination == Some(Termination::Status(0)) {
            self.update(id, |record| record.lifecycle.succeeded()).await;
            if !is_setup {
                self.log(Level::Info, "task_done", "is done");
            }
            return Some(());
        }

        let (round, raised) = self.service.round_log.trainers.task_outcome(&self.name);
        let progress = round.map_or(Progress::Uptime(report.uptime), Progress::Round);
        // A setup that was interrupted from outside is run again, as a command would be.
        let never_started = matches!(report.termination, Some(Termination::NotStarted(_)));
        let is_final = never_started
            || (is_setup && matches!(report.termination, Some(Termination::Status(_))));
        let has_vanished = report.termination.is_none();
        let (log, environment) = (self.keeper.log(), record.environment.clone());
        let cause = match raised {
            Some(exception) => exception,
            None => blocking(move || crash::cause(&report, is_setup, &log, &environment)).await,
        };
        if is_final {
            self.give_up(id, cause, never_started).await;
            return Some(());
        }

        let policy = record.spec.restart;
        let mut lifecycle = record.lifecycle;
        let backoff = lifecycle.failed(policy, progress);
        let next = ProcessId {
            attempt: lifecycle.attempt,
            ..id
        };
        self.backoff = backoff.map(|pause| (next, clock::now() + pause));
        let (level, kind, sequel) = match backoff {
            Some(pause) => (
                Level::Warning,
                "task_crashed",
                format!("restarts in {pause}"),
            ),
            None if policy == RestartPolicy::Never => {
                (Level::Error, "task_failed", "is not restarted".to_owned())
            }
            None => (
                Level::Error,
                "task_failed",
                format!("is given up after {MAX_FAILURES} failures without progress"),
            ),
        };
        self.log(level, kind, &format!("has crashed, and {sequel}: {cause}"));
        let log = self.keeper.log();
        let note = if has_vanished {
            format!("{cause}; the task {sequel}")
        } else {
            format!("the task {sequel}")
        };
        blocking(move || log.writer().note(&note)).await;
        self.update(id, move |record| {
            record.lifecycle = lifecycle;
            record.last_crash = Some(crash_now(cause));
        })
        .await;
        Some(())
    }

    async fn give_up(&self, id: ProcessId, cause: String, never_started: bool) {
        self.log(Level::Error, "task_failed", &format!("has failed: {cause}"));
        self.update(id, move |record| {
            record.lifecycle.give_up();
            record.last_crash = Some(Crash {
                never_started,
                ..crash_now(cause)
            });
        })
        .await;
    }

    /// Changes the record, unless a command has moved it on from `id` meanwhile.
    async fn update(&self, id: ProcessId, change: impl FnOnce(&mut Record) + Send + 'static) {
        let (table, name) = (self.service.table.clone(), self.name.clone());
        let change = move |record: &mut Record| {
            if record.process_id() == id {
                change(record);
            }
        };
        blocking(move || table.update(&name, IfUnsaved::Apply, change))
            .await
            .ok();
    }

    fn record(&self) -> Option<Record> {
        self.service.table.record(&self.name)
    }

    fn set_phase(&self, phase: Phase) {
        self.service.table.set_phase(&self.name, phase);
    }

    fn log(&self, level: Level, kind: &'static str, news: &str) {
        let cluster = &self.service.cluster;
        cluster.events.log(
            level,
            kind,
            format!("task {} on {} {news}", self.name, cluster.node.name),
        );
    }
}

fn crash_now(cause: String) -> Crash {
    let unix_ms = jiff::Timestamp::now().as_millisecond();
    Crash {
        cause,
        unix_ms,
        never_started: false,
    }
}
