//! The local socket: one reply to each request, starting with `hello`.
//!
//! A member lasts as long as the connection that attached it. Everything else may be asked on any
//! connection, which is how a step can be steered from another thread or process.

use serde::{Deserialize, Serialize};
use zwerm_core::averaging::{
    Gathered, Lineage, MemberRole, MemberStatus, Relation, Resume, StepChange, StepOptions,
    StepStatus,
};
use zwerm_core::cluster::{
    Duration, MemberId, MemberName, ModelName, NodeName, Position, RunName, StepId,
};
use zwerm_core::serving::Shape;
use zwerm_core::sharing::{self, Begin, Instruction, TrainerToken, Vertex};
use zwerm_core::tensor::TensorSpec;
use zwerm_core::training::Loading;

use crate::Failure;
use crate::serving::Pass;
use crate::training::{CheckpointInfo, CheckpointProgress};

/// The most shared-memory files that come with one `attach`.
pub const MAX_ARENAS: usize = 200;
/// The longest that an agent holds back its reply to `wait`, so that a frozen one is noticed.
pub const WAIT_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    Hello {
        protocol: u32,
    },
    /// The rest of this connection is a console's conversation. There is no reply.
    Console,
    /// Its frame comes with the descriptors of the arenas. The first is for the mean.
    Attach(Box<Attach>),
    Detach,
    Member {
        member: MemberId,
    },
    /// `number` counts the member's starts, so that `abandon` can name one that has no id yet.
    Start {
        member: MemberId,
        options: StepOptions,
        #[serde(default)]
        number: Option<u64>,
    },
    /// Cancels that start, or refuses it if it has yet to arrive. It is answered with the step if
    /// there was one, and else with `cancelled`.
    Abandon {
        member: MemberId,
        number: u64,
    },
    Status {
        step: StepId,
    },
    /// Answered when the step has finished or, for its `owner`, needs the tensors, and
    /// otherwise after `limit` or [`WAIT_LIMIT`].
    Wait {
        step: StepId,
        owner: bool,
        #[serde(default)]
        limit: Option<Duration>,
    },
    /// `loaded` says that the tensors are in place. With them may come a new `gather`.
    Trigger {
        step: StepId,
        loaded: bool,
        #[serde(default)]
        gather: Option<Gathered>,
        /// As in [`StepOptions`].
        #[serde(default)]
        trainer_timeout: Option<Duration>,
    },
    Change {
        step: StepId,
        change: StepChange,
    },
    Cancel {
        step: StepId,
    },
    Train {
        member: MemberId,
        #[serde(flatten)]
        action: TrainAction,
    },
    /// Attaches a sharing member. Its frame comes with the descriptors of an arena for the sum, and
    /// of one for each slot.
    Join(Box<Join>),
    /// `number` counts the member's steps. What is asked under an earlier one is passed over.
    Share {
        member: MemberId,
        number: u64,
        action: ShareAction,
    },
    Model {
        model: ModelName,
    },
    /// Answered with `passed`, or after [`WAIT_LIMIT`] with `waiting`. So is `await`, which goes on
    /// waiting for this connection's pass.
    Pass(Pass),
    Await,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub run: RunName,
    pub token: TrainerToken,
    pub rank: Option<Vertex>,
    pub codec: String,
    pub tensors: Vec<TensorSpec>,
    pub min_members: Option<usize>,
    pub trains: bool,
    pub resume: Option<sharing::Resume>,
}

/// What a sharing member's trainer does. The first three are answered with its step's instruction, once that
/// is not to wait, or after [`WAIT_LIMIT`]. The others are answered with `run_view`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ShareAction {
    Begin(Begin),
    Wait,
    /// It mixes with the neighbours `chosen`, or with all.
    Load {
        attempt: u64,
        chosen: Option<Vec<Vertex>>,
    },
    /// `taken` is the last attempt whose sum it has added to its tensors.
    End {
        taken: u64,
    },
    /// As `TrainAction::Report`.
    Report {
        samples: f64,
        seconds: Duration,
        loss: Option<f64>,
    },
}

