//! Reads one rank's part of a dataset for the built-in trainer, whose toy task is addition.
//!
//! Each record is a sum such as `47+85=132`. [`DataLoader::next`] skips the sums that are held out
//! for testing the model.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use zwerm_dataset::{Dataset, Options};
use zwerm_proto::{Failure, FailureKind};

use super::sums::{self, Sum};

const PREFETCH_RECORDS: usize = 256;
/// After this many held-out sums in a row, the dataset is assumed to have no others.
const MAX_SKIPPED_SUMS: usize = 10_000;

pub struct DataLoader {
    dataset: Dataset,
}

/// Marks a failure as the user's, so that the agent does not restart the trainer.
fn as_usage_error(failure: Failure) -> Failure {
    let kind = FailureKind::Usage;
    Failure { kind, ..failure }
}

impl DataLoader {
    /// Opens the dataset, and discards its first sum, so that a dataset of something else fails
    /// here. A resumed trainer passes a later `epoch`, and so reads in a new order.
    pub fn open(folder: &Path, rank: u64, world_size: u64, epoch: u64) -> Result<Self> {
        let options = Options {
            rank,
            world_size,
            epoch,
            repeat: true,
            ..Options::default()
        };
        let dataset = Dataset::open(folder, options)
            .map_err(as_usage_error)?
            .prefetch(PREFETCH_RECORDS);
        let mut data_loader = Self { dataset };
        data_loader.next()?;
        Ok(data_loader)
    }

    /// Returns the next sum that is not held out. A record is a string such as `47+85=132`, or an
    /// object with such a string as its `text`.
    pub fn next(&mut self) -> Result<Sum> {
        for _ in 0..MAX_SKIPPED_SUMS {
            let payload = self.dataset.next().context("its dataset has ended")?;
            let json = payload
                .and_then(|payload| self.dataset.to_json(&payload))
                .map_err(as_usage_error)?;
            let record: Value = serde_json::from_str(&json).unwrap_or_default();
            let text = record.get("text").unwrap_or(&record).as_str();
            let Some(sum) = text.and_then(sums::parse) else {
                bail!(FailureKind::Usage.because(format!(
                    "its dataset has the record {json:.60}, which is no sum such as \"47+85=132\""
                )));
            };
            if !sums::is_held_out(&sum) {
                return Ok(sum);
            }
        }
        bail!(FailureKind::Usage.because("its dataset has only the sums that are kept for testing"))
    }
}
