//! The errors with which averaging refuses a command.

use super::{MAX_GATHER, MAX_GROUP};
use crate::cluster::{MAX_BRANCHES, MemberId, StepId};

/// The most members of one agent.
pub(super) const MAX_MEMBERS: usize = 256;

/// Why a command was not carried out. Nothing has changed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("min_group_size is {0}, and must be 1 to {MAX_GROUP}")]
    MinSize(usize),
    #[error("target_group_size is {0}, and must be from min_group_size ({1}) to {MAX_GROUP}")]
    TargetSize(usize, usize),
    #[error("this agent already has {MAX_MEMBERS} members, the most it takes")]
    TooManyMembers,
    #[error("the weight is {0}, and must be finite and not negative")]
    Weight(f64),
    #[error("gather holds {0} bytes, and may hold {MAX_GATHER} at most")]
    Gather(usize),
    #[error("member {0} is not attached")]
    NoSuchMember(MemberId),
    #[error("there is no step {0}: it never existed, or ended long ago")]
    NoSuchStep(StepId),
    #[error("step {0} is still under way, and a member takes one step at a time")]
    Busy(StepId),
    #[error("step {0} has begun its exchange, so its weight and scheduled time are fixed")]
    Began(StepId),
    #[error("step {0} has finished")]
    Finished(StepId),
    #[error("this run already has {MAX_GROUP} members, the most that can train together")]
    RunIsFull,
    #[error("only a member that attached with a lineage can train")]
    NotTraining,
    #[error("a lineage names {MAX_GROUP} voters and {MAX_BRANCHES} branches at most")]
    Voters,
}
