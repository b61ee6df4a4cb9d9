//! Keeps this node's servers and endpoints on disk, in `serving.json`, so that they resume after a
//! restart.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zwerm_core::serving::Blocks;
use zwerm_proto::Failure;
use zwerm_proto::serving::{Listen, ServeJob};

use super::Serving;
use super::models::{DEVICE_NOT_CHOSEN, Devices, ServedModel};
use crate::node::state::{StateDir, StateFile};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Saved {
    #[serde(rename = "jobs")]
    models: Vec<SavedModel>,
    endpoints: Vec<Listen>,
    /// The models that a drain has suspended.
    #[serde(rename = "aside")]
    suspended: Vec<ServeJob>,
}

#[derive(Serialize, Deserialize)]
struct SavedModel {
    #[serde(flatten)]
    job: ServeJob,
    /// Each server's device and its last span. The first server's device is [`DEVICE_NOT_CHOSEN`]
    /// until the node's devices have been found.
    servers: Vec<(String, Option<Blocks>)>,
}

pub fn file(folder: &Arc<StateDir>) -> Arc<StateFile> {
    let loss = "its servers and endpoints, which must be started again";
    StateFile::new(folder, "serving.json", loss)
}

impl Serving {
    /// Starts the servers and endpoints in the file. A model with invalid options is left out, and
    /// a copy of the file is kept as damaged.
    pub(super) fn restore(self: &Arc<Self>) -> anyhow::Result<()> {
        let saved: Saved = self.file.load()?;
        *self.suspended.lock() = saved.suspended;
        for SavedModel { job, servers } in saved.models {
            if let Err(cause) = job.check() {
                self.file.keep_damaged(&cause)?;
                self.file.save_soon();
                continue;
            }
            for (device, span) in servers {
                let devices = if device == DEVICE_NOT_CHOSEN {
                    Devices::Discover
                } else {
                    Devices::Known
                };
                self.launch(self.add_server(&job, device, span), devices);
            }
        }
        let _runtime = self.bulk_runtime.enter();
        for listen in saved.endpoints {
            self.listen_again(listen);
        }
        Ok(())
    }

    /// Writes the servers and endpoints that should resume. It blocks until the file is on disk.
    pub(super) fn save_state(&self) -> Result<(), Failure> {
        let saved_model = |model: &ServedModel| SavedModel {
            job: model.job.clone(),
            servers: model
                .local_servers
                .iter()
                .filter_map(|local_server| local_server.to_resume())
                .collect(),
        };
        self.file.save(|| {
            let mut models: Vec<_> = self
                .served_models
                .lock()
                .values()
                .map(saved_model)
                .collect();
            models.retain(|model| !model.servers.is_empty());
            Saved {
                models,
                endpoints: self.endpoints.to_resume(),
                suspended: self.suspended.lock().clone(),
            }
        })
    }
}
