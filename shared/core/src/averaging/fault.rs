//! Why an attempt or a step failed.

use serde::{Deserialize, Serialize};

use crate::cluster::MemberName;

/// The classes of fault. The class decides whether a step retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// A member's node is down, or the member fell silent.
    Lost,
    /// A member's step was cancelled or timed out, or its trainer went away.
    Left,
    /// The whole run was cancelled, so the peers end their steps too.
    CalledOff,
    /// A member had moved on before it heard of the group. This does not count as a try.
    NotJoined,
    /// A lane broke or stalled.
    Transfer,
    /// A member's tensors hold NaN or infinity.
    NotFinite,
    /// All members have weight 0, so there is no mean.
    ZeroWeights,
    /// The members' tensors differ in number, name, type or shape, or their codecs differ.
    Mismatch,
    /// The others may have committed, and this member cannot find out.
    OutcomeUnknown,
    /// A training member does not hold the state that its run goes on from.
    Behind,
    /// A training member has had the same rounds as the others, but its parameters differ.
    Drifted,
    Other,
}

/// The cause of a failure, with a sentence for the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// Whose fault it was, if anyone's.
    #[serde(default)]
    pub member: Option<MemberName>,
    pub text: String,
}

impl Fault {
    /// A fault that `member` is to blame for.
    pub fn of(kind: FaultKind, member: &MemberName, text: String) -> Self {
        Self {
            kind,
            member: Some(member.clone()),
            text,
        }
    }

    /// A fault that no single member is to blame for.
    pub fn general(kind: FaultKind, text: String) -> Self {
        Self {
            kind,
            member: None,
            text,
        }
    }

    /// What the user can do about this fault.
    pub fn hint(&self) -> Option<&'static str> {
        Some(match self.kind {
            FaultKind::Lost => "`zwerm why` says what became of that node",
            FaultKind::Transfer => "`zwerm allreduce --probe 100MB` tests the links",
            FaultKind::NotFinite => "skip this batch, or step with weight 0 to receive the mean",
            FaultKind::ZeroWeights => "give at least one member a weight above 0",
            FaultKind::Mismatch => {
                "start it with the same model and dtype, or under another run name"
            }
            FaultKind::OutcomeUnknown => "step with weight 0 to take on the others' tensors",
            FaultKind::Left
            | FaultKind::CalledOff
            | FaultKind::NotJoined
            | FaultKind::Behind
            | FaultKind::Drifted
            | FaultKind::Other => {
                return None;
            }
        })
    }
}
