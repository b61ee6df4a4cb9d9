//! This node's count of its lanes' bytes, and the history of every node's.

use std::collections::BTreeMap;

use zwerm_core::cluster::{Duration, Incarnation, Moment, NodeId, NodeName, Throughput, Traffic};

use crate::clock;

/// A summary names this many peers at most, and none that was sent less than this a second.
const BUSIEST: usize = 32;
const TRICKLE: u64 = 1_000;

#[derive(Default)]
pub struct Counter {
    /// The bytes sent to each node and received from it, as of `at`.
    before: BTreeMap<NodeName, (u64, u64)>,
    at: Duration,
}

impl Counter {
    pub fn count(&mut self, totals: BTreeMap<NodeName, (u64, u64)>) -> Traffic {
        let at = clock::uptime();
        let seconds = (at - self.at).as_secs_f64().max(1e-3);
        let rate = |(node, (sent, _)): (&NodeName, &(u64, u64))| {
            let before = self.before.get(node).map_or(0, |(sent, _)| *sent);
            (node.clone(), ((sent - before) as f64 / seconds) as u64)
        };
        let mut rates: Vec<_> = totals.iter().map(rate).collect();
        rates.retain(|(_, rate)| *rate >= TRICKLE);
        rates.sort_by_key(|(_, rate)| std::cmp::Reverse(*rate));
        let traffic = Traffic {
            sent: totals.values().map(|(sent, _)| sent).sum(),
            received: totals.values().map(|(_, received)| received).sum(),
            to: rates.into_iter().take(BUSIEST).collect(),
            at,
        };
        (self.before, self.at) = (totals, at);
        traffic
    }
}

struct History {
    incarnation: Incarnation,
    last: Traffic,
    heard: Moment,
    throughput: Throughput,
}

/// Every agent keeps these, so that a console has them from the moment it opens.
#[derive(Default)]
pub struct Histories(BTreeMap<NodeName, History>);

impl Histories {
    pub fn note(&mut self, node: &NodeId, traffic: &Traffic) {
        let now = clock::now();
        let history = self.0.entry(node.name.clone()).or_insert_with(|| History {
            incarnation: node.incarnation,
            last: traffic.clone(),
            heard: now,
            throughput: Throughput::default(),
        });
        if history.incarnation != node.incarnation {
            history.throughput.interrupt(now - history.heard);
        } else if !history.throughput.extend(&history.last, traffic) {
            return;
        }
        (history.incarnation, history.heard) = (node.incarnation, now);
        history.last = traffic.clone();
    }

    pub fn of(&self, node: &NodeName) -> Throughput {
        let history = self.0.get(node);
        history.map_or_else(Throughput::default, |known| known.throughput.clone())
    }

    pub fn forget(&mut self, node: &NodeName) {
        self.0.remove(node);
    }
}
