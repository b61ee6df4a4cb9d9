//! Measures the links to other nodes one by one, when an operator asks, and announces the results.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use zwerm_core::averaging::MEASUREMENT_TIMEOUT;
use zwerm_core::cluster::{LinkRate, Links, NodeName, count};
use zwerm_proto::FailureKind;
use zwerm_proto::command::{CommandResult, MAX_PROBED};
use zwerm_proto::peer::topic;

use crate::cluster::{Cluster, Rates};
use crate::node::clock;

/// A link is tried twice, since the first attempt may time out while either node is busy with
/// another measurement.
const ATTEMPTS: usize = 2;

pub struct Probes {
    cluster: Arc<Cluster>,
    bulk_runtime: Handle,
    /// `None` until a first link has been probed.
    results: Mutex<Option<Links>>,
    /// Has one permit, so that only one series of probes runs at a time.
    running: Arc<Semaphore>,
}

impl Probes {
    pub fn new(cluster: Arc<Cluster>, bulk_runtime: Handle) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            bulk_runtime,
            results: Mutex::default(),
            running: Arc::new(Semaphore::new(1)),
        })
    }

    /// Starts probing the links to those peers in the background, and returns at once.
    pub fn start(self: &Arc<Self>, mut peers: Vec<NodeName>) -> CommandResult {
        let node = &self.cluster.node.name;
        let known = self.cluster.roster.nodes();
        peers.retain(|peer| peer != node && known.contains(peer));
        peers.truncate(MAX_PROBED);
        let busy = |_| FailureKind::Busy.because(format!("{node} is still probing its links"));
        let mut permit = Some(self.running.clone().try_acquire_owned().map_err(busy)?);

        let answer = format!("{node} probes {}", count(peers.len(), "link"));
        let probes = self.clone();
        self.bulk_runtime.spawn(async move {
            for (index, peer) in peers.iter().enumerate() {
                let rates = probes.measure(peer).await;
                // Released first, so that whoever sees the last result can start another series.
                if index + 1 == peers.len() {
                    drop(permit.take());
                }
                probes.record(peer, rates);
            }
        });
        Ok(answer)
    }

    pub fn announce(&self) {
        if let Some(results) = &*self.results.lock() {
            self.cluster.announcements.announce(topic::LINKS, results);
        }
    }

    pub fn forget(&self, node: &NodeName) {
        if let Some(results) = &mut *self.results.lock() {
            let Links(by_peer) = results;
            by_peer.remove(node);
        }
    }

    /// Measures the link to the peer. The rates are zero if that fails.
    async fn measure(&self, peer: &NodeName) -> Rates {
        for _ in 0..ATTEMPTS {
            let measuring = self.cluster.bandwidth.measure_both_ways(vec![peer.clone()]);
            match tokio::time::timeout(MEASUREMENT_TIMEOUT.into(), measuring).await {
                Ok(Ok(rates)) => return rates,
                Ok(Err(error)) => tracing::warn!("the link to {peer} cannot be probed: {error}"),
                Err(_) => tracing::warn!("the probe of the link to {peer} has timed out"),
            }
        }
        Rates::default()
    }

    /// Stores a result, and has it announced. Beyond [`MAX_PROBED`] results, the oldest is dropped.
    fn record(&self, peer: &NodeName, rates: Rates) {
        let at = clock::uptime();
        let mut results = self.results.lock();
        let Links(links) = results.get_or_insert_default();
        links.insert(
            peer.clone(),
            LinkRate {
                to: rates.up,
                from: rates.down,
                at,
            },
        );
        if links.len() > MAX_PROBED {
            let oldest = links.values().map(|link| link.at).min();
            links.retain(|_, link| Some(link.at) != oldest);
        }
        self.cluster.announcements.announce_soon();
    }
}
