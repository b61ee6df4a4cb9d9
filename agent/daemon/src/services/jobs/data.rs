//! Runs a dataset job: it waits in the queue, works on a thread of its own, and can be cancelled.

use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Duration, JobId};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_dataset::Control;
use zwerm_local::memory::check_room;
use zwerm_proto::data::{DataJob, Report, Task};
use zwerm_proto::{Failure, FailureKind};

use super::{JobFailure, JobService, POLL_INTERVAL, cancelled};
use crate::node::clock;
use crate::node::disk_threads::{DiskThreads, Priority};

pub(super) static JOB_THREADS: DiskThreads = DiskThreads::new("dataset jobs", 256, Priority::Low);
/// A job that has not stopped this long after a cancel is abandoned, with its thread.
const STOP_LIMIT: Duration = Duration::from_secs(3);

impl JobService {
    /// Queues the job. It resolves paths and waits for the disk, so it may block.
    pub fn start_data(self: &Arc<Self>, job: DataJob) -> Result<(), Failure> {
        let DataJob { id, nodes, task } = job;
        let node = self.cluster.node.name.clone();
        let status = JobStatus {
            state: JobState::Queued,
            text: "waiting for its turn".to_owned(),
            ..JobStatus::new(id.clone(), node, nodes, task.verb(), task.to_string())
        };
        let task = self.confine(task)?;
        let cancel = self.register_durably(status, self.max_dataset_jobs)?;
        let jobs = self.clone();
        tokio::spawn(async move {
            let ended = match task {
                Task::Scatter(scatter) => jobs.scatter(&id, scatter, &cancel).await,
                task => {
                    jobs.run_queued(&id, &cancel, async |control| {
                        let working = JOB_THREADS.run(move || {
                            if let Task::Convert(job) | Task::Shuffle(job) = &task {
                                check_room(job.memory)?;
                            }
                            let is_dry_run = false;
                            zwerm_dataset::jobs::run(&task, is_dry_run, &control)
                        });
                        working.await.map_err(JobFailure::here)
                    })
                    .await
                }
            };
            jobs.update(&id, |local_job| local_job.report = ended.clone().ok());
            let failed = if cancel.is_cancelled() {
                JobState::Cancelled
            } else {
                JobState::Failed
            };
            let done = |report: Report| move |status: &mut JobStatus| status.text = report.text;
            jobs.end(&id, ended.map(done), failed).await;
        });
        Ok(())
    }

    /// Resolves every path of the task, and fails if any is outside the data roots.
    pub(super) fn confine(&self, mut task: Task) -> Result<Task, Failure> {
        let node = &self.cluster.node.name;
        for path in task.paths(node) {
            if path == Path::new("-") {
                return Err(FailureKind::Usage.because("a job on an agent has no standard input"));
            }
            *path = self.roots.resolve(&path.to_string_lossy(), node)?;
        }
        Ok(task)
    }

    /// Makes the handle through which a new job shows its progress and is cancelled. It keeps the
    /// job under the data roots, even where a dataset's own files are symbolic links.
    pub(super) fn control(&self) -> Arc<Control> {
        let roots = self.roots.clone();
        let node = self.cluster.node.name.clone();
        Arc::new(Control {
            path_guard: Some(Box::new(move |path| roots.confine(path, &node).map(drop))),
            ..Control::default()
        })
    }

    /// Waits for the job's turn, and then runs the work.
    pub(super) async fn run_queued<Work: Future<Output = Result<Report, JobFailure>>>(
        &self,
        id: &JobId,
        cancel: &CancellationToken,
        work: impl FnOnce(Arc<Control>) -> Work,
    ) -> Result<Report, JobFailure> {
        let _permit = cancel
            .run_until_cancelled(self.slots.acquire())
            .await
            .ok_or_else(cancelled)?;
        self.run_cancellable(id, cancel, work).await
    }

    /// Runs the work, announces its progress, and passes a cancel on to it. A job that gets as far
    /// as replacing its target is done, even if it was cancelled meanwhile.
    pub(super) async fn run_cancellable<T, Work: Future<Output = Result<T, JobFailure>>>(
        &self,
        id: &JobId,
        cancel: &CancellationToken,
        work: impl FnOnce(Arc<Control>) -> Work,
    ) -> Result<T, JobFailure> {
        let control = self.control();
        self.update(id, |local_job| {
            local_job.status.state = JobState::Running;
            local_job.control = Some(control.clone());
            local_job.status.text = "running".to_owned();
        });
        self.publish();
        let watching = async {
            while cancel
                .run_until_cancelled(clock::sleep(POLL_INTERVAL))
                .await
                .is_some()
            {
                self.cluster.announcements.announce_soon();
            }
            control.cancel();
            clock::sleep(STOP_LIMIT).await;
            let place = control.gauge.read().unwrap_or_default().place;
            let text = format!(
                "it was cancelled while it waited for {place}, and stops when that answers"
            );
            Err(JobFailure::here(FailureKind::Failed.because(text)))
        };
        let ended = tokio::select! {
            ended = work(control.clone()) => ended,
            stuck = watching => stuck,
        };
        control.cancel();
        self.update(id, |local_job| local_job.control = None);
        ended
    }
}
