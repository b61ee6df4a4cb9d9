//! The service for rendezvous stores, which PyTorch's and CuPy's clients connect to.
//!
//! A store is a record of the cluster. Its keys live on one node, its *home*. Each node that
//! clients connect to has an *endpoint*, which forwards their requests there. A node runs one
//! thread for each store that it has a part in.
//!
//! Start at `update_threads`, and then `thread`. A request passes through `listener`, then
//! `pytorch` or `cupy`, then `endpoint`, then `uplink` if the home is elsewhere, and reaches
//! `home`.

mod busy_poll;
mod clients;
mod commands;
mod context;
mod cupy;
mod endpoint;
mod home;
mod homes;
mod journal;
mod link;
mod listener;
mod processes;
mod pytorch;
mod records;
mod service;
mod thread;
mod uplink;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Level, StoreName};
use zwerm_core::store::StoreRecord;
use zwerm_proto::Failure;
use zwerm_proto::frame::Encoding::Cbor;

use self::context::StoreContext;
use self::homes::Homes;
use self::thread::{HomeRequest, StoreThread};
use super::framework::Context;
use crate::cluster::Cluster;
use crate::node::local_users::LocalUsers;

/// The prefix of a store's record, which its name follows.
const RECORD_PREFIX: &str = "store/";

pub struct StoreService {
    cluster: Arc<Cluster>,
    /// The parent of the stores' folders.
    folder: PathBuf,
    homes: Arc<Homes>,
    users: LocalUsers,
    bulk_runtime: Handle,
    threads: Mutex<BTreeMap<StoreName, StoreThread>>,
}

pub fn start(context: &Context) -> anyhow::Result<Arc<StoreService>> {
    let stores = StoreService {
        cluster: context.cluster.clone(),
        folder: context.state_dir.path().join("stores"),
        homes: Homes::load(&context.state_dir)?,
        users: context.local_users,
        bulk_runtime: context.bulk_runtime.clone(),
        threads: Mutex::default(),
    };
    stores.remove_closed_folders();
    Ok(Arc::new(stores))
}

impl StoreService {
    /// Every store's record, which is `None` for a closed one. An invalid record is left out.
    fn records(&self) -> BTreeMap<StoreName, Option<StoreRecord>> {
        let records = self.cluster.roster.records_under(RECORD_PREFIX, |_| true);
        let decoded = records.into_iter().filter_map(|record| {
            let name: StoreName = record.key.strip_prefix(RECORD_PREFIX)?.parse().ok()?;
            let Some(value) = record.value else {
                return Some((name, None));
            };
            let store: StoreRecord = Cbor.decode(&value).ok()?;
            let is_valid = store.spec.name == name && store.spec.check().is_ok();
            is_valid.then_some((name, Some(store)))
        });
        decoded.collect()
    }

    fn open_stores(&self) -> Vec<StoreRecord> {
        self.records().into_values().flatten().collect()
    }

    /// Writes a store's record or, with `None`, closes the store. It blocks until that is on disk.
    fn write_record(&self, name: &StoreName, record: Option<&StoreRecord>) -> Result<(), Failure> {
        let value = record.map(|record| Cbor.encode(record));
        self.cluster
            .records
            .write(format!("{RECORD_PREFIX}{name}"), value)
    }

    /// Starts and stops threads, so that they match the records.
    fn update_threads(&self) {
        let this_node = &self.cluster.node.name;
        let threads = &mut *self.threads.lock();
        for (name, record) in self.records() {
            let wanted =
                record.filter(|store| store.spec.home == *this_node || store.spec.is_on(this_node));
            let running_id = threads.get(&name).map(|thread| thread.record().id);
            if running_id == wanted.as_ref().map(|store| store.id) {
                continue;
            }
            if let Some(outdated) = threads.remove(&name) {
                outdated.close();
            }
            self.cluster.announcements.announce_soon();
            let Some(record) = wanted else { continue };
            match StoreThread::start(self.context_for(record)) {
                Ok(thread) => {
                    threads.insert(name, thread);
                }
                Err(error) => {
                    let text = format!("store {name} cannot start: {error}");
                    self.cluster.events.log(Level::Error, "store_failed", text);
                }
            }
        }
    }

    /// The queue to that store's thread, if its home is this node.
    fn home(&self, name: &StoreName, id: u32) -> Option<mpsc::Sender<HomeRequest>> {
        let threads = self.threads.lock();
        let thread = threads.get(name)?;
        let record = thread.record();
        (record.id == id && record.spec.home == self.cluster.node.name)
            .then(|| thread.requests.clone())
    }

    fn context_for(&self, record: StoreRecord) -> StoreContext {
        StoreContext {
            cluster: self.cluster.clone(),
            folder: self.folder_of(&record),
            record,
            homes: self.homes.clone(),
            users: self.users,
            status: Mutex::default(),
        }
    }

    fn folder_of(&self, record: &StoreRecord) -> PathBuf {
        self.folder
            .join(format!("{}.{:08x}", record.spec.name, record.id))
    }

    /// Removes the folders of stores that were closed just as this agent last stopped.
    fn remove_closed_folders(&self) {
        let records = self.records();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let name = path
                .file_stem()
                .and_then(|stem| stem.to_str()?.parse().ok());
            let is_closed = match name.and_then(|name: StoreName| records.get(&name)) {
                Some(Some(open)) => self.folder_of(open) != path,
                Some(None) => true,
                None => false,
            };
            if is_closed {
                fs::remove_dir_all(path).ok();
            }
        }
    }
}
