//! Measures the links to other nodes one by one, when an operator asks, and announces the results.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use zwerm_core::averaging::MEASUREMENT_LIMIT;
use zwerm_core::cluster::{LinkRate, Links, NodeName, count};
use zwerm_proto::FailureKind;
use zwerm_proto::command::{CommandResult, MAX_PROBED};
use zwerm_proto::peer::topic;

use crate::cluster::Cluster;
use crate::node::clock;

pub struct Probes {
    cluster: Arc<Cluster>,
    bulk: Handle,
    /// `None` until a first link has been probed.
    results: Mutex<Option<Links>>,
    /// Has one permit, which the running series of probes holds.
    running: Arc<Semaphore>,
}

impl Probes {
    pub fn new(cluster: Arc<Cluster>, bulk: Handle) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            bulk,
            results: Mutex::default(),
            running: Arc::new(Semaphore::new(1)),
        })
    }

    /// Returns at once, and probes in the background.
    pub fn start(self: &Arc<Self>, mut peers: Vec<NodeName>) -> CommandResult {
        let node = &self.cluster.node.name;
        let known = self.cluster.roster.nodes();
        peers.retain(|peer| peer != node && known.contains(peer));
        peers.truncate(MAX_PROBED);
        let busy = |_| FailureKind::Busy.because(format!("{node} is still probing its links"));
        let mut permit = Some(self.running.clone().try_acquire_owned().map_err(busy)?);

        let answer = format!("{node} probes {}", count(peers.len(), "link"));
        let probes = self.clone();
        self.bulk.spawn(async move {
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
            results.0.remove(node);
        }
    }

    /// The rates to and from the peer, or zeros if it fails. It tries twice, since the first
    /// attempt may time out while another node has the link reserved.
    async fn measure(&self, peer: &NodeName) -> (u64, u64) {
        for _ in 0..2 {
            let measuring = self.cluster.bandwidth.measure_both_ways(vec![peer.clone()]);
            match tokio::time::timeout(MEASUREMENT_LIMIT.into(), measuring).await {
                Ok(Ok(rates)) => return rates,
                Ok(Err(error)) => tracing::warn!("the link to {peer} cannot be probed: {error}"),
                Err(_) => tracing::warn!("the probe of the link to {peer} has timed out"),
            }
        }
        (0, 0)
    }

    /// Beyond [`MAX_PROBED`] results, the oldest is dropped.
    fn record(&self, peer: &NodeName, (to, from): (u64, u64)) {
        let at = clock::uptime();
        let mut results = self.results.lock();
        let links = &mut results.get_or_insert_default().0;
        links.insert(peer.clone(), LinkRate { to, from, at });
        if links.len() > MAX_PROBED {
            let oldest = links.values().map(|link| link.at).min();
            links.retain(|_, link| Some(link.at) != oldest);
        }
        self.cluster.announcements.mark_stale();
    }
}
