//! Findings about nodes that are up, and that others do not exchange with.

use std::collections::{BTreeMap, BTreeSet};

use super::findings::FindingKind;
use super::{Finding, NodePicture, Picture, Severity};
use crate::averaging::{Cut, MemberRole, MemberStatus};
use crate::cluster::{NodeName, NodeState, Span, list};

/// By this time all that have lost a node have said so, and the node's own word is still fresh
/// only if others have passed it on.
const SETTLED: Span = Span::secs(8);

/// For a node that is down to the viewing agent: the nodes of its runs that still reach it.
pub(super) fn witnesses<'a>(picture: &'a Picture, node: &NodePicture) -> Vec<&'a NodeName> {
    let fresh = node.summary_age.is_some_and(|age| age < SETTLED * 0.5);
    if node.state != NodeState::Down || node.silent_for < Some(SETTLED) || !fresh {
        return Vec::new();
    }
    let reaches = |member: &MemberStatus| {
        let shares_run = node
            .averaging
            .members
            .iter()
            .any(|its| its.run == member.run);
        shares_run && !member.cuts.contains_key(&node.name)
    };
    let others = picture
        .up()
        .filter(|other| other.name != picture.via)
        .filter(|other| other.averaging.members.iter().any(reaches));
    others.map(|other| &other.name).collect()
}

/// Both ends may report one cut. Each is given once, under the node that has the most.
pub(super) fn cuts(picture: &Picture) -> Vec<Finding> {
    let is_up = |node| picture.node(node).is_some_and(|n| n.state == NodeState::Up);
    let is_client = |node| {
        let members = picture.node(node).map_or(&[][..], |n| &n.averaging.members);
        members
            .iter()
            .all(|member| member.role == MemberRole::Client)
    };
    let mut ends = BTreeMap::<&NodeName, (Cut, BTreeSet<_>)>::new();
    for node in picture.up() {
        for (other, &cut) in node
            .averaging
            .members
            .iter()
            .flat_map(|member| &member.cuts)
        {
            if is_up(other) && !(is_client(other) && is_client(&node.name)) {
                ends.entry(other)
                    .or_insert((cut, BTreeSet::new()))
                    .1
                    .insert(&node.name);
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
    findings
}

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
            "check the route and the firewall between them; runs go round it by a third node".to_owned(),
        ),
    };
    Finding {
        id: format!("cut:{node}"),
        kind,
        severity: Severity::Warning,
        nodes: [node]
            .into_iter()
            .chain(others.into_iter().filter(|_| cut != Cut::Flapping))
            .cloned()
            .collect(),
        run: None,
        text,
        remedy,
    }
}
