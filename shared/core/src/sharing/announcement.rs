//! What a node announces of its part in a run. It does not change from round to round.

use serde::{Deserialize, Serialize};

use super::{Absence, Vertex};
use crate::cluster::{MemberId, MemberName, NodeName, RunName};
use crate::tensor::Fingerprint;

/// A trainer draws it at random, and keeps it when it attaches to another life of its agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TrainerToken(pub u64);

/// A member, and where it sits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Occupant {
    pub id: MemberId,
    pub token: TrainerToken,
    pub name: MemberName,
    pub vertex: Vertex,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberInfo {
    pub occupant: Occupant,
    /// Its trainer gave the vertex. Otherwise it moves when another has the better right.
    pub ranked: bool,
    /// Higher than that of any member which it knew to have claimed that vertex.
    pub claim: u64,
    /// Of its tensors and its method.
    pub schema: Fingerprint,
    /// It has had a round.
    #[serde(rename = "proven")]
    pub has_had_round: bool,
    pub absence: Option<Absence>,
}

/// No member of the node begins round `from` until the epoch `key` is decided.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    pub key: u64,
    pub from: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub run: RunName,
    pub members: Vec<MemberInfo>,
    /// The run's other nodes that this one does not count down.
    pub reaches: Vec<NodeName>,
    /// The latest few, oldest first.
    pub promises: Vec<Promise>,
    /// The wait for the first members is over.
    pub started: bool,
}
