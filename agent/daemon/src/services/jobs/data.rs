//! A dataset job's life: its turn in the queue, its thread, and its end.

use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Duration, JobId};
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_dataset::Control;
use zwerm_local::memory::check_room;
use zwerm_proto::data::{DataJob, Report, Task};
use zwerm_proto::{Failure, FailureKind};

use super::{Fault, JobService, TICK, cancelled};
use crate::node::clock;
use crate::node::disk_threads::{DiskThreads, Priority};

pub(super) static WORK: DiskThreads = DiskThreads::new("dataset jobs", 256, Priority::Low);
/// A cancelled job that has not stopped by then is left behind.
const STOP_LIMIT: Duration = Duration::from_secs(3);

impl JobService {
    /// It looks at the paths, so it may block.
    pub fn start_data(self: &Arc<Self>, job: DataJob) -> Result<(), Failure> {
        let (DataJob { id, nodes, task }, node) = (job, self.cluster.node.name.clone());
        let status = JobStatus {
            state: JobState::Queued,
            text: "waiting for its turn".to_owned(),
            ..JobStatus::new(id.clone(), node, nodes, task.verb(), task.to_string())
        };
        let task = self.confine(task)?;
        let (cancel, jobs) = (self.admit(status, self.room)?, self.clone());
        tokio::spawn(async move {
            let ended = match task {
                Task::Scatter(scatter) => jobs.scatter(&id, scatter, &cancel).await,
                task => {
                    jobs.take_turn(&id, &cancel, async |control| {
                        let working = WORK.run(move || {
                            if let Task::Convert(job) | Task::Shuffle(job) = &task {
                                check_room(job.memory)?;
                            }
                            zwerm_dataset::jobs::run(&task, false, &control)
                        });
                        working.await.map_err(|failure| (None, failure))
                    })
                    .await
                }
            };
            jobs.update(&id, |entry| entry.report = ended.clone().ok());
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

    /// With every path resolved, if all are under the roots.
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

    /// It keeps a job under the roots, where a dataset's own files are links.
    pub(super) fn control(&self) -> Arc<Control> {
        let (roots, node) = (self.roots.clone(), self.cluster.node.name.clone());
        Arc::new(Control {
            fence: Some(Box::new(move |path| roots.confine(path, &node).map(drop))),
            ..Control::default()
        })
    }

    pub(super) async fn take_turn<Work: Future<Output = Result<Report, Fault>>>(
        &self,
        id: &JobId,
        cancel: &CancellationToken,
        work: impl FnOnce(Arc<Control>) -> Work,
    ) -> Result<Report, Fault> {
        let _slot = cancel
            .run_until_cancelled(self.slots.acquire())
            .await
            .ok_or_else(cancelled)?;
        self.supervise(id, cancel, work).await
    }

    /// A job that gets as far as its swap is done, even if it was cancelled meanwhile.
    pub(super) async fn supervise<T, Work: Future<Output = Result<T, Fault>>>(
        &self,
        id: &JobId,
        cancel: &CancellationToken,
        work: impl FnOnce(Arc<Control>) -> Work,
    ) -> Result<T, Fault> {
        let control = self.control();
        self.update(id, |entry| {
            (entry.status.state, entry.control) = (JobState::Running, Some(control.clone()));
            entry.status.text = "running".to_owned();
        });
        self.publish();
        let watching = async {
            while cancel
                .run_until_cancelled(clock::sleep(TICK))
                .await
                .is_some()
            {
                self.cluster.announcements.mark_stale();
            }
            control.cancel();
            clock::sleep(STOP_LIMIT).await;
            let place = control.gauge.read().unwrap_or_default().place;
            let text = format!(
                "it was cancelled while it waited for {place}, and stops when that answers"
            );
            Err((None, FailureKind::Failed.because(text)))
        };
        let ended = tokio::select! {
            ended = work(control.clone()) => ended,
            stuck = watching => stuck,
        };
        control.cancel();
        self.update(id, |entry| entry.control = None);
        ended
    }
}
