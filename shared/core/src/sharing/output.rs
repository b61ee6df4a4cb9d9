//! What the sharing machine asks of its driver.

use serde::{Deserialize, Serialize};

use super::mixing::Form;
use super::{Message, Vertex};
use crate::cluster::{Level, MemberId, RunName};

/// An action for the driver to carry out.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Send(Box<Message>),
    /// Sketch and pack what the trainer has put in that slot, and report to `Sharing::packed`. With
    /// `publish`, the public copy is first made equal to the slot.
    Pack {
        member: MemberId,
        attempt: u64,
        slot: usize,
        publish: bool,
    },
    /// Stop the member's pulls, and clear its sum unless that is `kept`.
    Restart {
        member: MemberId,
        kept: bool,
    },
    /// Add a flow to the member's sum, and report to `pulled`.
    Pull(Box<Pull>),
    /// Stop the member's pulls: its attempt is over.
    Halt {
        member: MemberId,
    },
    /// The member's step has a new instruction for its trainer.
    Instruction(MemberId),
    /// Announce `Sharing::infos` without delay.
    AnnouncementChanged,
    Event {
        level: Level,
        kind: &'static str,
        text: String,
    },
}

/// A transfer of a neighbour's tensors, whose flow is added to the member's sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    /// The pull's number. Each member counts its own pulls.
    pub number: u64,
    pub request: Request,
    /// The neighbour's vertex.
    pub vertex: Vertex,
    /// This member's attempt, whose tensors in `slot` the flow is computed against.
    pub attempt: u64,
    pub slot: usize,
    pub round: u64,
    pub weight: f64,
}

/// A request for the tensors that a member offered in one of its attempts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub run: RunName,
    pub asker: MemberId,
    /// The asker's vertex, under which the bytes are counted.
    pub vertex: Vertex,
    /// The member whose tensors are asked for.
    pub source: MemberId,
    /// The number of the source's attempt.
    pub attempt: u64,
    pub form: Form,
}
