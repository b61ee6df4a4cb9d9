//! `zwerm stack`: where trainers, or a task's processes, are in their code.

use anyhow::Result;
use clap::{ArgGroup, Args};
use futures::future::join_all;
use serde_json::{Value, json};
use zwerm_core::cluster::{MemberName, NodeName, RunName, TaskName, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::task::{ProcessStack, StackQuery, TaskAction};
use zwerm_proto::{Failure, FailureKind};

use super::step::run_lacks;
use super::task::selection::parts_on;
use crate::client::{Session, combine_failures};
use crate::operation::AgentRequest;
use crate::options::GlobalOptions;
use crate::output;

/// Show the Python stacks of a run's trainers, or of all a task's processes, without pausing them
#[derive(Args)]
#[command(
    group = ArgGroup::new("subject").required(true),
    after_help = "Examples:\n  zwerm stack --run gpt n1\n  zwerm stack --task gpt"
)]
pub struct Stack {
    #[arg(long, value_name = "R", group = "subject")]
    run: Option<RunName>,
    /// This also finds processes that have not joined a run
    #[arg(long, value_name = "N", group = "subject")]
    task: Option<TaskName>,
    /// As `zwerm members` shows them, or for a task its nodes [default: all]
    #[arg(value_name = "MEMBER")]
    members: Vec<MemberName>,
}

impl Stack {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = global.session().await?;
        let planner = session.query_planner()?;
        let (mut nodes, action) = self.nodes_and_action(&session.cluster_state)?;
        nodes.retain(|node| !self.members.is_empty() || planner.may_command(node));
        let takings = nodes.iter().map(async |node| {
            let request = AgentRequest {
                target: planner.target(node)?,
                action: action.clone(),
            };
            take(&session, request).await
        });
        let mut stacks = Vec::new();
        let mut failures = Vec::new();
        for (node, result) in nodes.iter().zip(join_all(takings).await) {
            match result {
                Ok(found) => stacks.extend(found.into_iter().map(|stack| (node, stack))),
                Err(failure) => failures.push(failure),
            }
        }
        if !global.json {
            stacks.iter().for_each(|(node, stack)| print(node, stack));
        }
        combine_failures(failures)?;
        if global.json {
            let document = |(node, stack): &(&NodeName, ProcessStack)| {
                let mut document = json!(stack);
                document["node"] = json!(node);
                document
            };
            output::print_json(json!({ "stacks": stacks.iter().map(document).collect::<Value>() }));
        }
        Ok(())
    }

    fn nodes_and_action(
        &self,
        cluster_state: &ClusterState,
    ) -> Result<(Vec<NodeName>, Action), Failure> {
        let named: Vec<_> = self.members.iter().map(MemberName::node).collect();
        let (mut nodes, action): (Vec<_>, _) = match (&self.run, &self.task) {
            (Some(run), _) => {
                let query = StackQuery {
                    run: run.clone(),
                    members: self.members.clone(),
                };
                (
                    self.nodes_of_run(cluster_state, run)?,
                    Action::TakeStacks(query),
                )
            }
            (None, Some(name)) => {
                let mut parts = parts_on(cluster_state, name, &named)?;
                parts.retain(|part| {
                    !named.is_empty() || (part.status.pid.is_some() && !part.is_lost())
                });
                if parts.is_empty() {
                    return Err(FailureKind::Failed.because(format!("task {name} has no process")));
                }
                let action = TaskAction::Stacks { name: name.clone() };
                (
                    parts.iter().map(|part| part.node.name.clone()).collect(),
                    Action::Task { action },
                )
            }
            (None, None) => return Err(Failure::usage("give --run or --task")),
        };
        nodes.dedup();
        Ok((nodes, action))
    }

    fn nodes_of_run(
        &self,
        cluster_state: &ClusterState,
        name: &RunName,
    ) -> Result<Vec<NodeName>, Failure> {
        let runs = cluster_state.runs();
        let of_run = runs.iter().filter(|run| run.name == name);
        let mut members: Vec<_> = of_run
            .flat_map(|run| run.trainers())
            .map(|member| &member.status.name)
            .collect();
        if members.is_empty() {
            return Err(run_lacks(cluster_state, name, "no trainer"));
        }
        if let Some(unknown) = self.members.iter().find(|member| !members.contains(member)) {
            let failure =
                FailureKind::Failed.because(format!("run \"{name}\" has no member {unknown}"));
            return Err(failure.hint(format!("its members are {}", list(members))));
        }
        members.retain(|member| self.members.is_empty() || self.members.contains(member));
        Ok(members.into_iter().map(MemberName::node).collect())
    }
}

async fn take(session: &Session, request: AgentRequest) -> Result<Vec<ProcessStack>, Failure> {
    let mut replies = session.stream(request).await?;
    while let Some(reply) = replies.next().await? {
        if let ReplyPart::Stacks { stacks } = reply {
            return Ok(stacks);
        }
    }
    Err(FailureKind::Failed.because(format!("{} gave no stacks", replies.node())))
}

fn print(node: &NodeName, stack: &ProcessStack) {
    let who = stack
        .member
        .as_ref()
        .map_or(node.as_str(), MemberName::as_str);
    output::line(format!("{who}, pid {}: {}", stack.pid, stack.command));
    stack
        .text
        .lines()
        .for_each(|line| output::line(format!("  {line}")));
}
