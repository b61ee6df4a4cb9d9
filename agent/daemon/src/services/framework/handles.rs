//! What one service needs from another, as traits. Services never import each other:
//! `services::start` passes each provider to the service that uses it.

use std::sync::Arc;

use futures::future::BoxFuture;
use zwerm_core::averaging::{
    Lineage, MemberInfo, MemberSpec, MemberStatus, Outcome, RunRecord, RunView, StoredCheckpoint,
};
use zwerm_core::cluster::{Duration, MemberId, Position, RunName};
use zwerm_local::Buffers;
use zwerm_proto::Failure;

/// Numbers members and steps. Averaging provides this for sharing, so that their ids never clash.
pub trait IdSource: Send + Sync {
    fn next_serial(&self) -> u64;
}

/// Records loss curves. Training provides this for sharing, whose members' losses are shown too.
pub trait LossRecorder: Send + Sync {
    /// A member of `run` has computed that many samples in that time.
    fn record(&self, run: &RunName, compute_time: Duration, samples: f64, loss: Option<f64>);
}

/// A one-off all-reduce with the agent as the member. Averaging provides this for jobs.
pub trait AllReduce: Send + Sync {
    /// Joins a run for one step without retries, and leaves it again. The mean lands in `buffers`.
    /// Dropping the future leaves the run too.
    fn all_reduce(
        self: Arc<Self>,
        member: MemberSpec,
        buffers: Arc<Buffers>,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, Result<Outcome, Failure>>;
}

/// Knows which state each member of a run holds, and so who must catch up, and from whom. Averaging
/// provides this for training.
pub trait RunTracker: Send + Sync {
    /// This agent's members.
    fn members(&self) -> Vec<MemberInfo>;

    fn member(&self, id: &MemberId) -> Result<MemberStatus, Failure>;

    /// How the member stands in its run, or how it would stand if its state were at `supposed`.
    fn run_view(&self, id: &MemberId, supposed: Option<Position>) -> Result<RunView, Failure>;

    /// Whether a state that the donor gave now would be of use to the joiner. `None` if the donor
    /// has none to give.
    fn can_donate(&self, donor: &MemberId, joiner: &MemberId) -> Option<bool>;

    /// Whether that member, which may be on any node, is catching up.
    fn is_following(&self, run: &RunName, member: &MemberId) -> bool;

    /// The run's newest position that this agent knows of.
    fn tip(&self, run: &RunName) -> Option<Position>;

    /// What this agent remembers of every run, past or present.
    fn records(&self) -> Vec<RunRecord>;

    /// Records which state the member now holds.
    fn declare(&self, id: &MemberId, lineage: Lineage) -> Result<(), Failure>;

    /// Sets the checkpoints on this node that runs could resume from.
    fn set_checkpoints(&self, checkpoints: Vec<StoredCheckpoint>);

    /// Notes that all members of the run have closed, at `position`.
    fn end_run(&self, run: &RunName, position: &Position);

    /// Deletes the run's record. It blocks until that is on disk.
    fn forget_run(&self, run: &RunName) -> Result<(), Failure>;
}
