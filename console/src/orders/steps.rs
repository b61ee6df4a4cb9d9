//! Which steps or members a command about a run goes to.

use zwerm_core::averaging::{CancelScope, MemberStatus, StepChange, StepStatus, WaitKind};
use zwerm_core::cluster::{MemberName, NodeName, RunName, StepId, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::Action;
use zwerm_proto::{Failure, FailureKind};

use super::{Order, known_node, participants};

#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    Steps(Vec<StepId>),
    Run(RunName),
}

fn order(step: StepId, action: impl Fn(StepId) -> Action) -> Order {
    Order {
        target: step.node.clone(),
        action: action(step),
    }
}

pub fn trigger(
    cluster_state: &ClusterState,
    which: &Selection,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let one = |step| order(step, |step| Action::TriggerStep { step });
    Ok(select(cluster_state, which, within)?
        .into_iter()
        .map(one)
        .collect())
}

pub fn cancel(
    cluster_state: &ClusterState,
    which: &Selection,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let scope = match which {
        Selection::Steps(_) => CancelScope::Step,
        Selection::Run(_) => CancelScope::Group,
    };
    let one = |step| order(step, |step| Action::CancelStep { step, scope });
    Ok(select(cluster_state, which, within)?
        .into_iter()
        .map(one)
        .collect())
}

pub fn set(step: StepId, change: StepChange) -> Order {
    order(step, |step| Action::SetStep { step, change })
}

pub fn request(
    cluster_state: &ClusterState,
    run: &RunName,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let nodes = cluster_state.live().filter(|node| within(&node.name));
    let members = nodes.flat_map(|node| &node.averaging.members);
    let ask = |member: &MemberStatus| Order {
        target: member.id.node.clone(),
        action: Action::RequestAverage {
            member: member.id.clone(),
        },
    };
    let orders: Vec<_> = members.filter(|m| m.run == *run).map(ask).collect();
    match orders.is_empty() {
        true => Err(nothing_in(cluster_state, run, "no trainer attached")),
        false => Ok(orders),
    }
}

/// A member may be attached, or have vanished.
pub fn evict(
    cluster_state: &ClusterState,
    run: &RunName,
    members: &[MemberName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let mut known = Vec::new();
    for node in &cluster_state.nodes {
        let attached = node
            .averaging
            .members
            .iter()
            .filter(|member| member.run == *run);
        let departures = node.logbook.departures.iter();
        let vanished = departures.filter(|left| left.run == *run && left.vanished);
        known.extend(
            attached
                .map(|member| &member.name)
                .chain(vanished.map(|left| &left.member)),
        );
    }
    let steps = cluster_state
        .live()
        .flat_map(|node| &node.averaging.members)
        .filter_map(|own| own.step.as_ref());
    let lacks_quorum = |step: &&StepStatus| {
        step.wait
            .as_ref()
            .is_some_and(|wait| wait.kind == WaitKind::Quorum)
    };
    let stuck: Vec<_> = steps
        .filter(|step| step.run == *run)
        .filter(lacks_quorum)
        .collect();
    let order = |member: &MemberName| {
        // Its own agent is out of their reach, so one of those that wait for it is told.
        if let Some(step) = stuck.iter().find(|step| step.waiting_for.contains(member)) {
            return Ok(Order {
                target: participants(cluster_state, std::slice::from_ref(&step.node), &within)?
                    .remove(0),
                action: Action::Evict {
                    run: run.clone(),
                    member: member.clone(),
                },
            });
        }
        if known.is_empty() {
            return Err(nothing_in(cluster_state, run, "no member"));
        } else if !known.contains(&member) {
            let failure =
                FailureKind::Failed.because(format!("run \"{run}\" has no member {member}"));
            return Err(failure.hint(format!("its members are {}", list(&known))));
        }
        let (run, node, member) = (run.clone(), member.node(), member.clone());
        Ok(Order {
            target: participants(cluster_state, &[node], &within)?.remove(0),
            action: Action::Evict { run, member },
        })
    };
    members.iter().map(order).collect()
}

fn select(
    cluster_state: &ClusterState,
    which: &Selection,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<StepId>, Failure> {
    match which {
        Selection::Steps(ids) => {
            ids.iter()
                .try_for_each(|id| known_node(cluster_state, &id.node.name).map(drop))?;
            Ok(ids.clone())
        }
        Selection::Run(run) => {
            let chosen = |step: &&StepStatus| step.run == *run && within(&step.node);
            let ids: Vec<_> = cluster_state
                .steps()
                .filter(chosen)
                .map(|step| step.id.clone())
                .collect();
            if ids.is_empty() {
                Err(nothing_in(cluster_state, run, "no step under way"))
            } else {
                Ok(ids)
            }
        }
    }
}

fn nothing_in(cluster_state: &ClusterState, run: &RunName, lack: &str) -> Failure {
    let runs = cluster_state.runs();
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
