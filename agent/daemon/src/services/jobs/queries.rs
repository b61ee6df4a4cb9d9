//! Questions about this node's datasets. They are answered outside the queue, and change nothing.

use std::path::Path;
use std::sync::Arc;

use zwerm_dataset::Control;
use zwerm_dataset::jobs::{self, share};
use zwerm_proto::console::Said;
use zwerm_proto::data::{Answer, Query, Task};
use zwerm_proto::{Failure, FailureKind};

use super::{JobService, listing};
use crate::node::disk_threads::{DiskThreads, Priority};
use crate::services::framework::Stream;

static THREADS: DiskThreads = DiskThreads::new("questions", 16, Priority::Low);
const QUEUE: usize = 4;

/// The work stops when its listener has gone.
struct Listening(Arc<Control>);

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl JobService {
    pub fn answer_query(self: &Arc<Self>, query: Query) -> Stream {
        let (jobs, control) = (self.clone(), self.control());
        let listening = Listening(control.clone());
        let wait = move || (listening.0.gauge.read()).map_or("its disk".to_owned(), |p| p.place);
        Stream::spawn(&self.bulk, QUEUE, wait, async move |said| {
            let say = move |answer: Answer| {
                said.blocking_send(Said::Data {
                    answer: answer.into(),
                })
                .is_ok()
            };
            THREADS.run(move || jobs.answer(query, &control, say)).await
        })
    }

    fn answer(
        &self,
        query: Query,
        control: &Control,
        say: impl Fn(Answer) -> bool,
    ) -> Result<(), Failure> {
        let node = &self.cluster.node.name;
        let resolve = |path: &Path| self.roots.resolve(&path.to_string_lossy(), node);
        say(match query {
            Query::Datasets => listing::datasets(&self.roots, control)?,
            Query::Paths { prefix } => listing::paths(&self.roots, node, &prefix)?,
            Query::Info { folder, world_size } => {
                Answer::Info(jobs::info(&resolve(&folder)?, world_size, control)?)
            }
            Query::Records(mut printing) => {
                printing.folder = resolve(&printing.folder)?;
                return jobs::print(&printing, control, |text| {
                    say(Answer::Text {
                        text: text.to_owned(),
                    })
                });
            }
            Query::DryRun { task } => Answer::Report(match self.confine(*task)? {
                Task::Scatter(scatter) => share::dry_run(&scatter, node, control)?,
                task => jobs::run(&task, true, control)?,
            }),
            Query::Report { job } => {
                let entries = self.entries.lock();
                let report = entries
                    .iter()
                    .find(|e| e.status.id == job)
                    .and_then(|e| e.report.clone());
                let none =
                    || FailureKind::Failed.because(format!("{node} has no report of a job {job}"));
                Answer::Report(report.ok_or_else(none)?)
            }
            Query::Unknown => {
                return Err(
                    FailureKind::Failed.because(format!("{node} is too old for that question"))
                );
            }
        });
        Ok(())
    }
}
