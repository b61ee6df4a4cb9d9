//! When this node measures its link, and with whom. The driver does the measuring.
//!
//! A round cannot show how fast a link is, since every flow in it waits for the slowest. It does
//! show that something has changed, and then the link is measured again.

use super::context::Context;
use super::{MemberRole, Output};
use crate::cluster::{Duration, Moment, NodeId, RunName};

/// Smaller tensors are not worth a measurement.
pub(super) const WORTH_MEASURING: u64 = 4 << 20;
/// The longest that a measurement takes, its wait for a turn included.
pub const SURVEY_LIMIT: Duration = Duration::from_secs(10);
/// A run's nodes measure one another in blocks of this many, so that large runs do so in parallel.
const BLOCK: usize = 4;
/// With one helper, the slower of two links is all that can be seen.
const MIN_HELPERS: usize = 2;
const LIFETIME: Duration = Duration::from_secs(600);
/// A figure is not doubted before it is this old.
const FRESH: Duration = Duration::from_secs(3);
/// Nor is a doubt acted on before this many times as long as the measurement took, so that rounds
/// of uneven length do not spend their time on measuring.
const REST: f64 = 10.0;
const AFTER_FAILURE: Duration = Duration::from_secs(30);

struct Figure {
    /// Bytes a second.
    rate: u64,
    at: Moment,
    took: Duration,
    helpers: usize,
}

#[derive(Default)]
pub(super) struct Gauge {
    figure: Option<Figure>,
    doubted: bool,
    /// Its helpers, and when it began.
    under_way: Option<(Vec<NodeId>, Moment)>,
    not_before: Moment,
}

impl Gauge {
    pub fn rate(&self) -> Option<u64> {
        self.figure.as_ref().map(|figure| figure.rate)
    }

    pub fn is_measuring(&self) -> bool {
        self.under_way.is_some()
    }

    pub fn doubt(&mut self, now: Moment) {
        self.doubted |= self.figure.as_ref().is_some_and(|f| now - f.at >= FRESH);
    }

    /// Doubts the figure if a round took much more or less time than the one before.
    pub fn compare(&mut self, now: Moment, before: Duration, after: Duration) {
        let (short, long) = (before.min(after), before.max(after));
        if long > short * 1.5 && long - short > Duration::from_millis(500) {
            self.doubt(now);
        }
    }

    pub fn measured(&mut self, now: Moment, rate: Option<u64>) {
        match (self.under_way.take(), rate) {
            (Some((helpers, began)), Some(rate)) => {
                self.figure = Some(Figure {
                    rate,
                    at: now,
                    took: now - began,
                    helpers: helpers.len(),
                });
                self.doubted = false;
            }
            (Some(_), None) => self.not_before = now + AFTER_FAILURE,
            (None, _) => {}
        }
    }
}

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
