//! Keeps each checkpoint on enough nodes, and sets aside checkpoints that their run has left
//! behind. Start at `review`.
//!
//! There is no leader. Each node works out from the announcements whether it should fetch a copy,
//! so a lost or damaged copy is replaced.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use zwerm_core::cluster::{Duration, Level, NodeName, RunName};
use zwerm_core::training::{Checkpoint, newest};
use zwerm_proto::training::CheckpointId;

use super::{Checkpoints, THREADS};
use crate::node::clock;

const MIN_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

impl Checkpoints {
    /// Reviews the checkpoints whenever something has changed, and again after a failure.
    pub(super) async fn run_replication(self: Arc<Self>) {
        loop {
            let checkpoints = self.clone();
            let failed = match self.all().is_empty() {
                true => false,
                false => !matches!(
                    THREADS.run(move || Ok(checkpoints.review())).await,
                    Ok(true)
                ),
            };
            clock::sleep(if failed { RETRY_INTERVAL } else { MIN_INTERVAL }).await;
            if !failed {
                self.review_due.notified().await;
            }
        }
    }

    /// The nodes that hold that checkpoint, this one first.
    pub fn holders(&self, id: &CheckpointId) -> Vec<NodeName> {
        let copies = self
            .all()
            .into_iter()
            .filter(|(_, checkpoint)| CheckpointId::from(checkpoint) == *id);
        let mut holders: Vec<_> = copies.map(|(node, _)| node).collect();
        holders.sort_by_key(|node| *node != self.cluster.node.name);
        holders
    }

    /// The nodes that should fetch a copy of that checkpoint, and have not yet.
    pub(super) fn missing_replicas(&self, of: &Checkpoint) -> Vec<NodeName> {
        let holders = self.holders(&of.into());
        let drains = self.cluster.drains.all();
        // A drained node may be about to be switched off.
        let holders = holders.iter().filter(|node| !drains.contains_key(*node));
        let peers = self.peers.lock();
        let is_able = |node: &&NodeName| match peers.get(*node) {
            _ if drains.contains_key(*node) => false,
            Some(peer) => self.cluster.health.is_up(node) && !peer.troubles.contains(&of.run),
            None => **node == self.cluster.node.name,
        };
        let nodes = self.cluster.roster.nodes();
        let missing_replicas = of.takers(
            &holders.collect(),
            nodes.iter().filter(is_able),
            self.copies,
        );
        missing_replicas.into_iter().cloned().collect()
    }

    /// Makes sure that this node holds the checkpoint, by fetching it from any node that does.
    pub(super) fn fetch_copy(&self, id: &CheckpointId) -> io::Result<()> {
        let _alone = self.fetching.lock();
        let mut failure = io::Error::other("no node that is up holds it");
        for holder in self.holders(id) {
            if holder == self.cluster.node.name {
                return Ok(());
            }
            let copied = self
                .download(&holder, id)
                .and_then(|(manifest, mut download)| {
                    self.store.write(manifest, |_, room| download.read(room))
                });
            match copied {
                Ok(()) => return Ok(()),
                Err(error) => failure = io::Error::other(format!("from {holder}: {error}")),
            }
        }
        Err(failure)
    }

    /// Sets aside the checkpoints that their runs have left behind, and fetches the copies that
    /// this node should hold. Returns whether all of that worked.
    fn review(&self) -> bool {
        let all: Vec<_> = self
            .all()
            .into_iter()
            .map(|(_, checkpoint)| checkpoint)
            .collect();
        let mut is_done = true;
        for checkpoint in self
            .store
            .held()
            .iter()
            .filter(|checkpoint| !checkpoint.set_aside)
        {
            is_done &= self.set_aside_if_bypassed(checkpoint, &all);
        }
        let runs: BTreeSet<&RunName> = all.iter().map(|checkpoint| &checkpoint.run).collect();
        let newest = runs
            .into_iter()
            .filter_map(|run| newest(all.iter().filter(|checkpoint| checkpoint.run == *run)));
        for wanted in newest.chain(all.iter().filter(|checkpoint| checkpoint.set_aside)) {
            let id = wanted.into();
            if self.store.has_dropped(&id)
                || !self
                    .missing_replicas(wanted)
                    .contains(&self.cluster.node.name)
            {
                continue;
            }
            // It is no failure if the holders have replaced it with a newer one meanwhile.
            if let Err(error) = self.fetch_copy(&id)
                && !self.holders(&id).is_empty()
            {
                self.store.record_trouble(
                    &wanted.run,
                    format!("it cannot keep a copy of a checkpoint: {error}"),
                );
                is_done = false;
            }
            if self.store.has_dropped(&id) {
                self.store
                    .forget(&wanted.run, |checkpoint| checkpoint.is_copy_of(wanted));
            }
        }
        self.store.prune();
        self.announce();
        self.cluster.announcements.gossip_now();
        is_done
    }

    /// Sets a checkpoint aside if its run has gone on from an older state. A *tip* is the newest
    /// position of a run that some node knows of. Returns `false` if that fails.
    fn set_aside_if_bypassed(&self, checkpoint: &Checkpoint, all: &[Checkpoint]) -> bool {
        let tip = self.runs.tip(&checkpoint.run);
        let others = all
            .iter()
            .filter(|other| other.run == checkpoint.run && !other.set_aside);
        let mut tips = tip.iter().chain(others.map(|other| &other.position));
        if !tips.any(|tip| checkpoint.is_bypassed_by(tip)) {
            return true;
        }
        let is_set_aside = self.store.set_aside(checkpoint).is_ok();
        if is_set_aside {
            self.log_set_aside(checkpoint);
        }
        is_set_aside
    }

    pub(super) fn log_set_aside(&self, checkpoint: &Checkpoint) {
        let text = format!(
            "run {}: it has gone on without a state of round {}, which {} keeps set aside",
            checkpoint.run, checkpoint.position.round, self.cluster.node.name
        );
        (self.cluster.events).log(Level::Warning, "state_set_aside", text);
    }
}
