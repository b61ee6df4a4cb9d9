//! Commands: what an operator asks of one agent, from the shell or by a key.
//!
//! A [`Command`] is the envelope, and its [`Action`] says what to do.

use std::fmt;

use serde::{Deserialize, Serialize};
use zwerm_core::averaging::{CancelScope, StepChange};
use zwerm_core::cluster::{
    Duration, JobId, MemberId, MemberName, ModelName, NodeId, NodeName, RunName, StepId, list,
};
use zwerm_core::sharing::Topology;

use crate::Failure;
use crate::data::{DataJob, Query};
use crate::serving::{Generation, Listen, ServeJob};
use crate::store::{StoreAction, StoreQuestion};
use crate::task::{StackQuery, TaskAction};
use crate::training::SaveModel;

/// A random id. An agent carries out each id only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u64);

/// A command for one agent. It names the agent's incarnation and the ids that the operator saw, so
/// that a late or repeated command affects nothing else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub id: CommandId,
    pub target: NodeId,
    pub action: Action,
    /// When the command was issued, in Unix milliseconds by its signer's clock. It is compared only
    /// with that signer's other commands. The revocations that format 1 stored have none.
    #[serde(default)]
    pub issued: i64,
}

/// What a command asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Action {
    /// Let a step read its tensors and start exchanging.
    TriggerStep {
        step: StepId,
    },
    CancelStep {
        step: StepId,
        scope: CancelScope,
    },
    /// Change a step's weight or scheduled time.
    SetStep {
        step: StepId,
        change: StepChange,
    },
    /// Ask a member's trainer to average at its next safe point.
    RequestAverage {
        member: MemberId,
    },
    /// Have a run stop waiting for a member. If the target is not the member's own node, the
    /// command says that the member is gone for good.
    Evict {
        run: RunName,
        member: MemberName,
    },
    Allreduce(AllreduceJob),
    CancelJob {
        job: JobId,
    },
    StartTraining(TrainingJob),
    StopTraining {
        run: RunName,
    },
    /// Delete what the node keeps of a run, or only the states that are set aside.
    ForgetRun {
        run: RunName,
        only_set_aside: bool,
    },
    /// Set a run's graph for the whole cluster. With no topology, the graph is cleared.
    SetGraph {
        run: RunName,
        #[serde(rename = "wiring")]
        topology: Option<Topology>,
    },
    Serve {
        action: ServeAction,
    },
    Data(Box<DataJob>),
    Store {
        action: StoreAction,
    },
    /// Drain, resume or forget a node, for the whole cluster.
    Node {
        action: NodeAction,
        node: NodeName,
    },
    /// Measure the link to each peer in turn, and announce the results.
    ProbeLinks {
        peers: Vec<NodeName>,
    },
    /// Revoke a member's key, or an invitation's and with it the keys of all who joined by it.
    Revoke {
        key: String,
    },
    /// Generate an answer with a served model. This action and all below it are answered in parts:
    /// see `console::Request::Stream`.
    Generate(Box<Generation>),
    /// Work out how much of a model the node could serve, without serving it.
    CheckFit(ServeJob),
    /// Look at the node's datasets, without changing them.
    AskData {
        query: Query,
    },
    AskStore(StoreQuestion),
    TakeCheckpoint {
        run: RunName,
    },
    SaveModel(SaveModel),
    /// Test the paths to each peer, and the worker.
    RunDoctor {
        peers: Vec<NodeName>,
    },
    Task {
        action: TaskAction,
    },
    TakeStacks(StackQuery),
}

/// The most links that one node probes at a time.
pub const MAX_PROBED: usize = 32;

/// A change to a node's place in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeAction {
    Drain,
    /// End a drain.
    Resume,
    /// Take a node that is down off the roster, which frees its name.
    Forget,
}

impl NodeAction {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Drain => "drain",
            Self::Resume => "resume",
            Self::Forget => "forget",
        }
    }
}

/// A change to how a model is served.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ServeAction {
    Start(ServeJob),
    /// Stop the node's servers of the model or, with `only_failed`, just those that have failed.
    Stop {
        model: ModelName,
        only_failed: bool,
    },
    /// Stop the node's servers of the model after their current requests.
    Drain {
        model: ModelName,
    },
    /// Rebalance the model's servers in the whole cluster.
    Rebalance {
        model: ModelName,
    },
    /// Open an HTTP endpoint. The answer is its URL.
    Listen(Listen),
    /// Close the model's HTTP endpoint.
    Unlisten {
        model: ModelName,
    },
}

