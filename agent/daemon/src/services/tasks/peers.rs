//! What the other nodes have announced of their tasks, as far as this node's tasks depend on it.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use zwerm_core::cluster::NodeName;
use zwerm_core::tasks::{RestartPolicy, TaskStatus, gang};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::Announcement;
use zwerm_proto::task::TaskSpec;

#[derive(Default)]
pub struct Peers {
    statuses: Mutex<BTreeMap<NodeName, Vec<TaskStatus>>>,
}

impl Peers {
    pub fn update(&self, announcement: &Announcement) {
        if let Ok(statuses) = Cbor.decode(&announcement.body) {
            self.statuses
                .lock()
                .insert(announcement.node.clone(), statuses);
        }
    }

    pub fn forget(&self, node: &NodeName) {
        self.statuses.lock().remove(node);
    }

    /// How often any other node knows that launch to have been stopped.
    pub fn stop_count(&self, spec: &TaskSpec) -> u32 {
        let statuses = self.statuses.lock();
        let counts = statuses
            .values()
            .flatten()
            .filter_map(|status| status.stops.get(&spec.launch));
        counts.max().copied().unwrap_or(0)
    }

    /// Passes the other nodes of a gang to `decide`. A task that is no gang has none.
    pub fn with_gang<T>(
        &self,
        spec: &TaskSpec,
        this_node: &NodeName,
        decide: impl FnOnce(&[gang::Peer]) -> T,
    ) -> T {
        let statuses = self.statuses.lock();
        let is_peer = |node: &&NodeName| spec.restart == RestartPolicy::Gang && *node != this_node;
        let peers = spec.nodes.iter().filter(is_peer).map(|node| {
            let mut theirs = statuses.get(node).into_iter().flatten();
            (node, theirs.find(|status| status.launch == spec.launch))
        });
        decide(&peers.collect::<Vec<_>>())
    }
}
