//! What a watching console is sent: the cluster's cluster state, and every node's events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Event, NodeName, NodeState};
use zwerm_proto::console::{Update, Watch};
use zwerm_proto::peer::{Call, Reply};

use super::cluster_states::Told;
use crate::agent::Agent;
use crate::clock;
use crate::cluster::Cluster;

/// The least and the most time between two cluster states.
const PACE: Duration = Duration::from_millis(100);
const KEEP_ALIVE: Duration = Duration::from_millis(500);
/// A large cluster is always changing, so its pace is this much for each node.
const PACE_BY_NODE: f64 = 0.0005;
const FETCH_LIMIT: StdDuration = StdDuration::from_secs(1);
const FETCHES_AT_ONCE: usize = 64;
/// The most events in one update. The newest are kept.
const MAX_EVENTS: usize = 5_000;
/// How many nodes are asked for their copies of the events of one that is down.
const KEEPERS_ASKED: usize = 4;

pub async fn run(agent: Arc<Agent>, watch: Watch, updates: mpsc::Sender<Update>) -> Option<()> {
    let cluster = &agent.cluster;
    let mut changes = cluster.changes();
    cluster.poll_peers().await;
    let whole = || {
        let ((told, cluster_state), mark) = (Told::start(&agent), Some(watch.mark));
        (
            told,
            Update::ClusterState {
                cluster_state,
                mark,
            },
        )
    };
    let (mut told, first) = whole();
    updates.send(first).await.ok()?;
    let cluster_states = async {
        loop {
            let for_size = Duration::from(PACE_BY_NODE * cluster.roster.nodes().len() as f64);
            let pace = watch.pace.max(for_size).clamp(PACE, KEEP_ALIVE);
            clock::sleep(pace).await;
            (tokio::time::timeout((KEEP_ALIVE - pace).into(), changes.changed()).await).ok();
            // What has had to wait for a slow console would be stale.
            let room = updates.reserve().await.ok()?;
            changes.mark_unchanged();
            match watch.patches.then(|| told.patch(&agent)).flatten() {
                Some(patch) => room.send(Update::Patch { patch }),
                None => {
                    let (new, cluster_state) = whole();
                    told = new;
                    room.send(cluster_state);
                }
            }
        }
    };
    tokio::select! {
        ended = cluster_states => ended,
        ended = follow_events(cluster, &updates), if watch.events => ended,
    }
}

/// The first update is sent even if it is empty, so that a console knows that it has the past.
async fn follow_events(cluster: &Cluster, updates: &mpsc::Sender<Update>) -> Option<()> {
    let mut changes = cluster.changes();
    let mut cursors = BTreeMap::<NodeName, u64>::new();
    let mut salvaged = BTreeSet::new();
    for round in 0u64.. {
        changes.mark_unchanged();
        let nodes = cluster.roster.nodes();
        cursors.retain(|node, _| nodes.binary_search(node).is_ok());
        let most = (2 * MAX_EVENTS / nodes.len()).max(16);
        let mut wanted = Vec::new();
        for node in nodes.into_iter().chain(cluster.roster.former_nodes()) {
            let after = cursors.get(&node).copied().unwrap_or(0);
            let holders = match cluster.health(&node).map(|health| health.state) {
                Some(NodeState::Up) => {
                    salvaged.remove(&node);
                    Vec::from_iter((cluster.last_event(&node) > after).then(|| node.clone()))
                }
                Some(NodeState::Suspect) if round > 0 => Vec::new(),
                _ if !salvaged.insert(node.clone()) => Vec::new(),
                _ => cluster.successors(&node).take(KEEPERS_ASKED).collect(),
            };
            wanted.extend((!holders.is_empty()).then_some((node, holders, after)));
        }
        let fetches = futures::stream::iter(wanted)
            .map(|(node, holders, after)| fetch(cluster, node, holders, (after, most)));
        let mut events = fetches.buffer_unordered(FETCHES_AT_ONCE).concat().await;
        cursors.extend(events.iter().map(|event| (event.node.clone(), event.seq)));
        events.sort_by_key(|event| event.unix_ms);
        events.drain(..events.len().saturating_sub(MAX_EVENTS));
        if round == 0 || !events.is_empty() {
            updates.send(Update::Events { events }).await.ok()?;
        }
        clock::sleep(PACE).await;
        changes.changed().await.ok();
    }
    None
}

/// A node's events in their order, from all of those that hold any.
async fn fetch(
    cluster: &Cluster,
    node: NodeName,
    holders: Vec<NodeName>,
    (after, most): (u64, usize),
) -> Vec<Event> {
    let mut asking = Vec::new();
    for holder in &holders {
        let (of, node) = (Some(node.clone()), &node);
        asking.push(async move {
            if *holder == cluster.node.name {
                return cluster.events.of(node, after, most);
            }
            let most = Some(most);
            let call = Call::Events { after, of, most };
            match cluster.call(holder, call, FETCH_LIMIT).await {
                Ok(Reply::Events { events }) => events,
                _ => Vec::new(),
            }
        });
    }
    let all = join_all(asking).await.into_iter().flatten();
    let own = all.filter(|event| event.node == node);
    let by_number: BTreeMap<_, _> = own.map(|event| (event.seq, event)).collect();
    by_number.into_values().collect()
}
