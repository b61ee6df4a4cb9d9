//! *Cuts*, the reasons why one node does not exchange with another, and the *bans* behind most of
//! them. [`Bans`] avoids a node for a while if it is up but unreliable: its lanes fail, or it
//! flaps. The bans back off exponentially.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::{Duration, HealthChange, Incarnation, Moment, NodeId, NodeName, NodeState};

const FIRST_LANE_BAN: Duration = Duration::from_secs(30);
const LONGEST_LANE_BAN: Duration = Duration::from_secs(600);
/// Lanes that have worked for this long start with a clean record.
const LANE_MEMORY: Duration = Duration::from_secs(60);
/// A node that is lost again this soon after it came back has flapped. This is also the length of
/// its first ban.
const FLAP_WINDOW: Duration = Duration::from_secs(15);
const LONGEST_FLAP_BAN: Duration = Duration::from_secs(120);
/// How many flaps go without a ban.
const FLAPS_FORGIVEN: u32 = 1;

/// Why one node does not exchange with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cut {
    /// The node answers heartbeats, but its lanes stall or break.
    Lanes,
    /// The node keeps going down and coming back.
    Flapping,
    /// The node is down, as far as this node can tell.
    Silent,
}

/// The nodes that one node does not exchange with, each with the reason.
pub type Cuts = BTreeMap<NodeName, Cut>;

impl Cut {
    /// The reason, worded to follow the name of the node.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Lanes => "answers heartbeats, but its lanes fail",
            Self::Flapping => "keeps coming and going",
            Self::Silent => "cannot be reached",
        }
    }
}

/// One node's recent failures, and its ban.
#[derive(Default)]
struct NodeHistory {
    incarnation: Incarnation,
    state: Option<NodeState>,
    /// The reason for the current ban, and when it ends.
    ban: Option<(Cut, Moment)>,
    /// The number of consecutive lane failures, and when they are forgotten.
    lane_failures: (u32, Moment),
    /// The number of consecutive losses by timeout, and until when another counts as consecutive.
    losses: (u32, Moment),
}

/// The nodes that this agent avoids.
#[derive(Default)]
pub(super) struct Bans {
    records: BTreeMap<NodeName, NodeHistory>,
    /// When each ban ends.
    running: BTreeMap<NodeName, Moment>,
    /// Counts the changes to who is banned.
    pub version: u64,
}

impl Bans {
    /// Records a lane failure, and returns the length of the ban if one begins. A stall bans at
    /// once, and a broken lane only the second time.
    pub fn lane_failed(&mut self, now: Moment, node: &NodeId, stalled: bool) -> Option<Duration> {
        let record = self.records.entry(node.name.clone()).or_default();
        let (count, forgotten_at) = record.lane_failures;
        let earlier = count * u32::from(now < forgotten_at);
        let healthy = record.state.is_none_or(|state| state == NodeState::Up);
        if !healthy || record.ban.is_some() || record.incarnation > node.incarnation {
            return None;
        }
        let failures = (earlier + 1).max(2 * u32::from(stalled));
        let ban = (failures >= 2).then(|| doubled(FIRST_LANE_BAN, failures - 2, LONGEST_LANE_BAN));
        record.lane_failures = (failures, now + ban.unwrap_or_default() + LANE_MEMORY);
        self.ban(&node.name, Some((Cut::Lanes, now + ban?)));
        ban
    }

    /// Records a change of health, and returns the length of the ban if one begins. Only losses by
    /// timeout count: a closed connection is noticed at once, and costs little.
    pub fn health_changed(&mut self, now: Moment, change: &HealthChange) -> Option<Duration> {
        let record = self.records.entry(change.node.name.clone()).or_default();
        let before = record.state.replace(change.state);
        let restarted = change.node.incarnation > record.incarnation;
        record.incarnation = change.node.incarnation;
        let (losses, until) = &mut record.losses;
        let mut ban = None;
        match (before, change.state) {
            (Some(NodeState::Suspect), NodeState::Down) => {
                *losses = 1 + *losses * u32::from(now < *until);
            }
            (_, NodeState::Down) => *losses = 0,
            (Some(NodeState::Down), NodeState::Up) => {
                let repeats = losses.checked_sub(FLAPS_FORGIVEN + 2);
                ban = repeats.map(|repeats| doubled(FLAP_WINDOW, repeats, LONGEST_FLAP_BAN));
                *until = now + ban.unwrap_or_default() + FLAP_WINDOW;
            }
            _ if restarted => {}
            _ => return None,
        }
        // Any earlier failures of the node's lanes were symptoms of this change.
        record.lane_failures.0 = 0;
        self.ban(
            &change.node.name,
            ban.map(|span| (Cut::Flapping, now + span)),
        );
        ban
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.ban(node, None);
        self.records.remove(node);
    }

