//! What members tell one another. A word is all that its sender has to say to that member, so any
//! may be lost, repeated or overtaken.

use serde::{Deserialize, Serialize};

use super::cards::Token;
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
    Word(Word),
    /// From a member that does not fit the run, so that it can say how.
    Describe,
    Schema {
        layout: Layout,
        method: String,
    },
}

/// A *turn* is one try of one member at a round. Each member numbers its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Word {
    pub token: Token,
    /// Orders the words of one member id.
    pub number: u64,
    /// It wants a word in return.
    pub asks: bool,
    /// The lowest round in which it may still mix with the addressee.
    pub position: u64,
    /// Their lanes have failed, and it does not mix with the addressee for now.
    pub avoids: bool,
    pub offer: Option<Offer>,
    /// Its turns up to this one are over.
    pub ended: u64,
    /// The addressee's `ended` as it knows it. It makes no new claim on those turns, but to pay.
    pub heard: u64,
    /// The turns whose tensors it keeps for the addressee.
    pub holds: Vec<u64>,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub round: u64,
    pub turn: u64,
    pub degree: u32,
    pub stance: Stance,
    /// Counts the changes to its public copy.
    pub version: u64,
    /// It has all that it needs of the addressee's tensors.
    pub served: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stance {
    Mixes,
    /// It is new, and takes on one neighbour's tensors without giving its own.
    Adopts,
    NotFinite,
    Declines,
}

/// A flow between a turn of the sender and one of the addressee.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub own: u64,
    pub other: u64,
    pub weight: f64,
    /// It is in the sender's tensors. Until then, it may yet be withdrawn.
    pub made: bool,
}

impl Word {
    pub fn claims_on(&self, turn: u64) -> impl Iterator<Item = &Claim> {
        self.claims.iter().filter(move |claim| claim.other == turn)
    }

    /// Whether it has let go of that turn of its own.
    pub fn has_released(&self, turn: u64) -> bool {
        turn <= self.ended && !self.holds.contains(&turn)
    }
}
