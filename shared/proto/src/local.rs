//! The protocol between a trainer and its agent, on the local socket: one reply to each request,
//! starting with `hello`.
//!
//! A member lasts as long as the connection that attached it. Everything else may be asked on any
//! connection, which is how a step can be controlled from another thread or process. An *arena* is
//! a shared-memory file that holds tensors.
//!
//! Start at [`Request`] and [`Reply`].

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
use crate::host::Dial;
use crate::serving::Pass;
use crate::training::{CheckpointInfo, CheckpointProgress};

/// The most shared-memory files that come with one `attach`.
pub const MAX_ARENAS: usize = 200;
/// The longest that an agent holds back its reply to `wait`, so that a trainer notices a frozen
/// agent.
pub const WAIT_LIMIT: Duration = Duration::from_secs(1);

/// A message from a trainer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    Hello {
        protocol: u32,
    },
    /// Turns this connection into a console's. There is no reply.
    Console,
    /// Attaches an averaging member. The frame comes with the descriptors of the arenas, of which
    /// the first is for the mean.
    Attach(Box<Attach>),
    /// Removes the member that this connection attached.
    Detach,
    /// Asks for a member's status.
    Member {
        member: MemberId,
    },
    /// Starts a step. `number` counts the member's starts, so that `abandon` can name a step that
    /// has no id yet.
    Start {
        member: MemberId,
        options: StepOptions,
        #[serde(default)]
        number: Option<u64>,
    },
    /// Cancels the `Start` with that `number`, or refuses it if it has yet to arrive. It is
    /// answered with the step if there was one, and else with `cancelled`.
    Abandon {
        member: MemberId,
        number: u64,
    },
    /// Asks for a step's status, without waiting.
    Status {
        step: StepId,
    },
    /// Waits until the step has finished or, for its `owner`, needs the tensors. The reply comes
    /// after `limit` or [`WAIT_LIMIT`] at the latest.
    Wait {
        step: StepId,
        owner: bool,
        #[serde(default)]
        limit: Option<Duration>,
    },
    /// Triggers a step. `loaded` says that the tensors are in place, and a new `gather` may come
    /// with them.
    Trigger {
        step: StepId,
        loaded: bool,
        #[serde(default)]
        gather: Option<Gathered>,
        /// As in [`StepOptions`].
        #[serde(default)]
        trainer_timeout: Option<Duration>,
    },
    /// Changes a step's weight or scheduled time.
    Change {
        step: StepId,
        change: StepChange,
    },
    Cancel {
        step: StepId,
    },
    /// A training member's request: see [`TrainAction`].
    Train {
        member: MemberId,
        #[serde(flatten)]
        action: TrainAction,
    },
    /// Attaches a sharing member. Its frame comes with the descriptors of an arena for the sum, and
    /// of an arena for each slot.
    Join(Box<Join>),
    /// Drives a sharing member's step. `number` counts the member's steps, and an action for an
    /// earlier step is ignored.
    Share {
        member: MemberId,
        number: u64,
        action: ShareAction,
    },
    /// Asks for the shape of a served model.
    Model {
        model: ModelName,
    },
    /// Runs a forward or backward pass through served blocks. The reply is `passed`, or `waiting`
    /// after [`WAIT_LIMIT`]. `await` then keeps waiting for it.
    Pass(Pass),
    /// Keeps waiting for the `Pass` that was answered with `waiting`.
    Await,
    /// Lets the agent take this process's stacks. The frame comes with two descriptors: a socket,
    /// on which the agent asks with one byte and the process answers with one, and a pipe, to which
    /// `faulthandler` writes.
    Inspectable(Inspectable),
    /// This process is ending because of that exception.
    Raised {
        exception: String,
    },
    /// Has the agent dial these addresses, and remember those at which a node of its cluster answers.
    Introduce {
        addresses: Vec<String>,
    },
}

/// A Python process that is a member's trainer, or one of its ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inspectable {
    /// The process that attaches the member, if that is another.
    pub leader: Option<i32>,
    /// Python's id of the thread that trains.
    pub training_thread: u64,
    /// The kernel's id of a thread that may be sent SIGURG, on which `faulthandler` writes the
    /// stacks. That works while a native call holds the interpreter's lock.
    pub signal_thread: Option<i32>,
}

/// What a sharing member attaches with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub run: RunName,
    /// Identifies the trainer among the run's members. This is not an invitation's token.
    pub token: TrainerToken,
    /// The vertex that the member asks for. Without one, it is given a free vertex.
    pub rank: Option<Vertex>,
    pub codec: String,
    pub tensors: Vec<TensorSpec>,
    /// The first round waits for this many members.
    pub min_members: Option<usize>,
    /// The member belongs to an optimizer.
    pub trains: bool,
    /// What the trainer remembers, if it attaches again after its agent has restarted.
    pub resume: Option<sharing::Resume>,
}