    pub fn expire(&mut self, now: Moment) {
        let ended = self.running.iter().filter(|(_, until)| **until <= now);
        for node in ended.map(|(node, _)| node.clone()).collect::<Vec<_>>() {
            self.ban(&node, None);
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        self.running.values().copied().min()
    }

    /// Whether the failure detector suspects the node. Unlike with [`Cut::Silent`], it is not yet
    /// down.
    pub fn is_silent(&self, node: &NodeName) -> bool {
        let state = self.records.get(node).and_then(|record| record.state);
        state == Some(NodeState::Suspect)
    }

    pub fn has(&self, node: &NodeName) -> bool {
        self.running.contains_key(node)
    }

    pub fn all(&self) -> impl Iterator<Item = (&NodeName, Cut)> {
        let cut = |node| Some((node, self.records.get(node)?.ban?.0));
        self.running.keys().filter_map(cut)
    }

    /// Sets a node's ban, or lifts it if `ban` is `None`.
    fn ban(&mut self, node: &NodeName, ban: Option<(Cut, Moment)>) {
        self.records.entry(node.clone()).or_default().ban = ban;
        let before = match ban {
            Some((_, until)) => self.running.insert(node.clone(), until),
            None => self.running.remove(node),
        };
        self.version += u64::from(ban.is_some() || before.is_some());
    }
}

/// `first`, doubled `times` times, and capped at `most`.
fn doubled(first: Duration, times: u32, most: Duration) -> Duration {
    (first * f64::from(1 << times.min(16))).min(most)
}

#[cfg(test)]
mod tests {
    use NodeState::{Down, Suspect, Up};

    use super::*;

    fn at(second: u64) -> Moment {
        Moment::START + Duration::from_secs(second)
    }

    fn node() -> NodeId {
        NodeId {
            name: "n1".parse().unwrap(),
            incarnation: Incarnation(1),
        }
    }

    /// The ban, in seconds, that each return earns. The node is up for `uptime` between losses.
    fn bans_of_returns(states: &[NodeState], uptime: u64) -> Vec<f64> {
        let mut bans = Bans::default();
        let returns = (0..6).map(|cycle| {
            let mut change = |second, state| {
                let change = HealthChange {
                    node: node(),
                    state,
                    reason: None,
                };
                bans.health_changed(at(cycle * (uptime + 1) + second), &change)
            };
            for state in states {
                assert_eq!(change(0, *state), None);
            }
            change(1, Up).map_or(0.0, Duration::as_secs_f64)
        });
        returns.collect()
    }

    #[test]
    fn only_a_node_that_keeps_falling_silent_is_banned() {
        assert_eq!(
            bans_of_returns(&[Suspect, Down], 8),
            [0.0, 0.0, 15.0, 30.0, 60.0, 120.0]
        );
        assert_eq!(bans_of_returns(&[Suspect, Down], 20), [0.0; 6]);
        assert_eq!(bans_of_returns(&[Down], 2), [0.0; 6]);
        assert_eq!(bans_of_returns(&[Suspect], 2), [0.0; 6]);
    }

    #[test]
    fn a_lane_may_break_once_and_a_ban_ends() {
        let mut bans = Bans::default();
        assert_eq!(bans.lane_failed(at(0), &node(), false), None);
        assert_eq!(bans.lane_failed(at(100), &node(), false), None);
        assert_eq!(
            bans.lane_failed(at(101), &node(), false),
            Some(Duration::from_secs(30))
        );
        assert_eq!(bans.all().collect::<Vec<_>>(), [(&node().name, Cut::Lanes)]);
        bans.expire(at(131));
        assert!(!bans.has(&node().name));
        assert_eq!(
            bans.lane_failed(at(140), &node(), true),
            Some(Duration::from_secs(60))
        );
    }
}
