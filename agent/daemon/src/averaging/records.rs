//! Keeping the machine's records of training runs on disk.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use zwerm_core::averaging::RunRecord;
use zwerm_core::cluster::Span;
use zwerm_proto::Failure;

use super::AveragingService;
use crate::state::{StateDir, StateFile};

/// A round waits this long for a slow disk. One that fails is a finding, and does not stop the run.
const SAVE_LIMIT: Span = Span::secs(2);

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
    /// Blocks.
    pub fn save_records(&self) -> Result<(), Failure> {
        self.records_file.save(|| File {
            runs: self.look(|machine, _| machine.records().to_vec()),
        })
    }

    /// The write begins at once.
    pub(super) fn records_saved(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let service = self.clone();
        let saving = tokio::task::spawn_blocking(move || service.save_records());
        async { drop(tokio::time::timeout(SAVE_LIMIT.into(), saving).await) }
    }
}
