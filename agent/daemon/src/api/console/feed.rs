//! Sends a watching console the cluster's state as it changes, and every node's events. Start at
//! `run`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration as StdDuration;

use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Event, NodeName, NodeState};
use zwerm_proto::console::{Update, Watch};
use zwerm_proto::peer::{Call, Reply};

use crate::api::Api;
use crate::api::cluster_state::SentState;
use crate::cluster::Cluster;
use crate::node::clock;

/// The least and the most time between two updates of the cluster's state.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_millis(500);
/// A large cluster is always changing, so the pause between updates is this times its nodes.
const SECONDS_PER_NODE: f64 = 0.0005;
const FETCH_TIMEOUT: StdDuration = StdDuration::from_secs(1);
const CONCURRENT_FETCHES: usize = 64;
/// The most events in one update. The newest are kept.
const MAX_EVENTS: usize = 5_000;
const MIN_EVENTS_PER_NODE: usize = 16;
/// How many nodes are asked for their replicas of the events of a node that is down.
const REPLICAS_ASKED: usize = 4;

/// Sends the whole state, and then its changes and the events, until the console disconnects.
pub async fn run(api: Arc<Api>, watch: Watch, updates: mpsc::Sender<Update>) -> Option<()> {
    let changes = api.cluster.changes();
    api.cluster.heartbeats.poll_peers().await;
    let (sent, first) = whole_update(&api, &watch);
    updates.send(first).await.ok()?;
    tokio::select! {
        ended = follow_state(&api, &watch, sent, changes, &updates) => ended,
        ended = follow_events(&api.cluster, &updates), if watch.events => ended,
    }
}

fn whole_update(api: &Api, watch: &Watch) -> (SentState, Update) {
    let (sent, cluster_state) = SentState::start(api);
    let mark = watch.mark;
    (
        sent,
        Update::ClusterState {
            cluster_state,
            mark,
        },
    )
}

/// Sends a patch at each change of the state, or the whole state if the roster has changed.
async fn follow_state(
    api: &Api,
    watch: &Watch,
    mut sent: SentState,
    mut changes: tokio::sync::watch::Receiver<()>,
    updates: &mpsc::Sender<Update>,
) -> Option<()> {
    loop {
        let for_size = Duration::from(SECONDS_PER_NODE * api.cluster.roster.nodes().len() as f64);
        let pause = watch.pace.max(for_size).clamp(MIN_INTERVAL, MAX_INTERVAL);
        clock::sleep(pause).await;
        tokio::time::timeout((MAX_INTERVAL - pause).into(), changes.changed())
            .await
            .ok();

        // The update is made only once there is room, so that a slow console gets nothing stale.
        let slot = updates.reserve().await.ok()?;
        changes.mark_unchanged();
        match sent.patch(api) {
            Some(patch) => slot.send(Update::Patch { patch }),
            None => {
                let (restarted, update) = whole_update(api, watch);
                sent = restarted;
                slot.send(update);
            }
        }
    }
}

/// Sends new events as they come. The first update is sent even if it is empty, so that the console
/// knows that the earlier events have been loaded.
async fn follow_events(cluster: &Cluster, updates: &mpsc::Sender<Update>) -> Option<()> {
    let mut changes = cluster.changes();
    let mut cursor = EventCursor::default();
    loop {
        changes.mark_unchanged();
        let is_first = !cursor.has_started;
        let events = cursor.fetch_new(cluster).await;
        if is_first || !events.is_empty() {
            updates.send(Update::Events { events }).await.ok()?;
        }
        clock::sleep(MIN_INTERVAL).await;
        changes.changed().await.ok();
    }
}

/// How far a console has come in each node's events.
#[derive(Default)]
struct EventCursor {
    /// The sequence number of the last event that was sent, by node.
    positions: BTreeMap<NodeName, u64>,
    /// The nodes that are down, and whose events have been fetched from their replicas.
    recovered: BTreeSet<NodeName>,
    has_started: bool,
}

impl EventCursor {
    /// The new events of all nodes, in the order of their times.
    async fn fetch_new(&mut self, cluster: &Cluster) -> Vec<Event> {
        let nodes = cluster.roster.nodes();
        self.positions
            .retain(|node, _| nodes.binary_search(node).is_ok());
        // Each node may have twice an even share of the update.
        let most = (2 * MAX_EVENTS / nodes.len()).max(MIN_EVENTS_PER_NODE);
        let mut fetches = Vec::new();
        for node in nodes.into_iter().chain(cluster.roster.former_nodes()) {
            let after = self.positions.get(&node).copied().unwrap_or(0);
            let sources = self.sources(cluster, &node, after);
            if !sources.is_empty() {
                fetches.push(fetch(cluster, node, sources, after, most));
            }
        }
        self.has_started = true;

        let fetches = futures::stream::iter(fetches).buffer_unordered(CONCURRENT_FETCHES);
        let mut events = fetches.concat().await;
        self.positions
            .extend(events.iter().map(|event| (event.node.clone(), event.seq)));
        events.sort_by_key(|event| event.unix_ms);
        events.split_off(events.len().saturating_sub(MAX_EVENTS))
    }

    /// The nodes to ask for the events of `node`. That is the node itself if it is up and has new
    /// events. If it is down, its replicas are asked, but only once.
    fn sources(&mut self, cluster: &Cluster, node: &NodeName, after: u64) -> Vec<NodeName> {
        match cluster.health.of(node).map(|health| health.state) {
            Some(NodeState::Up) => {
                self.recovered.remove(node);
                let last = match *node == cluster.node.name {
                    true => cluster.events.last_seq(),
                    false => cluster.summaries.last_event(node),
                };
                Vec::from_iter((last > after).then(|| node.clone()))
            }
            Some(NodeState::Suspect) if self.has_started => Vec::new(),
            _ if self.recovered.insert(node.clone()) => cluster
                .health
                .successors(node)
                .take(REPLICAS_ASKED)
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// Merges what `sources` hold of a node's events, in their order.
async fn fetch(
    cluster: &Cluster,
    node: NodeName,
    sources: Vec<NodeName>,
    after: u64,
    most: usize,
) -> Vec<Event> {
    let answers = join_all(
        sources
            .iter()
            .map(|source| ask(cluster, source, &node, after, most)),
    )
    .await;
    let events = answers
        .into_iter()
        .flatten()
        .filter(|event| event.node == node);
    let by_sequence: BTreeMap<_, _> = events.map(|event| (event.seq, event)).collect();
    by_sequence.into_values().collect()
}

/// Asks `source` for the events of `node`. Returns no events if the call fails.
async fn ask(
    cluster: &Cluster,
    source: &NodeName,
    node: &NodeName,
    after: u64,
    most: usize,
) -> Vec<Event> {
    if *source == cluster.node.name {
        return cluster.events.events_of_node(node, after, most);
    }
    let call = Call::Events {
        after,
        of: node.clone(),
        most,
    };
    match cluster.network.call(source, call, FETCH_TIMEOUT).await {
        Ok(Reply::Events { events }) => events,
        _ => Vec::new(),
    }
}
