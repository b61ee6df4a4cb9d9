//! The failure detector that every service shares.
//!
//! A *watched* peer exchanges heartbeats with this node, and is judged within seconds. Any other
//! peer is judged by the age of its announcements, which come more rarely. A silent peer is first
//! suspect, and then down.
//!
//! The driver reports signs of life with [`Detector::heard`], calls [`Detector::tick`] regularly,
//! and takes the changes from [`Detector::poll`].

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Duration, Incarnation, Moment, NodeId, NodeName};

/// A node's health, as another node judges it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Down,
    Suspect,
}

impl NodeState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Suspect => "suspect",
            Self::Down => "down",
        }
    }
}

/// Why a node is silent, as far as a TCP probe of its port has shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Silence {
    Unexplained,
    /// Its port still opens, so the machine is up and the agent is stopped.
    Frozen,
    /// Its port is silent too, so the machine is unreachable or powered down.
    CutOff,
}

impl Silence {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Unexplained => "it stopped answering: it is frozen, cut off or powered down",
            Self::Frozen => "it stopped answering and its port still opens: its agent is frozen",
            Self::CutOff => "it stopped answering, as did its port: it is cut off or powered down",
        }
    }

    /// The silence that `reason` describes, if it describes one.
    pub fn of(reason: &str) -> Option<Self> {
        let all = [Self::Unexplained, Self::Frozen, Self::CutOff];
        all.into_iter().find(|silence| silence.reason() == reason)
    }
}

/// The detector's timeouts.
#[derive(Clone, Copy, Debug)]
pub struct DetectorConfig {
    /// How often heartbeats are sent, and the longest that the caller leaves between ticks.
    pub heartbeat: Duration,
    /// The silence after which a watched peer is suspect.
    pub suspect_after: Duration,
    /// The silence after which a watched peer is down.
    pub down_after: Duration,
}

impl Default for DetectorConfig {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_secs(1),
            suspect_after: Duration::from_millis(2_500),
            down_after: Duration::from_millis(4_500),
        }
    }
}

/// The detector's current verdict on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub state: NodeState,
    pub incarnation: Incarnation,
    pub silent_for: Duration,
    /// Why the node is down.
    pub reason: Option<String>,
}

/// A node changed state, or came back as a new incarnation.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthChange {
    pub node: NodeId,
    pub state: NodeState,
    pub reason: Option<String>,
}

/// What the detector knows of one other node.
struct Peer {
    incarnation: Incarnation,
    state: NodeState,
    reason: Option<String>,
    heard: Moment,
    /// When the silence began: at `heard`, or later if this node was not listening.
    counted_from: Moment,
    watched: bool,
    /// The peer said that it was stopping, so nothing from this incarnation revives it.
    left: bool,
}

/// Tracks the health of all other nodes.
pub struct Detector {
    config: DetectorConfig,
    /// How much longer an unwatched peer may be silent than a watched peer.
    gossip_allowance: Duration,
    peers: BTreeMap<NodeName, Peer>,
    last_tick: Moment,
    changes: VecDeque<HealthChange>,
}

impl Detector {
    pub fn new(now: Moment, config: DetectorConfig) -> Self {
        Self {
            config,
            gossip_allowance: Duration::ZERO,
            peers: BTreeMap::new(),
            last_tick: now,
            changes: VecDeque::new(),
        }
    }

    /// Notes a message from the node itself.
    pub fn heard(&mut self, now: Moment, node: &NodeId) {
        let fresh = Peer {
            incarnation: node.incarnation,
            state: NodeState::Up,
            reason: None,
            heard: now,
            counted_from: now,
            watched: self.peers.get(&node.name).is_some_and(|peer| peer.watched),
            left: false,
        };
        let changed = match self.peers.get(&node.name) {
            Some(peer) if peer.incarnation > node.incarnation => return,
            Some(peer) if peer.incarnation == node.incarnation && peer.left => return,
            Some(peer) => peer.state != NodeState::Up || peer.incarnation != node.incarnation,
            None => true,
        };
        self.peers.insert(node.name.clone(), fresh);
        if changed {
            let change = HealthChange {
                node: node.clone(),
                state: NodeState::Up,
                reason: None,
            };
            self.changes.push_back(change);
        }
    }

