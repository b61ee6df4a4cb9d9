//! The events of all nodes, ordered by time. An event that several nodes logged is merged into one
//! entry.

use std::collections::{BTreeSet, VecDeque};

use zwerm_core::cluster::{Event, NodeName};

/// Beyond this many, `trim` drops the oldest.
const MAX_ENTRIES: usize = 5_000;
/// Events with the same text count as one if they are this close. Nodes notice a change about a
/// heartbeat apart, and their clocks differ a little.
const SAME_EVENT_MS: i64 = 3_000;

pub struct TimelineEntry {
    pub event: Event,
    /// The nodes that logged it.
    pub observers: BTreeSet<NodeName>,
}

#[derive(Default)]
pub struct Timeline(VecDeque<TimelineEntry>);

impl Timeline {
    /// Merges new events in by their times. Call `trim` afterwards, to bound the length.
    pub fn add(&mut self, mut events: Vec<Event>) {
        events.sort_by_key(|event| event.unix_ms);
        for event in events {
            self.insert(event);
        }
    }

    pub fn trim(&mut self) {
        self.0.drain(..self.0.len().saturating_sub(MAX_ENTRIES));
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &TimelineEntry> {
        self.0.iter().rev()
    }

    /// Inserts one event, or adds its node to the observers of the same event.
    fn insert(&mut self, event: Event) {
        let index_after = |offset_ms: i64| {
            let unix_ms = event.unix_ms.saturating_add(offset_ms);
            self.0
                .partition_point(|entry| entry.event.unix_ms <= unix_ms)
        };
        let nearby = index_after(-SAME_EVENT_MS)..index_after(SAME_EVENT_MS);
        let index = index_after(0);
        let is_same = |entry: &&mut TimelineEntry| {
            entry.event.text == event.text
                && entry.event.level == event.level
                && !entry.observers.contains(&event.node)
        };
        if let Some(entry) = self.0.range_mut(nearby).find(is_same) {
            entry.observers.insert(event.node);
        } else {
            let observers = [event.node.clone()].into();
            self.0.insert(index, TimelineEntry { event, observers });
        }
    }
}
