//! Findings about nodes that do not answer, or that an operator has drained.

use super::{ClusterState, Finding, FindingKind, NodeInfo, Remedy, Severity, links};
use crate::cluster::{NodeName, NodeState, Silence, list};

/// If more nodes than this are down together, they are assumed to have one cause, and get one
/// finding.
const MAX_SEPARATE: usize = 4;

/// The findings for the nodes that are down or suspect, merged where they seem to have one cause,
/// and a note for each drained node.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let (drained, working): (Vec<_>, Vec<_>) =
        (cluster.nodes.iter()).partition(|node| cluster.drains.contains_key(&node.name));
    let mut absent = working;
    absent.retain(|node| node.state != NodeState::Up);
    let mut findings = match isolation_finding(cluster, &absent) {
        Some(finding) => vec![finding],
        None => {
            let (down, suspect): (Vec<_>, Vec<_>) =
                (absent.into_iter()).partition(|node| node.state == NodeState::Down);
            let (stranded, down): (Vec<_>, Vec<_>) =
                (down.into_iter()).partition(|node| lost_relays(cluster, node).is_some());
            let mut findings = merge_if_many(cluster, &down, "are down");
            for node in stranded {
                let relays = lost_relays(cluster, node).unwrap_or_default();
                let effect = unreachable_by_relay(cluster, node, relays);
                match findings.iter_mut().find(|f| f.nodes.contains(&relays[0])) {
                    Some(cause) => cause.effects.push(effect),
                    None => findings.push(effect),
                }
            }
            findings.extend(merge_if_many(cluster, &suspect, "have fallen silent"));
            findings
        }
    };
    findings.extend(drained.into_iter().map(|node| drain_finding(cluster, node)));
    findings
}

/// The finding that the viewing agent is cut off, if all the other nodes seem to be.
fn isolation_finding(cluster: &ClusterState, absent: &[&NodeInfo]) -> Option<Finding> {
    let is_cut_off = |node: &&NodeInfo| node.reason.as_deref() == Some(Silence::CutOff.reason());
    let via = &cluster.via;
    (cluster.up().count() == 1 && absent.len() > 1 && absent.iter().all(is_cut_off)).then(|| {
        let names = absent.iter().map(|node| node.name.clone());
        let text = format!(
            "{via} is cut off: it reaches none of {}",
            list(names.clone())
        );
        let remedy = format!("check the network of {via}; another agent can show the rest");
        Finding::new(format!("node:{via}"), FindingKind::NodeDown, text, remedy)
            .with_severity(Severity::Grave)
            .on([via.clone()])
            .on(names)
    })
}

/// The node's relays, if the viewing agent needs a relay to reach the node, and all of them are
/// down.
fn lost_relays<'a>(cluster: &ClusterState, node: &'a NodeInfo) -> Option<&'a [NodeName]> {
    cluster
        .node(&cluster.via)?
        .summary
        .as_ref()?
        .relays
        .as_ref()?;
    let relays = node.summary.as_ref()?.relays.as_deref()?;
    let is_down = |relay| {
        cluster
            .node(relay)
            .is_some_and(|r| r.state == NodeState::Down)
    };
    (!relays.is_empty() && relays.iter().all(is_down)).then_some(relays)
}

/// The finding for a node that has no relay left.
fn unreachable_by_relay(cluster: &ClusterState, node: &NodeInfo, relays: &[NodeName]) -> Finding {
    let name = &node.name;
    let via = &cluster.via;
    let text = format!("{via} has no relay by which to reach {name}");
    let remedy = format!(
        "bring {} back, or add a node that both can dial",
        list(relays)
    );
    Finding::new(format!("node:{name}"), FindingKind::NodeDown, text, remedy)
        .with_severity(Severity::Grave)
        .on([name.clone()])
}

