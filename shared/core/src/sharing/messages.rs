//! The messages between the members of a sharing run. An update holds the sender's whole state
//! towards the recipient, so any update may be lost, repeated or reordered.
//!
//! Start at [`Update`].

use serde::{Deserialize, Serialize};

use super::announcement::TrainerToken;
use crate::cluster::{MemberId, RunName};
use crate::tensor::Layout;

/// A message from one member to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub run: RunName,
    pub from: MemberId,
    pub to: MemberId,
    pub body: Body,
}

/// The kinds of message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    Update(Update),
    /// Asks for the recipient's schema, so that a member whose own differs can describe the
    /// difference.
    Describe,
    /// The answer to `Describe`. `method` is the codec's name.
    Schema {
        layout: Layout,
        method: String,
    },
}

/// The sender's whole state towards the recipient. An *attempt* is one try at a round, and each
/// member numbers its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    /// Identifies the sender's trainer.
    pub token: TrainerToken,
    /// A sequence number, which orders the updates of one member id.
    pub number: u64,
    /// The sender wants an update in return.
    pub wants_reply: bool,
    /// The lowest round in which the sender may still mix with the recipient. It is a bare round
    /// number, unlike a training state's position.
    pub position: u64,
    /// The lanes between the two have failed, and the sender does not mix with the recipient for
    /// now.
    pub avoids: bool,
    /// The sender's offer for their edge, if it is in an exchange that has one.
    pub offer: Option<Offer>,
    /// The sender's attempts up to this number are over.
    pub last_ended_attempt: u64,
    /// The recipient's `last_ended_attempt`, as the sender knows it. The sender makes no new claim
    /// on attempts up to this one, except to pay a debt.
    pub acknowledged_attempt: u64,
    /// The attempts whose tensors the sender keeps for the recipient.
    pub held_attempts: Vec<u64>,
    /// The flows with the recipient that the sender has applied, or is about to, in those attempts.
    pub claims: Vec<FlowClaim>,
}

/// An offer to use an edge in one round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub round: u64,
    pub attempt: u64,
    /// The sender's number of edges, from which both ends compute the weight.
    pub degree: u32,
    pub intent: Intent,
    /// Counts the changes to the sender's public copy.
    pub version: u64,
    /// The sender has all that it needs of the recipient's tensors.
    pub is_done_pulling: bool,
}

/// What a member offers to do on an edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Intent {
    Mixes,
    /// The member is new, and copies one neighbour's tensors without giving its own.
    Adopts,
    /// The member's tensors are not finite, so it sits the round out.
    NotFinite,
    /// The member's trainer has left this edge out.
    Declines,
}

/// A flow that the sender applies, between one of its attempts and one of the recipient's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowClaim {
    pub sender_attempt: u64,
    pub recipient_attempt: u64,
    pub weight: f64,
    /// The flow is in the sender's tensors. Until then, it may still be withdrawn.
    pub is_applied: bool,
}

impl Update {
    /// The sender's claims on one attempt of the recipient.
    pub fn claims_on(&self, attempt: u64) -> impl Iterator<Item = &FlowClaim> {
        self.claims
            .iter()
            .filter(move |claim| claim.recipient_attempt == attempt)
    }

    /// Whether the sender has freed the slot of its own attempt `attempt`.
    pub fn has_released(&self, attempt: u64) -> bool {
        attempt <= self.last_ended_attempt && !self.held_attempts.contains(&attempt)
    }
}
