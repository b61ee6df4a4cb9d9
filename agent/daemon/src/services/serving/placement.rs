//! Decides which blocks each server holds, for the models whose placement this node leads.

use std::collections::BTreeMap;
use std::sync::Arc;

use zwerm_core::cluster::{ModelName, ServerId};
use zwerm_core::serving::{Assignment, Placement};

use super::{Serving, TICK};
use crate::node::clock;

/// What this node announces as the leader of some models.
#[derive(Clone, Default, PartialEq)]
pub struct LeaderState {
    /// The moves that it has ordered.
    pub assignments: Vec<Assignment>,
    /// For each server, how many of its requests for a rebalance have been dealt with.
    pub answered: BTreeMap<ServerId, u64>,
}

impl Serving {
    /// Reviews the placement whenever something changes. Planning runs on a blocking thread.
    pub(super) async fn keep_placing(self: Arc<Self>) {
        let mut changes = self.changed.subscribe();
        let mut placements = BTreeMap::new();
        self.cluster.sync.initial_sync().await;
        loop {
            if placements.is_empty() {
                changes.changed().await.ok();
            } else {
                tokio::time::timeout(TICK.into(), changes.changed())
                    .await
                    .ok();
            }
            let serving = self.clone();
            let reviewing = tokio::task::spawn_blocking(move || serving.review(placements));
            placements = reviewing.await.unwrap_or_default();
            // A short pause, so that a burst of changes is reviewed once.
            clock::sleep(TICK * 0.2).await;
        }
    }

    /// Plans for each model that this node leads, and follows the others' leaders.
    fn review(
        &self,
        mut earlier: BTreeMap<ModelName, Placement>,
    ) -> BTreeMap<ModelName, Placement> {
        let models: Vec<_> = self.served_models.lock().keys().cloned().collect();
        let mut placements = BTreeMap::new();
        let mut leader_state = LeaderState::default();
        for model in models {
            let servers = self.servers(&model);
            let mut placement = earlier.remove(&model).unwrap_or_default();
            if Placement::leader(&servers) == Some(&self.cluster.node.name) {
                leader_state
                    .assignments
                    .extend(placement.review(clock::now(), &servers));
                leader_state.answered.extend(placement.answered().clone());
            } else {
                placement.follow(&servers);
            }
            placements.insert(model, placement);
        }
        if std::mem::replace(&mut *self.leader_state.lock(), leader_state.clone()) != leader_state {
            self.notify_changed();
        }
        placements
    }
}
