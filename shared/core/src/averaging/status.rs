//! The status of steps and members, as trainers and the console see it.
//!
//! [`Status`] is the root: it has a [`MemberStatus`] for each member, which has a [`StepStatus`].

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Cuts, Fault, Gathered, Lineage, MemberRole};
use crate::cluster::{
    AttemptId, Duration, MemberId, MemberName, NodeName, Position, RunName, StepId, list,
};
use crate::codec::DenseCodec;

/// The stages of a step, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Idle,
    LookingForGroup,
    AwaitingTrigger,
    RunningAllreduce,
    Finished,
}

impl Stage {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::LookingForGroup => "looking_for_group",
            Self::AwaitingTrigger => "awaiting_trigger",
            Self::RunningAllreduce => "running_allreduce",
            Self::Finished => "finished",
        }
    }
}

/// How a step ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Outcome {
    Done(Round),
    Cancelled { text: String },
    TimedOut { text: String },
    Failed { fault: Fault, hint: Option<String> },
}

impl Outcome {
    pub fn failed(fault: Fault) -> Self {
        Self::Failed {
            hint: fault.hint().map(str::to_owned),
            fault,
        }
    }

    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Done(_) => "done",
            Self::Cancelled { .. } => "cancelled",
            Self::TimedOut { .. } => "timed_out",
            Self::Failed { .. } => "failed",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done(round) => write!(f, "round {} with {}", round.number, list(&round.members)),
            Self::Cancelled { text } | Self::TimedOut { text } => f.write_str(text),
            Self::Failed { fault, .. } => f.write_str(&fault.text),
        }
    }
}

/// A committed round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub number: u64,
    pub attempt: AttemptId,
    pub members: Vec<MemberName>,
    /// The gathered data of each member. Only the member's own trainer is given this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gathered: Vec<Gathered>,
    /// The time from entering the exchange to committing.
    pub seconds: Duration,
    /// The sum of the members' weights.
    #[serde(default)]
    pub weight: Option<f64>,
    /// The auxiliary members, which reduced but are not in the mean.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub auxiliaries: Vec<MemberName>,
    /// The attempt that each member had last committed. Only the member's own trainer is given
    /// this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Option<AttemptId>>,
    /// The run's new position, if it keeps a history. Only the member's own trainer is given this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Box<Position>>,
}

/// What a step is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// For a matchmaker's first answer, or for the backoff before a retry to end.
    Matchmaker,
    /// For more members to step.
    Members,
    /// For links to be measured, or for members that it can exchange with.
    Links,
    /// For a quorum of the last round's members.
    Quorum,
    /// For its own trigger.
    Trigger,
    /// For its trainer to hand over the tensors, after the trigger.
    Trainer,
    /// For its trainer to finish computing: a training member starts its step ahead of time.
    Compute,
    /// For peers to be triggered and hand over their tensors.
    #[serde(rename = "mates")]
    Peers,
    /// For tensor bytes.
    Parts,
    /// For peers to say that they hold the result.
    Reports,
    /// For the survivors of a loss to say whether any of them committed.
    Fences,
}

/// Why a step is not moving. [`StepStatus`] says whom it waits for, and until when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    /// A description that follows the words "waiting for".
    pub text: String,
    /// The time since the stage began, or since a byte last moved.
    pub seconds: Duration,
}

/// What a search or an attempt is waiting for, and on whom.
pub(super) struct Blocker {
    pub kind: WaitKind,
    pub who: Vec<MemberName>,
    pub text: String,
}

