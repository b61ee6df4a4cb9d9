//! What operators have decided about nodes: which are drained, and which are forgotten.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use zwerm_core::cluster::NodeName;
use zwerm_proto::command::{CommandResult, NodeDeed};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::DrainEntry;
use zwerm_proto::{Failure, FailureKind};

use super::Cluster;
use super::roster::node_key;

const DRAINS: &str = "drain/";

impl Cluster {
    pub fn decide(self: &Arc<Self>, deed: NodeDeed, node: &NodeName, by: &str) -> CommandResult {
        let failed = |text: String| FailureKind::Failed.because(text);
        if !self.roster.nodes().contains(node) {
            return Err(failed(format!("there is no node {node}")));
        }
        let (key, is_drained) = (format!("{DRAINS}{node}"), self.drains().contains_key(node));
        let (written, state) = match deed {
            NodeDeed::Drain if is_drained => (Ok(()), "was drained already"),
            NodeDeed::Drain => {
                let entry = Cbor.encode(&DrainEntry { by: by.to_owned() });
                (self.write_record(key, Some(entry)), "takes no new work")
            }
            NodeDeed::Resume if is_drained => (self.write_record(key, None), "takes work again"),
            NodeDeed::Resume => (Ok(()), "was not drained"),
            NodeDeed::Forget if self.is_live(node) => {
                return Err(failed(format!("{node} is not down")).hint("stop its agent first"));
            }
            NodeDeed::Forget => {
                if is_drained {
                    self.write_record(key, None)?;
                }
                (self.write_record(node_key(node), None), "is forgotten")
            }
            NodeDeed::Unknown => {
                return Err(failed(format!("{} is too old for that", self.node.name)));
            }
        };
        written.map(|()| format!("{node} {state}"))
    }

    /// With who took each out.
    pub fn drains(&self) -> BTreeMap<NodeName, String> {
        let records = self.roster.of_kind(DRAINS, |record| record.value.is_some());
        let drains = records.iter().filter_map(|record| {
            let entry: DrainEntry = Cbor.decode(record.value.as_ref()?).ok()?;
            Some((record.key.strip_prefix(DRAINS)?.parse().ok()?, entry.by))
        });
        drains.collect()
    }

    /// Whether this node is.
    pub fn drained(&self) -> watch::Receiver<bool> {
        self.drained.subscribe()
    }

    pub async fn until_drained(&self, is_drained: bool) {
        self.drained().wait_for(|now| *now == is_drained).await.ok();
    }

    /// A trainer takes this failure as it does an agent that is restarting, and so waits.
    pub fn check_undrained(&self) -> Result<(), Failure> {
        let name = &self.node.name;
        match *self.drained.borrow() {
            true => Err(FailureKind::Unreachable
                .because(format!("{name} is drained, and takes no work"))
                .hint(format!("`zwerm node resume {name}` takes it back"))),
            false => Ok(()),
        }
    }

    /// Acts on the records as they are now.
    pub(super) fn review_standing(&self) {
        let is_drained = self.drains().contains_key(&self.node.name);
        if (self.drained).send_if_modified(|was| std::mem::replace(was, is_drained) != is_drained) {
            self.mark_stale();
        }
        // An agent that was away may never see the tombstone between two holders of a name.
        let keys = self.roster.keys();
        let before = std::mem::replace(&mut self.state.lock().keys, keys.clone());
        for (node, key) in before {
            if keys.get(&node) != Some(&key) && node != self.node.name {
                self.forget(&node);
            }
        }
    }

    /// The name's next holder counts its lives and its events from the start.
    fn forget(&self, node: &NodeName) {
        self.judge(|detector| detector.gone(node, "it was taken off the roster"));
        {
            let state = &mut *self.state.lock();
            state.detector.forget(node);
            state.board.forget(node);
            state.addresses.forget(node);
            state.routing.forget(node);
            state.histories.forget(node);
            state.unheard.remove(node);
            state.pulsed.remove(node);
            state.last_events.remove(node);
        }
        self.roster.release_name(node);
        self.endpoint.disconnect(node);
        self.services().for_each(|service| service.forget(node));
    }
}
