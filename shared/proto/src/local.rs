//! The local socket: one reply to each request, starting with `hello`.
//!
//! A member lasts as long as the connection that attached it. Everything else may be asked on any
//! connection, which is how a step can be steered from another thread or process.

use serde::{Deserialize, Serialize};
use zwerm_core::averaging::{
    MemberRole, MemberStatus, Resume, StepChange, StepOptions, StepStatus,
};
use zwerm_core::cluster::{MemberId, MemberName, NodeName, RunName, Span, StepId};
use zwerm_core::tensor::TensorSpec;

use crate::Failure;

/// The most shared-memory files that come with one `attach`.
pub const MAX_ARENAS: usize = 200;
/// The longest that an agent holds back its reply to `wait`, so that a frozen one is noticed.
pub const WAIT_LIMIT: Span = Span::secs(1);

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
    /// Answered when the step has finished or, for its `owner`, needs the tensors.
    Wait {
        step: StepId,
        owner: bool,
    },
    /// `loaded` says that the tensors are in place.
    Trigger {
        step: StepId,
        loaded: bool,
    },
    Change {
        step: StepId,
        change: StepChange,
    },
    Cancel {
        step: StepId,
    },
    #[serde(other)]
    Unknown,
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
    /// The mean is followed by a slate, as `zwerm_local::Slate` describes it.
    #[serde(default)]
    pub slate: bool,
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
    Error(Failure),
    #[serde(other)]
    Unknown,
}
