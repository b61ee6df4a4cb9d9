//! From what an operator wants to what each agent is asked. The shell and the keys both come here.

mod data;
mod nodes;
mod serving;
mod store;

use std::fmt;

use zwerm_core::averaging::{CancelScope, MemberStatus, StepChange, StepStatus};
use zwerm_core::cluster::{JobId, NodeId, NodeName, Role, RunName, Span, StepId, list, shell_word};
use zwerm_core::diagnosis::{NodePicture, Picture};
use zwerm_core::sharing::Wiring;
use zwerm_proto::command::{Action, AllreduceJob, NodeDeed, ServeDeed, Source, TrainingJob};
use zwerm_proto::data::{DataJob, Query, Task};
use zwerm_proto::serving::Generation;
use zwerm_proto::store::{StoreDeed, StoreQuestion};
use zwerm_proto::{Failure, FailureKind};

pub use self::data::unknown_job;
pub use self::nodes::{find_node, known_node};
use self::nodes::{participants, workers};
pub use self::store::find_store;
use crate::show;

/// What a console may command. The agents enforce it; this only gives the answer sooner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Role(Role),
    /// Through the local socket.
    OwnNode,
    /// By its own choice. It may still ask what its role allows.
    ReadOnly,
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Role(role) => role.fmt(f),
            Self::OwnNode => f.write_str("local socket"),
            Self::ReadOnly => f.write_str("read-only"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    Steps(Vec<StepId>),
    Run(RunName),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    Trigger(Selection),
    Cancel(Selection),
    Set(StepId, StepChange),
    Request(RunName),
    /// With no nodes named, all that are up take part.
    Allreduce {
        id: JobId,
        source: Source,
        nodes: Vec<NodeName>,
        timeout: Option<Span>,
    },
    StartTraining(TrainingJob, Vec<NodeName>),
    StopTraining(RunName, Vec<NodeName>),
    /// With no wiring, the run's graph is forgotten.
    SetGraph(RunName, Option<Wiring>),
    Serve(ServeDeed, Vec<NodeName>),
    /// It has one order, for the entry node.
    Generate(Box<Generation>, Option<NodeName>),
    Data(Box<DataJob>),
    /// With no nodes named, all that are up are asked.
    Ask(Query, Vec<NodeName>),
    CancelJob(JobId),
    Store(StoreDeed),
    AskStore(StoreQuestion),
    Node(NodeDeed, NodeName),
    /// Between all pairs of them, or with none named, of all that are up.
    ProbeLinks(Vec<NodeName>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub target: NodeId,
    pub action: Action,
}

fn job_id(kind: &str, nonce: u32) -> JobId {
    format!("{kind}-{nonce:08x}")
        .parse()
        .expect("a word and hexadecimal digits")
}

impl Operation {
    pub fn data(task: Task, nodes: Vec<NodeName>, nonce: u32) -> (JobId, Self) {
        let id = job_id(task.verb(), nonce);
        (id.clone(), Self::Data(DataJob { id, nodes, task }.into()))
    }

    pub fn allreduce(
        source: Source,
        nodes: Vec<NodeName>,
        timeout: Option<Span>,
        nonce: u32,
    ) -> Self {
        let kind = if matches!(source, Source::Probe { .. }) {
            "probe"
        } else {
            "file"
        };
        Self::Allreduce {
            id: job_id(kind, nonce),
            source,
            nodes,
            timeout,
        }
    }

    /// Fixes the targets as they are in this picture.
    pub fn orders(&self, picture: &Picture, reach: Reach) -> Result<Vec<Order>, Failure> {
        if let Reach::Role(role @ (Role::Viewer | Role::Node)) = reach {
            let failure = FailureKind::Denied.because(format!(
                "denied: the role {role} may watch, and not command"
            ));
            return Err(failure.hint("ask for a token from `zwerm cluster invite --role operator`"));
        }
        if reach == Reach::ReadOnly && !matches!(self, Self::Ask(..) | Self::AskStore(_)) {
            return Err(FailureKind::Denied.because("denied: this console is read-only"));
        }
        let within = |node: &NodeName| reach != Reach::OwnNode || *node == picture.via;
        let each = |steps: Vec<StepId>, action: &dyn Fn(StepId) -> Action| {
            steps
                .into_iter()
                .map(|step| Order {
                    target: step.node.clone(),
                    action: action(step),
                })
                .collect()
        };
        Ok(match self {
            Self::Trigger(which) => each(select(picture, which, within)?, &|step| {
                Action::TriggerStep { step }
            }),
            Self::Cancel(which) => each(select(picture, which, within)?, &|step| {
                Action::CancelStep {
                    step,
                    scope: which.scope(),
                }
            }),
            Self::Set(step, change) => each(vec![step.clone()], &|step| Action::SetStep {
                step,
                change: *change,
            }),
            Self::Request(run) => {
                let members = picture
                    .live()
                    .filter(|node| within(&node.name))
                    .flat_map(|n| &n.averaging.members);
                let ask = |member: &MemberStatus| Order {
                    target: member.id.node.clone(),
                    action: Action::RequestAverage {
                        member: member.id.clone(),
                    },
                };
                let orders: Vec<_> = members
                    .filter(|member| member.run == *run)
                    .map(ask)
                    .collect();
                if orders.is_empty() {
                    return Err(nothing_in(picture, run, "no trainer attached"));
                }
                orders
            }
            Self::Allreduce {
                id,
                source,
                nodes,
                timeout,
            } => {
                let targets = workers(picture, nodes, within)?;
                let nodes = targets.iter().map(|node| node.name.clone()).collect();
                let job = AllreduceJob {
                    id: id.clone(),
                    nodes,
                    source: source.clone(),
                    timeout: *timeout,
                };
                data::each(targets, &Action::Allreduce(job))
            }
            Self::StartTraining(job, nodes) => {
                check_no_scripts(picture, &job.run)?;
                data::share_out(job, workers(picture, nodes, within)?)
            }
            Self::StopTraining(run, nodes) => {
                let trains = |target: &NodeId| {
                    let node = picture.node(&target.name);
                    let mut trainers = node.iter().flat_map(|node| &node.training.builtin);
                    trainers.any(|trainer| trainer.run == *run && !trainer.state.has_ended())
                };
                let order = |target| Order {
                    target,
                    action: Action::StopTraining { run: run.clone() },
                };
                let targets = participants(picture, nodes, within)?.into_iter();
                let orders: Vec<_> = targets.filter(trains).map(order).collect();
                if orders.is_empty() {
                    let text = format!("no built-in trainer is at work in run \"{run}\"");
                    return Err(FailureKind::Failed
                        .because(text)
                        .hint("`zwerm train list` shows them"));
                }
                orders
            }
            Self::SetGraph(..) if reach == Reach::OwnNode => {
                let text = format!(
                    "the socket of {} commands that node alone, and a graph is the whole cluster's",
                    picture.via
                );
                return Err(FailureKind::Denied
                    .because(text)
                    .hint("use an operator's --context"));
            }
            Self::SetGraph(run, wiring) => vec![Order {
                target: known_node(picture, &picture.via)?,
                action: Action::SetGraph {
                    run: run.clone(),
                    wiring: wiring.clone(),
                },
            }],
            Self::Serve(deed, nodes) => serving::orders(picture, deed, nodes, within)?,
            Self::Generate(generation, via) => vec![Order {
                target: serving::entry(picture, &generation.model, via.as_ref(), within)?,
                action: Action::Generate(generation.clone()),
            }],
            Self::Data(job) => data::start(picture, job, within)?,
            Self::Ask(query, nodes) => data::each(
                participants(picture, nodes, within)?,
                &Action::AskData {
                    query: query.clone(),
                },
            ),
            Self::Node(deed, node) => vec![nodes::decide(picture, *deed, node, within)?],
            Self::ProbeLinks(named) => nodes::probe(participants(picture, named, within)?)?,
            Self::CancelJob(id) => data::cancel(picture, id, within)?,
            Self::Store(deed) => vec![Order {
                target: store::target(picture, deed, within)?,
                action: Action::Store { deed: deed.clone() },
            }],
            Self::AskStore(question) => vec![Order {
                target: store::home(picture, &question.name, within)?,
                action: Action::AskStore(question.clone()),
            }],
        })
    }
}

/// The shell line that does the same.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Trigger(which) => write!(f, "zwerm step trigger {which}"),
            Self::Cancel(which) => write!(f, "zwerm step cancel {which}"),
            Self::Set(step, _) => write!(f, "zwerm step set {step}"),
            Self::Request(run) => write!(f, "zwerm allreduce --run {}", shell_word(run.as_str())),
            Self::Allreduce {
                source: Source::Probe { bytes },
                ..
            } => {
                write!(
                    f,
                    "zwerm allreduce --probe {}",
                    show::short_size(*bytes).replace(' ', "")
                )
            }
            Self::Allreduce { .. } => f.write_str("zwerm allreduce --file"),
            Self::StartTraining(job, _) => write!(
                f,
                "zwerm train start --run {}",
                shell_word(job.run.as_str())
            ),
            Self::SetGraph(run, wiring) => {
                let deed = if wiring.is_some() { "set" } else { "clear" };
                write!(f, "zwerm graph {deed} --run {}", shell_word(run.as_str()))
            }
            Self::Serve(deed, _) => {
                let words = deed
                    .words()
                    .map(|(verb, model)| format!("{verb} {}", shell_word(model.as_str())));
                write!(f, "zwerm serve {}", words.unwrap_or_default())
            }
            Self::Generate(generation, _) => {
                write!(
                    f,
                    "zwerm generate {}",
                    shell_word(generation.model.as_str())
                )
            }
            Self::Data(job) => match &job.task {
                Task::Mask { folder, file, .. } => {
                    let (verb, folder) = (job.task.verb(), folder.display().to_string());
                    let (folder, file, nodes) =
                        (shell_word(&folder), shell_word(file), list(&job.nodes));
                    write!(f, "zwerm data {verb} {folder} {file} --node {nodes}")
                }
                task => write!(f, "zwerm data {}", task.verb()),
            },
            Self::Store(deed) => deed.words().map_or(Ok(()), |(verb, name)| {
                write!(f, "zwerm store {verb} {name}")
            }),
            Self::AskStore(question) => write!(f, "zwerm store show {}", question.name),
            Self::Node(deed, node) => write!(f, "zwerm node {} {node}", deed.as_str()),
            Self::ProbeLinks(_) => f.write_str("zwerm heat links --probe"),
            Self::Ask(..) => f.write_str("zwerm data info"),
            Self::CancelJob(id) => write!(f, "zwerm job cancel {id}"),
            Self::StopTraining(run, _) => {
                write!(f, "zwerm train stop --run {}", shell_word(run.as_str()))
            }
        }
    }
}

