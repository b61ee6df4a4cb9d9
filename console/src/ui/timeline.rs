//! The events of all nodes in the order of their clocks. What several have seen is there once.

use std::collections::{BTreeSet, VecDeque};

use zwerm_core::cluster::{Event, NodeName};

/// The oldest go first.
const MAX_ENTRIES: usize = 5_000;
/// Nodes notice the same thing a heartbeat or so apart, and their clocks differ a little.
const TOGETHER_MS: i64 = 3_000;

pub struct Entry {
    pub event: Event,
    /// All that logged it.
    pub observers: BTreeSet<NodeName>,
}

#[derive(Default)]
pub struct Timeline(VecDeque<Entry>);

impl Timeline {
    pub fn add(&mut self, mut events: Vec<Event>) {
        events.sort_by_key(|event| event.unix_ms);
        events.into_iter().for_each(|event| self.insert(event));
    }

    fn insert(&mut self, event: Event) {
        let after = |millis: i64| {
            let unix_ms = event.unix_ms.saturating_add(millis);
            (self.0).partition_point(|entry| entry.event.unix_ms <= unix_ms)
        };
        let (near, place) = (after(-TOGETHER_MS)..after(TOGETHER_MS), after(0));
        let is_same = |entry: &&mut Entry| {
            let first = &entry.event;
            (&first.text, first.level) == (&event.text, event.level)
                && !entry.observers.contains(&event.node)
        };
        match self.0.range_mut(near).find(is_same) {
            Some(entry) => _ = entry.observers.insert(event.node),
            None => {
                let observers = [event.node.clone()].into();
                self.0.insert(place, Entry { event, observers });
            }
        }
    }

    pub fn trim(&mut self) {
        self.0.drain(..self.0.len().saturating_sub(MAX_ENTRIES));
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().rev()
    }
}
