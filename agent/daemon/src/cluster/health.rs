//! Tracks which nodes are up. It feeds the failure detector of `zwerm-core` with signs of life, and
//! passes the detector's verdicts to the observers. Start at `HealthMonitor::feed_detector`.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{
    Detector, DetectorConfig, Duration, Health, HealthChange, Level, NodeId, NodeName, NodeState,
};

use super::dial_attempts::DialAttempts;
use super::local_node::LocalNode;
use super::observer::Observer;
use crate::node::clock;

pub struct HealthMonitor {
    local: Arc<LocalNode>,
    attempts: Arc<DialAttempts>,
    detector: Mutex<Detector>,
    down_after: Duration,
}

impl HealthMonitor {
    pub fn new(
        local: &Arc<LocalNode>,
        attempts: &Arc<DialAttempts>,
        config: DetectorConfig,
    ) -> Self {
        Self {
            local: local.clone(),
            attempts: attempts.clone(),
            detector: Mutex::new(Detector::new(clock::now(), config)),
            down_after: config.down_after,
        }
    }

    /// The node's health, or `None` if it has not been heard from since this agent started.
    pub fn of(&self, node: &NodeName) -> Option<Health> {
        if *node == self.local.id.name {
            return Some(Health {
                state: NodeState::Up,
                incarnation: self.local.id.incarnation,
                silent_for: Duration::ZERO,
                reason: None,
            });
        }
        self.detector.lock().health(clock::now(), node)
    }

    /// Why a node that has never been heard from counts as down. `None` while this agent has
    /// only just started, and cannot tell yet.
    pub fn absence(&self, node: &NodeName) -> Option<String> {
        let has_waited = clock::uptime() > self.down_after;
        let silence = || format!("{} has not heard from it", self.local.id.name);
        self.attempts
            .cause(node)
            .or_else(|| has_waited.then(silence))
    }

    pub fn is_up(&self, node: &NodeName) -> bool {
        self.of(node)
            .is_some_and(|health| health.state == NodeState::Up)
    }

    /// Whether the node is up or suspect.
    pub fn is_live(&self, node: &NodeName) -> bool {
        self.of(node)
            .is_some_and(|health| health.state != NodeState::Down)
    }

    /// The nodes that are connected and up.
    pub fn responsive(&self) -> Vec<NodeName> {
        let connected = self.local.roster.connected().into_iter();
        connected.filter(|node| self.is_up(node)).collect()
    }

    /// The nodes that are up, in the roster's order, starting after `node` and wrapping round.
    pub fn successors(&self, node: &NodeName) -> impl Iterator<Item = NodeName> {
        let mut nodes = self.local.roster.nodes();
        // The roster's names are sorted.
        let next = nodes.partition_point(|other| other <= node);
        nodes.rotate_left(next);
        nodes
            .into_iter()
            .filter(move |other| other != node && self.is_up(other))
    }

    /// How long a node may be silent before it counts as down.
    pub fn down_after(&self) -> Duration {
        self.down_after
    }

    /// See [`Detector::expect`].
    pub fn expect(&self, node: &NodeId) {
        self.feed_detector(|detector| detector.expect(clock::now(), node));
    }

    /// See [`Detector::heard_on_lane`].
    pub fn heard_on_lane(&self, node: &NodeId) {
        self.feed_detector(|detector| detector.heard_on_lane(clock::now(), node));
    }

    pub fn heard(&self, node: &NodeId) {
        self.feed_detector(|detector| detector.heard(clock::now(), node));
    }

    /// Tells the detector which nodes send heartbeats. The others are judged by their summaries.
    pub fn set_watched(&self, watched: &BTreeSet<NodeName>) {
        let interval = self.local.summary_interval();
        let is_watched = |node: &NodeName| watched.contains(node);
        self.detector
            .lock()
            .watch(clock::now(), is_watched, interval);
    }

    /// Gives the detector an input, and tells the observers of each verdict that follows.
    pub fn feed_detector(&self, input: impl FnOnce(&mut Detector)) {
        let changes: Vec<_> = {
            let detector = &mut *self.detector.lock();
            input(detector);
            std::iter::from_fn(|| detector.poll()).collect()
        };
        for change in changes {
            self.log(&change);
            if change.state == NodeState::Down {
                self.local.endpoint.disconnect(&change.node.name);
            }
            let observers = &self.local.observers;
            observers.each(|observer| observer.health_changed(&change));
            observers.notify_subscribers();
        }
    }

    fn log(&self, change: &HealthChange) {
        let name = &change.node.name;
        let reason = change.reason.as_deref().unwrap_or_default();
        let (level, kind, text) = match change.state {
            NodeState::Up => (Level::Info, "node_up", format!("{name} is up")),
            NodeState::Suspect => (
                Level::Warning,
                "node_suspect",
                format!("{name} has fallen silent"),
            ),
            NodeState::Down => (
                Level::Error,
                "node_down",
                format!("{name} is down: {reason}"),
            ),
        };
        self.local.events.log(level, kind, text);
    }
}

impl Observer for HealthMonitor {
    fn forget(&self, node: &NodeName) {
        self.detector.lock().forget(node);
    }
}