/// What a sharing member's trainer does. `Begin`, `Wait` and `Load` are answered with the step's
/// next instruction, or after [`WAIT_LIMIT`] with an instruction to wait. The others are answered
/// with `run_view`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ShareAction {
    Begin(Begin),
    Wait,
    /// The slot is filled with the trainer's tensors. Mix with the neighbours `chosen`, or with
    /// all.
    Load {
        attempt: u64,
        chosen: Option<Vec<Vertex>>,
    },
    /// The step is over. `taken` is the last attempt whose sum the trainer has added to its
    /// tensors.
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
    /// Only asks for the status. With `fresh`, the agent first asks the other nodes for theirs.
    Look {
        #[serde(default)]
        fresh: bool,
    },
    /// Reports that the trainer computed `samples` in `seconds`, for the console's curves.
    Report {
        samples: f64,
        seconds: Duration,
        loss: Option<f64>,
    },
    /// Declares the member's state. This is only allowed between steps.
    Declare { lineage: Lineage },
    /// Offers a snapshot of the declared state to a joiner. The frame comes with it, as a sealed
    /// memory file.
    Offer,
    /// Starts loading the leading state, unless that is under way.
    Fetch,
    /// Only asks for the status, as it would be if the member had a state of that position.
    Compare { position: Position },
    /// Hands over a snapshot for the agents to keep. The frame comes with it, as a sealed memory
    /// file.
    Checkpoint(Box<CheckpointInfo>),
    /// The trainer could not make the snapshot for a checkpoint.
    CheckpointFailed { text: String },
    /// All members have closed, with the state that this member has declared. This may be repeated.
    End,
    /// This member's contribution to a round was left out.
    LeftOut { text: String },
}

/// A training member's view of its run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainingStatus {
    /// How the member's state compares with the *leading* state, which the run continues from.
    pub relation: Relation,
    /// The number of live members. `followers` of them are catching up.
    pub members: usize,
    pub followers: usize,
    /// How many members hold a state and are not closing.
    pub working: usize,
    /// The run has ended, with the state that this member has.
    pub has_ended: bool,
    /// The last round that any agent knows the run to have had, and whether it ended there.
    pub reached: (u64, bool),
    /// The round of the leading state.
    pub leading_round: u64,
    /// This member is to give the run's checkpoints, and its agent is not still writing the last.
    pub gives_checkpoints: bool,
    /// An operator waits for a checkpoint from this member.
    pub checkpoint_wanted: bool,
    /// The progress of the final checkpoint. Only the answer to `end` has it.
    pub final_checkpoint: Option<CheckpointProgress>,
    /// An operator has asked for a round.
    pub requested: bool,
    /// A joiner waits for a snapshot of this member's state, which `Offer` gives.
    pub wanted: bool,
    /// How far a fetch has come.
    pub loading: Option<Loading>,
    /// The fetch has ended, and the snapshot's descriptor comes with this frame.
    pub loaded: bool,
}

/// What an averaging member attaches with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attach {
    pub run: RunName,
    /// The size at which a group starts at once. Without one, a group takes all members.
    pub target_group_size: Option<usize>,
    /// The size below which no group starts.
    pub min_group_size: usize,
    pub codec: String,
    /// The member's tensors. An auxiliary member has none, and brings no arenas.
    pub tensors: Vec<PlacedTensor>,
    #[serde(default)]
    pub role: MemberRole,
    /// A declared bandwidth, such as `200Mbit`, used in place of a measurement.
    #[serde(default)]
    pub bandwidth: Option<String>,
    /// What the trainer remembers, if it attaches again after its agent has restarted.
    #[serde(default)]
    pub resume: Resume,
    /// The mean's arena ends in a `zwerm_local::StatusRecord`.
    #[serde(default)]
    pub has_status_record: bool,
    /// The state that the member holds, if it is a training member.
    #[serde(default)]
    pub lineage: Option<Lineage>,
    /// The member may continue when fewer than `min_group_size` are left: see `MemberSpec`.
    #[serde(default)]
    pub may_go_below_min: bool,
}

/// A tensor, and where the agent finds its values: contiguous, in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlacedTensor {
    #[serde(flatten)]
    pub spec: TensorSpec,
    /// An index among the descriptors that came with the request.
    pub arena: usize,
    /// Where the values start in that arena, in bytes.
    pub offset: usize,
}

/// A message to a trainer.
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
    /// The answer to a request that only informs the agent.
    Noted,
    Introduced {
        /// Where the agent itself listens.
        listening: String,
        dials: Vec<Dial>,
    },
    Member {
        member: Box<MemberStatus>,
    },
    Step {
        step: Box<StepStatus>,
    },
    /// `in_time` is false if the step had come too far to be cancelled.
    Cancelled {
        in_time: bool,
    },
    TrainingStatus(Box<TrainingStatus>),
    /// A sharing member has attached. `offsets` says where each tensor goes in a slot, and
    /// `sum_offsets` where its part of the sum will be.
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
    /// A `Pass` has not ended yet. `text` says what it waits for.
    Waiting {
        text: String,
    },
    /// The result of a pass, which comes as a memory file. For each sequence, `planes` lists
    /// blocks, and the file holds a *plane* of rows for each: that block's inputs, or their
    /// gradients.
    Passed {
        planes: Vec<Vec<usize>>,
    },
    Error(Failure),
}
