//! From what an operator wants to what each agent is asked. The shell and the keys both come here.

mod data;
mod nodes;
mod serving;
mod shell_line;
mod steps;
mod store;
mod training;

use std::fmt;

use zwerm_core::averaging::StepChange;
use zwerm_core::cluster::{Duration, JobId, MemberName, NodeId, NodeName, Role, RunName, StepId};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::sharing::Wiring;
use zwerm_proto::command::{Action, AllreduceJob, NodeDeed, ServeDeed, Source, TrainingJob};
use zwerm_proto::data::{DataJob, Query, Task};
use zwerm_proto::serving::Generation;
use zwerm_proto::store::{StoreDeed, StoreQuestion};
use zwerm_proto::training::SaveModel;
use zwerm_proto::{Failure, FailureKind};

pub use self::data::unknown_job;
pub use self::nodes::{find_node, known_node};
use self::nodes::{participants, workers};
pub use self::steps::Selection;
pub use self::store::find_store;

/// Of the network test that a key or the demo starts.
const USUAL_PROBE: u64 = 16_000_000;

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
pub enum Operation {
    Trigger(Selection),
    Cancel(Selection),
    Set(StepId, StepChange),
    Request(RunName),
    Evict(RunName, Vec<MemberName>),
    /// With no nodes named, all that are up take part.
    Allreduce {
        id: JobId,
        source: Source,
        nodes: Vec<NodeName>,
        timeout: Option<Duration>,
    },
    StartTraining(TrainingJob, Vec<NodeName>),
    StopTraining(RunName, Vec<NodeName>),
    ForgetRun {
        run: RunName,
        only_set_aside: bool,
    },
    /// On that node.
    TakeCheckpoint(RunName, NodeName),
    SaveModel(SaveModel, NodeName),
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

pub fn read_only_denial() -> Failure {
    FailureKind::Denied.because("denied: this console is read-only")
}

fn each(targets: Vec<NodeId>, action: &Action) -> Vec<Order> {
    let order = |target| Order {
        target,
        action: action.clone(),
    };
    targets.into_iter().map(order).collect()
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
        timeout: Option<Duration>,
        nonce: u32,
    ) -> (JobId, Self) {
        let kind = if matches!(source, Source::Probe { .. }) {
            "probe"
        } else {
            "file"
        };
        let id = job_id(kind, nonce);
        (
            id.clone(),
            Self::Allreduce {
                id,
                source,
                nodes,
                timeout,
            },
        )
    }

    pub fn usual_probe(nonce: u32) -> (JobId, Self) {
        let source = Source::Probe { bytes: USUAL_PROBE };
        Self::allreduce(source, Vec::new(), None, nonce)
    }

    /// Fixes the targets as they are in this cluster state.
    pub fn orders(
        &self,
        cluster_state: &ClusterState,
        reach: Reach,
    ) -> Result<Vec<Order>, Failure> {
        if let Reach::Role(role @ (Role::Viewer | Role::Node)) = reach {
            let failure = FailureKind::Denied.because(format!(
                "denied: the role {role} may watch, and not command"
            ));
            return Err(failure.hint("ask for a token from `zwerm cluster invite --role operator`"));
        }
        if reach == Reach::ReadOnly && !matches!(self, Self::Ask(..) | Self::AskStore(_)) {
            return Err(read_only_denial());
        }
        let within = |node: &NodeName| reach != Reach::OwnNode || *node == cluster_state.via;
        Ok(match self {
            Self::Trigger(which) => steps::trigger(cluster_state, which, within)?,
            Self::Cancel(which) => steps::cancel(cluster_state, which, within)?,
            Self::Set(step, change) => vec![steps::set(step.clone(), *change)],
            Self::Request(run) => steps::request(cluster_state, run, within)?,
            Self::Evict(run, members) => steps::evict(cluster_state, run, members, within)?,
            Self::Allreduce {
                id,
                source,
                nodes,
                timeout,
            } => {
                let targets = workers(cluster_state, nodes, within)?;
                let nodes = targets.iter().map(|node| node.name.clone()).collect();
                let job = AllreduceJob {
                    id: id.clone(),
                    nodes,
                    source: source.clone(),
                    timeout: *timeout,
                };
                each(targets, &Action::Allreduce(job))
            }
            Self::StartTraining(job, nodes) => training::start(cluster_state, job, nodes, within)?,
            Self::StopTraining(run, nodes) => training::stop(cluster_state, run, nodes, within)?,
            Self::ForgetRun {
                run,
                only_set_aside,
            } => training::forget(cluster_state, run, *only_set_aside, within)?,
            Self::TakeCheckpoint(run, node) => each(
                participants(cluster_state, std::slice::from_ref(node), within)?,
                &Action::TakeCheckpoint { run: run.clone() },
            ),
            Self::SaveModel(order, node) => each(
                participants(cluster_state, std::slice::from_ref(node), within)?,
                &Action::SaveModel(order.clone()),
            ),
            Self::SetGraph(..) if reach == Reach::OwnNode => {
                let text = format!(
                    "the socket of {} commands that node alone, and a graph is the whole cluster's",
                    cluster_state.via
                );
                return Err(FailureKind::Denied
                    .because(text)
                    .hint("use an operator's --context"));
            }
            Self::SetGraph(run, wiring) => vec![Order {
                target: known_node(cluster_state, &cluster_state.via)?,
                action: Action::SetGraph {
                    run: run.clone(),
                    wiring: wiring.clone(),
                },
            }],
            Self::Serve(deed, nodes) => serving::orders(cluster_state, deed, nodes, within)?,
            Self::Generate(generation, via) => vec![Order {
                target: serving::entry(cluster_state, &generation.model, via.as_ref(), within)?,
                action: Action::Generate(generation.clone()),
            }],
            Self::Data(job) => data::start(cluster_state, job, within)?,
            Self::Ask(query, nodes) => each(
                participants(cluster_state, nodes, within)?,
                &Action::AskData {
                    query: query.clone(),
                },
            ),
            Self::Node(deed, node) => vec![nodes::decide(cluster_state, *deed, node, within)?],
            Self::ProbeLinks(named) => nodes::probe(participants(cluster_state, named, within)?)?,
            Self::CancelJob(id) => data::cancel(cluster_state, id, within)?,
            Self::Store(deed) => vec![Order {
                target: store::target(cluster_state, deed, within)?,
                action: Action::Store { deed: deed.clone() },
            }],
            Self::AskStore(question) => vec![Order {
                target: store::home(cluster_state, &question.name, within)?,
                action: Action::AskStore(question.clone()),
            }],
        })
    }
}
