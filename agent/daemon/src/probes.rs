//! Measuring the links to other nodes one by one, when an operator asks.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use zwerm_core::averaging::SURVEY_LIMIT;
use zwerm_core::cluster::{LinkRate, Links, NodeName, count};
use zwerm_proto::FailureKind;
use zwerm_proto::command::{CommandResult, MAX_PROBED};
use zwerm_proto::peer::topic;

use crate::averaging::Surveyor;
use crate::clock;
use crate::cluster::{Cluster, Service};

pub struct Probes {
    cluster: Arc<Cluster>,
    surveyor: Surveyor,
    bulk: Handle,
    links: Mutex<Option<Links>>,
    turn: Arc<Semaphore>,
}

impl Probes {
    pub fn new(cluster: Arc<Cluster>, surveyor: Surveyor, bulk: Handle) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            surveyor,
            bulk,
            links: Mutex::default(),
            turn: Arc::new(Semaphore::new(1)),
        })
    }

    pub fn start(self: &Arc<Self>, mut peers: Vec<NodeName>) -> CommandResult {
        let (node, known) = (&self.cluster.node.name, self.cluster.roster.nodes());
        peers.retain(|peer| peer != node && known.contains(peer));
        peers.truncate(MAX_PROBED);
        let turn =
            self.turn.clone().try_acquire_owned().map_err(|_| {
                FailureKind::Busy.because(format!("{node} is still probing its links"))
            })?;
        let (probes, text) = (self.clone(), count(peers.len(), "link"));
        self.bulk.spawn(async move {
            let mut turn = Some(turn);
            for (index, peer) in peers.iter().enumerate() {
                let rate = probes.measure(peer).await;
                // Whoever sees the last result may ask again.
                turn.take_if(|_| index + 1 == peers.len());
                probes.note(peer, rate);
            }
        });
        Ok(format!("{node} probes {text}"))
    }

    /// The first try may only have waited too long for its turn.
    async fn measure(&self, peer: &NodeName) -> (u64, u64) {
        for _ in 0..2 {
            let measuring = self.surveyor.both_ways(&self.cluster, vec![peer.clone()]);
            match tokio::time::timeout(SURVEY_LIMIT.into(), measuring).await {
                Ok(Ok(rates)) => return rates,
                Ok(Err(error)) => tracing::warn!("the link to {peer} cannot be probed: {error}"),
                Err(_) => tracing::warn!("the probe of the link to {peer} has timed out"),
            }
        }
        (0, 0)
    }

    fn note(&self, peer: &NodeName, (to, from): (u64, u64)) {
        let (at, mut links) = (clock::uptime(), self.links.lock());
        let links = &mut links.get_or_insert_default().0;
        links.insert(peer.clone(), LinkRate { to, from, at });
        if links.len() > MAX_PROBED {
            let oldest = links.values().map(|link| link.at).min();
            links.retain(|_, link| Some(link.at) != oldest);
        }
        self.cluster.mark_stale();
    }
}

impl Service for Probes {
    fn announce(&self) {
        if let Some(links) = &*self.links.lock() {
            self.cluster.announce(topic::LINKS, links);
        }
    }

    fn forget(&self, node: &NodeName) {
        (self.links.lock().iter_mut()).for_each(|links| _ = links.0.remove(node));
    }
}
