//! What a step and a member look like from outside: to their trainer, and to the console.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Cuts, Fault, Gathered, Lineage, MemberRole};
use crate::cluster::{
    AttemptId, Duration, MemberId, MemberName, NodeName, Position, RunName, StepId, list,
};
use crate::codec::DenseCodec;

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
    /// One for each member. Only the member's own trainer is given it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gathered: Vec<Gathered>,
    /// From entering the exchange to committing.
    pub seconds: Duration,
    /// The sum of the members' weights.
    #[serde(default)]
    pub weight: Option<f64>,
    /// Those that reduced for the members, and are not in the mean.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub auxiliaries: Vec<MemberName>,
    /// For each member, the attempt that it had last committed. Only its own trainer is given it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Option<AttemptId>>,
    /// Where it has taken a run that has a history. Only a member's own trainer is given it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Box<Position>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// For a matchmaker's first word, or for the pause before a retry to end.
    Matchmaker,
    /// For more members to step.
    Members,
    /// For links to be measured, or for members that it can exchange with.
    Links,
    /// For enough of the last round's members.
    Quorum,
    /// For its own trigger.
    Trigger,
    /// It is triggered, and its trainer has yet to hand over the tensors.
    Trainer,
    /// It is a training member's, begun ahead of time while that still computes.
    Compute,
    /// For peers to be triggered and hand over theirs.
    #[serde(rename = "mates")]
    Peers,
    /// For tensor bytes.
    Parts,
    /// For peers to say that they hold the result.
    Reports,
    /// For the survivors of a loss to say whether any of them committed.
    Fences,
}

/// Why a step is not moving. Whom it waits for and until when stand beside it in [`StepStatus`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    /// Follows the words "waiting for".
    pub text: String,
    /// Since the stage began, or a byte last moved.
    pub seconds: Duration,
}

/// A wait as the phase that is waiting describes it.
pub(super) struct Blocker {
    pub kind: WaitKind,
    pub who: Vec<MemberName>,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepStatus {
    pub id: StepId,
    pub run: RunName,
    pub node: NodeName,
    pub member: MemberName,
    pub stage: Stage,
    pub waiting_for: Vec<MemberName>,
    pub wait: Option<Wait>,
    pub outcome: Option<Outcome>,
    pub weight: f64,
    pub triggered: bool,
    /// Its trainer has handed over the tensors.
    pub loaded: bool,
    pub began_allreduce: bool,
    pub allow_retries: bool,
    /// Attempts that failed.
    pub retries: u32,
    /// Why the last of them did.
    #[serde(default)]
    pub last_fault: Option<Fault>,
    /// Since it began, or how long it took.
    pub elapsed: Duration,
    /// Until it times out. Unless it `has_deadline`, progress extends this, and a wait for a
    /// quorum has none.
    pub time_left: Option<Duration>,
    pub has_deadline: bool,
    pub scheduled_in: Option<Duration>,
    /// Sent and received in its latest attempt.
    pub bytes_moved: u64,
    /// What `bytes_moved` comes to if no weight is 0.
    pub bytes_expected: u64,
    /// Bytes a second.
    pub rate: Option<u64>,
    pub warnings: Vec<String>,
}

impl StepStatus {
    /// Its trainer is still computing, and waits for nobody.
    pub fn is_ahead_of_time(&self) -> bool {
        (self.wait.as_ref()).is_some_and(|wait| wait.kind == WaitKind::Compute)
    }

    /// As it is shown to others than its trainer.
    pub fn without_gathered(&self) -> Self {
        let mut status = self.clone();
        if let Some(Outcome::Done(round)) = &mut status.outcome {
            (round.gathered, round.parents, round.position) = (Vec::new(), Vec::new(), None);
        }
        status
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastStep {
    #[serde(flatten)]
    pub step: StepStatus,
    pub ended_ago: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: MemberId,
    pub name: MemberName,
    pub run: RunName,
    /// The size of its tensors.
    pub bytes: u64,
    /// The last round that it committed, or 0.
    pub round: u64,
    pub round_ago: Option<Duration>,
    /// How long that round's exchange took.
    pub round_seconds: Option<Duration>,
    /// It could not learn how an attempt ended, and has committed none since.
    pub behind: bool,
    /// Others have committed rounds that it has not.
    #[serde(default)]
    pub missed_rounds: bool,
    /// An operator has asked it to average, and it has not stepped since.
    pub requested: bool,
    pub step: Option<StepStatus>,
    pub last: Option<LastStep>,
    #[serde(default)]
    pub role: MemberRole,
    /// The codec's name.
    #[serde(default = "no_codec")]
    pub codec: String,
    /// Of its node's link, in bytes a second.
    #[serde(default)]
    pub bandwidth: Option<u64>,
    /// That figure was given, not measured.
    #[serde(default)]
    pub bandwidth_declared: bool,
    /// The fraction of the tensors that it reduced in its latest group.
    #[serde(default)]
    pub share: Option<f64>,
    /// Its trainer is stopped.
    #[serde(default)]
    pub frozen: bool,
    /// The run's nodes that it does not exchange with.
    #[serde(default)]
    pub cuts: Cuts,
    /// Of a training member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// Its codec, if it is a sharing member. A cluster state lists those among the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shares: Option<String>,
    /// The fewest members that it goes on with when others leave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<usize>,
}

/// One agent's averaging, as it announces it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub members: Vec<MemberStatus>,
    /// Its latest finished steps, oldest first, those of members that have left included.
    pub recent: Vec<LastStep>,
}

fn no_codec() -> String {
    DenseCodec::None.to_string()
}
