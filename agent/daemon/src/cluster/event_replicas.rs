//! Replicates this node's events to the next nodes in the roster, so that they outlast it. A
//! *replica* here is such a node, and not a copy of a training state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_proto::peer::Call;

use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::network::Network;
use crate::node::clock;

const REPLICAS: usize = 2;
const CALL_TIMEOUT: StdDuration = StdDuration::from_secs(2);
/// The pause after each round of calls, so that a burst of events is sent as one batch.
const BATCH_DELAY: Duration = Duration::from_millis(20);
/// How soon a failed call is repeated if no new event comes.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Sends each new event to this node's replicas, and repeats what they have not acknowledged.
pub async fn run(local: Arc<LocalNode>, health: Arc<HealthMonitor>, network: Arc<Network>) {
    let mut logged = local.events.subscribe();
    // The sequence number of the last event that each replica has acknowledged.
    let mut acknowledged = BTreeMap::<NodeName, u64>::new();
    loop {
        logged.mark_unchanged();
        let replicate = async |replica: NodeName| {
            let mut last_acknowledged = acknowledged.get(&replica).copied().unwrap_or(0);
            let events = local.events.own_events_after(last_acknowledged);
            if let Some(last) = events.last().map(|event| event.seq)
                && network
                    .call(&replica, Call::Keep { events }, CALL_TIMEOUT)
                    .await
                    .is_ok()
            {
                last_acknowledged = last;
            }
            (replica, last_acknowledged)
        };
        let replicas: Vec<_> = health.successors(&local.id.name).take(REPLICAS).collect();
        acknowledged = BTreeMap::from_iter(join_all(replicas.into_iter().map(replicate)).await);
        clock::sleep(BATCH_DELAY).await;
        tokio::time::timeout(RETRY_INTERVAL.into(), logged.changed())
            .await
            .ok();
    }
}
