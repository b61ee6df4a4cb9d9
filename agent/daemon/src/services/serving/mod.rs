//! The serving service: this node's servers, and the requests that enter the cluster by it.
//!
//! Its tasks run on the bulk threads, since all of them touch activations or a worker's socket.

mod batches;
mod commands;
mod directory;
mod entry;
mod http;
mod jobs;
mod links;
mod pipe;
mod placing;
mod saved;
mod server;
mod service;
mod talk;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use zwerm_core::cluster::{Duration, ModelName, RequestId};
use zwerm_proto::serving::{ServeJob, ToHop};

use self::directory::Directory;
use self::entry::Entry;
use self::http::Endpoints;
use self::jobs::Job;
use self::links::Links;
use self::placing::Leading;
use super::framework::Context;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::state::{StateDir, StateFile};
use crate::node::supervisor::Workers;

/// How often tasks look at what no event tells them.
const TICK: Duration = Duration::from_millis(250);

pub struct Serving {
    cluster: Arc<Cluster>,
    bulk: Handle,
    roots: DataRoots,
    folder: Arc<StateDir>,
    workers: Arc<Workers>,
    serial: AtomicU64,
    directory: Mutex<Directory>,
    /// Ticks when any node's servers, orders or health may have changed.
    changed: watch::Sender<()>,
    jobs: Mutex<BTreeMap<ModelName, Job>>,
    /// Those that a drain of the node has stopped.
    aside: Mutex<Vec<ServeJob>>,
    file: Arc<StateFile>,
    leading: Mutex<Leading>,
    /// Servers take turns to read what is free and reserve their share of it.
    reserving: tokio::sync::Mutex<()>,
    /// Where the server before may put the rows of each session here.
    inlets: Mutex<HashMap<RequestId, mpsc::WeakSender<ToHop>>>,
    links: Links,
    entry: Entry,
    endpoints: Endpoints,
}

/// It resumes the servers and endpoints that the agent had when it last stopped.
pub fn start(context: &Context) -> anyhow::Result<Arc<Serving>> {
    let settings = &context.settings;
    let serving = Arc::new(Serving {
        cluster: context.cluster.clone(),
        bulk: context.bulk.clone(),
        roots: context.data_roots.clone(),
        file: saved::file(&context.state_dir),
        folder: context.state_dir.clone(),
        workers: context.workers.clone(),
        serial: AtomicU64::new(1),
        directory: Mutex::default(),
        changed: watch::Sender::new(()),
        jobs: Mutex::default(),
        aside: Mutex::default(),
        leading: Mutex::default(),
        reserving: tokio::sync::Mutex::default(),
        inlets: Mutex::default(),
        links: Links::new(settings.bandwidth),
        entry: Entry::new(settings),
        endpoints: Endpoints::new(context.local_users),
    });
    serving.restore()?;
    let own = serving.clone();
    serving
        .bulk
        .spawn(serving.file.clone().keep_saved(move || own.save_state()));
    serving.bulk.spawn(serving.clone().keep_placing());
    serving.bulk.spawn(serving.clone().keep_measuring());
    Ok(serving)
}

impl Serving {
    fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    fn request_id(&self) -> RequestId {
        let (node, serial) = (self.cluster.node.clone(), self.serial());
        RequestId { node, serial }
    }

    /// Something has changed that other tasks and other nodes act on.
    fn stir(&self) {
        self.changed.send_replace(());
        self.cluster.announcements.mark_stale();
    }
}
