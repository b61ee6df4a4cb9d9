//! What the parts of one store share on one node: its record, its folder and its status.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::Level;
use zwerm_core::store::{EndpointStatus, HomeStatus, StoreRecord};

use super::homes::Homes;
use crate::cluster::Cluster;
use crate::node::local_users::LocalUsers;

/// The status of each part that this node has of a store.
#[derive(Clone, Default)]
pub struct Statuses {
    pub home: Option<HomeStatus>,
    pub endpoint: Option<EndpointStatus>,
}

pub struct StoreContext {
    pub cluster: Arc<Cluster>,
    pub record: StoreRecord,
    pub folder: PathBuf,
    pub homes: Arc<Homes>,
    /// Who may connect, unless the store admits all users.
    pub users: LocalUsers,
    /// The store's thread writes it, and the service announces it.
    pub status: Mutex<Statuses>,
}

impl StoreContext {
    pub fn make_folder(&self) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)
    }

    /// Logs an event about this store. `text` follows the words "store NAME".
    pub fn log(&self, level: Level, kind: &str, text: &str) {
        let text = format!("store {} {text}", self.record.spec.name);
        self.cluster.events.log(level, kind, text);
    }

    /// Stores the status. A change of a port, a fault or the link to the home is announced at once.
    /// Other changes go out with the next regular announcement.
    pub fn set_status(&self, new: Statuses) {
        let urgent_part = |Statuses { home, endpoint }: &Statuses| {
            let home = home.as_ref().map(|home| home.fault.clone());
            let endpoint = endpoint.as_ref().map(|endpoint| {
                (
                    endpoint.port,
                    endpoint.fault.clone(),
                    endpoint.apart_for.is_some(),
                )
            });
            (home, endpoint)
        };
        let status = &mut *self.status.lock();
        if urgent_part(status) != urgent_part(&new) {
            self.cluster.announcements.announce_soon();
        }
        *status = new;
    }
}
