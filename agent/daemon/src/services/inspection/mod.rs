//! The service that sees into trainers, whoever started them: their processes, the exceptions that
//! end them, and their stacks.

mod pauses;
mod python;
mod session;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use zwerm_core::cluster::{Duration, NodeName, RunName};
use zwerm_core::inspection::Trainer;
use zwerm_local::procfs;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, topic};
use zwerm_proto::task::{ProcessStack, StackQuery};

use self::pauses::PauseWatcher;
use self::python::PythonProcesses;
use self::session::InspectionSession;
use super::framework::{
    Activity, Caller, Context, Handler, LocalSession, RoundLog, Service, Stream,
};
use crate::cluster::{Cluster, Observer};
use crate::node::clock;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct InspectionService {
    cluster: Arc<Cluster>,
    round_log: Arc<RoundLog>,
    processes: PythonProcesses,
    /// Each member here, as of the last check.
    checked: Mutex<Vec<Trainer>>,
    /// For each other node, the runs in which one of its members pauses.
    paused_runs: Mutex<BTreeMap<NodeName, BTreeSet<RunName>>>,
}

pub fn start(context: &Context) -> Arc<InspectionService> {
    let service = Arc::new(InspectionService {
        cluster: context.cluster.clone(),
        round_log: context.round_log.clone(),
        processes: PythonProcesses::default(),
        checked: Mutex::default(),
        paused_runs: Mutex::default(),
    });
    tokio::spawn(service.clone().watch());
    service
}

impl Service for InspectionService {
    fn command(self: Arc<Self>, action: Action, _: Caller) -> Option<Handler> {
        let Action::TakeStacks(query) = action else {
            return None;
        };
        let waiting_for = || "its trainers' stacks".to_owned();
        let capacity = 2;
        Some(Handler::streamed(move || {
            Stream::spawn(
                &Handle::current(),
                capacity,
                waiting_for,
                async move |parts| {
                    let stacks = self.stacks(&query).await;
                    parts.send(ReplyPart::Stacks { stacks }).await.ok();
                    Ok(())
                },
            )
        }))
    }

    fn local_session(self: Arc<Self>, pid: Option<i32>) -> Option<Box<dyn LocalSession>> {
        Some(Box::new(InspectionSession { service: self, pid }))
    }
}

impl Observer for InspectionService {
    fn announce(&self) {
        let activities = self.round_log.trainers.activities();
        let announcements = &self.cluster.announcements;
        let this_node = &self.cluster.node.name;
        if activities.is_empty() && announcements.versions(this_node, [topic::TRAINERS]) == [None] {
            return;
        }
        // A member that has attached since the last check is announced at once.
        let checked = self.checked.lock();
        let status = |activity: &Activity| {
            let known = checked
                .iter()
                .find(|trainer| pauses::is_of(trainer, activity));
            known
                .cloned()
                .unwrap_or_else(|| pauses::first_status(activity))
        };
        let trainers: Vec<_> = activities.iter().map(status).collect();
        announcements.announce(topic::TRAINERS, &trainers);
    }

    fn announced(&self, announcement: &Announcement) {
        if announcement.topic == topic::TRAINERS
            && let Ok(trainers) = Cbor.decode::<Vec<Trainer>>(&announcement.body)
        {
            let runs = paused_runs(&trainers).collect();
            self.paused_runs
                .lock()
                .insert(announcement.node.clone(), runs);
        }
    }

    fn forget(&self, node: &NodeName) {
        self.paused_runs.lock().remove(node);
    }
}

fn paused_runs(trainers: &[Trainer]) -> impl Iterator<Item = RunName> {
    let paused = trainers.iter().filter(|trainer| trainer.pause.is_some());
    paused.map(|trainer| trainer.run.clone())
}

impl InspectionService {
    /// Checks every member at each interval, and has any change announced.
    async fn watch(self: Arc<Self>) {
        let mut watchers: Vec<PauseWatcher> = Vec::new();
        loop {
            clock::sleep(CHECK_INTERVAL).await;
            self.processes.remove_ended();
            let activities = self.round_log.trainers.activities();
            let mut paused: BTreeSet<_> = paused_runs(&self.checked.lock()).collect();
            for (node, runs) in &*self.paused_runs.lock() {
                if self.cluster.health.is_live(node) {
                    paused.extend(runs.iter().cloned());
                }
            }

            let mut checks = Vec::new();
            for activity in &activities {
                let known = watchers
                    .iter()
                    .position(|it| pauses::is_of(it.status(), activity));
                let mut watcher = known.map_or_else(
                    || PauseWatcher::new(activity),
                    |at| watchers.swap_remove(at),
                );
                // With several members in one process, it is not known which thread is whose.
                let is_shared = activities
                    .iter()
                    .filter(|other| other.pid == activity.pid)
                    .count()
                    > 1;
                let processes = if is_shared {
                    Vec::new()
                } else {
                    self.processes.of_member(activity.pid)
                };
                let is_run_paused = paused.contains(&activity.run);
                checks.push(async move {
                    watcher.check(activity, &processes, is_run_paused).await;
                    watcher
                });
            }
            watchers = join_all(checks).await;
            let statuses: Vec<_> = watchers.iter().map(|it| it.status().clone()).collect();
            if std::mem::replace(&mut *self.checked.lock(), statuses.clone()) != statuses {
                self.cluster.announcements.announce_soon();
            }
        }
    }

    /// The stacks of the members that are asked for, and of their other ranks on this node.
    async fn stacks(&self, query: &StackQuery) -> Vec<ProcessStack> {
        let trainers = &self.round_log.trainers;
        let mut activities = trainers.activities();
        activities.retain(|it| {
            it.run == query.run && (query.members.is_empty() || query.members.contains(&it.member))
        });
        let mut takings = Vec::new();
        for activity in &activities {
            let processes = self.processes.of_member(activity.pid);
            let mut all: Vec<_> = processes.into_iter().map(|it| (it.pid, Some(it))).collect();
            if all.iter().all(|(pid, _)| *pid != activity.pid) {
                all.insert(0, (activity.pid, None));
            }
            takings.extend(all.into_iter().map(async |(pid, process)| {
                let threads = match process {
                    Some(process) => process.threads().await,
                    None => Vec::new(),
                };
                ProcessStack {
                    pid: pid.cast_unsigned(),
                    command: trainers
                        .shown_command(activity.task.as_ref(), &procfs::command_line(pid)),
                    member: Some(activity.member.clone()),
                    text: match threads.is_empty() {
                        true => format!(
                            "It gives no Python stack, and is {}.\n",
                            procfs::kernel_state(pid)
                        ),
                        false => threads.iter().map(ToString::to_string).collect(),
                    },
                }
            }));
        }
        join_all(takings).await
    }
}
