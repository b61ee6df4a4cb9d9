//! The service that runs operators' commands as tasks.
//!
//! Commands change a task's record in the [`Table`]. A [`Runner`] for each task then brings its
//! process into line with the record, through a keeper, which outlives the agent.

mod commands;
mod crash;
mod file_store;
mod folders;
mod launch;
mod package;
mod peers;
mod runner;
mod streams;
mod table;
mod variables;
mod workdir;

use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use parking_lot::Mutex;
use zwerm_core::cluster::{Duration, NodeName, TaskName};
use zwerm_core::tasks::TaskState;
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::peer::{Announcement, topic};

use self::file_store::FileStore;
use self::folders::Folders;
use self::package::Package;
use self::peers::Peers;
use self::runner::Runner;
use self::table::{IfUnsaved, Table};
use super::framework::{Caller, Context, Handler, RoundLog, Service};
use crate::cluster::{Cluster, Observer};
use crate::node::clock;
use crate::node::disk_threads::{DiskThreads, Priority};
use crate::node::state::StateDir;

/// A start or a stop is several changes in a row, which are announced together after this long.
const SETTLING_TIME: Duration = Duration::from_millis(100);

static THREADS: DiskThreads = DiskThreads::new("commands about tasks", 256, Priority::Normal);

pub struct TaskService {
    cluster: Arc<Cluster>,
    round_log: Arc<RoundLog>,
    /// The setting `tasks.enabled`.
    is_enabled: bool,
    folders: Folders,
    table: Arc<Table>,
    files: FileStore,
    package: Package,
    peers: Peers,
    /// Held while a task is launched, restarted or removed, so that no two get one folder or GPU.
    changing: Mutex<()>,
}

pub fn start(context: &Context) -> Result<Arc<TaskService>> {
    let folders = Folders::new(context.state_dir.path());
    let service = Arc::new(TaskService {
        cluster: context.cluster.clone(),
        round_log: context.round_log.clone(),
        is_enabled: context.settings.tasks_enabled,
        table: Arc::new(Table::load(&context.state_dir)?),
        files: FileStore::new(&folders),
        package: Package::new(&folders),
        peers: Peers::default(),
        changing: Mutex::default(),
        folders,
    });
    let names = service.table.names();
    // If the table was damaged, processes may be left that no record accounts for.
    let strays = service.folders.keepers_except(&names).into_iter();
    for keeper in strays.filter(|keeper| keeper.is_running()) {
        std::thread::spawn(move || keeper.stop());
    }
    for name in &names {
        let keeper = service.folders.keeper(name);
        if keeper.report().is_none() {
            keeper.kill_orphans();
        }
        service.start_runner(name);
    }
    tokio::spawn(service.table.clone().keep_saved());
    tokio::spawn(service.clone().announce_changes());
    Ok(service)
}

/// Stops the tasks of a state folder whose agent is not running, and returns how many had not ended.
pub fn stop_all(state_dir: &Arc<StateDir>) -> Result<usize> {
    // The folder is locked, but this is no agent.
    state_dir.remove_pid();
    let table = Table::load(state_dir)?;
    let mut stopped = 0;
    let mut saved = Ok(());
    for name in table.names() {
        saved = saved.and(table.update(&name, IfUnsaved::Apply, |record| {
            if record.lifecycle.outcome.is_none() {
                record.lifecycle.end(TaskState::Stopped);
                stopped += 1;
            }
        }));
    }
    let folders = Folders::new(state_dir.path());
    let names = table.names();
    let mut keepers = folders.keepers_except(&names);
    keepers.extend(names.iter().map(|name| folders.keeper(name)));
    keepers.iter().for_each(|keeper| keeper.stop());
    keepers.iter().for_each(|keeper| keeper.await_end());
    saved?;
    Ok(stopped)
}

/// Whether any task of that state folder has a process.
pub fn has_processes(state_dir: &std::path::Path) -> bool {
    let keepers = Folders::new(state_dir).keepers_except(&[]);
    keepers.iter().any(|keeper| keeper.is_running())
}

impl Service for TaskService {
    fn command(self: Arc<Self>, action: Action, caller: Caller) -> Option<Handler> {
        match action {
            Action::Task { action } => Some(commands::handler(self, action, caller)),
            _ => None,
        }
    }

    fn drain(self: Arc<Self>) {
        self.table.wake();
    }

    fn resume(self: Arc<Self>) -> Vec<Failure> {
        self.table.wake();
        Vec::new()
    }
}

impl Observer for TaskService {
    fn announce(&self) {
        let statuses = self.table.statuses(&self.folders);
        let announcements = &self.cluster.announcements;
        let was_announced =
            || announcements.versions(&self.cluster.node.name, [topic::TASKS]) != [None];
        if !statuses.is_empty() || was_announced() {
            announcements.announce(topic::TASKS, &statuses);
        }
    }

    fn announced(&self, announcement: &Announcement) {
        if announcement.topic == topic::TASKS {
            self.peers.update(announcement);
            self.table.wake();
        }
    }

    fn forget(&self, node: &NodeName) {
        self.peers.forget(node);
    }
}

impl TaskService {
    fn start_runner(self: &Arc<Self>, name: &TaskName) {
        let runner = Runner::new(self.clone(), name);
        self.table
            .ensure_runner(name, || tokio::spawn(runner.run().map(drop)));
    }

    async fn announce_changes(self: Arc<Self>) {
        let mut changes = self.table.own_changes();
        while changes.changed().await.is_ok() {
            clock::sleep(SETTLING_TIME).await;
            changes.mark_unchanged();
            self.announce();
            self.cluster.announcements.announce_soon();
        }
    }
}
