//! What the machine asks of its shell.

use serde::{Deserialize, Serialize};

use super::mixing::Form;
use super::{Message, Vertex};
use crate::cluster::{Level, MemberId, RunName};

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Send(Box<Message>),
    /// Sketch and pack what the trainer has put in that slot, and report to `packed`. With
    /// `publish`, the public copy is first made equal to it.
    Pack {
        member: MemberId,
        attempt: u64,
        slot: usize,
        publish: bool,
    },
    /// Stop the member's pulls. Unless it is `kept`, its sum then counts as zero.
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
    /// Some step has a new instruction for its trainer.
    Instruction(MemberId),
    AnnouncementChanged,
    Event {
        level: Level,
        kind: &'static str,
        text: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    /// Unique for the member.
    pub number: u64,
    pub request: Request,
    /// Where the other sits.
    pub vertex: Vertex,
    /// What this member offered, which the flow is reckoned from.
    pub attempt: u64,
    pub slot: usize,
    pub round: u64,
    pub weight: f64,
}

/// For the tensors that a member offered in one of its attempts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub run: RunName,
    pub asker: MemberId,
    /// Where the asker sits, to count the bytes by.
    pub vertex: Vertex,
    pub source: MemberId,
    pub attempt: u64,
    pub form: Form,
}
