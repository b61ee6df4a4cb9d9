//! Which nodes are behind NAT, and through which relays they can be reached.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use zwerm_core::cluster::NodeName;

/// How many relays a node behind NAT uses, so that the loss of one does not cut it off.
pub const MAX_RELAYS: usize = 2;

/// Whether this agent can dial a connected node.
#[derive(PartialEq)]
pub enum Dialability {
    Dialable,
    Undialable,
    Untested,
}

#[derive(Default)]
pub struct Reachability {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For the connected nodes that this agent has tried to dial: whether it could.
    dialable: BTreeMap<NodeName, bool>,
    /// The relays of each node that announces that it cannot be dialled.
    relays: BTreeMap<NodeName, Vec<NodeName>>,
    /// Nodes that announced relays earlier, and have not been dialled since. They still count as
    /// behind NAT, since a restarted node takes a while to discover that again.
    formerly_relayed: BTreeSet<NodeName>,
}

impl Reachability {
    /// Records the relays that a node has announced. `None` means that the node believes that it
    /// can be dialled. Returns whether that is a change.
    pub fn set_relays(&self, node: &NodeName, relays: Option<Vec<NodeName>>) -> bool {
        let state = &mut *self.state.lock();
        let before = match relays.clone() {
            Some(relays) => state.relays.insert(node.clone(), relays),
            None => state.relays.remove(node),
        };
        if before.is_some() && state.dialable.get(node) != Some(&true) {
            state.formerly_relayed.insert(node.clone());
        }
        before != relays
    }

    /// Records the result of a test dial. Returns whether the node needs to be told of it.
    pub fn set_dialable(&self, node: &NodeName, is_dialable: bool) -> bool {
        let state = &mut *self.state.lock();
        let before = state.dialable.insert(node.clone(), is_dialable);
        if is_dialable {
            state.formerly_relayed.remove(node);
        }
        !is_dialable || before == Some(false) || state.relays.contains_key(node)
    }

    pub fn dialability(&self, node: &NodeName) -> Dialability {
        match self.state.lock().dialable.get(node) {
            Some(true) => Dialability::Dialable,
            Some(false) => Dialability::Undialable,
            None => Dialability::Untested,
        }
    }

    pub fn is_behind_nat(&self, node: &NodeName) -> bool {
        let state = self.state.lock();
        state.relays.contains_key(node) || state.formerly_relayed.contains(node)
    }

    pub fn relays_of(&self, node: &NodeName) -> Vec<NodeName> {
        let state = self.state.lock();
        let relays = state.relays.get(node).into_iter().flatten();
        relays.take(MAX_RELAYS).cloned().collect()
    }

    pub fn disconnected(&self, node: &NodeName) {
        self.state.lock().dialable.remove(node);
    }

    pub fn forget(&self, node: &NodeName) {
        let state = &mut *self.state.lock();
        state.relays.remove(node);
        state.formerly_relayed.remove(node);
    }
}
