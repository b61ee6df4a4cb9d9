//! What a node announces about its members of a sharing run. None of it changes from round to
//! round.
//!
//! Start at [`RunInfo`].

use serde::{Deserialize, Serialize};

use super::{Absence, Vertex};
use crate::cluster::{MemberId, MemberName, NodeName, RunName};
use crate::tensor::Fingerprint;

/// A random number that identifies a trainer's process, across restarts of its agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TrainerToken(pub u64);

/// A member, and the vertex of the graph that it occupies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Occupant {
    pub id: MemberId,
    pub token: TrainerToken,
    pub name: MemberName,
    pub vertex: Vertex,
}

/// What a node announces about one of its members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberInfo {
    pub occupant: Occupant,
    /// The trainer chose the vertex, as its `rank`. A member without a rank moves to a free vertex
    /// when another member has the stronger claim to its vertex.
    pub ranked: bool,
    /// The strength of the claim to the vertex: higher than that of any claimant the member knew
    /// of.
    pub claim: u64,
    /// The fingerprint of the member's tensors and its codec.
    pub schema: Fingerprint,
    /// The member has completed a round.
    pub has_had_round: bool,
    /// Why the others do not wait for the member, if they do not.
    pub absence: Option<Absence>,
}

/// A node's promise that none of its members begins round `from` until the epoch `key` is decided.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    pub key: u64,
    pub from: u64,
}

/// One node's announcement for one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub run: RunName,
    pub members: Vec<MemberInfo>,
    /// The run's other nodes that this node does not count as down.
    pub reaches: Vec<NodeName>,
    /// The node's latest promises, oldest first.
    pub promises: Vec<Promise>,
    /// The run's wait for its first members is over.
    pub started: bool,
}
