//! Remembers which stores have had a journal on this node. A store whose folder has been deleted is
//! then reported as damaged, and does not silently start empty.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::node::state::{StateDir, StateFile};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Saved {
    /// The stores' ids.
    homes: BTreeSet<u32>,
}

pub struct Homes {
    file: Arc<StateFile>,
    saved: Mutex<Saved>,
}

impl Homes {
    pub fn load(folder: &Arc<StateDir>) -> anyhow::Result<Arc<Self>> {
        let loss = "its list of the stores that are at home there, which it has rebuilt";
        let file = StateFile::new(folder, "stores.json", loss);
        let saved = Mutex::new(file.load()?);
        let homes = Arc::new(Self { file, saved });
        let saver = homes.clone();
        let save = move || saver.file.save(|| saver.saved.lock().clone());
        tokio::spawn(homes.file.clone().keep_saved(save));
        Ok(homes)
    }

    pub fn has(&self, store: u32) -> bool {
        self.saved.lock().homes.contains(&store)
    }

    /// Remembers the store, and blocks until that is on disk. A write that fails is a finding, and
    /// is tried again.
    pub fn add(&self, store: u32) {
        if self.saved.lock().homes.insert(store) {
            self.file.save(|| self.saved.lock().clone()).ok();
        }
    }

    pub fn remove(&self, store: u32) {
        if self.saved.lock().homes.remove(&store) {
            self.file.save_soon();
        }
    }
}
