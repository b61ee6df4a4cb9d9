//! How the cluster tells its own parts, and the services, that something has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use zwerm_core::cluster::{HealthChange, NodeName, RecordKey, RecordVersion};
use zwerm_proto::peer::Announcement;

/// Hooks for changes in the cluster. None is called while the cluster holds a lock, so a hook may
/// call back into the cluster.
pub trait Observer: Send + Sync {
    /// Brings the observer's own announcements up to date.
    fn announce(&self) {}

    /// A new announcement has arrived from another node.
    fn announced(&self, _announcement: &Announcement) {}

    fn health_changed(&self, _change: &HealthChange) {}

    /// A record has been written, here or on another node.
    fn records_changed(&self) {}

    /// The records of those versions are on this agent's disk.
    fn records_saved(&self, _versions: &BTreeMap<RecordKey, RecordVersion>) {}

    /// A node has left the roster. Another may take its name, so drop all that is known of it.
    fn forget(&self, _node: &NodeName) {}

    /// The nodes that the observer works with now. The failure detector watches them closely.
    fn collaborators(&self) -> BTreeSet<NodeName> {
        BTreeSet::new()
    }
}

/// The registered observers, and a signal for tasks that only need to know of any change.
#[derive(Default)]
pub struct Observers {
    registered: OnceLock<Vec<Arc<dyn Observer>>>,
    changed: watch::Sender<()>,
}

impl Observers {
    /// Sets the observers, once everything has been built. No hook is called before that.
    pub fn register(&self, observers: Vec<Arc<dyn Observer>>) {
        self.registered.get_or_init(|| observers);
    }

    pub fn each(&self, mut hook: impl FnMut(&dyn Observer)) {
        for observer in self.registered.get().into_iter().flatten() {
            hook(observer.as_ref());
        }
    }

    /// Wakes every receiver of [`Observers::changes`]: consoles' feeds, and jobs that watch other
    /// nodes.
    pub fn notify_subscribers(&self) {
        self.changed.send_replace(());
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}
