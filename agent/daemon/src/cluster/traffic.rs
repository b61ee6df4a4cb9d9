//! Counts this node's lane traffic, and keeps the throughput history of every node.

use std::collections::BTreeMap;

use zwerm_core::cluster::{Duration, Incarnation, Moment, NodeId, NodeName, Throughput, Traffic};

use crate::node::clock;

/// The most peers whose rate a summary lists. The busiest are chosen.
const MAX_LISTED_PEERS: usize = 32;
/// A peer that is sent fewer bytes a second than this is not listed.
const MIN_LISTED_RATE: u64 = 1_000;

/// The bytes sent to each node and received from it, since the agent started.
type Totals = BTreeMap<NodeName, (u64, u64)>;

/// Turns running totals into the rates that a summary reports.
#[derive(Default)]
pub struct TrafficCounter {
    previous: Totals,
    /// The agent's uptime when `previous` was read.
    previous_at: Duration,
}

impl TrafficCounter {
    /// Takes the new totals, and returns them with the rates since the last call.
    pub fn update(&mut self, totals: Totals) -> Traffic {
        let at = clock::uptime();
        let seconds = (at - self.previous_at).as_secs_f64().max(1e-3);
        let rate = |(node, (sent, _)): (&NodeName, &(u64, u64))| {
            let before = self.previous.get(node).map_or(0, |(sent, _)| *sent);
            (node.clone(), ((sent - before) as f64 / seconds) as u64)
        };
        let mut rates: Vec<_> = totals.iter().map(rate).collect();
        rates.retain(|(_, rate)| *rate >= MIN_LISTED_RATE);
        rates.sort_by_key(|(_, rate)| std::cmp::Reverse(*rate));
        let traffic = Traffic {
            sent: totals.values().map(|(sent, _)| sent).sum(),
            received: totals.values().map(|(_, received)| received).sum(),
            to: rates.into_iter().take(MAX_LISTED_PEERS).collect(),
            at,
        };
        self.previous = totals;
        self.previous_at = at;
        traffic
    }
}

struct History {
    incarnation: Incarnation,
    /// The totals in the node's last summary.
    last: Traffic,
    last_heard: Moment,
    throughput: Throughput,
}

/// Each node's throughput over time. Every agent keeps all of them, so that a console has the
/// history from the moment it opens.
#[derive(Default)]
pub struct ThroughputHistories {
    by_node: BTreeMap<NodeName, History>,
}

impl ThroughputHistories {
    /// Extends the node's history up to `traffic`. A restart of its agent leaves a gap.
    pub fn record(&mut self, node: &NodeId, traffic: &Traffic) {
        let now = clock::now();
        let history = self
            .by_node
            .entry(node.name.clone())
            .or_insert_with(|| History {
                incarnation: node.incarnation,
                last: traffic.clone(),
                last_heard: now,
                throughput: Throughput::default(),
            });
        if history.incarnation != node.incarnation {
            history.throughput.interrupt(now - history.last_heard);
        } else if !history.throughput.extend(&history.last, traffic) {
            return;
        }
        history.incarnation = node.incarnation;
        history.last_heard = now;
        history.last = traffic.clone();
    }

    pub fn of(&self, node: &NodeName) -> Throughput {
        let history = self.by_node.get(node);
        history.map_or_else(Throughput::default, |history| history.throughput.clone())
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.by_node.remove(node);
    }
}
