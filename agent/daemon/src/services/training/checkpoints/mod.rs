//! The checkpoints that this agent keeps for training runs. Start at `write_in_background`.
//!
//! A trainer hands over a snapshot, and continues training. The agent writes it to its `store`, and
//! other agents fetch copies (`replication`). A run that starts again resumes from its newest
//! checkpoint.

mod commands;
mod export;
mod file;
mod replication;
mod store;
mod transfer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use zwerm_core::averaging::{MemberInfo, StoredCheckpoint};
use zwerm_core::cluster::{Level, NodeName, Position, RunName, show_size};
use zwerm_core::training::{Checkpoint, Checkpoints as Announced, newest};
use zwerm_local::Snapshot;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Announcement, topic};
use zwerm_proto::training::{CheckpointInfo, CheckpointProgress, Manifest};

use self::store::Store;
use crate::cluster::Cluster;
use crate::node::clock;
use crate::node::data_roots::DataRoots;
use crate::node::disk_threads::{DiskThreads, Priority};
use crate::services::framework::Context;
use crate::services::framework::handles::RunTracker;

pub(super) static THREADS: DiskThreads = DiskThreads::new("checkpoints", 64, Priority::Low);
/// How many of a run's nodes a checkpoint names as its preferred holders.
const MAX_NODES: usize = 8;

/// What another node has announced: its checkpoints, and the runs for which its writes fail.
struct PeerCheckpoints {
    held: Vec<Checkpoint>,
    troubles: BTreeSet<RunName>,
}

pub struct Checkpoints {
    cluster: Arc<Cluster>,
    runs: Arc<dyn RunTracker>,
    bulk_runtime: Handle,
    roots: DataRoots,
    store: Store,
    /// On how many nodes a run's newest checkpoint should be.
    copies: usize,
    /// What other nodes have announced.
    peers: Mutex<BTreeMap<NodeName, PeerCheckpoints>>,
    /// The runs for which an operator waits for a checkpoint. An entry dies when its waiter drops
    /// the `Arc`.
    requests: Mutex<Vec<Weak<RunName>>>,
    /// The runs whose checkpoints are being written. An entry dies when its write ends.
    writes: Mutex<Vec<Weak<RunName>>>,
    /// Held while a copy is fetched, so that copies are fetched one at a time.
    fetching: Mutex<()>,
    /// Held while the store is announced, so that an older announcement never replaces a newer one.
    publishing: Mutex<()>,
    /// Wakes the replication task.
    review_due: Notify,
}

/// Whether any entry that is still alive is for that run.
fn contains_run(runs: &Mutex<Vec<Weak<RunName>>>, run: &RunName) -> bool {
    let runs = &mut *runs.lock();
    runs.retain(|each| each.strong_count() > 0);
    runs.iter()
        .filter_map(Weak::upgrade)
        .any(|each| *each == *run)
}

impl Checkpoints {
    /// Opens the store, announces what it holds, and starts replication.
    pub fn start(context: &Context, runs: Arc<dyn RunTracker>) -> Result<Arc<Self>> {
        let Context {
            settings, cluster, ..
        } = context;
        let folder = match &settings.checkpoints_dir {
            // Nodes may share a file system, so each has a folder of its own.
            Some(shared) => shared.join(cluster.node.name.as_str()),
            None => context.state_dir.path().join("checkpoints"),
        };
        let checkpoints = Arc::new(Self {
            store: Store::open(folder, settings.checkpoints_keep, cluster.events.clone())?,
            copies: settings.checkpoints_copies,
            cluster: cluster.clone(),
            runs,
            bulk_runtime: context.bulk_runtime.clone(),
            roots: context.data_roots.clone(),
            peers: Mutex::default(),
            requests: Mutex::default(),
            writes: Mutex::default(),
            fetching: Mutex::default(),
            publishing: Mutex::default(),
            review_due: Notify::new(),
        });
        checkpoints.announce();
        tokio::spawn(checkpoints.clone().run_replication());
        Ok(checkpoints)
    }

    /// Starts writing a checkpoint, and returns at once. `given` is the trainer's snapshot, or why
    /// it could not take one.
    pub fn write_in_background(
        self: &Arc<Self>,
        run: &RunName,
        given: Result<(CheckpointInfo, Snapshot), String>,
    ) {
        // The run counts as being written until the last clone of this is dropped.
        let writing = Arc::new(run.clone());
        self.writes.lock().push(Arc::downgrade(&writing));
        (self.requests.lock()).retain(|asked| asked.upgrade().is_some_and(|other| *other != *run));
        let checkpoints = self.clone();
        let run = writing.clone();
        let written = THREADS.run(move || {
            if let Err(trouble) = given.and_then(|(checkpoint_info, state)| {
                checkpoints.write(&run, checkpoint_info, &state)
            }) {
                checkpoints
                    .store
                    .record_trouble(&run, format!("it cannot write a checkpoint: {trouble}"));
            }
            checkpoints.store.prune();
            checkpoints.publish_change();
            Ok(())
        });
        let checkpoints = self.clone();
        tokio::spawn(async move {
            if let Err(failure) = written.await {
                checkpoints
                    .store
                    .record_trouble(&writing, format!("it cannot write a checkpoint: {failure}"));
            }
        });
    }

    /// Whether an operator waits for a checkpoint of that run.
    pub fn is_requested(&self, run: &RunName) -> bool {
        contains_run(&self.requests, run)
    }

    pub fn is_writing(&self, run: &RunName) -> bool {
        contains_run(&self.writes, run)
    }

