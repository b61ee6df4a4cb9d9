//! Which nodes are drained, and whether this one accepts new work.
//!
//! A drain is a record of the cluster, so it outlasts restarts and can be written on any node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::watch;
use zwerm_core::cluster::NodeName;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::DrainEntry;
use zwerm_proto::{Failure, FailureKind};

use super::announcements::Announcements;
use super::local_node::LocalNode;
use super::observer::Observer;
use super::records::Records;

/// The prefix of a drain's record, which the node's name follows.
const PREFIX: &str = "drain/";

pub struct Drains {
    local: Arc<LocalNode>,
    records: Arc<Records>,
    announcements: Arc<Announcements>,
    is_drained: watch::Sender<bool>,
    is_stopping: AtomicBool,
}

impl Drains {
    pub fn new(
        local: &Arc<LocalNode>,
        records: &Arc<Records>,
        announcements: &Arc<Announcements>,
    ) -> Self {
        let drains = Self {
            local: local.clone(),
            records: records.clone(),
            announcements: announcements.clone(),
            is_drained: watch::Sender::new(false),
            is_stopping: AtomicBool::new(false),
        };
        drains.records_changed();
        drains
    }

    /// The drained nodes, each with the operator who drained it.
    pub fn all(&self) -> BTreeMap<NodeName, String> {
        let records = self
            .local
            .roster
            .records_under(PREFIX, |record| record.value.is_some());
        let drains = records.iter().filter_map(|record| {
            let entry: DrainEntry = Cbor.decode(record.value.as_ref()?).ok()?;
            Some((record.key.strip_prefix(PREFIX)?.parse().ok()?, entry.by))
        });
        drains.collect()
    }

    /// Marks a node as drained by the operator `by`. Blocks until the record is on disk.
    pub fn drain(&self, node: &NodeName, by: &str) -> Result<(), Failure> {
        let entry = Cbor.encode(&DrainEntry { by: by.to_owned() });
        self.records.write(format!("{PREFIX}{node}"), Some(entry))
    }

    /// Ends a node's drain. Blocks until the record is on disk.
    pub fn resume(&self, node: &NodeName) -> Result<(), Failure> {
        let tombstone = None;
        self.records.write(format!("{PREFIX}{node}"), tombstone)
    }

    /// Whether this node is drained.
    pub fn is_drained(&self) -> bool {
        *self.is_drained.borrow()
    }

    /// Follows whether this node is drained.
    pub fn subscribe(&self) -> watch::Receiver<bool> {
        self.is_drained.subscribe()
    }

    pub async fn until_drained(&self) {
        self.subscribe()
            .wait_for(|is_drained| *is_drained)
            .await
            .ok();
    }

    pub async fn until_resumed(&self) {
        self.subscribe()
            .wait_for(|is_drained| !is_drained)
            .await
            .ok();
    }

    /// From now on, the agent accepts no new members or steps.
    pub fn begin_stopping(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    /// Fails if the agent is stopping or drained. A trainer treats this failure as it does an
    /// agent that is restarting: it waits, and attaches again.
    pub fn check_accepting(&self) -> Result<(), Failure> {
        self.check_not_stopping().and(self.check_not_drained())
    }

    pub fn check_not_stopping(&self) -> Result<(), Failure> {
        match self.is_stopping.load(SeqCst) {
            true => Err(FailureKind::Unreachable.because("the agent is stopping")),
            false => Ok(()),
        }
    }

    pub fn check_not_drained(&self) -> Result<(), Failure> {
        let name = &self.local.id.name;
        match self.is_drained() {
            true => Err(FailureKind::Unreachable
                .because(format!("{name} is drained, and takes no work"))
                .hint(format!("`zwerm node resume {name}` takes it back"))),
            false => Ok(()),
        }
    }
}

impl Observer for Drains {
    fn records_changed(&self) {
        let is_drained = self.all().contains_key(&self.local.id.name);
        let update = |was: &mut bool| std::mem::replace(was, is_drained) != is_drained;
        if self.is_drained.send_if_modified(update) {
            self.announcements.announce_soon();
        }
    }
}
