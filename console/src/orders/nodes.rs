//! Which nodes take part in something, and the orders that are about nodes themselves.

use zwerm_core::cluster::{NodeId, NodeName, NodeState, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};
use zwerm_proto::command::{Action, MAX_PROBED, NodeDeed};
use zwerm_proto::{Failure, FailureKind};

use super::Order;

pub fn find_node<'a>(
    cluster_state: &'a ClusterState,
    name: &NodeName,
) -> Result<&'a NodeInfo, Failure> {
    cluster_state.node(name).ok_or_else(|| {
        let failure = FailureKind::Failed.because(format!("there is no node {name}"));
        failure.hint(format!(
            "the nodes are {}",
            list(cluster_state.nodes.iter().map(|node| &node.name))
        ))
    })
}

/// It must not be down.
pub fn known_node(cluster_state: &ClusterState, name: &NodeName) -> Result<NodeId, Failure> {
    let node = find_node(cluster_state, name)?;
    node.id()
        .filter(|_| node.state != NodeState::Down)
        .ok_or_else(|| {
            FailureKind::Unreachable
                .because(format!("{name} is down"))
                .hint("`zwerm why` says what became of it")
        })
}

pub fn participants(
    cluster_state: &ClusterState,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<NodeId>, Failure> {
    if let Some(other) = named.iter().find(|node| !within(node)) {
        let text = format!(
            "the socket of {} commands that node alone, not {other}",
            cluster_state.via
        );
        return Err(FailureKind::Denied
            .because(text)
            .hint("use an operator's --context"));
    }
    let mut names: Vec<_> = match named {
        [] => cluster_state
            .up()
            .map(|node| &node.name)
            .filter(|node| within(node))
            .collect(),
        named => named.iter().collect(),
    };
    names.sort();
    names.dedup();
    names
        .into_iter()
        .map(|name| known_node(cluster_state, name))
        .collect()
}

/// For new work. A drained node that is named is left to refuse it.
pub fn workers(
    cluster_state: &ClusterState,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<NodeId>, Failure> {
    let mut nodes = participants(cluster_state, named, within)?;
    nodes.retain(|node| !named.is_empty() || !cluster_state.drains.contains_key(&node.name));
    match nodes.is_empty() {
        true => Err(FailureKind::Failed
            .because("every node that is up is drained")
            .hint("`zwerm node resume NODE` takes one back")),
        false => Ok(nodes),
    }
}

/// Any agent can write the record, so the node itself need not be up.
pub fn decide(
    cluster_state: &ClusterState,
    deed: NodeDeed,
    name: &NodeName,
    within: impl Fn(&NodeName) -> bool,
) -> Result<Order, Failure> {
    let node = find_node(cluster_state, name)?;
    if !within(name) {
        participants(cluster_state, std::slice::from_ref(name), within)?;
    }
    if deed == NodeDeed::Forget && node.state != NodeState::Down {
        let failure = FailureKind::Failed.because(format!("{name} is not down"));
        return Err(failure.hint(format!(
            "`zwerm node drain {name}`, and stop its agent first"
        )));
    }
    if deed == NodeDeed::Forget
        && let Some(store) = cluster_state.stores_at(name).first()
    {
        let failure = FailureKind::Failed.because(format!("{name} is the home of store {store}"));
        return Err(failure.hint(format!("`zwerm store close {store}` gives that up")));
    }
    let (target, node) = (known_node(cluster_state, &cluster_state.via)?, name.clone());
    let action = Action::Node { deed, node };
    Ok(Order { target, action })
}

/// Each pair is probed by one of its ends. Where there are too many, each node takes a sample that
/// is spread over the others.
pub fn probe(nodes: Vec<NodeId>) -> Result<Vec<Order>, Failure> {
    let (count, half) = (nodes.len(), nodes.len() / 2);
    if count < 2 {
        let failure = FailureKind::Failed.because("a probe of pairs needs two nodes that are up");
        return Err(failure.hint("name two or more; an agent's socket commands only its own"));
    }
    let order = |(index, target): (usize, &NodeId)| {
        let offsets = (1..=half).step_by(half.div_ceil(MAX_PROBED));
        let own = offsets.filter(|offset| 2 * offset < count || index < half);
        let peers: Vec<_> = own
            .map(|by| nodes[(index + by) % count].name.clone())
            .collect();
        let target = target.clone();
        (!peers.is_empty()).then_some(Order {
            target,
            action: Action::ProbeLinks { peers },
        })
    };
    Ok(nodes.iter().enumerate().filter_map(order).collect())
}
