//! The built-in trainer's share of a dataset of sums.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use zwerm_dataset::{Dataset, Options};
use zwerm_proto::{Failure, FailureKind};

use super::sums::{self, Sum};

const AHEAD: usize = 256;
/// With this many held-out sums in a row, it has no others.
const MAX_SKIPPED: usize = 10_000;

pub struct Shard(Dataset);

/// Starting again would not help.
fn unusable(failure: Failure) -> Failure {
    let kind = FailureKind::Usage;
    Failure { kind, ..failure }
}

impl Shard {
    /// A trainer that resumes starts at a later `epoch`, and so in another order.
    pub fn open(folder: &Path, rank: u64, world_size: u64, epoch: u64) -> Result<Self> {
        let options = Options {
            rank,
            world_size,
            epoch,
            repeat: true,
            ..Options::default()
        };
        let mut shard = Self(
            Dataset::open(folder, options)
                .map_err(unusable)?
                .prefetch(AHEAD),
        );
        shard.next()?;
        Ok(shard)
    }

    /// A record is a text such as `47+85=132`, or an object with one as its `text`.
    pub fn next(&mut self) -> Result<Sum> {
        for _ in 0..MAX_SKIPPED {
            let payload = self.0.next().context("its dataset has ended")?;
            let json = payload
                .and_then(|payload| self.0.to_json(&payload))
                .map_err(unusable)?;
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
