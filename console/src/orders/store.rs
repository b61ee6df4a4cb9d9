//! Which node a command or a question about a store goes to.

use zwerm_core::cluster::{NodeId, NodeName, StoreName, list};
use zwerm_core::diagnosis::{ClusterState, StoreInfo};
use zwerm_proto::store::StoreDeed;
use zwerm_proto::{Failure, FailureKind};

use super::{find_node, known_node, participants};

pub fn find_store<'a>(
    cluster_state: &'a ClusterState,
    name: &StoreName,
) -> Result<StoreInfo<'a>, Failure> {
    cluster_state.store(name).ok_or_else(|| {
        let failure = FailureKind::Failed.because(format!("there is no store {name}"));
        match cluster_state.stores.is_empty() {
            true => failure.hint(format!(
                "`zwerm store open {name} --home {}` opens it",
                cluster_state.via
            )),
            false => failure.hint(format!(
                "the stores are {}",
                list(cluster_state.stores.iter().map(|store| &store.spec.name))
            )),
        }
    })
}

pub fn home(
    cluster_state: &ClusterState,
    name: &StoreName,
    within: impl Fn(&NodeName) -> bool,
) -> Result<NodeId, Failure> {
    let store = find_store(cluster_state, name)?;
    let home = &store.record.spec.home;
    if store.is_home_down {
        let failure = FailureKind::Unreachable.because(format!(
            "store {name} is unavailable: its home {home} is down"
        ));
        return Err(failure.hint(format!("start zwermd on {home}")));
    }
    Ok(participants(cluster_state, std::slice::from_ref(home), within)?.remove(0))
}

pub fn target(
    cluster_state: &ClusterState,
    deed: &StoreDeed,
    within: impl Fn(&NodeName) -> bool,
) -> Result<NodeId, Failure> {
    match deed {
        StoreDeed::Open { spec } => {
            (spec.on.iter()).try_for_each(|node| find_node(cluster_state, node).map(drop))?;
            Ok(participants(cluster_state, std::slice::from_ref(&spec.home), within)?.remove(0))
        }
        StoreDeed::Set { name, .. } | StoreDeed::Reset { name, .. } => {
            home(cluster_state, name, within)
        }
        // Any agent can close one, so a home that is gone for good is no obstacle.
        StoreDeed::Close { .. } | StoreDeed::Unknown => {
            known_node(cluster_state, &cluster_state.via)
        }
    }
}