impl fmt::Display for ServeAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start(job) => write!(f, "start serving {}", job.model),
            Self::Stop { model, .. } => write!(f, "stop serving {model}"),
            Self::Drain { model } => write!(f, "drain {model}"),
            Self::Rebalance { model } => write!(f, "rebalance {model}"),
            Self::Listen(listen) => write!(f, "open an endpoint for {}", listen.model),
            Self::Unlisten { model } => write!(f, "close the endpoint for {model}"),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TriggerStep { step } => write!(f, "trigger step {step}"),
            Self::CancelStep { step, .. } => write!(f, "cancel step {step}"),
            Self::SetStep { step, .. } => write!(f, "change step {step}"),
            Self::RequestAverage { member } => write!(f, "ask member {member} to average"),
            Self::Evict { run, member } => write!(f, "evict {member} from run {run}"),
            Self::Allreduce(job) => write!(f, "start job {}", job.id),
            Self::CancelJob { job } => write!(f, "cancel job {job}"),
            Self::StartTraining(job) => write!(f, "start the built-in trainer in run {}", job.run),
            Self::StopTraining { run } => write!(f, "stop the built-in trainer in run {run}"),
            Self::ForgetRun {
                run,
                only_set_aside,
            } => match only_set_aside {
                true => write!(f, "delete the states of run {run} that are set aside"),
                false => write!(f, "delete the checkpoints and the history of run {run}"),
            },
            Self::TakeCheckpoint { run } => write!(f, "take a checkpoint of run {run}"),
            Self::SaveModel(order) => write!(f, "save the model of run {}", order.checkpoint.run),
            Self::SetGraph { run, topology } => match topology {
                Some(topology) => write!(f, "set the graph of run {run} to {topology}"),
                None => write!(f, "clear the graph of run {run}"),
            },
            Self::Serve { action } => action.fmt(f),
            Self::Data(job) => write!(f, "{} as job {}", job.task, job.id),
            Self::AskData { .. } => f.write_str("look at its datasets"),
            Self::Store { action } => action.fmt(f),
            Self::Node { action, node } => write!(f, "{} node {node}", action.as_str()),
            Self::RunDoctor { .. } => f.write_str("examine the node"),
            Self::Task { action } => action.fmt(f),
            Self::TakeStacks(query) => write!(f, "take the stacks of run {}", query.run),
            Self::Revoke { key } => write!(f, "revoke {key}"),
            Self::ProbeLinks { peers } => write!(f, "probe its links to {}", list(peers)),
            Self::AskStore(question) => write!(f, "look into store {}", question.name),
            Self::Generate(generation) => write!(f, "generate with {}", generation.model),
            Self::CheckFit(job) => write!(f, "check whether {} fits", job.model),
        }
    }
}

/// An all-reduce of files or of generated data, run by the agents themselves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllreduceJob {
    pub id: JobId,
    /// The nodes that must all take part.
    pub nodes: Vec<NodeName>,
    pub source: Source,
    /// The time limit of the step. Without one, it fails only for lack of progress.
    pub timeout: Option<Duration>,
}

/// A run of the built-in trainer on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingJob {
    pub run: RunName,
    /// The folder for the checkpoint. `{node}` stands for the node's name.
    pub out: Option<String>,
    /// The round after which training ends.
    pub rounds: Option<u64>,
    /// The time from one round to the next.
    pub sync_every: Duration,
    /// The dataset to train on. Without one, the trainer generates arithmetic sums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<TrainingData>,
}

/// One node's share of a dataset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingData {
    /// The dataset's folder. `{node}` stands for the node's name.
    pub folder: String,
    /// The node's index among the `nodes` that share the dataset.
    pub rank: u64,
    pub nodes: u64,
}

impl TrainingData {
    /// The whole dataset, for one node alone.
    pub fn whole(folder: String) -> Self {
        Self {
            folder,
            rank: 0,
            nodes: 1,
        }
    }
}

/// Where the tensors of an [`AllreduceJob`] come from: files or, for a probe, generated data of
/// that size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Source {
    /// Safetensors files. `{node}` in a path stands for the node's name.
    File {
        input: String,
        output: String,
        /// Unless this is set, an output that is some node's input is refused.
        replace_inputs: bool,
        /// Unless this is set, an output that exists is refused.
        replace_output: bool,
    },
    Probe {
        bytes: u64,
    },
}

/// What was done, in a sentence.
pub type CommandResult = Result<String, Failure>;
