//! The time limits and size limits of averaging.

use super::commit;
use crate::cluster::Duration;

/// The most members in one group.
pub const MAX_GROUP: usize = 256;
/// The most bytes that one member may contribute to a step's all-gather.
pub const MAX_GATHER: usize = 16 << 10;

/// How often an unanswered message is sent again. The protocol tolerates the loss of any message.
pub(super) const RESEND_INTERVAL: Duration = Duration::from_millis(400);
/// A matchmaker or peer that is silent this long is given up on, even if its node seems up.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// The settings of the averaging machine.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// A step with no deadline fails after this long without progress.
    pub patience: Duration,
    /// How long a run's first group waits for trainers that have yet to attach, when it has its
    /// minimum but not its target.
    pub assembly: Duration,
    /// The longest that an exchange may go without moving a byte, however slow it has been.
    pub stall: Duration,
    /// The commit rule. Only the test that a wrong rule is caught replaces [`commit::rule`].
    pub commit_rule: commit::Rule,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            patience: Duration::from_secs(600),
            assembly: Duration::from_secs(15),
            stall: Duration::from_secs(30),
            commit_rule: commit::rule,
        }
    }
}
