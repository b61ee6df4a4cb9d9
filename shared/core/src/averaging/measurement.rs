//! TODO

use crate::cluster::{Duration, NodeId, RunName};
use super::{MemberRole, Output};
use super::context::Context;
use super::gauge::{Figure, SURVEY_LIMIT, WORTH_MEASURING};

/// A run's nodes measure one another in blocks of this many, so that large runs do so in parallel.
const BLOCK: usize = 4;

/// With one helper, the slower of two links is all that can be seen.
const MIN_HELPERS: usize = 2;

const LIFETIME: Duration = Duration::from_secs(600);

/// Nor is a doubt acted on before this many times as long as the measurement took, so that rounds
/// of uneven length do not spend their time on measuring.
const REST: f64 = 10.0;

impl Context {
    /// Ends a measurement that cannot finish, so that no group waits for it.
    pub fn check_survey(&mut self) {
        if let Some((helpers, began)) = &self.gauge.under_way
            && (self.now - *began >= SURVEY_LIMIT
                || helpers
                    .iter()
                    .any(|node| self.directory.loss(node).is_some()))
        {
            self.gauge.measured(self.now, None);
            self.outputs.push_back(Output::Survey {
                helpers: Vec::new(),
            });
        }
    }

    /// Starts a measurement with the other nodes of `run`, if one is due.
    pub fn survey_if_due(&mut self, run: &RunName) {
        let gauge = &self.gauge;
        let trusted = |f: &&Figure| {
            self.now - f.at
                < if gauge.doubted {
                    f.took * REST
                } else {
                    LIFETIME
                }
        };
        let helped_by = gauge
            .figure
            .as_ref()
            .filter(trusted)
            .map_or(0, |f| f.helpers);
        // One that is under way gives way to one with more helpers, as members attach one by one.
        let helped_by = gauge
            .under_way
            .as_ref()
            .map_or(helped_by, |(helpers, _)| helpers.len());
        if self.now < gauge.not_before || helped_by >= BLOCK - 1 {
            return;
        }
        let helpers = self.helpers(run);
        if helpers.len() >= MIN_HELPERS && helpers.len() > helped_by {
            let names = helpers.iter().map(|node| node.name.clone()).collect();
            self.outputs.push_back(Output::Survey { helpers: names });
            self.gauge.under_way = Some((helpers, self.now));
        }
    }

    fn helpers(&self, run: &RunName) -> Vec<NodeId> {
        if self
            .directory
            .live(run)
            .all(|card| card.bytes < WORTH_MEASURING)
        {
            return Vec::new();
        }
        let reducers = self
            .directory
            .live(run)
            .filter(|card| card.role != MemberRole::Client);
        let mut nodes: Vec<_> = reducers
            .map(|card| &card.id.node)
            .filter(|node| !self.bans.has(&node.name))
            .collect();
        nodes.dedup();
        let own = nodes
            .iter()
            .position(|node| **node == self.node)
            .unwrap_or_default();
        // The last block takes those that are left over.
        let last = (nodes.len() / BLOCK).saturating_sub(1);
        let block = |index: usize| (index / BLOCK).min(last);
        let near = nodes
            .iter()
            .enumerate()
            .filter(|(index, _)| *index != own && block(*index) == block(own));
        near.map(|(_, node)| (*node).clone()).collect()
    }
}