/// A finding for each of `nodes`, or a single finding if there are more than [`MAX_SEPARATE`].
fn merge_if_many(cluster: &ClusterState, nodes: &[&NodeInfo], state: &str) -> Vec<Finding> {
    let each = nodes
        .iter()
        .take(MAX_SEPARATE)
        .map(|node| absence_finding(cluster, node));
    let each: Vec<_> = each.collect();
    if nodes.len() <= MAX_SEPARATE {
        return each;
    }
    let names = nodes.iter().map(|node| node.name.clone());
    let text = format!("{} nodes {state}: {}", nodes.len(), list(names.clone()));
    let remedy = "check what they share, such as a switch or power; `zwerm nodes` lists them";
    let id = format!("nodes:{}", nodes[0].state.as_str());
    let finding = Finding::new(id, each[0].kind, text, remedy).with_severity(each[0].severity);
    vec![
        finding
            .on(names)
            .with_remedies([Remedy::ShowNodes])
            .with_evidence(each.into_iter().map(|one| one.text)),
    ]
}

/// The finding for one node that is suspect or down.
fn absence_finding(cluster: &ClusterState, node: &NodeInfo) -> Finding {
    let name = &node.name;
    let via = &cluster.via;
    let finding = |kind, text: String, remedy: String| {
        Finding::new(format!("node:{name}"), kind, text, remedy).on([name.clone()])
    };
    if node.state != NodeState::Down {
        let silence = (node.silent_for).map_or("yet".to_owned(), |span| format!("for {span}"));
        return finding(
            FindingKind::NodeSuspect,
            format!("{name} has not been heard from {silence}"),
            "if it stays silent it is counted down, and runs go on without it".to_owned(),
        );
    }
    let witnesses = links::witnesses(cluster, node);
    let mut actions = vec![Remedy::ShowEvents(vec![name.clone()])];
    match witnesses.is_empty() {
        true => actions.push(Remedy::Drain(name.clone())),
        false => actions.push(Remedy::Doctor),
    }
    let reason = node.reason.as_deref().unwrap_or("it does not answer");
    let since = (node.silent_for).map_or(String::new(), |span| format!(" (silent for {span})"));
    let (text, remedy) = match witnesses.is_empty() {
        false => (
            format!(
                "{name} is down to {via}, but {} can still reach it",
                list(witnesses)
            ),
            format!("check the route and the firewall between {name} and {via}, both ways"),
        ),
        true => (
            format!("{name} is down: {reason}{since}"),
            match Silence::of(reason) {
                Some(Silence::Frozen) => {
                    format!("resume zwermd there (`kill -CONT`) or restart it: {name} rejoins")
                }
                Some(Silence::CutOff) => {
                    format!("check its power and its network: {name} rejoins by itself")
                }
                _ => {
                    let stores = cluster.stores_at(name).into_iter().cloned();
                    actions.extend(stores.map(Remedy::CloseStore));
                    actions.push(Remedy::Forget(name.clone()));
                    let close = |store| format!("`zwerm store close {store}`, then ");
                    let first: String = cluster.stores_at(name).into_iter().map(close).collect();
                    let forget = format!("{first}`zwerm node forget {name}`");
                    format!(
                        "start zwermd there, or with `zwerm up`; if it is gone for good, {forget}"
                    )
                }
            },
        ),
    };
    finding(FindingKind::NodeDown, text, remedy)
        .with_severity(Severity::Grave)
        .with_remedies(actions)
}

fn drain_finding(cluster: &ClusterState, node: &NodeInfo) -> Finding {
    let name = &node.name;
    let by = &cluster.drains[&node.name];
    let state = match (node.state, node.work()) {
        (NodeState::Down, _) => "is drained, and down".to_owned(),
        (_, work) if work.is_empty() => "is drained".to_owned(),
        (_, work) => format!("is being drained, and still has {}", list(work)),
    };
    let text = format!("{name} {state}: {by} took it out");
    let remedy = format!("`zwerm node resume {name}` takes it back");
    Finding::new(
        format!("drain:{name}"),
        FindingKind::NodeDrained,
        text,
        remedy,
    )
    .with_severity(Severity::Note)
    .with_remedies([Remedy::ShowNode(name.clone()), Remedy::Resume(name.clone())])
    .on([name.clone()])
}
