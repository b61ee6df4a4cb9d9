//! Measures the network for serving: this node's bandwidth, and its round trips to the other nodes
//! that serve the same models.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use zwerm_core::averaging::MEASUREMENT_TIMEOUT;
use zwerm_core::cluster::{Duration, Moment, NodeName};
use zwerm_proto::peer::Call;

use super::Serving;
use crate::cluster::Observer;
use crate::node::clock;

const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// The most nodes that are asked each time.
const MAX_PINGS: usize = 16;
/// An estimate falls to a lower sample at once, and rises by this share of the difference to a
/// higher one, since a busy node answers late.
const RISE_FACTOR: f64 = 0.1;
/// How many other nodes the bandwidth is measured with.
const HELPERS: usize = 2;
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

struct Bandwidth {
    /// In bytes a second, once it is known.
    rate: Option<u64>,
    /// When it may next be measured.
    not_before: Moment,
}

pub struct Links {
    bandwidth: tokio::sync::Mutex<Bandwidth>,
    round_trips: Mutex<BTreeMap<NodeName, Duration>>,
}

impl Links {
    pub fn new(declared: Option<u64>) -> Self {
        Self {
            bandwidth: Bandwidth {
                rate: declared,
                not_before: Moment::START,
            }
            .into(),
            round_trips: Mutex::default(),
        }
    }

    pub fn round_trips(&self) -> BTreeMap<NodeName, Duration> {
        self.round_trips.lock().clone()
    }
}

impl Serving {
    /// This node's bandwidth. It is measured once, when there is another node to measure it with.
    pub(super) async fn bandwidth(&self) -> Option<u64> {
        let Bandwidth { rate, not_before } = &mut *self.links.bandwidth.lock().await;
        let this_node = &self.cluster.node.name;
        let is_up = |node: &NodeName| self.cluster.health.is_up(node);
        let mut helpers: Vec<_> = self.collaborators().into_iter().filter(is_up).collect();
        helpers.sort_by_key(|node| node < this_node);
        helpers.truncate(HELPERS);
        if rate.is_none() && !helpers.is_empty() && clock::now() >= *not_before {
            let measuring = self.cluster.bandwidth.measure(helpers);
            let measured = tokio::time::timeout(MEASUREMENT_TIMEOUT.into(), measuring).await;
            *rate = measured.ok().and_then(Result::ok).filter(|&rate| rate > 0);
            *not_before = clock::now() + RETRY_INTERVAL;
        }
        *rate
    }

    /// Pings the nodes that serve the same models, and gives this node's bandwidth to each server
    /// that lacks it.
    pub(super) async fn keep_measuring(self: Arc<Self>) {
        loop {
            clock::sleep(PING_INTERVAL).await;
            let peers = self.collaborators();
            let ping = async |node: NodeName| {
                let began = clock::now();
                let answer =
                    self.cluster
                        .network
                        .endpoint()
                        .call(&node, Call::Ping, PING_TIMEOUT.into());
                answer.await.ok().map(|_| (node, clock::now() - began))
            };
            let chosen = peers.iter().cloned().sample(&mut rand::rng(), MAX_PINGS);
            for (node, took) in join_all(chosen.into_iter().map(ping))
                .await
                .into_iter()
                .flatten()
            {
                let known = &mut *self.links.round_trips.lock();
                let known = known.entry(node).or_insert(took);
                *known = took.min(*known + (took - *known) * RISE_FACTOR);
            }
            (self.links.round_trips.lock()).retain(|node, _| peers.contains(node));
            for local_server in self
                .local_servers()
                .into_iter()
                .filter(|local_server| local_server.lacks_bandwidth())
            {
                local_server.set_bandwidth(self.bandwidth().await);
            }
        }
    }
}
