//! Decides when this node measures its bandwidth, and with which nodes. The result decides how
//! much of each tensor the node reduces, and is kept in `link_estimator`.
//!
//! Start at [`Context::measure_if_due`]. It emits an [`Output`], on which the agent exchanges test
//! traffic with a few other nodes, the *helpers*.

use super::context::Context;
use super::link_estimator::{MEASUREMENT_TIMEOUT, MIN_MEASURED_BYTES};
use super::{MemberRole, Output};
use crate::cluster::{NodeId, RunName};

/// A run's nodes measure one another in sets of this many, so that large runs do so in parallel.
const NODES_PER_SET: usize = 4;

/// The fewest other nodes to measure with. A single helper would only show the slower of the two
/// nodes' links.
const MIN_HELPERS: usize = 2;

impl Context {
    /// Ends a measurement that cannot finish, so that no group waits for it.
    pub fn end_measurement_if_stuck(&mut self) {
        let Some((helpers, began)) = &self.link_estimator.under_way else {
            return;
        };
        let is_overdue = self.now - *began >= MEASUREMENT_TIMEOUT;
        let is_lost = |node| self.directory.why_lost(node).is_some();
        if is_overdue || helpers.iter().any(is_lost) {
            self.link_estimator.record_failure(self.now);
            self.outputs.push_back(Output::CancelMeasurement);
        }
    }

    /// Starts a measurement with other nodes of `run`, if there is no valid one, or if more helpers
    /// are available than it had. That happens as members attach one by one.
    pub fn measure_if_due(&mut self, run: &RunName) {
        let current_helper_count = self.link_estimator.helper_count(self.now);
        let has_full_set = current_helper_count >= NODES_PER_SET - 1;
        if has_full_set || self.now < self.link_estimator.retry_after {
            return;
        }
        if !self.has_large_tensors(run) {
            return;
        }
        let helpers = self.helpers(run);
        if helpers.len() >= MIN_HELPERS && helpers.len() > current_helper_count {
            let names = helpers.iter().map(|node| node.name.clone()).collect();
            self.outputs
                .push_back(Output::MeasureLink { helpers: names });
            self.link_estimator.under_way = Some((helpers, self.now));
        }
    }

    /// Whether the run's tensors are large enough for bandwidth to matter.
    fn has_large_tensors(&self, run: &RunName) -> bool {
        let mut members = self.directory.live(run);
        members.any(|member| member.bytes >= MIN_MEASURED_BYTES)
    }

    /// Cuts the run's reducing nodes into sets, and returns the others of this node's set.
    fn helpers(&self, run: &RunName) -> Vec<NodeId> {
        let reducers = self
            .directory
            .live(run)
            .filter(|info| info.role != MemberRole::Client);
        let mut nodes: Vec<_> = reducers
            .map(|info| &info.id.node)
            .filter(|node| !self.bans.has(&node.name))
            .collect();
        nodes.dedup();
        // A node that reduces nothing is not listed, and stands in for the first that is.
        let own_index = nodes
            .iter()
            .position(|node| **node == self.node)
            .unwrap_or(0);
        // The last set also takes the nodes that are left over.
        let last_set = (nodes.len() / NODES_PER_SET).saturating_sub(1);
        let set_of = |index: usize| (index / NODES_PER_SET).min(last_set);
        (0..nodes.len())
            .filter(|&index| index != own_index && set_of(index) == set_of(own_index))
            .map(|index| nodes[index].clone())
            .collect()
    }
}
