//! The settings and limits of sharing.

use crate::cluster::Duration;

/// The most members on one agent.
pub(super) const MAX_MEMBERS: usize = 1_024;

/// The settings of the sharing machine.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// A step with no deadline fails after this long without progress.
    pub patience: Duration,
    /// How long a run's first round waits for vacant vertices to be filled. The time counts from
    /// when the latest member attached.
    pub assembly: Duration,
}
