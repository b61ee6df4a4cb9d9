//! The errors with which sharing refuses a command.

use super::config::MAX_MEMBERS;
use super::{MAX_VERTICES, Vertex};
use crate::cluster::{MemberId, MemberName, StepId};

/// Why a command was not carried out.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("there is no member {0}")]
    NoMember(MemberId),
    #[error("there is no step {0} under way")]
    NoStep(StepId),
    #[error("rank {0} is taken, by {1}")]
    RankTaken(Vertex, MemberName),
    #[error("the rank is {0}, and the run's graph has the vertices 0 to {last}", last = .1 - 1)]
    RankBeyond(Vertex, Vertex),
    #[error("vertex {0} was chosen, and is no neighbour in this round")]
    NoNeighbour(Vertex),
    #[error("a run has {MAX_VERTICES} members at most, and an agent {MAX_MEMBERS}")]
    RunIsFull,
    #[error("what the member has kept from its last agent is damaged")]
    SavedState,
}
