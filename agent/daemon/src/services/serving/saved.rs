//! Keeps this node's servers and endpoints on disk, in `serving.json`, so that they resume after a
//! restart.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zwerm_core::serving::Blocks;
use zwerm_proto::Failure;
use zwerm_proto::serving::{Listen, ServeJob};

use super::Serving;
use super::models::ServedModel;
use crate::node::state::{StateDir, StateFile};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Saved {
    jobs: Vec<SavedJob>,
    endpoints: Vec<Listen>,
    /// The models that a drain has suspended.
    aside: Vec<ServeJob>,
}

#[derive(Serialize, Deserialize)]
struct SavedJob {
    #[serde(flatten)]
    settings: ServeJob,
    /// Each server's device and its last span. The first has no device until they are found.
    servers: Vec<(String, Option<Blocks>)>,
}

pub fn file(folder: &Arc<StateDir>) -> Arc<StateFile> {
    let loss = "its servers and endpoints, which must be started again";
    StateFile::new(folder, "serving.json", loss)
}

impl Serving {
    pub(super) fn restore(self: &Arc<Self>) -> anyhow::Result<()> {
        let saved: Saved = self.file.load()?;
        *self.suspended.lock() = saved.aside;
        for SavedJob { settings, servers } in saved.jobs {
            if let Err(cause) = settings.check() {
                self.file.keep_damaged(&cause)?;
                self.file.save_soon();
                continue;
            }
            for (device, span) in servers {
                let is_first = device.is_empty();
                self.launch(self.add(&settings, device, span), is_first);
            }
        }
        let _runtime = self.bulk.enter();
        for listen in saved.endpoints {
            self.listen_again(listen);
        }
        Ok(())
    }

    /// Blocks until the file is on disk.
    pub(super) fn save_state(&self) -> Result<(), Failure> {
        let saved_job = |job: &ServedModel| SavedJob {
            settings: job.settings.clone(),
            servers: job
                .local_servers
                .iter()
                .filter_map(|host| host.to_resume())
                .collect(),
        };
        self.file.save(|| {
            let mut jobs: Vec<_> = self.jobs.lock().values().map(saved_job).collect();
            jobs.retain(|job| !job.servers.is_empty());
            Saved {
                jobs,
                endpoints: self.endpoints.to_resume(),
                aside: self.suspended.lock().clone(),
            }
        })
    }
}
