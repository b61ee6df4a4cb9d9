//! Which nodes this agent exchanges heartbeats with: its neighbours in the roster, the nodes that
//! its services work with, and their relays. It learns of the others' health from their watchers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{NodeName, NodeState, Silence};

use super::addresses::AddressBook;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::observer::Observer;

/// A node watches this many nodes on each side of it in the roster, which is taken as a ring.
pub const RING_REACH: usize = 8;

/// A node counts as down when this many report it: half of its watchers, who are on both sides.
const REPORTS_FOR_DOWN: usize = RING_REACH;

pub struct Watchlist {
    local: Arc<LocalNode>,
    health: Arc<HealthMonitor>,
    addresses: Arc<AddressBook>,
    watched: Mutex<BTreeSet<NodeName>>,
    /// By reporter: the nodes that it watches and cannot reach.
    unreachable_by_reporter: Mutex<BTreeMap<NodeName, Vec<NodeName>>>,
}

impl Watchlist {
    pub fn new(
        local: &Arc<LocalNode>,
        health: &Arc<HealthMonitor>,
        addresses: &Arc<AddressBook>,
    ) -> Self {
        Self {
            local: local.clone(),
            health: health.clone(),
            addresses: addresses.clone(),
            watched: Mutex::default(),
            unreachable_by_reporter: Mutex::default(),
        }
    }

    pub fn nodes(&self) -> BTreeSet<NodeName> {
        self.watched.lock().clone()
    }

    pub fn contains(&self, node: &NodeName) -> bool {
        self.watched.lock().contains(node)
    }

    /// The watched nodes that are down.
    pub fn down(&self) -> impl Iterator<Item = NodeName> {
        let is_down = |node: &NodeName| {
            self.health
                .of(node)
                .is_some_and(|health| health.state == NodeState::Down)
        };
        self.nodes().into_iter().filter(is_down)
    }

    /// Recomputes which nodes are watched, tells the failure detector, and wakes the dialer if they
    /// have changed.
    pub fn update(&self) {
        let roster = self.local.roster.nodes();
        let this_node = &self.local.id.name;
        let mut wanted = ring_neighbours(&roster, this_node);
        self.local
            .observers
            .each(|observer| wanted.extend(observer.collaborators()));

        // A failed relay must be noticed before the nodes that it connects give each other up.
        let relays = wanted
            .iter()
            .flat_map(|node| self.addresses.reachability.relays_of(node));
        let relays: Vec<_> = relays.filter(|relay| roster.contains(relay)).collect();
        wanted.extend(relays);
        wanted.remove(this_node);

        let mut watched = self.watched.lock();
        self.health.set_watched(&wanted);
        if *watched != wanted {
            *watched = wanted;
            self.addresses.attempts.wake_dialer.notify_one();
        }
    }

    /// Records which nodes `reporter` cannot reach. A node that this agent does not watch counts as
    /// down once half of its watchers report it, long before its own summaries would expire.
    pub fn take_report(&self, reporter: &NodeName, unreachable: Vec<NodeName>) {
        // Only the nodes for which this report is the deciding one, so that each is declared once.
        let mut newly_down = unreachable.clone();
        {
            let unreachable_by_reporter = &mut *self.unreachable_by_reporter.lock();
            let previous = unreachable_by_reporter.remove(reporter).unwrap_or_default();
            newly_down.retain(|node| {
                let other_reporters = unreachable_by_reporter
                    .values()
                    .filter(|nodes| nodes.contains(node))
                    .count();
                !previous.contains(node) && other_reporters + 1 == REPORTS_FOR_DOWN
            });
            if !unreachable.is_empty() {
                unreachable_by_reporter.insert(reporter.clone(), unreachable);
            }
        }
        for node in newly_down.iter().filter(|node| !self.contains(node)) {
            self.health
                .feed_detector(|detector| detector.gone(node, Silence::Unexplained.reason()));
        }
    }
}

impl Observer for Watchlist {
    fn forget(&self, node: &NodeName) {
        self.unreachable_by_reporter.lock().remove(node);
    }
}

/// `this_node`, and the nodes within [`RING_REACH`] of it.
fn ring_neighbours(roster: &[NodeName], this_node: &NodeName) -> BTreeSet<NodeName> {
    let own_index = roster
        .iter()
        .position(|node| node == this_node)
        .unwrap_or_default();
    let is_near = |index: usize| {
        let distance = index.abs_diff(own_index);
        distance.min(roster.len() - distance) <= RING_REACH
    };
    let near = roster
        .iter()
        .enumerate()
        .filter(|(index, _)| is_near(*index));
    near.map(|(_, node)| node.clone()).collect()
}