impl Selection {
    fn scope(&self) -> CancelScope {
        match self {
            Self::Steps(_) => CancelScope::Step,
            Self::Run(_) => CancelScope::Group,
        }
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(ids) => f.write_str(
                &ids.iter()
                    .map(StepId::to_string)
                    .collect::<Vec<_>>()
                    .join(" "),
            ),
            Self::Run(run) => write!(f, "--run {}", shell_word(run.as_str())),
        }
    }
}

fn select(
    picture: &Picture,
    which: &Selection,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<StepId>, Failure> {
    match which {
        Selection::Steps(ids) => {
            ids.iter()
                .try_for_each(|id| known_node(picture, &id.node.name).map(drop))?;
            Ok(ids.clone())
        }
        Selection::Run(run) => {
            let chosen = |step: &&StepStatus| step.run == *run && within(&step.node);
            let ids: Vec<_> = picture
                .steps()
                .filter(chosen)
                .map(|step| step.id.clone())
                .collect();
            if ids.is_empty() {
                Err(nothing_in(picture, run, "no step under way"))
            } else {
                Ok(ids)
            }
        }
    }
}

fn nothing_in(picture: &Picture, run: &RunName, lack: &str) -> Failure {
    let runs = picture.runs();
    let failure = FailureKind::Failed.because(format!("run \"{run}\" has {lack}"));
    match runs.iter().any(|known| known.name == run) {
        true => failure.hint("`zwerm step list --all` shows its recent steps"),
        false if runs.is_empty() => failure.hint("no trainer is attached to any agent"),
        false => failure.hint(format!(
            "the runs are {}",
            list(runs.iter().map(|run| run.name))
        )),
    }
}

/// Were the built-in trainers the more, a script's members would be refused as a mismatch.
fn check_no_scripts(picture: &Picture, run: &RunName) -> Result<(), Failure> {
    let has_script = |node: &&NodePicture| {
        node.averaging
            .members
            .iter()
            .any(|member| member.run == *run)
            && node
                .training
                .builtin
                .iter()
                .all(|trainer| trainer.run != *run)
    };
    picture.live().find(has_script).map_or(Ok(()), |node| {
        let text = format!("run \"{run}\" is in use by a script on {}", node.name);
        Err(FailureKind::Failed
            .because(text)
            .hint("choose another name"))
    })
}
