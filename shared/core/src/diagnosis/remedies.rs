//! What an operator can do about a finding, as data: a label, and the command that does it.
//!
//! Start at [`Remedy`]. [`Remedy::label`] says in words what each variant does.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::cluster::{
    JobId, MemberName, ModelName, NodeName, RunName, StoreName, TaskName, list, shell_word,
};

/// How much harm a remedy can do. A finding lists its remedies in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// The remedy changes something, and harms nothing that is healthy.
    Repairs,
    /// The remedy changes nothing.
    Shows,
    /// The remedy may interrupt what is healthy.
    Disrupts,
    /// The remedy removes something that cannot be brought back.
    Destroys,
}

/// One command that a finding suggests.
#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    /// Evicts a minority of members that hold up the rest.
    Evict(RunName, Vec<MemberName>),
    /// Evicts members that may be as healthy as the members that wait for them.
    EvictMany(RunName, Vec<MemberName>),
    /// Evicts members whose trainers have gone.
    AcceptLoss(RunName, Vec<MemberName>),
    Trigger(RunName),
    RequestRound(RunName),
    CancelSteps(RunName),
    ShowMembers(RunName),
    ShowRounds(RunName),
    ShowTraining(RunName),
    StopTraining(RunName, NodeName),
    ShowCheckpoints(RunName),
    ForgetSetAside(RunName),
    ShowGraph(RunName),
    RewireAsRing(RunName),
    /// Shows the events of these nodes, or of all if the list is empty.
    ShowEvents(Vec<NodeName>),
    ShowNodes,
    ShowNode(NodeName),
    Drain(NodeName),
    Resume(NodeName),
    Forget(NodeName),
    Doctor,
    ProbeLinks,
    ShowServing(ModelName),
    TryModel(ModelName, NodeName),
    StopServing(ModelName, NodeName),
    CloseEndpoint(ModelName, NodeName),
    ShowStore(StoreName),
    ResetStore(StoreName),
    CloseStore(StoreName),
    ShowJobs,
    CancelJob(JobId),
    /// Shows the stacks of these members, or of all if the list is empty.
    ShowStacks(RunName, Vec<MemberName>),
    ShowTaskStacks(TaskName, Vec<NodeName>),
    ShowTasks,
    ShowTaskLogs(TaskName, Vec<NodeName>),
    /// Restarts a task on nodes where all its trainers are out of action.
    RestartTask(TaskName, Vec<NodeName>),
    /// Restarts a task where that may interrupt healthy work, or fail in the same way again.
    RetryTask(TaskName, Vec<NodeName>),
    StopTask(TaskName),
}

/// Makes the words of a command from any values that can be displayed.
macro_rules! words {
    ($($word:expr),+) => { vec![$($word.to_string()),+] };
}

fn with_commas(nodes: &[NodeName]) -> String {
    let names: Vec<_> = nodes.iter().map(NodeName::as_str).collect();
    names.join(",")
}

impl Remedy {
    pub fn effect(&self) -> Effect {
        match self {
            Self::Evict(..) | Self::Trigger(_) | Self::RequestRound(_) | Self::RestartTask(..) => {
                Effect::Repairs
            }
            Self::ShowMembers(_)
            | Self::ShowRounds(_)
            | Self::ShowTraining(_)
            | Self::ShowCheckpoints(_)
            | Self::ShowGraph(_)
            | Self::ShowEvents(_)
            | Self::ShowNodes
            | Self::ShowNode(_)
            | Self::Doctor
            | Self::ProbeLinks
            | Self::ShowServing(_)
            | Self::TryModel(..)
            | Self::ShowStore(_)
            | Self::ShowStacks(..)
            | Self::ShowTaskStacks(..)
            | Self::ShowTasks
            | Self::ShowTaskLogs(..)
            | Self::ShowJobs => Effect::Shows,
            // `Resume` undoes an operator's choice, and `AcceptLoss` hides a crash that should be
            // looked at first.
            Self::Resume(_)
            | Self::AcceptLoss(..)
            | Self::EvictMany(..)
            | Self::CancelSteps(_)
            | Self::StopTraining(..)
            | Self::RewireAsRing(_)
            | Self::Drain(_)
            | Self::StopServing(..)
            | Self::CloseEndpoint(..)
            | Self::RetryTask(..)
            | Self::StopTask(_)
            | Self::CancelJob(_) => Effect::Disrupts,
            Self::Forget(_)
            | Self::ForgetSetAside(_)
            | Self::ResetStore(_)
            | Self::CloseStore(_) => Effect::Destroys,
        }
    }

