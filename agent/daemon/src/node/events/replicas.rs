//! The copies that this agent keeps of other nodes' events, so that a console can still read them
//! after such a node has gone down.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use parking_lot::Mutex;
use zwerm_core::cluster::{Event, NodeName, push_bounded, sanitize};

use super::file::EventFile;
use super::{MAX_IN_MEMORY, later_than};

/// Beyond this many, the node that has been quiet the longest is dropped.
const MAX_NODES: usize = 8;

pub struct Replicas {
    nodes: Mutex<BTreeMap<NodeName, VecDeque<Event>>>,
    pub(super) file: EventFile,
}

impl Replicas {
    pub(super) fn open(folder: &Path) -> Self {
        let (file, earlier) = EventFile::open(folder, "copies");
        let nodes = Mutex::default();
        let replicas = Self { nodes, file };
        for event in &earlier {
            replicas.add(event);
        }
        replicas
    }

    /// Stores a node's own events. Their text is sanitized, since it comes from a peer.
    pub fn store(&self, from: &NodeName, events: Vec<Event>) {
        for mut event in events.into_iter().take(MAX_IN_MEMORY) {
            event.text = sanitize(&event.text);
            event.kind = sanitize(&event.kind);
            event.by = event.by.as_deref().map(sanitize);
            if event.node == *from && self.add(&event) {
                self.file.append(event);
            }
        }
    }

    pub fn after(&self, node: &NodeName, seq: u64) -> Vec<Event> {
        let nodes = self.nodes.lock();
        (nodes.get(node)).map_or(Vec::new(), |events| later_than(events, seq))
    }

    /// Returns whether the event was new.
    fn add(&self, event: &Event) -> bool {
        let nodes = &mut *self.nodes.lock();
        if nodes.len() >= MAX_NODES && !nodes.contains_key(&event.node) {
            let quietest = (nodes.iter()).min_by_key(|(_, all)| all.back().map(|e| e.unix_ms));
            let quietest = quietest.map(|(node, _)| node.clone());
            if let Some(node) = quietest {
                nodes.remove(&node);
            }
        }
        let events = nodes.entry(event.node.clone()).or_default();
        match events.back() {
            Some(last) if event.seq > last.seq => {}
            // The numbering has started again: the node has lost its events, or is a new one under
            // an old name.
            Some(last) if event.unix_ms > last.unix_ms && !events.contains(event) => events.clear(),
            Some(_) => return false,
            None => {}
        }
        push_bounded(events, event.clone(), MAX_IN_MEMORY);
        true
    }
}
