//! The crate's error type, and helpers that build errors.

use std::fmt::Display;
use std::path::Path;
use zwerm_proto::{Failure, FailureKind};

pub type Result<T> = std::result::Result<T, Failure>;

/// An error in the data or on the machine.
pub fn failed(text: impl Display) -> Failure {
    FailureKind::Failed.because(text)
}

/// An error in the user's command.
pub fn usage_error(text: impl Display) -> Failure {
    FailureKind::Usage.because(text)
}

/// Wraps an error as "cannot VERB PATH: CAUSE".
pub trait Cannot<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Display> Cannot<T> for std::result::Result<T, E> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| failed(format!("cannot {verb} {}: {error}", path.display())))
    }
}