    /// How far the writing and copying of the run's final checkpoint, at `position`, has come.
    pub fn final_progress(&self, run: &RunName, position: &Position) -> CheckpointProgress {
        let is_writing = self.is_writing(run);
        let mut copies = self.all();
        copies.retain(|(_, checkpoint)| {
            checkpoint.run == *run && checkpoint.ended && checkpoint.position.is_same(position)
        });
        let trouble = self.store.troubles().remove(run);
        let mut missing_replicas = copies.first().map_or(Vec::new(), |(_, checkpoint)| {
            self.missing_replicas(checkpoint)
        });
        // If this node's own write has failed, the trainer need not wait for its retries.
        missing_replicas.retain(|node| trouble.is_none() || *node != self.cluster.node.name);
        CheckpointProgress {
            is_writing,
            copies: copies.len(),
            copies_due: missing_replicas.len(),
            trouble,
        }
    }

    /// The checkpoint of that state, on any node that is not down.
    pub fn find(&self, run: &RunName, position: &Position) -> Option<Checkpoint> {
        let all = self.all().into_iter().map(|(_, checkpoint)| checkpoint);
        let alike: Vec<_> = all
            .filter(|checkpoint| checkpoint.run == *run && checkpoint.position.is_same(position))
            .collect();
        newest(&alike).cloned()
    }

    /// Writes a snapshot to the store, and logs that.
    fn write(
        &self,
        run: &RunName,
        checkpoint_info: CheckpointInfo,
        snapshot: &Snapshot,
    ) -> Result<(), String> {
        let nodes: BTreeSet<_> = checkpoint_info
            .position
            .voters
            .iter()
            .map(|voter| voter.name.node())
            .collect();
        let checkpoint = Checkpoint {
            run: run.clone(),
            position: checkpoint_info.position.without_voters(),
            ended: checkpoint_info.ended,
            set_aside: checkpoint_info.set_aside,
            bytes: snapshot.bytes(),
            nodes: nodes.into_iter().take(MAX_NODES).collect(),
        };
        let manifest = Manifest {
            version: file::VERSION,
            checkpoint: checkpoint.clone(),
            hashes: Vec::new(),
            model: checkpoint_info.model,
        };
        let began = clock::now();
        let written = self
            .store
            .write(manifest, |offset, room| snapshot.read(offset, room));
        written.map_err(|error| error.to_string())?;
        let text = format!(
            "run {run}: {} wrote a checkpoint of round {}, {} in {}",
            self.cluster.node.name,
            checkpoint.position.round,
            show_size(checkpoint.bytes),
            clock::now() - began
        );
        match checkpoint.set_aside {
            true => self.log_set_aside(&checkpoint),
            false => self.cluster.events.log(Level::Info, "checkpoint", text),
        }
        Ok(())
    }

    /// The checkpoints of this node, and of the others that are not down.
    fn all(&self) -> Vec<(NodeName, Checkpoint)> {
        let held = self.store.held().into_iter();
        let mut all: Vec<_> = held
            .map(|checkpoint| (self.cluster.node.name.clone(), checkpoint))
            .collect();
        let peers = self.peers.lock();
        let replicas = peers.iter().filter(|(_, peer)| !peer.held.is_empty());
        for (node, peer) in replicas.filter(|(node, _)| self.cluster.health.is_live(node)) {
            all.extend(
                peer.held
                    .iter()
                    .map(|checkpoint| (node.clone(), checkpoint.clone())),
            );
        }
        all
    }

    /// The newest position of a member of this agent that holds the run's state.
    fn position_here(&self, run: &RunName) -> Option<Position> {
        let infos = self.runs.members();
        let holds = |info: &MemberInfo| info.run == *run && !info.follows();
        let lineages = infos
            .into_iter()
            .filter(holds)
            .filter_map(|info| info.lineage);
        lineages
            .map(|lineage| lineage.position)
            .max_by_key(|position| position.round)
    }

    /// Announces a change of the store at once, and has the copies checked.
    fn publish_change(&self) {
        self.announce();
        self.cluster.announcements.gossip_now();
        self.review_due.notify_one();
    }

    /// Tells other nodes what the store holds, and matchmaking what a run could resume from.
    pub fn announce(&self) {
        let _alone = self.publishing.lock();
        let held = self.store.held();
        let troubles = self.store.troubles();
        let runs: BTreeSet<_> = held.iter().map(|checkpoint| &checkpoint.run).collect();
        let newest = runs
            .into_iter()
            .filter_map(|run| newest(held.iter().filter(|checkpoint| checkpoint.run == *run)));
        let stored = newest.map(|checkpoint| StoredCheckpoint {
            run: checkpoint.run.clone(),
            position: checkpoint.position.clone(),
            ended: checkpoint.ended,
        });
        let stored = stored.collect();
        (self.cluster)
            .announcements
            .announce(topic::CHECKPOINTS, &Announced { held, troubles });
        self.runs.set_checkpoints(stored);
    }

    /// Has the copies checked, since something that they depend on has changed.
    pub fn review_soon(&self) {
        self.review_due.notify_one();
    }

    pub fn forget_node(&self, node: &NodeName) {
        self.peers.lock().remove(node);
    }

    /// Takes in another node's checkpoints, and wakes replication if its checkpoints or members
    /// have changed.
    pub fn announced(&self, announcement: &Announcement) {
        if announcement.topic == topic::CHECKPOINTS
            && announcement.node != self.cluster.node.name
            && let Ok(Announced { held, troubles }) = Cbor.decode(&announcement.body)
        {
            let troubles = troubles.into_keys().collect();
            self.peers.lock().insert(
                announcement.node.clone(),
                PeerCheckpoints { held, troubles },
            );
        }
        if [topic::CHECKPOINTS, topic::MEMBERS].contains(&announcement.topic.as_str()) {
            self.review_due.notify_one();
        }
    }
}
