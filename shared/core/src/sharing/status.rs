//! The status of sharing, as trainers and the console see it.
//!
//! [`Status`] is the root. It has a [`RunStatus`] for each run, which has a [`MemberStatus`] for
//! each member.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Vertex;
use crate::cluster::{Duration, MemberId, MemberName, RunName, StepId};

/// Why an attached member is not waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    /// The member's last tensors were not finite, and it has offered no others.
    NotFinite,
    Frozen,
}

/// What has become of an edge in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EdgeState {
    /// The neighbour has not offered this round yet.
    Waiting,
    /// The neighbour's tensors are being pulled.
    Moving,
    /// The neighbour's flow is in the sum.
    Used,
    /// The trainer at one end chose to leave the edge out.
    Declined,
    /// One end is new, and copies a neighbour's tensors.
    Adopting,
    /// No member occupies the vertex at the other end.
    Vacant,
    /// The neighbour's node is down.
    Lost,
    /// The neighbour has detached.
    Left,
    Frozen,
    NotFinite,
    /// The neighbour has gone on without this member.
    Passed,
    /// The lanes between the two have failed.
    Broken,
}

impl EdgeState {
    pub fn is_fault(self) -> bool {
        use EdgeState::{Adopting, Declined, Moving, Used, Waiting};
        !matches!(self, Waiting | Moving | Used | Declined | Adopting)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Moving => "moving",
            Self::Used => "used",
            Self::Declined => "declined",
            Self::Adopting => "adopting",
            Self::Vacant => "vacant",
            Self::Lost => "lost",
            Self::Left => "left",
            Self::Frozen => "frozen",
            Self::NotFinite => "not finite",
            Self::Passed => "passed",
            Self::Broken => "broken",
        }
    }
}

/// One edge, as one of its ends sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EdgeStatus {
    pub vertex: Vertex,
    pub member: Option<MemberName>,
    pub state: EdgeState,
    /// The mixing weight, which is 0 unless both ends have agreed to use the edge.
    pub weight: f64,
    /// The bytes sent since this member attached.
    pub sent: u64,
    pub received: u64,
    /// Bytes sent a second, over the last 5 to 10 s.
    pub rate: u64,
}

/// The state of an edge of a past round that is not settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    /// Only the neighbour used the edge.
    Owes,
    /// Only this member used the edge.
    Owed,
    /// This member used the edge, and the neighbour has not said whether it did.
    Unconfirmed,
    /// This member did not use the edge, and the neighbour has not said whether it did.
    Unknown,
}

impl Balance {
    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Owes | Self::Owed)
    }
}

/// An open account with a neighbour, for a past round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsettled {
    pub member: MemberName,
    pub round: u64,
    pub balance: Balance,
}

/// What a step is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// For the run's first members to attach.
    Assembly,
    /// For a vertex to become free.
    Vertex,
    /// For the run's nodes to agree on a change.
    Agreement,
    /// For neighbours to finish the round before.
    Finish,
    /// For its own trainer.
    Trainer,
    /// For neighbours to step.
    Neighbours,
    /// For tensors to be packed, pulled, or received by a neighbour.
    Tensors,
}

/// What a step is waiting for, and on whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    pub who: Vec<MemberName>,
    /// A description that follows the words "waiting for".
    pub text: String,
}

/// How a step ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Ending {
    Done {
        round: u64,
        with: Vec<MemberName>,
    },
    Cancelled {
        text: String,
    },
    TimedOut {
        text: String,
    },
    /// The member's own tensors are not finite. The round counts as completed.
    NotFinite {
        round: u64,
        text: String,
    },
    /// The member's tensors, codec or rank conflict with the run's.
    Mismatch {
        text: String,
    },
}

/// The status of one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepStatus {
    pub id: StepId,
    pub wait: Option<Wait>,
    pub elapsed: Duration,
    /// The time since the step last made progress.
    pub still_for: Duration,
    pub time_left: Duration,
    pub has_deadline: bool,
    /// The bytes sent and received.
    pub bytes_moved: u64,
}

/// A finished step, and how long ago it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastStep {
    pub step: StepStatus,
    pub ending: Ending,
    pub ended_ago: Duration,
}

/// The status of one member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: MemberId,
    pub name: MemberName,
    /// The member's vertex, or `None` if the graph has no place for it.
    pub vertex: Option<Vertex>,
    /// The codec's name.
    pub method: String,
    /// The size of the member's tensors, in bytes.
    pub bytes: u64,
    /// The member belongs to an optimizer.
    pub trains: bool,
    /// Why the others do not wait for the member, if they do not.
    pub absence: Option<Absence>,
    /// An operator has asked for a round, and the member has not stepped since.
    pub requested: bool,
    /// The last round that the member completed, or 0.
    pub round: u64,
    pub round_ago: Option<Duration>,
    /// How long the step of that round took.
    pub round_seconds: Option<Duration>,
    pub step: Option<StepStatus>,
    pub last: Option<LastStep>,
    /// The edges of the current round, or else of the last.
    pub edges: Vec<EdgeStatus>,
    /// The bytes sent over all edges since the member attached.
    pub sent: u64,
    /// The edges of past rounds that only one end used, or whose neighbour is not there to say.
    pub unsettled: Vec<Unsettled>,
}

/// One node's part in one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunStatus {
    pub run: RunName,
    /// The version of the latest graph that the run's nodes have agreed on, or 0 for the default.
    pub version: u64,
    /// The round from which that version holds.
    pub from: u64,
    /// The run's wait for its first members is over.
    pub started: bool,
    pub members: Vec<MemberStatus>,
}

/// One agent's sharing, as it announces it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub runs: Vec<RunStatus>,
    /// For each run, the version of its graph, if that has reached this agent's disk within the
    /// last minute.
    pub saved: BTreeMap<RunName, u64>,
}
