//! Decides when this node measures its link, and with which nodes. The driver does the measuring.
//!
//! Start at [`Context::measure_if_due`]. A *block* here is a few nodes that measure one another.

use super::context::Context;
use super::link_estimator::{MEASUREMENT_LIMIT, MIN_MEASURED_BYTES, Measurement};
use super::{MemberRole, Output};
use crate::cluster::{Duration, NodeId, RunName};

/// A run's nodes measure one another in blocks of this many, so that large runs do so in parallel.
const NODES_PER_BLOCK: usize = 4;

/// The fewest other nodes to measure with. A single helper would only show the slower of the two
/// nodes' links.
const MIN_HELPERS: usize = 2;

/// How long a measurement that is not doubted stays valid.
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(600);

/// A doubted measurement stays valid for this many times as long as it took, so that rounds of
/// uneven length do not spend their time on measuring.
const DOUBT_DELAY_FACTOR: f64 = 10.0;

impl Context {
    /// Ends a measurement that cannot finish, so that no group waits for it.
    pub fn end_measurement_if_stuck(&mut self) {
        let Some((helpers, began)) = &self.link_estimator.under_way else {
            return;
        };
        let is_overdue = self.now - *began >= MEASUREMENT_LIMIT;
        let is_lost = |node| self.directory.loss(node).is_some();
        if is_overdue || helpers.iter().any(is_lost) {
            self.link_estimator.measured(self.now, None);
            self.outputs.push_back(Output::MeasureLink {
                helpers: Vec::new(),
            });
        }
    }

    /// Starts a measurement with the other nodes of `run`, if one is due.
    pub fn measure_if_due(&mut self, run: &RunName) {
        let link_estimator = &self.link_estimator;
        let trusted = |f: &&Measurement| {
            self.now - f.at
                < if link_estimator.doubted {
                    f.took * DOUBT_DELAY_FACTOR
                } else {
                    MEASUREMENT_LIFETIME
                }
        };
        let helped_by = link_estimator
            .latest
            .as_ref()
            .filter(trusted)
            .map_or(0, |f| f.helpers);
        // A measurement under way is replaced by one with more helpers, as members attach one by
        // one.
        let helped_by = link_estimator
            .under_way
            .as_ref()
            .map_or(helped_by, |(helpers, _)| helpers.len());
        if self.now < link_estimator.not_before || helped_by >= NODES_PER_BLOCK - 1 {
            return;
        }
        let helpers = self.helpers(run);
        if helpers.len() >= MIN_HELPERS && helpers.len() > helped_by {
            let names = helpers.iter().map(|node| node.name.clone()).collect();
            self.outputs
                .push_back(Output::MeasureLink { helpers: names });
            self.link_estimator.under_way = Some((helpers, self.now));
        }
    }

    /// The other nodes of this node's block.
    fn helpers(&self, run: &RunName) -> Vec<NodeId> {
        if self
            .directory
            .live(run)
            .all(|info| info.bytes < MIN_MEASURED_BYTES)
        {
            return Vec::new();
        }
        let reducers = self
            .directory
            .live(run)
            .filter(|info| info.role != MemberRole::Client);
        let mut nodes: Vec<_> = reducers
            .map(|info| &info.id.node)
            .filter(|node| !self.bans.has(&node.name))
            .collect();
        nodes.dedup();
        let own = nodes
            .iter()
            .position(|node| **node == self.node)
            .unwrap_or_default();
        // The last block also takes the nodes that are left over.
        let last = (nodes.len() / NODES_PER_BLOCK).saturating_sub(1);
        let block = |index: usize| (index / NODES_PER_BLOCK).min(last);
        let near = nodes
            .iter()
            .enumerate()
            .filter(|(index, _)| *index != own && block(*index) == block(own));
        near.map(|(_, node)| (*node).clone()).collect()
    }
}
