//! What a watching console is sent: the cluster's picture, and every node's events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Event, NodeName, NodeState, NodeSummary, Span};
use zwerm_core::diagnosis::{NodePicture, Picture};
use zwerm_proto::console::Update;
use zwerm_proto::peer::{Call, Reply, topic};

use crate::agent::Agent;
use crate::clock;
use crate::cluster::Cluster;

/// The least and the most time between two pictures.
const PACE: Span = Span::millis(100);
const KEEP_ALIVE: Span = Span::millis(400);
const FETCH_LIMIT: Duration = Duration::from_secs(1);
/// The most events in one update. The newest are kept.
const MAX_EVENTS: usize = 5_000;

pub async fn run(agent: Arc<Agent>, with_events: bool, updates: mpsc::Sender<Update>) {
    let cluster = &agent.cluster;
    let mut changes = cluster.changes();
    let pictures = async {
        loop {
            changes.mark_unchanged();
            updates
                .send(Update::Picture {
                    picture: picture(&agent),
                })
                .await
                .ok()?;
            clock::sleep(PACE).await;
            tokio::time::timeout(KEEP_ALIVE.into(), changes.changed())
                .await
                .ok();
        }
    };
    cluster.poll_peers().await;
    let _: (Option<()>, _) = tokio::join!(pictures, async {
        if with_events {
            follow_events(cluster, &updates).await;
        }
    });
}

fn picture(agent: &Agent) -> Picture {
    let cluster = &agent.cluster;
    Picture {
        cluster: cluster.credential.identity().cluster.clone(),
        via: cluster.node.name.clone(),
        nodes: cluster
            .roster
            .nodes()
            .into_iter()
            .map(|name| node_picture(cluster, name))
            .collect(),
        graphs: agent.sharing.graphs.all(),
        spreads: agent.sharing.spreads(),
        stores: agent.stores.all(),
    }
}

fn node_picture(cluster: &Cluster, name: NodeName) -> NodePicture {
    let health = cluster.health(&name);
    let (state, reason) = match &health {
        Some(health) => (health.state, health.reason.clone()),
        None => match cluster.absence(&name) {
            Some(reason) => (NodeState::Down, Some(reason)),
            None => (NodeState::Suspect, None),
        },
    };
    let (summary, summary_age) = cluster.read(&name, topic::SUMMARY).unzip();
    let (averaging, averaging_age) = cluster.read(&name, topic::AVERAGING).unwrap_or_default();
    let (jobs, _) = cluster.read(&name, topic::JOBS).unwrap_or_default();
    let (training, _) = cluster.read(&name, topic::TRAINING).unwrap_or_default();
    let (curves, curves_age) = cluster.read(&name, topic::CURVES).unwrap_or_default();
    let (sharing, sharing_age) = cluster.read(&name, topic::SHARING).unwrap_or_default();
    let (serving, _) = cluster.read(&name, topic::SERVING).unwrap_or_default();
    let (store, store_age) = cluster.read(&name, topic::STORES).unwrap_or_default();
    let picture = NodePicture {
        name,
        state,
        reason,
        silent_for: health.as_ref().map(|health| health.silent_for),
        incarnation: health.map(|health| health.incarnation),
        summary,
        summary_age,
        averaging,
        averaging_age,
        jobs,
        training,
        curves,
        curves_age,
        sharing,
        sharing_age,
        serving,
        store,
        store_age,
    };
    picture.with_sharing_listed()
}

/// The first update is sent even if it is empty, so that a console knows that it has the past.
async fn follow_events(cluster: &Cluster, updates: &mpsc::Sender<Update>) {
    let mut changes = cluster.changes();
    let mut cursors = BTreeMap::<NodeName, u64>::new();
    for round in 0u64.. {
        changes.mark_unchanged();
        let nodes = cluster.roster.nodes();
        let fetch = |node| events_after(cluster, node, cursors.get(node).copied().unwrap_or(0));
        let mut events: Vec<_> = join_all(nodes.iter().map(fetch))
            .await
            .into_iter()
            .flatten()
            .collect();
        cursors.extend(events.iter().map(|event| (event.node.clone(), event.seq)));
        events.sort_by_key(|event| event.unix_ms);
        events.drain(..events.len().saturating_sub(MAX_EVENTS));
        if (round == 0 || !events.is_empty())
            && updates.send(Update::Events { events }).await.is_err()
        {
            return;
        }
        clock::sleep(PACE).await;
        changes.changed().await.ok();
    }
}

async fn events_after(cluster: &Cluster, node: &NodeName, after: u64) -> Vec<Event> {
    if *node == cluster.node.name {
        return cluster.events.after(after);
    }
    let up = cluster
        .health(node)
        .is_some_and(|health| health.state == NodeState::Up);
    let summary = cluster.read::<NodeSummary>(node, topic::SUMMARY);
    if up
        && summary.is_some_and(|(summary, _)| summary.last_event > after)
        && let Ok(Reply::Events { events }) = cluster
            .call(node, Call::Events { after }, FETCH_LIMIT)
            .await
    {
        return events;
    }
    Vec::new()
}
