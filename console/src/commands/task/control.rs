//! `zwerm task restart`, `stop` and `remove`.

use anyhow::Result;
use clap::Args;
use futures::future::join_all;
use zwerm_core::cluster::{NodeName, TaskName, list};
use zwerm_core::diagnosis::{ClusterState, RunMember, TaskPart};
use zwerm_core::tasks::StopCounts;
use zwerm_proto::FailureKind;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::task::TaskAction;

use super::channel::Channel;
use super::selection::{parts_on, with_gangs};
use crate::client::Session;
use crate::commands::sending::{print_dry_run, print_results};
use crate::commands::train::safeguard;
use crate::operation::{AgentRequest, Permission};
use crate::options::GlobalOptions;

/// The arguments that the three commands share.
#[derive(Args)]
struct Selection {
    /// The task
    #[arg(id = "task", value_name = "N")]
    name: TaskName,
    /// [default: all its nodes]
    #[arg(long, value_name = "n0,n1", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

/// End a task's processes and start them again, or start a task that has ended
#[derive(Args)]
#[command(after_help = "\
It runs the code that was launched, and not the setup. A gang restarts on all its nodes.

Example:
  zwerm task restart gpt --nodes n1")]
pub struct Restart {
    #[command(flatten)]
    selection: Selection,
    /// Take no checkpoint first of a run that has no other trainers
    #[arg(long)]
    no_checkpoint: bool,
}

impl Restart {
    pub async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let Selection { name, nodes, .. } = &self.selection;
        let cluster_state = &session.cluster_state;
        let parts = with_gangs(cluster_state, name, nodes)?;
        let generations = parts.iter().map(|part| part.status.generation);
        let action = TaskAction::Restart {
            name: name.clone(),
            generation: generations.max().unwrap_or(0).saturating_add(1),
            stops: stop_counts(cluster_state, name),
        };
        self.selection
            .send(global, session, &parts, action, !self.no_checkpoint)
            .await
    }
}

/// End a task's processes: SIGTERM, and after 10 s SIGKILL; its folder and its output stay
#[derive(Args)]
#[command(after_help = "\
A run that has no other trainers gives a checkpoint first, and the next launch resumes from it.

Example:
  zwerm task stop gpt")]
pub struct Stop {
    #[command(flatten)]
    selection: Selection,
    /// Take no checkpoint first of a run that has no other trainers
    #[arg(long)]
    no_checkpoint: bool,
}

impl Stop {
    pub async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let Selection { name, nodes, .. } = &self.selection;
        let cluster_state = &session.cluster_state;
        let mut parts = with_gangs(cluster_state, name, nodes)?;
        let mut stops = StopCounts::new();
        if session.connection.permission == Permission::OwnNode {
            parts.retain(|part| !nodes.is_empty() || part.node.name == cluster_state.via);
        } else {
            // A node that is away learns of these counts from its peers, and stops too.
            let known = stop_counts(cluster_state, name);
            let whole = parts
                .iter()
                .filter(|part| nodes.is_empty() || !part.status.gang.is_empty());
            for launch in whole.map(|part| part.status.launch) {
                stops.insert(
                    launch,
                    known
                        .get(&launch)
                        .map_or(1, |count| count.saturating_add(1)),
                );
            }
        }
        let action = TaskAction::Stop {
            name: name.clone(),
            stops,
        };
        self.selection
            .send(global, session, &parts, action, !self.no_checkpoint)
            .await
    }
}

/// Delete a task that has ended, with its output and all that is in its folder
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm task remove gpt")]
pub struct Remove {
    #[command(flatten)]
    selection: Selection,
}

impl Remove {
    pub async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let Selection {
            name,
            nodes,
            dry_run,
        } = &self.selection;
        let parts = parts_on(&session.cluster_state, name, nodes)?;
        session.planner()?;
        if let Some(part) = parts.iter().find(|part| !part.status.state.has_ended()) {
            let text = format!("task {name} is running on {}", part.node.name);
            return Err(FailureKind::Failed
                .because(text)
                .hint("`zwerm task stop` ends it")
                .into());
        }
        if !dry_run {
            let nodes = list(parts.iter().map(|part| &part.node.name));
            global.confirm(&format!(
                "delete all that task {name} has written in its folder on {nodes}"
            ))?;
        }
        let action = TaskAction::Remove { name: name.clone() };
        let takes_checkpoint = false;
        self.selection
            .send(global, session, &parts, action, takes_checkpoint)
            .await
    }
}

impl Selection {
    /// Sends the action to each part's node, and prints the results. A node that is down fails alone.
    async fn send(
        &self,
        global: &GlobalOptions,
        session: &Session,
        parts: &[TaskPart<'_>],
        action: TaskAction,
        takes_checkpoint: bool,
    ) -> Result<()> {
        let name = &self.name;
        let planner = session.planner()?;
        for part in parts {
            planner.check_node(&part.node.name)?;
        }
        let targets = parts.iter().map(|part| planner.target(&part.node.name));
        if self.dry_run {
            let request = |target| AgentRequest {
                target,
                action: Action::Task {
                    action: action.clone(),
                },
            };
            print_dry_run(global, &targets.flatten().map(request).collect::<Vec<_>>());
            return Ok(());
        }
        if takes_checkpoint {
            let is_ending = |member: &RunMember| {
                let is_of_task = member
                    .trainer()
                    .is_some_and(|trainer| trainer.task.as_ref() == Some(name));
                is_of_task && parts.iter().any(|part| part.node.name == member.node.name)
            };
            safeguard::checkpoint_before_ending(global, session, is_ending).await?;
        }
        let results = targets.map(async |target| {
            let mut channel = Channel::new(session, target?);
            let text = match channel.ask(action.clone()).await? {
                Some(ReplyPart::Task { status, .. }) => status.state.as_str(),
                _ => "removed",
            };
            let node = channel.node().clone();
            Ok((node.clone(), format!("task {name} is {text} on {node}")))
        });
        print_results(global, join_all(results).await)
    }
}

/// The highest count that any node has announced for each launch of that name.
fn stop_counts(cluster_state: &ClusterState, name: &TaskName) -> StopCounts {
    let mut counts = StopCounts::new();
    for part in cluster_state
        .tasks()
        .iter()
        .filter(|part| part.status.name == *name)
    {
        for (launch, count) in &part.status.stops {
            let highest = counts.entry(*launch).or_default();
            *highest = (*count).max(*highest);
        }
    }
    counts
}
