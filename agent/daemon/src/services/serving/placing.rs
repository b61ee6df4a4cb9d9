//! Placing the servers of the models that this node leads.

use std::collections::BTreeMap;
use std::sync::Arc;

use zwerm_core::cluster::{ModelName, ServerId};
use zwerm_core::serving::{Order, Placement};

use super::{Serving, TICK};
use crate::node::clock;

/// What this node has to say as the leader of some models.
#[derive(Clone, Default, PartialEq)]
pub struct Leading {
    pub orders: Vec<Order>,
    /// The rebalances that it has dealt with.
    pub answered: BTreeMap<ServerId, u64>,
}

impl Serving {
    pub(super) async fn keep_placing(self: Arc<Self>) {
        let (mut changes, mut placements) = (self.changed.subscribe(), BTreeMap::new());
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
            clock::sleep(TICK * 0.2).await;
        }
    }

    fn review(
        &self,
        mut earlier: BTreeMap<ModelName, Placement>,
    ) -> BTreeMap<ModelName, Placement> {
        let models: Vec<_> = self.jobs.lock().keys().cloned().collect();
        let (mut placements, mut leading) = (BTreeMap::new(), Leading::default());
        for model in models {
            let (servers, mut placement) = (
                self.servers(&model),
                earlier.remove(&model).unwrap_or_default(),
            );
            if Placement::leader(&servers) == Some(&self.cluster.node.name) {
                leading
                    .orders
                    .extend(placement.review(clock::now(), &servers));
                leading.answered.extend(placement.answered().clone());
            } else {
                placement.follow(&servers);
            }
            placements.insert(model, placement);
        }
        if std::mem::replace(&mut *self.leading.lock(), leading.clone()) != leading {
            self.stir();
        }
        placements
    }
}
