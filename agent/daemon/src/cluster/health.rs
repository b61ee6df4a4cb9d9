//! Which nodes are up: asking the failure detector, and acting on its verdicts.

use zwerm_core::cluster::{
    Detector, Duration, Health, Level, NodeId, NodeName, NodeState, Silence,
};

use super::Cluster;
use crate::clock;

impl Cluster {
    /// `None` for a node that has not been heard from since this agent started.
    pub fn health(&self, node: &NodeName) -> Option<Health> {
        if *node == self.node.name {
            let incarnation = self.node.incarnation;
            return Some(Health {
                state: NodeState::Up,
                incarnation,
                silent_for: Duration::ZERO,
                reason: None,
            });
        }
        self.state.lock().detector.health(clock::now(), node)
    }

    /// Why a node that has not been heard from counts as down. It is `None` in the first moments.
    pub fn absence(&self, node: &NodeName) -> Option<String> {
        let long_enough = clock::uptime() > self.config.down_after;
        let trouble = self.state.lock().addresses.trouble(node);
        trouble.or_else(|| long_enough.then(|| format!("{} has not heard from it", self.node.name)))
    }

    pub fn is_up(&self, node: &NodeName) -> bool {
        (self.health(node)).is_some_and(|health| health.state == NodeState::Up)
    }

    /// Whether it has been heard from, and is not down.
    pub fn is_live(&self, node: &NodeName) -> bool {
        (self.health(node)).is_some_and(|health| health.state != NodeState::Down)
    }

    /// The connected nodes that are up.
    pub(super) fn responsive(&self) -> Vec<NodeName> {
        let connected = self.roster.connected().into_iter();
        connected.filter(|node| self.is_up(node)).collect()
    }

    pub fn down_after(&self) -> Duration {
        self.config.down_after
    }

    /// See [`Detector::expect`].
    pub fn expect(&self, node: &NodeId) {
        self.judge(|detector| detector.expect(clock::now(), node));
    }

    /// See [`Detector::heard_on_lane`].
    pub fn heard_on_lane(&self, node: &NodeId) {
        self.judge(|detector| detector.heard_on_lane(clock::now(), node));
    }

    pub(super) fn heard(&self, node: &NodeId) {
        self.judge(|detector| detector.heard(clock::now(), node));
    }

    /// Gives the detector an input, and acts on its verdicts.
    pub(super) fn judge(&self, input: impl FnOnce(&mut Detector)) {
        let changes: Vec<_> = {
            let detector = &mut self.state.lock().detector;
            input(detector);
            std::iter::from_fn(|| detector.poll()).collect()
        };
        for change in changes {
            let name = &change.node.name;
            match change.state {
                NodeState::Up => self
                    .events
                    .log(Level::Info, "node_up", format!("{name} is up")),
                NodeState::Suspect => {
                    self.events.log(
                        Level::Warning,
                        "node_suspect",
                        format!("{name} has fallen silent"),
                    );
                }
                NodeState::Down => {
                    let reason = change.reason.as_deref().unwrap_or_default();
                    self.events.log(
                        Level::Error,
                        "node_down",
                        format!("{name} is down: {reason}"),
                    );
                    self.endpoint.disconnect(name);
                    if let (Some(silent), Some(_)) = (self.silent.get(), Silence::of(reason)) {
                        silent.try_send(name.clone()).ok();
                    }
                }
            }
            if change.state != NodeState::Up {
                self.drop_lanes(name);
            }
            self.services()
                .for_each(|service| service.health_changed(&change));
            self.changed.send_replace(());
        }
    }

    /// A lane to a node that has moved or lost power looks open for many minutes. New ones are
    /// cheap, so they are preferred whenever there is doubt.
    pub(super) fn drop_lanes(&self, node: &NodeName) {
        self.state.lock().links.remove(node);
        self.state.lock().call_links.remove(node);
        self.endpoint.close_idle_lanes(node);
        self.endpoint.close_circuits(node);
    }
}
