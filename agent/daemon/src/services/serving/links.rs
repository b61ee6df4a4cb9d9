//! Measuring the network for serving: this node's bandwidth, and its round trips to its colleagues.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use zwerm_core::averaging::SURVEY_LIMIT;
use zwerm_core::cluster::{Duration, Moment, NodeName};
use zwerm_proto::peer::Call;

use super::Serving;
use crate::cluster::Observer;
use crate::node::clock;

const PING_EVERY: Duration = Duration::from_secs(2);
const PING_LIMIT: Duration = Duration::from_secs(2);
/// The most nodes that are asked each time.
const PINGS: usize = 16;
/// A round trip falls at once, and rises by this share, since a busy node answers late.
const RISE: f64 = 0.1;
const HELPERS: usize = 2;
const AFTER_FAILURE: Duration = Duration::from_secs(60);

pub struct Links {
    /// In bytes a second, and when it may next be measured.
    bandwidth: tokio::sync::Mutex<(Option<u64>, Moment)>,
    round_trips: Mutex<BTreeMap<NodeName, Duration>>,
}

impl Links {
    pub fn new(declared: Option<u64>) -> Self {
        Self {
            bandwidth: (declared, Moment::START).into(),
            round_trips: Mutex::default(),
        }
    }

    pub fn round_trips(&self) -> BTreeMap<NodeName, Duration> {
        self.round_trips.lock().clone()
    }
}

impl Serving {
    /// It is measured once, when there is another node to measure it with.
    pub(super) async fn bandwidth(&self) -> Option<u64> {
        let (rate, not_before) = &mut *self.links.bandwidth.lock().await;
        let own = &self.cluster.node.name;
        let is_up = |node: &NodeName| self.cluster.health.is_up(node);
        let mut helpers: Vec<_> = self.collaborators().into_iter().filter(is_up).collect();
        helpers.sort_by_key(|node| node < own);
        helpers.truncate(HELPERS);
        if rate.is_none() && !helpers.is_empty() && clock::now() >= *not_before {
            let measuring = self.cluster.bandwidth.measure(helpers);
            let measured = tokio::time::timeout(SURVEY_LIMIT.into(), measuring).await;
            *rate = measured.ok().and_then(Result::ok).filter(|&rate| rate > 0);
            *not_before = clock::now() + AFTER_FAILURE;
        }
        *rate
    }

    pub(super) async fn keep_measuring(self: Arc<Self>) {
        loop {
            clock::sleep(PING_EVERY).await;
            let colleagues = self.collaborators();
            let ping = async |node: NodeName| {
                let began = clock::now();
                let answer =
                    self.cluster
                        .network
                        .endpoint()
                        .call(&node, Call::Ping, PING_LIMIT.into());
                answer.await.ok().map(|_| (node, clock::now() - began))
            };
            let chosen = colleagues.iter().cloned().sample(&mut rand::rng(), PINGS);
            for (node, took) in join_all(chosen.into_iter().map(ping))
                .await
                .into_iter()
                .flatten()
            {
                let known = &mut *self.links.round_trips.lock();
                let known = known.entry(node).or_insert(took);
                *known = took.min(*known + (took - *known) * RISE);
            }
            (self.links.round_trips.lock()).retain(|node, _| colleagues.contains(node));
            for host in self
                .hosts()
                .into_iter()
                .filter(|host| host.lacks_bandwidth())
            {
                host.set_bandwidth(self.bandwidth().await);
            }
        }
    }
}
