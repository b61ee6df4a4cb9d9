//! Tracks how far apart the members of each run are, from the *sketches* that all nodes announce:
//! small projections of their members' tensors.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use zwerm_core::cluster::RunName;
use zwerm_core::sharing::{Sketches, Spread};
use zwerm_proto::peer::topic;

use crate::cluster::Cluster;

/// Each run's spread over time. Every agent keeps all of them, so that a console has the history
/// from the moment it opens.
#[derive(Default)]
pub struct Spreads {
    by_run: Mutex<BTreeMap<RunName, Spread>>,
}

impl Spreads {
    pub fn all(&self) -> BTreeMap<RunName, Spread> {
        self.by_run.lock().clone()
    }

    /// Adds the latest sketches. A run that has none any more is dropped.
    pub fn update(&self, cluster: &Cluster) {
        let mut all = Vec::<Sketches>::new();
        for node in cluster
            .roster
            .nodes()
            .iter()
            .filter(|node| cluster.health.is_live(node))
        {
            let (sketches, _age): (Vec<_>, _) =
                cluster.announcements.read_or_default(node, topic::SKETCHES);
            all.extend(sketches);
        }
        let mut by_run = BTreeMap::<_, Vec<_>>::new();
        for sketches in &all {
            by_run
                .entry(&sketches.run)
                .or_default()
                .push(&sketches.rounds);
        }

        let spreads = &mut *self.by_run.lock();
        spreads.retain(|run, _| by_run.contains_key(run));
        for (run, members) in by_run {
            spreads.entry(run.clone()).or_default().observe(&members);
        }
    }
}
