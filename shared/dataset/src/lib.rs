//! Datasets in the CPM block format: reading them, making them, and the jobs that change them.
//!
//! It knows nothing of a cluster. Every call blocks, and belongs on a thread of its own.

mod budget;
mod control;
mod disk;
mod format;
mod heap;
mod input;
pub mod jobs;
mod order;
mod pipeline;
mod reading;
mod shuffle;
mod sources;
mod value;

pub use self::control::{Control, Gauge};
pub use self::format::{DEFAULT_BLOCK_SIZE, INDEX};
pub use self::order::{Range, random_range};
pub use self::reading::{Dataset, Options, Prefetcher, State};

use std::fmt::Display;
use std::path::Path;

use zwerm_proto::{Failure, FailureKind};

pub type Result<T> = std::result::Result<T, Failure>;

fn failed(text: impl Display) -> Failure {
    FailureKind::Failed.because(text)
}

fn wrong(text: impl Display) -> Failure {
    FailureKind::Usage.because(text)
}

/// Names the file and the deed in an error.
trait Cannot<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Display> Cannot<T> for std::result::Result<T, E> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| failed(format!("cannot {verb} {}: {error}", path.display())))
    }
}
