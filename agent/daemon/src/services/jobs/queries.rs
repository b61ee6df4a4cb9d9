//! Answers consoles' queries about this node's datasets. Queries skip the jobs' queue, and change
//! nothing.

use std::path::Path;
use std::sync::Arc;

use zwerm_dataset::Control;
use zwerm_dataset::jobs::{self, scatter};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::data::{Answer, Query, Task};
use zwerm_proto::{Failure, FailureKind};

use super::{JobService, listing};
use crate::node::disk_threads::{DiskThreads, Priority};
use crate::services::framework::Stream;

static THREADS: DiskThreads = DiskThreads::new("questions", 16, Priority::Low);
/// How many parts of an answer may wait for the console.
const CAPACITY: usize = 4;

/// Cancels the work when the console that asked has gone.
struct CancelOnDrop(Arc<Control>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl JobService {
    /// Answers a question on a disk thread, and streams the answer.
    pub fn answer_query(self: &Arc<Self>, query: Query) -> Stream {
        let jobs = self.clone();
        let control = self.control();
        let guard = CancelOnDrop(control.clone());
        // The stream keeps this closure, and with it the guard.
        let waiting_for = move || (guard.0.gauge.read()).map_or("its disk".to_owned(), |p| p.place);
        Stream::spawn(
            &self.bulk_runtime,
            CAPACITY,
            waiting_for,
            async move |parts| {
                let send = move |answer: Answer| {
                    parts
                        .blocking_send(ReplyPart::Data {
                            answer: answer.into(),
                        })
                        .is_ok()
                };
                THREADS
                    .run(move || jobs.answer(query, &control, send))
                    .await
            },
        )
    }

    /// Works out the answer, and passes its parts to `send`, which returns `false` once nobody
    /// listens.
    fn answer(
        &self,
        query: Query,
        control: &Control,
        send: impl Fn(Answer) -> bool,
    ) -> Result<(), Failure> {
        let node = &self.cluster.node.name;
        let resolve = |path: &Path| self.roots.resolve(&path.to_string_lossy(), node);
        send(match query {
            Query::Datasets => listing::datasets(&self.roots, control)?,
            Query::Paths { prefix } => listing::paths(&self.roots, node, &prefix)?,
            Query::Info { folder, world_size } => {
                Answer::Info(jobs::info(&resolve(&folder)?, world_size, control)?)
            }
            Query::Records(mut printing) => {
                printing.folder = resolve(&printing.folder)?;
                return jobs::print(&printing, control, |text| {
                    send(Answer::Text {
                        text: text.to_owned(),
                    })
                });
            }
            Query::DryRun { task } => Answer::Report(match self.confine(*task)? {
                Task::Scatter(scatter) => scatter::dry_run(&scatter, node, control)?,
                task => {
                    let is_dry_run = true;
                    jobs::run(&task, is_dry_run, control)?
                }
            }),
            Query::Report { job } => {
                let local_jobs = self.local_jobs.lock();
                let report = local_jobs
                    .iter()
                    .find(|e| e.status.id == job)
                    .and_then(|e| e.report.clone());
                let none =
                    || FailureKind::Failed.because(format!("{node} has no report of a job {job}"));
                Answer::Report(report.ok_or_else(none)?)
            }
        });
        Ok(())
    }
}
