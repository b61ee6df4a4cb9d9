//! Findings about broken links between nodes that are up.
//!
//! Start at [`cuts`]. A *cut* is a pair of nodes that cannot exchange with each other.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterState, Finding, FindingKind, NodeInfo, Remedy};
use crate::averaging::{Cut, MemberRole};
use crate::cluster::{Duration, NodeName, NodeState, list};

/// The silence after which every node that has lost a node has announced so. If the silent node's
/// summary is still fresh then, other nodes must be passing it on.
const SETTLED: Duration = Duration::from_secs(7);
/// How long a failed probe stays a finding.
const RECENT_PROBE: Duration = Duration::from_secs(600);

/// The nodes that `node` sends heartbeats to, and counts as down.
fn unheard(node: &NodeInfo) -> &[NodeName] {
    (node.summary.as_ref()).map_or(&[], |summary| &summary.unheard)
}

/// The nodes that still reach a node which is down to the viewing agent.
pub(super) fn witnesses<'a>(cluster: &'a ClusterState, node: &NodeInfo) -> Vec<&'a NodeName> {
    // Summaries come more rarely in a larger cluster.
    let limit = (SETTLED * 0.5).max(Duration::from_millis(500) * cluster.nodes.len() as f64);
    let is_fresh = |age: Duration| age < limit && Some(age + SETTLED * 0.5) < node.silent_for;
    let fresh = node.summary_age.is_some_and(is_fresh);
    if node.state != NodeState::Down || node.silent_for < Some(SETTLED) || !fresh {
        return Vec::new();
    }
    let reaches = |other: &&NodeInfo| {
        let mut members = other.averaging.members.iter();
        other.name != cluster.via
            && !unheard(other).contains(&node.name)
            && members.all(|member| !member.cuts.contains_key(&node.name))
    };
    cluster.up().filter(reaches).map(|n| &n.name).collect()
}

/// The findings about cuts. Both ends may report the same cut, so each cut is listed once, under
/// the end that has the most cuts.
pub(super) fn cuts(cluster: &ClusterState) -> Vec<Finding> {
    let is_client = |node| {
        let members = cluster.node(node).map_or(&[][..], |n| &n.averaging.members);
        !members.is_empty() && members.iter().all(|m| m.role == MemberRole::Client)
    };
    let mut ends = BTreeMap::<&NodeName, (Cut, BTreeSet<_>)>::new();
    for node in cluster.up() {
        let of_runs = node.averaging.members.iter().flat_map(|m| &m.cuts);
        // Silence counts only if both ends report it. A single end may just be late in hearing that
        // the other is back.
        let is_mutual = |other: &&NodeName| {
            cluster
                .node(other)
                .is_some_and(|o| unheard(o).contains(&node.name))
        };
        let silent = unheard(node).iter().filter(is_mutual);
        for (other, &cut) in of_runs.chain(silent.map(|other| (other, &Cut::Silent))) {
            if cluster.is_up(other) && !(is_client(other) && is_client(&node.name)) {
                let (_, theirs) = ends.entry(other).or_insert((cut, BTreeSet::new()));
                theirs.insert(&node.name);
            }
        }
    }
    let mut findings = Vec::new();
    while let Some((&node, _)) = ends.iter().max_by_key(|(_, (_, others))| others.len())
        && let Some((cut, others)) = ends.remove(node)
    {
        ends.retain(|_, (_, theirs)| {
            theirs.remove(node);
            !theirs.is_empty()
        });
        findings.push(finding(node, cut, others));
    }
    if findings.is_empty() {
        findings.extend(failed_probes(cluster));
    }
    findings
}

/// One finding for all the recent probes that moved no bytes between two nodes that are up.
fn failed_probes(cluster: &ClusterState) -> Option<Finding> {
    let probes = cluster.link_rates().into_iter();
    let failed =
        probes.filter(|link| link.rate.is_none() && link.from < link.to && link.age < RECENT_PROBE);
    let ends = failed.map(|link| [link.from, link.to].map(|place| &cluster.nodes[place].name));
    let pairs: Vec<_> = ends
        .filter(|ends| ends.iter().all(|end| cluster.is_up(end)))
        .collect();
    let named = list(pairs.iter().map(|[one, other]| format!("{one} to {other}")));
    let text = format!("a probe could move no bytes from {named}");
    let remedy = "look for a firewall or an MTU mismatch between them; another probe clears this";
    let finding = Finding::new("cut:probes".to_owned(), FindingKind::LinkCut, text, remedy)
        .on(pairs.iter().flatten().map(|&node| node.clone()))
        .with_remedies([Remedy::ProbeLinks, Remedy::Doctor]);
    (!pairs.is_empty()).then_some(finding)
}

/// The finding for a cut between `node` and each of `others`.
fn finding(node: &NodeName, cut: Cut, others: BTreeSet<&NodeName>) -> Finding {
    let named = list(&others);
    let (kind, text, remedy) = match cut {
        Cut::Flapping => (
            FindingKind::NodeFlapping,
            format!("{node} keeps coming and going, and runs leave it out for now"),
            format!("check {node}'s network, power and memory: it is taken back once it stays up"),
        ),
        Cut::Lanes => (
            FindingKind::LinkCut,
            format!("tensors do not pass between {node} and {named}, though heartbeats do"),
            "look for a firewall or an MTU mismatch between them; runs go round it and try again later".to_owned(),
        ),
        Cut::Silent => (
            FindingKind::LinkCut,
            format!("{node} is up, and {named} cannot reach it"),
            "check the route and the firewall between them, both ways; runs go round it by a third node".to_owned(),
        ),
    };
    let others = others.into_iter().filter(|_| cut != Cut::Flapping);
    Finding::new(format!("cut:{node}"), kind, text, remedy)
        .on([node].into_iter().chain(others).cloned())
        .with_remedies([Remedy::ShowNode(node.clone()), Remedy::Doctor])
}
