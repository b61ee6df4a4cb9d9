//! `zwerm task logs`, and following a task's output across the restarts of its agents.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use futures::future::join_all;
use serde_json::{Value, json};
use zwerm_core::cluster::{NodeName, TaskName, list, show_size};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::tasks::{TaskState, TaskStatus};
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::task::{LogLines, LogStart, TaskAction};
use zwerm_proto::{Failure, FailureKind};

use super::selection::parts_on;
use crate::client::{Access, ReplyStream, Session, StreamRequest, combine_failures};
use crate::operation::{AgentRequest, live_node_id};
use crate::options::GlobalOptions;
use crate::{output, show};

const RETRY_PAUSE: Duration = Duration::from_millis(300);
/// Long enough for a cluster state that is newer than a failure.
const REFRESH_PAUSE: Duration = Duration::from_secs(2);
/// How long a node that is down is waited for, once no other node has output to follow.
const ABSENCE_LIMIT: Duration = Duration::from_secs(60);

/// Show what a task has printed
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm task logs gpt --nodes n1 --tail 50 --follow")]
pub struct Logs {
    /// The task
    #[arg(id = "task", value_name = "N")]
    name: TaskName,
    /// [default: all its nodes]
    #[arg(long, value_name = "n0,n1", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// Only the last lines of each node
    #[arg(long, value_name = "LINES")]
    tail: Option<usize>,
    /// Go on printing until the task ends
    #[arg(long, short)]
    follow: bool,
}

/// A node, with its task's status when its output ended.
pub type Ending = (NodeName, Result<TaskStatus, Failure>);

impl Logs {
    pub async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let planner = session.query_planner()?;
        let parts = parts_on(&session.cluster_state, &self.name, &self.nodes)?;
        let nodes = parts.iter().map(|part| part.node.name.clone());
        let nodes: Vec<_> = nodes
            .filter(|node| !self.nodes.is_empty() || planner.may_command(node))
            .collect();
        let start = self.tail.map_or(LogStart::Offset(0), LogStart::LastLines);
        if self.follow {
            let starts = nodes.into_iter().map(|node| (node, start)).collect();
            let endings = follow(global, session, &self.name, starts).await;
            return Ok(combine_failures(
                endings.into_iter().filter_map(|(_, ending)| ending.err()),
            )?);
        }

        let printer = Printer::new(global, &nodes);
        let mut documents = Vec::new();
        let mut failures = Vec::new();
        for node in &nodes {
            let mut reader = Reader {
                name: &self.name,
                node,
                start,
                follow: false,
            };
            let request = reader.request(&session.cluster_state);
            let reading = reader.read(&session.connection.access, request, |lines| {
                match global.json {
                    true => documents.extend(printer.documents(node, lines)),
                    false => printer.print(node, lines),
                }
            });
            failures.extend(reading.await.err());
        }
        combine_failures(failures)?;
        if global.json {
            output::print_json(json!({ "lines": documents }));
        }
        Ok(())
    }
}