/// The status of one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepStatus {
    pub id: StepId,
    pub run: RunName,
    pub node: NodeName,
    pub member: MemberName,
    pub stage: Stage,
    /// The members that hold the step up. `wait` says what is wanted of them.
    pub waiting_for: Vec<MemberName>,
    pub wait: Option<Wait>,
    /// How the step ended, or `None` while it is under way.
    pub outcome: Option<Outcome>,
    pub weight: f64,
    pub triggered: bool,
    /// The trainer has handed over the tensors.
    pub loaded: bool,
    /// An exchange has begun, so the weight and the scheduled time are fixed.
    pub began_allreduce: bool,
    pub allow_retries: bool,
    /// The number of attempts that failed.
    pub retries: u32,
    /// Why the last failed attempt failed.
    #[serde(default)]
    pub last_fault: Option<Fault>,
    /// The time since the step began, or how long it took.
    pub elapsed: Duration,
    /// The time until the step times out. Without `has_deadline`, progress extends this, and a wait
    /// for a quorum has no limit.
    pub time_left: Option<Duration>,
    /// The step or its trainer has a timeout, which progress does not extend.
    pub has_deadline: bool,
    /// The time until a group should start, even if it is not full.
    pub scheduled_in: Option<Duration>,
    /// The bytes sent and received in the latest attempt.
    pub bytes_moved: u64,
    /// What `bytes_moved` comes to if no weight is 0.
    pub bytes_expected: u64,
    /// The speed of the exchange, in bytes a second.
    pub rate: Option<u64>,
    pub warnings: Vec<String>,
}

impl StepStatus {
    /// Whether the step's trainer is still computing, and so waits for nobody.
    pub fn is_ahead_of_time(&self) -> bool {
        (self.wait.as_ref()).is_some_and(|wait| wait.kind == WaitKind::Compute)
    }

    /// A copy without the data that only the step's own trainer is given.
    pub fn without_gathered(&self) -> Self {
        let mut status = self.clone();
        if let Some(Outcome::Done(round)) = &mut status.outcome {
            round.gathered = Vec::new();
            round.parents = Vec::new();
            round.position = None;
        }
        status
    }
}

/// A finished step, and how long ago it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastStep {
    #[serde(flatten)]
    pub step: StepStatus,
    pub ended_ago: Duration,
}

/// The status of one member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: MemberId,
    pub name: MemberName,
    pub run: RunName,
    /// The size of the member's tensors, in bytes.
    pub bytes: u64,
    /// The last round that the member committed, or 0.
    pub round: u64,
    /// The time since the member committed `round`.
    pub round_ago: Option<Duration>,
    /// How long that round's exchange took.
    pub round_seconds: Option<Duration>,
    /// The member *may* have missed a round: it could not learn how an attempt ended, and has
    /// committed none since. Compare `missed_rounds`.
    #[serde(rename = "behind")]
    pub is_outcome_unknown: bool,
    /// The member is *known* to have missed rounds: other members announce later rounds.
    #[serde(default)]
    pub missed_rounds: bool,
    /// An operator has asked the member to average, and it has not stepped since.
    pub requested: bool,
    /// The step under way.
    pub step: Option<StepStatus>,
    /// The last step that has finished.
    pub last: Option<LastStep>,
    #[serde(default)]
    pub role: MemberRole,
    /// The codec's name.
    #[serde(default = "no_codec")]
    pub codec: String,
    /// The bandwidth of the member's node, in bytes a second.
    #[serde(default)]
    pub bandwidth: Option<u64>,
    /// The bandwidth was declared, not measured.
    #[serde(default)]
    pub bandwidth_declared: bool,
    /// The fraction of the tensors that the member reduced in its latest group.
    #[serde(default)]
    pub share: Option<f64>,
    /// The member's trainer is stopped.
    #[serde(default)]
    pub frozen: bool,
    /// The run's nodes that the member does not exchange with.
    #[serde(default)]
    pub cuts: Cuts,
    /// The state that the member holds, if it is a training member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// Set only for a member of a sharing run, to the name of its codec. A cluster state lists such
    /// members beside averaging's. This has nothing to do with `share`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shares: Option<String>,
    /// The smallest group, this member included, that it continues in when others leave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<usize>,
}

/// One agent's averaging, as it announces it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub members: Vec<MemberStatus>,
    /// The latest finished steps, oldest first, including those of members that have left.
    pub recent: Vec<LastStep>,
}

fn no_codec() -> String {
    DenseCodec::None.to_string()
}
