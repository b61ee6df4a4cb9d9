//! Having this node's events kept by the next nodes in the roster, so that they outlast it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_proto::peer::Call;

use super::Cluster;
use crate::clock;

const KEEPERS: usize = 2;
const LIMIT: StdDuration = StdDuration::from_secs(2);
/// Events that come in a burst go together.
const PAUSE: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(5);

impl Cluster {
    /// The nodes after that one in the roster that are up, the nearest first.
    pub fn successors(&self, node: &NodeName) -> impl Iterator<Item = NodeName> {
        let mut nodes = self.roster.nodes();
        let own = nodes.partition_point(|other| other <= node);
        nodes.rotate_left(own);
        nodes
            .into_iter()
            .filter(move |other| other != node && self.is_up(other))
    }

    pub(super) async fn keep_copying(self: Arc<Self>) {
        let mut logged = self.events.logged();
        let mut kept = BTreeMap::<NodeName, u64>::new();
        loop {
            logged.mark_unchanged();
            let send = async |keeper: NodeName| {
                let before = kept.get(&keeper).copied().unwrap_or(0);
                let events = self.events.after(before);
                let mut last = events.last().map(|event| event.seq);
                if last.is_some() {
                    let reply = self.call(&keeper, Call::Keep { events }, LIMIT).await;
                    last = last.filter(|_| reply.is_ok());
                }
                (keeper, last.unwrap_or(before))
            };
            let keepers: Vec<_> = self.successors(&self.node.name).take(KEEPERS).collect();
            kept = BTreeMap::from_iter(join_all(keepers.into_iter().map(send)).await);
            clock::sleep(PAUSE).await;
            (tokio::time::timeout(RETRY.into(), logged.changed()).await).ok();
        }
    }
}