/// Prints the output of those nodes as it comes, until the task has ended on each.
pub async fn follow(
    global: &GlobalOptions,
    session: &mut Session,
    name: &TaskName,
    starts: Vec<(NodeName, LogStart)>,
) -> Vec<Ending> {
    let nodes: Vec<_> = starts.iter().map(|(node, _)| node.clone()).collect();
    let printer = Printer::new(global, &nodes);
    let access = session.connection.access.clone();
    let latest = RefCell::new(session.cluster_state.clone());
    let last_heard = Cell::new(Instant::now());
    let follow_node = async |(node, start): (NodeName, LogStart)| {
        let mut reader = Reader {
            name,
            node: &node,
            start,
            follow: true,
        };
        let mut is_lost = false;
        let ending = loop {
            let agent = live_node_id(&latest.borrow(), &node).ok();
            let request = reader.request(&latest.borrow());
            let reading = reader.read(&access, request, |lines| {
                is_lost = false;
                last_heard.set(Instant::now());
                printer.print(&node, lines);
            });
            let failure = match reading.await {
                Err(failure) if failure.kind == FailureKind::Unreachable => failure,
                Ok(status) => break Ok(status),
                // The request may have named an agent that has just been replaced.
                Err(failure) => {
                    tokio::time::sleep(REFRESH_PAUSE).await;
                    if live_node_id(&latest.borrow(), &node).ok() == agent {
                        break Err(failure);
                    }
                    failure
                }
            };
            if last_heard.get().elapsed() > ABSENCE_LIMIT {
                break Err(failure);
            }
            if !std::mem::replace(&mut is_lost, true) {
                output::note(format!(
                    "warning: {failure}; its output goes on when it is back"
                ));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        (node, ending)
    };
    let keep_current = async {
        loop {
            if session.next_cluster_state().await.is_ok() {
                latest.replace(session.cluster_state.clone());
            }
        }
    };
    tokio::select! {
        endings = join_all(starts.into_iter().map(follow_node)) => endings,
        never = keep_current => never,
    }
}

/// Fails unless the task is done on every node.
pub fn check_done(name: &TaskName, endings: Vec<Ending>) -> Result<(), Failure> {
    let mut failures = Vec::new();
    let mut by_outcome = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (node, ending) in endings {
        match ending {
            Ok(status) if status.state == TaskState::Done => {}
            Ok(status) => {
                let crash = status
                    .last_crash
                    .filter(|_| status.state == TaskState::Failed);
                by_outcome
                    .entry((status.state, crash.map(|crash| crash.cause)))
                    .or_default()
                    .push(node);
            }
            Err(failure) => failures.push(failure),
        }
    }
    let outcomes = by_outcome.into_iter().map(|((state, cause), nodes)| {
        let verb = if state == TaskState::Failed {
            "failed"
        } else {
            "was stopped"
        };
        let cause = cause.map_or(String::new(), |cause| format!(": {cause}"));
        FailureKind::Failed.because(format!("task {name} {verb} on {}{cause}", list(nodes)))
    });
    combine_failures(outcomes.chain(failures))
}

/// Reads one node's log, and remembers how far it has come.
struct Reader<'a> {
    name: &'a TaskName,
    node: &'a NodeName,
    start: LogStart,
    follow: bool,
}

impl Reader<'_> {
    fn request(&self, cluster_state: &ClusterState) -> Result<StreamRequest, Failure> {
        let action = TaskAction::Logs {
            name: self.name.clone(),
            start: self.start,
            follow: self.follow,
        };
        let request = AgentRequest {
            target: live_node_id(cluster_state, self.node)?,
            action: Action::Task { action },
        };
        Ok(StreamRequest::command(cluster_state, request))
    }

    /// Passes on each batch of lines, and an empty one whenever the node says that it waits.
    async fn read(
        &mut self,
        access: &Access,
        request: Result<StreamRequest, Failure>,
        mut take: impl FnMut(&LogLines),
    ) -> Result<TaskStatus, Failure> {
        let mut replies = ReplyStream::open(access, request?).await?;
        while let Some(part) = replies.next().await? {
            match part {
                ReplyPart::TaskLog(lines) => {
                    if lines.skipped > 0 {
                        let size = show_size(lines.skipped);
                        output::note(format!(
                            "warning: {} no longer keeps {size} of output before this",
                            self.node
                        ));
                    }
                    self.start = LogStart::Offset(lines.next);
                    take(&lines);
                }
                ReplyPart::Task { status, .. } => return Ok(*status),
                _ => take(&LogLines::default()),
            }
        }
        Err(FailureKind::Failed.because(format!("{} did not say how the task stands", self.node)))
    }
}

struct Printer {
    is_json: bool,
    /// The width of the nodes' names. One node's lines get no name.
    width: Option<usize>,
}

impl Printer {
    fn new(global: &GlobalOptions, nodes: &[NodeName]) -> Self {
        let widest = nodes.iter().map(|node| node.as_str().len()).max();
        Self {
            is_json: global.json,
            width: widest.filter(|_| nodes.len() > 1),
        }
    }

    fn documents(&self, node: &NodeName, lines: &LogLines) -> Vec<Value> {
        let document = |line: &String| json!({ "node": node, "text": show::task_line(line) });
        lines.lines.iter().map(document).collect()
    }

    fn print(&self, node: &NodeName, lines: &LogLines) {
        if self.is_json {
            return self
                .documents(node, lines)
                .into_iter()
                .for_each(output::print_json);
        }
        let prefix = self
            .width
            .map_or(String::new(), |width| format!("{node:width$} | "));
        let lines = lines
            .lines
            .iter()
            .map(|line| format!("{prefix}{}\n", show::task_line(line)));
        output::piece(&lines.collect::<String>());
    }
}