    /// What the remedy does, in a few words for people.
    pub fn label(&self) -> String {
        match self {
            Self::Evict(_, members) | Self::EvictMany(_, members) => {
                format!("stop waiting for {}", list(members))
            }
            Self::AcceptLoss(_, members) => format!("accept the loss of {}", list(members)),
            Self::Trigger(_) => "trigger the round".to_owned(),
            Self::RequestRound(_) => "ask the trainers for a round".to_owned(),
            Self::CancelSteps(_) => {
                "cancel every step of the run, which raises in each script".to_owned()
            }
            Self::ShowMembers(_) => "list the run's members".to_owned(),
            Self::ShowRounds(_) => "show where the rounds' time goes".to_owned(),
            Self::ShowTraining(_) => "show the run's training".to_owned(),
            Self::StopTraining(_, node) => format!("give up the built-in trainer on {node}"),
            Self::ShowCheckpoints(_) => "list the run's checkpoints".to_owned(),
            Self::ForgetSetAside(_) => "delete the states that were set aside".to_owned(),
            Self::ShowGraph(_) => "show the run's graph".to_owned(),
            Self::RewireAsRing(_) => "replace the graph with a ring".to_owned(),
            Self::ShowEvents(nodes) if nodes.is_empty() => "show the timeline".to_owned(),
            Self::ShowEvents(nodes) => format!("show the events of {}", list(nodes)),
            Self::ShowNodes => "list the nodes".to_owned(),
            Self::ShowNode(node) => format!("show {node}"),
            Self::Drain(node) => format!("take {node} out of its work"),
            Self::Resume(node) => format!("have {node} take work again"),
            Self::Forget(node) => format!("remove {node} from the cluster"),
            Self::Doctor => "test the nodes, and the ways between them".to_owned(),
            Self::ProbeLinks => "measure every link".to_owned(),
            Self::ShowServing(_) => "show the model's servers".to_owned(),
            Self::TryModel(_, node) => format!("try a request by way of {node}"),
            Self::StopServing(_, node) => format!("stop the model's servers on {node}"),
            Self::CloseEndpoint(_, node) => format!("close the endpoint on {node}"),
            Self::ShowStore(store) => format!("show store {store}"),
            Self::ResetStore(store) => format!("empty store {store}"),
            Self::CloseStore(store) => format!("delete store {store}"),
            Self::ShowJobs => "list the jobs".to_owned(),
            Self::CancelJob(job) => format!("cancel job {job}"),
            Self::ShowStacks(_, members) if members.is_empty() => {
                "show the trainers' stacks".to_owned()
            }
            Self::ShowStacks(_, members) => format!("show the stack of {}", list(members)),
            Self::ShowTaskStacks(_, nodes) => {
                format!("show the stacks of the task's processes on {}", list(nodes))
            }
            Self::ShowTasks => "list the tasks".to_owned(),
            Self::ShowTaskLogs(task, nodes) => {
                format!("show the output of task {task} on {}", list(nodes))
            }
            Self::RestartTask(task, nodes) | Self::RetryTask(task, nodes) => {
                format!("restart task {task} on {}", list(nodes))
            }
            Self::StopTask(task) => format!("stop task {task} on all its nodes"),
        }
    }

