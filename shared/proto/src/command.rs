//! Commands: what an operator asks of one agent, from the shell or by a key.

use std::fmt;

use serde::{Deserialize, Serialize};
use zwerm_core::averaging::{CancelScope, StepChange};
use zwerm_core::cluster::{
    Duration, JobId, MemberId, MemberName, ModelName, NodeId, NodeName, RunName, StepId, list,
};
use zwerm_core::sharing::Wiring;

use crate::Failure;
use crate::data::{DataJob, Query};
use crate::serving::{Generation, Listen, ServeJob};
use crate::store::{StoreDeed, StoreQuestion};
use crate::training::SaveModel;

/// Drawn at random. An agent carries out each id once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u64);

/// It names the life of the agent and the things that the operator saw, so that a late or repeated
/// command hits nothing else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub id: CommandId,
    pub target: NodeId,
    pub action: Action,
    /// In Unix milliseconds, by its signer's clock. It is compared only with that signer's others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issued: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Action {
    TriggerStep {
        step: StepId,
    },
    CancelStep {
        step: StepId,
        #[serde(default)]
        scope: CancelScope,
    },
    SetStep {
        step: StepId,
        change: StepChange,
    },
    /// Ask a member's trainer to average at its next safe point.
    RequestAverage {
        member: MemberId,
    },
    /// Have a run stop waiting for a member, or stop missing one that has gone. To another node than
    /// the member's, it says that the member is gone for good.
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
    /// For the whole cluster. With no wiring, the run's graph is forgotten.
    SetGraph {
        run: RunName,
        wiring: Option<Wiring>,
    },
    Serve {
        deed: ServeDeed,
    },
    Data(Box<DataJob>),
    Store {
        deed: StoreDeed,
    },
    /// For the whole cluster.
    Node {
        deed: NodeDeed,
        node: NodeName,
    },
    /// Measure the link to each of them in turn, and announce the results.
    ProbeLinks {
        peers: Vec<NodeName>,
    },
    /// A member's key, or an invitation's and so those of all who came in on it.
    Revoke {
        key: String,
    },
    /// These seven are answered in parts: see `console::Request::Stream`.
    Generate(Box<Generation>),
    CheckFit(ServeJob),
    AskData {
        query: Query,
    },
    AskStore(StoreQuestion),
    TakeCheckpoint {
        run: RunName,
    },
    SaveModel(SaveModel),
    /// Try the ways to each of them, and the worker.
    Examine {
        peers: Vec<NodeName>,
    },
    #[serde(other)]
    Unknown,
}

/// The most links that one node probes at a time.
pub const MAX_PROBED: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeDeed {
    Drain,
    Resume,
    Forget,
    #[serde(other)]
    Unknown,
}

impl NodeDeed {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Drain => "drain",
            Self::Resume => "resume",
            Self::Forget => "forget",
            Self::Unknown => "change",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ServeDeed {
    Start(ServeJob),
    Stop {
        model: ModelName,
        only_failed: bool,
    },
    Drain {
        model: ModelName,
    },
    /// For the whole cluster.
    Rebalance {
        model: ModelName,
    },
    /// It is answered with the endpoint's URL.
    Listen(Listen),
    Unlisten {
        model: ModelName,
    },
    #[serde(other)]
    Unknown,
}

impl ServeDeed {
    /// Its word on the command line, and its model.
    pub fn words(&self) -> Option<(&'static str, &ModelName)> {
        Some(match self {
            Self::Start(job) => ("start", &job.model),
            Self::Stop { model, .. } => ("stop", model),
            Self::Drain { model } => ("drain", model),
            Self::Rebalance { model } => ("rebalance", model),
            Self::Listen(Listen { model, .. }) | Self::Unlisten { model } => ("http", model),
            Self::Unknown => return None,
        })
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
            Self::SetGraph { run, wiring } => match wiring {
                Some(wiring) => write!(f, "set the graph of run {run} to {wiring}"),
                None => write!(f, "clear the graph of run {run}"),
            },
            Self::Serve { deed } => match (deed, deed.words()) {
                (ServeDeed::Listen(listen), _) => {
                    write!(f, "open an endpoint for {}", listen.model)
                }
                (ServeDeed::Unlisten { model }, _) => write!(f, "close the endpoint for {model}"),
                (_, Some((verb @ ("start" | "stop"), model))) => {
                    write!(f, "{verb} serving {model}")
                }
                (_, Some((verb, model))) => write!(f, "{verb} {model}"),
                (_, None) => Self::Unknown.fmt(f),
            },
            Self::Data(job) => write!(f, "{} as job {}", job.task, job.id),
            Self::AskData { .. } => f.write_str("look at its datasets"),
            Self::Store { deed } => deed.fmt(f),
            Self::Node { deed, node } => write!(f, "{} node {node}", deed.as_str()),
            Self::Examine { .. } => f.write_str("examine the node"),
            Self::Revoke { key } => write!(f, "revoke {key}"),
            Self::ProbeLinks { peers } => write!(f, "probe its links to {}", list(peers)),
            Self::AskStore(question) => write!(f, "look into store {}", question.name),
            Self::Generate(generation) => write!(f, "generate with {}", generation.model),
            Self::CheckFit(job) => write!(f, "check whether {} fits", job.model),
            Self::Unknown => f.write_str("do something that this version does not know"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllreduceJob {
    pub id: JobId,
    /// All of them must take part.
    pub nodes: Vec<NodeName>,
    pub source: Source,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingJob {
    pub run: RunName,
    /// The folder for its checkpoint. `{node}` stands for the node's name.
    pub out: Option<String>,
    /// It ends after this round.
    pub rounds: Option<u64>,
    /// The time from one round to the next.
    pub sync_every: Duration,
    /// With none, it makes up its own sums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<TrainingData>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingData {
    /// `{node}` stands for the node's name.
    pub folder: String,
    /// The node's place among the `nodes` that share the dataset.
    pub rank: u64,
    pub nodes: u64,
}

impl TrainingData {
    pub fn whole(folder: String) -> Self {
        Self {
            folder,
            rank: 0,
            nodes: 1,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Source {
    /// Safetensors files. `{node}` in a path stands for the node's name.
    File {
        input: String,
        output: String,
        /// Unless this is set, an output that is some node's input is refused.
        #[serde(default)]
        replace_inputs: bool,
        /// Unless this is set, an output that exists is refused.
        #[serde(default)]
        replace_output: bool,
    },
    Probe {
        bytes: u64,
    },
    #[serde(other)]
    Unknown,
}

/// What was done, in a sentence.
pub type CommandResult = Result<String, Failure>;
