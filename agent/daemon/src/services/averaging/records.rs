//! Keeps the state machine's records of training runs on disk, in `runs.json`.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use zwerm_core::averaging::{RunRecord, SAVE_LIMIT};
use zwerm_proto::Failure;

use super::AveragingService;
use crate::node::state::{StateDir, StateFile};

#[derive(Default, Serialize, Deserialize)]
struct File {
    runs: Vec<RunRecord>,
}

pub(super) fn load(state: &Arc<StateDir>) -> Result<(Arc<StateFile>, Vec<RunRecord>)> {
    let file = StateFile::new(
        state,
        "runs.json",
        "what it knew of its training runs' last members",
    );
    let runs = file.load::<File>()?.runs;
    Ok((file, runs))
}

impl AveragingService {
    /// Blocks until the records are on disk, and then tells the state machine so.
    pub fn save_records(&self) -> Result<(), Failure> {
        let mut runs = Vec::new();
        self.records_file.save(|| {
            runs = self.read(|machine, _| machine.records().to_vec());
            File { runs: runs.clone() }
        })?;
        self.drive_machine(|machine, now| machine.records_saved(now, &runs));
        Ok(())
    }

    /// Starts writing at once. The future ends when that is done, or has taken too long.
    pub(super) fn start_saving_records(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let service = self.clone();
        let saving = tokio::task::spawn_blocking(move || service.save_records());
        async { drop(tokio::time::timeout(SAVE_LIMIT.into(), saving).await) }
    }
}
