//! Which nodes a command about a served model goes to.

use zwerm_core::cluster::{ModelName, NodeId, NodeName, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::serving::{Placement, ServerState};
use zwerm_proto::command::{Action, ServeDeed};
use zwerm_proto::{Failure, FailureKind};

use super::{Order, each, participants, workers};

pub fn orders(
    cluster_state: &ClusterState,
    deed: &ServeDeed,
    named: &[NodeName],
    within: impl Fn(&NodeName) -> bool,
) -> Result<Vec<Order>, Failure> {
    let mut targets = match deed {
        ServeDeed::Start(_) => workers(cluster_state, named, within)?,
        _ => participants(cluster_state, named, within)?,
    };
    match deed {
        ServeDeed::Stop { model, .. }
        | ServeDeed::Drain { model }
        | ServeDeed::Rebalance { model } => {
            let mut servers = cluster_state.model(model).servers;
            servers.retain(|server| server.state != ServerState::Offline);
            targets.retain(|node| servers.iter().any(|server| server.id.node == *node));
            if let ServeDeed::Rebalance { .. } = deed {
                targets.sort_by_key(|node| Some(&node.name) != Placement::leader(&servers));
                targets.truncate(1);
            }
            if targets.is_empty() {
                return Err(unserved(cluster_state, model, named));
            }
        }
        ServeDeed::Listen(listen) if cluster_state.model(&listen.model).servers.is_empty() => {
            return Err(unserved(cluster_state, &listen.model, &[]));
        }
        _ => {}
    }
    Ok(each(targets, &Action::Serve { deed: deed.clone() }))
}

/// Unless it is named: a node that has had the model's requests, and so has its head, or else one
/// with its first blocks.
pub fn entry(
    cluster_state: &ClusterState,
    model: &ModelName,
    via: Option<&NodeName>,
    within: impl Fn(&NodeName) -> bool,
) -> Result<NodeId, Failure> {
    let served = cluster_state.model(model);
    let entered = served
        .requests
        .iter()
        .filter(|r| r.tokens > 0)
        .map(|r| &r.id.node);
    let holders = served
        .servers
        .iter()
        .filter(|s| s.state.counts())
        .map(|s| &s.id.node);
    let up = workers(cluster_state, via.cloned().as_slice(), within)?;
    let best = entered
        .chain(holders)
        .find(|node| up.contains(node))
        .or(up.first());
    (best.filter(|_| !served.servers.is_empty()).cloned())
        .ok_or_else(|| unserved(cluster_state, model, &[]))
}

fn unserved(cluster_state: &ClusterState, model: &ModelName, named: &[NodeName]) -> Failure {
    let place = if named.is_empty() {
        "any node that is up".to_owned()
    } else {
        list(named)
    };
    let failure = FailureKind::Failed.because(format!("{model} is not served on {place}"));
    match cluster_state.models() {
        models if models.iter().all(|other| other.name == model) => {
            failure.hint("see `zwerm serve status`, and `zwerm serve start`")
        }
        models => failure.hint(format!(
            "the models are {}",
            list(models.iter().map(|m| m.name))
        )),
    }
}
