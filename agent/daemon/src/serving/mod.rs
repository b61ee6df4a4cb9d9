//! The serving service: this node's servers, and the requests that enter the cluster by it.
//!
//! Its tasks run on the bulk threads, since all of them touch activations or a worker's socket.

mod directory;
mod entry;
mod http;
mod jobs;
mod links;
mod pipe;
mod placing;
mod saved;
mod server;
mod talk;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use zwerm_core::cluster::{Duration, HealthChange, ModelName, NodeName, RequestId};
use zwerm_core::serving::Status;
use zwerm_proto::peer::{Announcement, topic};
use zwerm_proto::serving::{ServeJob, ToHop};

use self::directory::{Directory, Proofs};
use self::entry::Entry;
pub use self::entry::Passing;
use self::http::Endpoints;
use self::jobs::Job;
use self::links::Links;
use self::placing::Leading;
use crate::averaging::Surveyor;
use crate::cluster::{Cluster, Service};
use crate::jobs::Roots;
use crate::local_users::LocalUsers;
use crate::settings::Settings;
use crate::state::{StateDir, StateFile};

/// How often tasks look at what no event tells them.
const TICK: Duration = Duration::from_millis(250);

pub struct Serving {
    cluster: Arc<Cluster>,
    bulk: Handle,
    roots: Roots,
    folder: Arc<StateDir>,
    program: Option<PathBuf>,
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

impl Serving {
    /// It resumes what the agent's last life served.
    pub fn start(
        cluster: Arc<Cluster>,
        (folder, roots): (Arc<StateDir>, Roots),
        surveyor: Surveyor,
        settings: &Settings,
        bulk: Handle,
    ) -> anyhow::Result<Arc<Self>> {
        let serving = Arc::new(Self {
            cluster,
            bulk,
            roots,
            file: saved::file(&folder),
            folder,
            program: settings.worker.clone(),
            serial: AtomicU64::new(1),
            directory: Mutex::default(),
            changed: watch::Sender::new(()),
            jobs: Mutex::default(),
            aside: Mutex::default(),
            leading: Mutex::default(),
            reserving: tokio::sync::Mutex::default(),
            inlets: Mutex::default(),
            links: Links::new(surveyor, settings.bandwidth),
            entry: Entry::new(settings),
            endpoints: Endpoints::new(LocalUsers {
                group: settings.socket_group,
            }),
        });
        serving.resume()?;
        let own = serving.clone();
        serving
            .bulk
            .spawn(serving.file.clone().keep_saved(move || own.save()));
        serving.bulk.spawn(serving.clone().keep_placing());
        serving.bulk.spawn(serving.clone().keep_measuring());
        Ok(serving)
    }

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
        self.cluster.mark_stale();
    }
}

impl Service for Serving {
    fn announce(&self) {
        let (hosts, Leading { orders, answered }) = (self.hosts(), self.leading.lock().clone());
        let (requests, rates) = self.entry.requests.status();
        let proofs: Proofs = hosts.iter().filter_map(|host| host.proof()).collect();
        let fallbacks = hosts.iter().filter_map(|host| host.fallback());
        let status = Status {
            servers: hosts.iter().map(|host| host.card()).collect(),
            requests,
            rates,
            endpoints: self.endpoints.status(),
            round_trips: self.links.round_trips(),
            orders,
            answered,
            failing: self.failing_models(),
            fallbacks: fallbacks.chain(self.head_fallbacks()).collect(),
        };
        self.cluster.announce(topic::PROOFS, &proofs);
        self.cluster.announce(topic::SERVING, &status);
    }

    fn health_changed(&self, _: &HealthChange) {
        self.changed.send_replace(());
    }

    fn announced(&self, announcement: &Announcement) {
        if self.directory.lock().learn(announcement) {
            self.changed.send_replace(());
        }
    }

    fn forget(&self, node: &NodeName) {
        self.directory.lock().forget(node);
        self.changed.send_replace(());
    }

    fn colleagues(&self) -> BTreeSet<NodeName> {
        let mut models = self.entry.models();
        models.extend(self.jobs.lock().keys().cloned());
        self.directory.lock().nodes_of(&models)
    }
}