/// What a training member tells its agent. Each is answered with [`TrainingStatus`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum TrainAction {
    /// Only asks for the news. With `fresh`, the agent first asks the other nodes for theirs.
    Look {
        #[serde(default)]
        fresh: bool,
    },
    /// For the console's curves: it computed that many samples in that time.
    Report {
        samples: f64,
        seconds: Duration,
        loss: Option<f64>,
    },
    /// Between steps only.
    Declare { lineage: Lineage },
    /// Its frame comes with a sealed memory file: a snapshot of the declared state.
    Offer,
    /// Starts loading the leading state, unless that is under way.
    Fetch,
    /// Only asks for the news, as it would be if the member had a state of that position.
    Compare { position: Position },
    /// Its frame comes with a sealed memory file: a snapshot that the agents are to keep.
    Checkpoint(Box<CheckpointInfo>),
    /// It could not make that snapshot.
    CheckpointFailed { text: String },
    /// All members have closed, with the state that this one has declared. It may be repeated.
    End,
    /// This member's contribution to a round was left out.
    LeftOut { text: String },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainingStatus {
    pub relation: Relation,
    /// The run's live members, and how many of them are catching up.
    pub members: usize,
    pub followers: usize,
    /// Those that hold a state and are not closing.
    pub working: usize,
    /// The run has ended, with the state that this member has.
    pub has_ended: bool,
    /// The last round that any agent knows the run to have had, and whether it ended there.
    pub reached: (u64, bool),
    pub leading_round: u64,
    /// This member is to give the run's checkpoints, and its agent is not still writing the last.
    pub gives_checkpoints: bool,
    /// An operator waits for a checkpoint from this member.
    pub checkpoint_wanted: bool,
    /// Only in answer to `end`.
    pub final_checkpoint: Option<CheckpointProgress>,
    /// An operator has asked for a round.
    pub requested: bool,
    /// A joiner waits for a snapshot of this member's state.
    pub wanted: bool,
    /// How far a fetch has come.
    pub loading: Option<Loading>,
    /// The fetch has ended, and the snapshot's descriptor comes with this frame.
    pub loaded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attach {
    pub run: RunName,
    pub target_group_size: Option<usize>,
    pub min_group_size: usize,
    pub codec: String,
    /// An auxiliary member has none, and brings no arenas.
    pub tensors: Vec<PlacedTensor>,
    #[serde(default)]
    pub role: MemberRole,
    /// Of the node's link, such as `200Mbit`, in place of a measurement.
    #[serde(default)]
    pub bandwidth: Option<String>,
    #[serde(default)]
    pub resume: Resume,
    /// The mean is followed by a slate, as `zwerm_local::StatusRecord` describes it.
    #[serde(default)]
    pub has_status_record: bool,
    /// Makes it a training member.
    #[serde(default)]
    pub lineage: Option<Lineage>,
    /// See `MemberSpec`.
    #[serde(default)]
    pub may_remain: bool,
}

/// A tensor, and where the agent finds its values: contiguous, in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlacedTensor {
    #[serde(flatten)]
    pub spec: TensorSpec,
    pub arena: usize,
    pub offset: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Welcome {
        protocol: u32,
        node: NodeName,
    },
    /// `offsets` says where in the first arena each tensor's mean will be.
    Attached {
        member: MemberId,
        name: MemberName,
        offsets: Vec<usize>,
    },
    Detached,
    Member {
        member: Box<MemberStatus>,
    },
    Step {
        step: Box<StepStatus>,
    },
    Cancelled {
        in_time: bool,
    },
    TrainingStatus(Box<TrainingStatus>),
    /// For each tensor: where it goes in a slot, and where its part of the sum will be.
    Joined {
        member: MemberId,
        name: MemberName,
        vertex: Vertex,
        offsets: Vec<usize>,
        sum_offsets: Vec<usize>,
    },
    Instruction(Box<Instruction>),
    /// How many members mix in the run, and whether an operator has asked for a round.
    RunView {
        members: usize,
        requested: bool,
    },
    Model {
        shape: Shape,
    },
    Waiting {
        text: String,
    },
    /// A memory file comes with it. For each sequence it has a *plane* of rows for each of the listed
    /// blocks: that block's inputs, or their gradients.
    Passed {
        planes: Vec<Vec<usize>>,
    },
    Error(Failure),
}