    /// Notes bytes from the node on a lane, where tensors may be crowding out its heartbeats. This
    /// does not revive a node that is down, since a dead node's last bytes can arrive late.
    pub fn heard_on_lane(&mut self, now: Moment, node: &NodeId) {
        if self
            .peers
            .get(&node.name)
            .is_some_and(|peer| peer.state != NodeState::Down)
        {
            self.heard(now, node);
        }
    }

    /// Notes a new announcement of the node, by any route. That counts only for an unwatched peer,
    /// since a watched peer must be directly reachable.
    pub fn heard_of(&mut self, now: Moment, node: &NodeId, age: Duration) {
        let watched = self.peers.get(&node.name).is_some_and(|peer| peer.watched);
        if !watched && age < self.config.suspect_after + self.gossip_allowance {
            self.heard(now, node);
        }
    }

    /// Starts timing a node that is only known from others, but has work to share with this one. If
    /// it is never heard, it is then counted as down, and not waited for.
    pub fn expect(&mut self, now: Moment, node: &NodeId) {
        if self
            .peers
            .get(&node.name)
            .is_none_or(|peer| peer.incarnation < node.incarnation)
        {
            let peer = Peer {
                incarnation: node.incarnation,
                state: NodeState::Suspect,
                reason: None,
                heard: now,
                counted_from: now,
                watched: self.peers.get(&node.name).is_some_and(|peer| peer.watched),
                left: false,
            };
            self.peers.insert(node.name.clone(), peer);
        }
    }

    /// Counts a node as down at once, on evidence such as a closed connection and a closed port.
    pub fn gone(&mut self, name: &NodeName, reason: &str) {
        self.explain(name, reason);
        self.judge(name, NodeState::Down, Some(reason.to_owned()));
    }

    /// Gives a better reason for a node that was counted as down for its silence.
    pub fn explain(&mut self, name: &NodeName, reason: &str) {
        let known = self.peers.get_mut(name).and_then(|p| p.reason.as_mut());
        if let Some(known) = known.filter(|known| Silence::of(known).is_some()) {
            reason.clone_into(known);
        }
    }

    /// Forgets a node, so that another can take its name and count incarnations from the start.
    pub fn forget(&mut self, name: &NodeName) {
        self.peers.remove(name);
    }

    /// Notes that the node said it is stopping.
    pub fn left(&mut self, node: &NodeId) {
        if let Some(peer) = self.peers.get_mut(&node.name)
            && peer.incarnation == node.incarnation
        {
            peer.left = true;
            self.gone(&node.name, "its agent was stopped");
        }
    }

    /// Sets which peers get heartbeats from now on, and how often the others announce themselves.
    pub fn watch(&mut self, now: Moment, watched: impl Fn(&NodeName) -> bool, interval: Duration) {
        self.gossip_allowance = interval * 2.0;
        for (name, peer) in &mut self.peers {
            if watched(name) && !peer.watched {
                peer.counted_from = now;
            }
            peer.watched = watched(name);
        }
    }

    /// Judges every peer by how long it has been silent.
    pub fn tick(&mut self, now: Moment) {
        // If this process was frozen or starved, the silence was its own.
        let paused = now - self.last_tick > self.config.heartbeat * 2.0;
        self.last_tick = now;
        let mut verdicts = Vec::new();
        for (name, peer) in &mut self.peers {
            if paused {
                peer.counted_from = now;
            }
            let allowance = if peer.watched {
                Duration::ZERO
            } else {
                self.gossip_allowance
            };
            let silence = now - peer.counted_from - allowance;
            if silence >= self.config.down_after {
                let reason = Silence::Unexplained.reason().to_owned();
                verdicts.push((name.clone(), NodeState::Down, Some(reason)));
            } else if silence >= self.config.suspect_after {
                verdicts.push((name.clone(), NodeState::Suspect, None));
            }
        }
        for (name, state, reason) in verdicts {
            self.judge(&name, state, reason);
        }
    }

