//! Adds the evidence that goes with any finding: the state of its nodes, and what its run waits
//! for.

use super::{ClusterState, Finding, FindingKind, NodeInfo, Run};
use crate::cluster::{Duration, NodeState, RunName, sanitize};

/// The most nodes, and the most steps, that are described for one finding.
const MAX_DESCRIBED: usize = 3;
/// A node that is up may be silent this long between two heartbeats.
const NORMAL_SILENCE: Duration = Duration::from_millis(1_500);

/// Adds the state of the finding's first nodes to its evidence and, if it is about a wait, what the
/// run's steps wait for.
pub(super) fn complete(cluster: &ClusterState, runs: &[Run], finding: &mut Finding) {
    let run = finding.run.as_ref();
    let nodes = finding.nodes.iter().filter_map(|name| cluster.node(name));
    let mut facts: Vec<_> = nodes
        .take(MAX_DESCRIBED)
        .map(|node| describe_node(node, run))
        .collect();
    if matches!(
        finding.kind,
        FindingKind::LongWait | FindingKind::Retrying | FindingKind::AwaitingTrigger
    ) {
        let steps = (runs.iter().filter(|own| Some(own.name) == run)).flat_map(Run::steps);
        let waits = steps.filter_map(|step| {
            let wait = step.wait.as_ref()?;
            let name = &step.member;
            let text = format!("{name} has waited {} for {}", wait.seconds, wait.text);
            (!step.is_ahead_of_time()).then_some(text)
        });
        facts.extend(waits.take(MAX_DESCRIBED));
    }
    (finding.evidence).extend(facts.iter().map(|fact| sanitize(fact)));
}

/// Describes when a node's agent was last heard, and when the node last had a round. Together these
/// tell a dead node from a hung or slow node.
fn describe_node(node: &NodeInfo, run: Option<&RunName>) -> String {
    let mut text = match node.silent_for {
        Some(silence) if node.state == NodeState::Up && silence < NORMAL_SILENCE => {
            format!("{}: its agent answers", node.name)
        }
        Some(silence) => format!("{}: its agent was last heard {silence} ago", node.name),
        None => format!("{}: its agent has not been heard from", node.name),
    };
    let mut members = node.averaging.members.iter();
    if let Some(member) = members.find(|member| run.is_none_or(|run| member.run == *run)) {
        text += &match member.round_ago {
            Some(ago) => format!(
                "; it had round {} of run {} {} ago",
                member.round,
                member.run,
                ago + node.averaging_age
            ),
            None => format!("; it has had no round of run {}", member.run),
        };
    }
    if let Some(readings) = node.readings().filter(|_| node.state == NodeState::Up) {
        text += &format!("; CPU {}%", readings.cpu_percent);
        let gpus = readings.gpus.iter().flat_map(|gpus| &gpus.devices);
        if let Some(load) = gpus.filter_map(|gpu| gpu.load_percent).max() {
            text += &format!(", GPU {load}%");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_has_just_gone_down_is_not_said_to_answer() {
        let describe = |state| {
            let node = NodeInfo {
                silent_for: Some(Duration::from_millis(200)),
                ..NodeInfo::new("n3".parse().unwrap(), state)
            };
            describe_node(&node, None)
        };
        assert_eq!(describe(NodeState::Up), "n3: its agent answers");
        assert_eq!(
            describe(NodeState::Down),
            "n3: its agent was last heard 200ms ago"
        );
    }
}
