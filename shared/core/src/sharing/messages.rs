//! What members tell one another. An update is all that its sender has to say to that member, so any
//! may be lost, repeated or overtaken.

use serde::{Deserialize, Serialize};

use super::announcement::TrainerToken;
use crate::cluster::{MemberId, RunName};
use crate::tensor::Layout;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub run: RunName,
    pub from: MemberId,
    pub to: MemberId,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    Update(Update),
    /// From a member that does not fit the run, so that it can say how.
    Describe,
    Schema {
        layout: Layout,
        method: String,
    },
}

/// An *attempt* is one try of one member at a round. Each member numbers its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub token: TrainerToken,
    /// Orders the updates of one member id.
    pub number: u64,
    /// It wants an update in return.
    pub asks: bool,
    /// The lowest round in which it may still mix with the addressee.
    pub position: u64,
    /// Their lanes have failed, and it does not mix with the addressee for now.
    pub avoids: bool,
    pub offer: Option<Offer>,
    /// Its attempts up to this one are over.
    pub ended: u64,
    /// The addressee's `ended` as it knows it. It makes no new claim on those attempts, but to pay.
    pub heard: u64,
    /// The attempts whose tensors it keeps for the addressee.
    pub holds: Vec<u64>,
    pub claims: Vec<FlowClaim>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub round: u64,
    pub attempt: u64,
    pub degree: u32,
    pub intent: Intent,
    /// Counts the changes to its public copy.
    pub version: u64,
    /// It has all that it needs of the addressee's tensors.
    pub served: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Intent {
    Mixes,
    /// It is new, and takes on one neighbour's tensors without giving its own.
    Adopts,
    NotFinite,
    Declines,
}

/// A flow between an attempt of the sender and one of the addressee.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowClaim {
    pub own: u64,
    pub other: u64,
    pub weight: f64,
    /// It is in the sender's tensors. Until then, it may yet be withdrawn.
    pub made: bool,
}

impl Update {
    pub fn claims_on(&self, attempt: u64) -> impl Iterator<Item = &FlowClaim> {
        self.claims
            .iter()
            .filter(move |claim| claim.other == attempt)
    }

    /// Whether it has let go of that attempt of its own.
    pub fn has_released(&self, attempt: u64) -> bool {
        attempt <= self.ended && !self.holds.contains(&attempt)
    }
}