    /// The next change of health.
    pub fn poll(&mut self) -> Option<HealthChange> {
        self.changes.pop_front()
    }

    pub fn health(&self, now: Moment, name: &NodeName) -> Option<Health> {
        self.peers.get(name).map(|peer| Health {
            state: peer.state,
            incarnation: peer.incarnation,
            silent_for: now - peer.heard,
            reason: peer.reason.clone(),
        })
    }

    /// Changes a peer's state, unless it is down. Only hearing from a peer revives it.
    fn judge(&mut self, name: &NodeName, state: NodeState, reason: Option<String>) {
        if let Some(peer) = self.peers.get_mut(name)
            && peer.state != state
            && peer.state != NodeState::Down
        {
            peer.state = state;
            peer.reason.clone_from(&reason);
            let node = NodeId {
                name: name.clone(),
                incarnation: peer.incarnation,
            };
            self.changes.push_back(HealthChange {
                node,
                state,
                reason,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use NodeState::{Down, Suspect, Up};

    use super::*;

    fn at(second: u64) -> Moment {
        Moment::START + Duration::from_secs(second)
    }

    fn peer(incarnation: u64) -> NodeId {
        NodeId {
            name: "n1".parse().unwrap(),
            incarnation: Incarnation(incarnation),
        }
    }

    fn detector(watched: bool) -> Detector {
        let mut detector = Detector::new(at(0), DetectorConfig::default());
        detector.heard(at(0), &peer(1));
        detector.watch(at(0), |_| watched, Duration::from_secs(5));
        assert_eq!(states(&mut detector), [Up]);
        detector
    }

    fn states(detector: &mut Detector) -> Vec<NodeState> {
        std::iter::from_fn(|| detector.poll())
            .map(|change| change.state)
            .collect()
    }

    #[test]
    fn gossip_does_not_keep_a_watched_peer_up() {
        let mut detector = detector(true);
        for second in 1..=5 {
            detector.heard_of(at(second), &peer(1), Duration::ZERO);
            detector.tick(at(second));
        }
        assert_eq!(states(&mut detector), [Suspect, Down]);
        detector.heard(at(6), &peer(1));
        assert_eq!(states(&mut detector), [Up]);
    }

    #[test]
    fn an_unwatched_peer_is_given_time_for_its_announcements() {
        let mut detector = detector(false);
        for second in 1..=12 {
            detector.tick(at(second));
        }
        assert_eq!(states(&mut detector), []);
        for second in 13..=15 {
            detector.tick(at(second));
        }
        assert_eq!(states(&mut detector), [Suspect, Down]);
    }

    #[test]
    fn an_incarnation_that_is_known_only_from_others_goes_down() {
        let mut detector = detector(true);
        detector.gone(&peer(1).name, "killed");
        detector.expect(at(0), &peer(2));
        for second in 1..=5 {
            detector.tick(at(second));
        }
        let changes = std::iter::from_fn(|| detector.poll()).map(|c| (c.node, c.state));
        assert_eq!(
            changes.collect::<Vec<_>>(),
            [(peer(1), Down), (peer(2), Down)]
        );
    }

    #[test]
    fn our_own_pause_marks_nobody_as_down() {
        let mut detector = detector(true);
        detector.tick(at(60));
        assert_eq!(states(&mut detector), []);
    }

    #[test]
    fn only_a_restart_revives_a_node_that_left() {
        let mut detector = detector(true);
        detector.left(&peer(1));
        detector.heard(at(1), &peer(1));
        assert_eq!(states(&mut detector), [Down]);
        detector.heard(at(2), &peer(2));
        assert_eq!(states(&mut detector), [Up]);
    }
}
