//! What a node is working on ([`NodeInfo::work`]), and what it would cost to drain it
//! ([`ClusterState::cost_of_draining`]).

use std::collections::BTreeSet;

use serde::Serialize;

use super::{ClusterState, NodeInfo, Run, RunGraph, ServedModel};
use crate::cluster::{NodeName, count, list, sanitize};
use crate::serving::Server;
use crate::tasks::{RestartPolicy, TaskStatus};

/// How much a drain would hurt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Impact {
    /// Something stops working.
    Breaks,
    Harmless,
}

/// One consequence of a drain.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cost {
    pub impact: Impact,
    pub text: String,
}

impl NodeInfo {
    /// The work that a drain has to wait for.
    pub fn work(&self) -> Vec<String> {
        let runs = self.averaging.members.iter().map(|member| &member.run);
        let trainers = self.training.builtin.iter();
        let runs = runs.chain(trainers.filter(|t| !t.state.has_ended()).map(|t| &t.run));
        let jobs = self.jobs.iter().filter(|job| !job.state.has_ended());
        let tasks = self.tasks.iter().filter(|task| task.pid.is_some());
        let work = (runs.map(|run| format!("run {run}")))
            .chain((self.serving.servers.iter()).map(|s| format!("a server of {}", s.model)))
            .chain(jobs.map(|job| format!("job {}", job.id)))
            .chain(tasks.map(|task| format!("task {}", task.name)));
        BTreeSet::from_iter(work).into_iter().collect()
    }
}

impl ClusterState {
    /// The consequences of draining `node`, the worst first.
    pub fn cost_of_draining(&self, node: &NodeInfo) -> Vec<Cost> {
        let name = &node.name;
        let is_job = |run: &Run| {
            node.jobs
                .iter()
                .any(|job| job.id.as_str() == run.name.as_str())
        };
        let runs = self.runs();
        let averaging = runs.iter().filter(|run| !run.shares() && !is_job(run));
        let mut costs: Vec<_> = averaging
            .filter_map(|run| cost_to_averaging(run, name))
            .collect();
        costs.extend(
            self.run_graphs()
                .iter()
                .filter_map(|run| cost_to_sharing(run, name)),
        );
        costs.extend(
            self.models()
                .into_iter()
                .filter_map(|m| cost_to_serving(m, name)),
        );
        for job in node.jobs.iter().filter(|job| !job.state.has_ended()) {
            let text = format!("job {} is finished first", job.id);
            costs.push((Impact::Harmless, text));
        }
        let tasks = node.tasks.iter().filter(|task| !task.state.has_ended());
        costs.extend(tasks.map(|task| cost_to_task(task, node)));
        for store in self.stores.iter().filter(|store| store.spec.home == *name) {
            let text = format!(
                "store {} has its home there, and is unavailable once the agent is stopped",
                store.spec.name
            );
            costs.push((Impact::Breaks, text));
        }
        for endpoint in &node.serving.endpoints {
            let text = format!(
                "the HTTP endpoint of {} is there, and closes once the agent is stopped",
                endpoint.model
            );
            costs.push((Impact::Breaks, text));
        }
        costs.sort();
        let cost = |(impact, text): (_, String)| Cost {
            impact,
            text: sanitize(&text),
        };
        costs.into_iter().map(cost).collect()
    }
}

/// What a task loses. What its trainers lose is counted with their runs.
fn cost_to_task(task: &TaskStatus, node: &NodeInfo) -> (Impact, String) {
    let name = &task.name;
    let trains = node
        .trainers
        .iter()
        .any(|trainer| trainer.task.as_ref() == Some(name));
    let (impact, text) = match task.restart {
        RestartPolicy::Never if trains => {
            (Impact::Breaks, "loses its agent, and is never restarted")
        }
        RestartPolicy::Never => (Impact::Harmless, "is finished first"),
        RestartPolicy::Gang => (Impact::Breaks, "is a gang, and pauses on all its nodes"),
        RestartPolicy::Member if trains => {
            (Impact::Harmless, "is stopped there, and rejoins later")
        }
        RestartPolicy::Member => (
            Impact::Breaks,
            "is stopped there, and later starts from its beginning",
        ),
    };
    (impact, format!("task {name} {text}"))
}

/// What an averaging run loses without `node`.
fn cost_to_averaging(run: &Run, node: &NodeName) -> Option<(Impact, String)> {
    run.live().find(|member| member.node.name == *node)?;
    let rest: Vec<_> = run.trainers().filter(|m| m.node.name != *node).collect();
    let needed = rest.iter().filter_map(|member| member.status.needs).max();
    let name = run.name;
    let left = count(rest.len(), "member");
    Some(match needed {
        _ if rest.is_empty() => (Impact::Breaks, format!("run {name} has no other member")),
        Some(needed) if needed > rest.len() => (
            Impact::Breaks,
            format!("run {name} can form no group: it needs {needed}, and is left with {left}"),
        ),
        _ => (Impact::Harmless, format!("run {name} goes on with {left}")),
    })
}

/// What a sharing run loses without `node`.
fn cost_to_sharing(run: &RunGraph, node: &NodeName) -> Option<(Impact, String)> {
    run.live().find(|member| member.node.name == *node)?;
    let others = run.live().filter(|member| member.node.name != *node);
    let active_vertices: Vec<_> = others.filter_map(|member| member.active_vertex()).collect();
    let name = run.name;
    if active_vertices.is_empty() {
        return Some((Impact::Breaks, format!("run {name} has no other member")));
    }
    let graph = run.topology().graph(&active_vertices, run.round().max(1));
    let working = graph.among(|vertex| active_vertices.binary_search(&vertex).is_ok());
    Some(match working.describe_parts() {
        Some(parts) => (
            Impact::Breaks,
            format!("the graph of run {name} falls into {parts}"),
        ),
        None => (
            Impact::Harmless,
            format!(
                "run {name} goes on with {}, whose graph stays connected",
                count(active_vertices.len(), "member")
            ),
        ),
    })
}

/// What a served model loses without `node`.
fn cost_to_serving(mut model: ServedModel, node: &NodeName) -> Option<(Impact, String)> {
    let mut there = model
        .servers
        .iter_mut()
        .filter(|s| s.node() == node)
        .peekable();
    there.peek()?;
    for server in there {
        server.state = crate::serving::ServerState::Draining;
    }
    let name = model.name;
    let holes = model.holes();
    let can_move = |server: &Server| server.state.serves() && !server.pinned;
    let hope = match model.servers.iter().any(can_move) {
        true => ", unless another server has room for them",
        false => "",
    };
    Some(match holes.is_empty() {
        true => (
            Impact::Harmless,
            format!("every block of {name} stays covered"),
        ),
        false => (
            Impact::Breaks,
            format!(
                "blocks {} of {name} lose their last server{hope}",
                list(holes)
            ),
        ),
    })
}
