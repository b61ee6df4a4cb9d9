//! The serving service: this node's servers, and the requests that enter the cluster here.
//!
//! A *server* holds a span of a model's blocks, in a worker process. A request's *entry* node
//! routes it through a chain of servers, each of which is one *hop*. The model's *head*, with the
//! tokenizer, the embeddings and the sampler, runs on the entry node.
//!
//! The tasks run on the bulk threads, since all of them touch activations or a worker's socket.

mod batches;
mod bridge;
mod commands;
mod directory;
mod entry;
mod http;
mod links;
mod models;
mod placement;
mod saved;
mod server;
mod service;
mod worker;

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
use self::entry::EntryNode;
use self::http::Endpoints;
use self::links::Links;
use self::models::ServedModel;
use self::placement::LeaderState;
use super::framework::Context;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::state::{StateDir, StateFile};
use crate::node::supervisor::Workers;

/// How often tasks poll for what no event tells them.
const TICK: Duration = Duration::from_millis(250);

pub struct Serving {
    cluster: Arc<Cluster>,
    /// The threads for tensors and other bulk data, apart from the one that answers heartbeats.
    bulk_runtime: Handle,
    roots: DataRoots,
    folder: Arc<StateDir>,
    workers: Arc<Workers>,
    /// Numbers this agent's servers and requests.
    serial: AtomicU64,
    /// The servers of all nodes, as they have announced them.
    directory: Mutex<Directory>,
    /// Ticks when any node's servers, placement or health may have changed.
    changed: watch::Sender<()>,
    served_models: Mutex<BTreeMap<ModelName, ServedModel>>,
    /// The models that a drain of the node has stopped.
    suspended: Mutex<Vec<ServeJob>>,
    /// `serving.json`.
    file: Arc<StateFile>,
    /// What this node remembers for the models whose placement it decides.
    leader_state: Mutex<LeaderState>,
    /// Held by a server while it reads how much memory is free, and reserves its share.
    reserving: tokio::sync::Mutex<()>,
    /// Where the previous hop may put the rows of each session on this node.
    session_inputs: Mutex<HashMap<RequestId, mpsc::WeakSender<ToHop>>>,
    links: Links,
    entry: EntryNode,
    endpoints: Endpoints,
}

/// Starts the service, and resumes the servers and endpoints that the agent had when it last
/// stopped.
pub fn start(context: &Context) -> anyhow::Result<Arc<Serving>> {
    let settings = &context.settings;
    let serving = Arc::new(Serving {
        cluster: context.cluster.clone(),
        bulk_runtime: context.bulk_runtime.clone(),
        roots: context.data_roots.clone(),
        file: saved::file(&context.state_dir),
        folder: context.state_dir.clone(),
        workers: context.workers.clone(),
        serial: AtomicU64::new(1),
        directory: Mutex::default(),
        changed: watch::Sender::new(()),
        served_models: Mutex::default(),
        suspended: Mutex::default(),
        leader_state: Mutex::default(),
        reserving: tokio::sync::Mutex::default(),
        session_inputs: Mutex::default(),
        links: Links::new(settings.bandwidth),
        entry: EntryNode::new(settings),
        endpoints: Endpoints::new(context.local_users),
    });
    serving.restore()?;
    let saver = serving.clone();
    serving
        .bulk_runtime
        .spawn(serving.file.clone().keep_saved(move || saver.save_state()));
    serving.bulk_runtime.spawn(serving.clone().keep_placing());
    serving.bulk_runtime.spawn(serving.clone().keep_measuring());
    Ok(serving)
}

impl Serving {
    fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    fn request_id(&self) -> RequestId {
        let node = self.cluster.node.clone();
        let serial = self.serial();
        RequestId { node, serial }
    }

    /// Wakes the tasks that follow `changed` (placement, each server, and requests that wait for a
    /// route), and has the change announced.
    fn notify_changed(&self) {
        self.changed.send_replace(());
        self.cluster.announcements.announce_soon();
    }
}