    /// The arguments of `zwerm`.
    pub fn command(&self) -> Vec<String> {
        match self {
            Self::Evict(run, members)
            | Self::EvictMany(run, members)
            | Self::AcceptLoss(run, members) => {
                let mut words = words!["evict", "--run", run];
                words.extend(members.iter().map(MemberName::to_string));
                words
            }
            Self::Trigger(run) => words!["step", "trigger", "--run", run],
            Self::RequestRound(run) => words!["allreduce", "--run", run],
            Self::CancelSteps(run) => words!["step", "cancel", "--run", run],
            Self::ShowMembers(run) => words!["members", "--run", run],
            Self::ShowRounds(run) => words!["heat", "rounds", "--run", run],
            Self::ShowTraining(run) => words!["train", "list", "--run", run],
            Self::StopTraining(run, node) => words!["train", "stop", "--run", run, "--nodes", node],
            Self::ShowCheckpoints(run) => words!["train", "list", "--all", "--run", run],
            Self::ForgetSetAside(run) => words!["train", "forget", run, "--set-aside"],
            Self::ShowGraph(run) => words!["graph", "show", "--run", run],
            Self::RewireAsRing(run) => words!["graph", "set", "--run", run, "--kind", "ring"],
            Self::ShowEvents(nodes) if nodes.is_empty() => words!["events"],
            Self::ShowEvents(nodes) => words!["events", "--nodes", with_commas(nodes)],
            Self::ShowNodes => words!["nodes"],
            Self::ShowNode(node) => words!["node", "show", node],
            Self::Drain(node) => words!["node", "drain", node],
            Self::Resume(node) => words!["node", "resume", node],
            Self::Forget(node) => words!["node", "forget", node],
            Self::Doctor => words!["doctor"],
            Self::ProbeLinks => words!["heat", "links", "--probe"],
            Self::ShowServing(model) => words!["serve", "status", model],
            Self::TryModel(model, node) => {
                words![
                    "generate",
                    model,
                    "--via",
                    node,
                    "--raw",
                    "--prompt",
                    "1",
                    "--max-tokens",
                    1
                ]
            }
            Self::StopServing(model, node) => words!["serve", "stop", model, "--nodes", node],
            Self::CloseEndpoint(model, node) => {
                words!["serve", "http", model, "--node", node, "--close"]
            }
            Self::ShowStore(store) => words!["store", "show", store],
            Self::ResetStore(store) => words!["store", "reset", store],
            Self::CloseStore(store) => words!["store", "close", store],
            Self::ShowJobs => words!["job", "list"],
            Self::CancelJob(job) => words!["job", "cancel", job],
            Self::ShowStacks(run, members) => {
                let mut words = words!["stack", "--run", run];
                words.extend(members.iter().map(MemberName::to_string));
                words
            }
            Self::ShowTaskStacks(task, nodes) => {
                let mut words = words!["stack", "--task", task];
                words.extend(nodes.iter().map(NodeName::to_string));
                words
            }
            Self::ShowTasks => words!["task", "list"],
            Self::ShowTaskLogs(task, nodes) => words![
                "task",
                "logs",
                task,
                "--nodes",
                with_commas(nodes),
                "--tail",
                100
            ],
            Self::RestartTask(task, nodes) | Self::RetryTask(task, nodes) => {
                words!["task", "restart", task, "--nodes", with_commas(nodes)]
            }
            Self::StopTask(task) => words!["task", "stop", task],
        }
    }

    /// The command as a shell takes it, without the word `zwerm`.
    pub fn line(&self) -> String {
        let words: Vec<_> = self.command().iter().map(|word| shell_word(word)).collect();
        words.join(" ")
    }
}

impl Serialize for Remedy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("Remedy", 2)?;
        object.serialize_field("label", &self.label())?;
        object.serialize_field("command", &self.command())?;
        object.end()
    }
}
