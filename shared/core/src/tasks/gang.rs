//! Keeps the nodes of a gang in step, with no leader.
//!
//! A node whose command fails raises its *generation*, and the others follow it. No node starts a
//! generation until all are ready for it, so a new rendezvous never meets a process of the last.

use super::{Lifecycle, TaskState, TaskStatus};
use crate::cluster::NodeName;

/// Another node of the gang, with its part of the same launch if it has announced one.
pub type Peer<'a> = (&'a NodeName, Option<&'a TaskStatus>);

/// What a node must do because of a peer.
#[derive(Debug, PartialEq)]
pub enum Reaction {
    Restart { generation: u32, after: NodeName },
    Fail { after: NodeName },
}

/// What the peers' states call for, if anything. A node that is done still follows a restart.
pub fn reaction(own: &Lifecycle, peers: &[Peer]) -> Option<Reaction> {
    if matches!(own.outcome, Some(TaskState::Failed | TaskState::Stopped)) {
        return None;
    }
    let known = || {
        peers
            .iter()
            .filter_map(|(node, status)| Some((*node, (*status)?)))
    };
    let (node, newest) = known().max_by_key(|(_, status)| status.generation)?;
    let latest = newest.generation.max(own.generation);
    let has_failed = |status: &TaskStatus| status.state == TaskState::Failed;
    if let Some((node, _)) = known().find(|(_, it)| has_failed(it) && it.generation == latest) {
        let after = node.clone();
        return own.outcome.is_none().then_some(Reaction::Fail { after });
    }
    (newest.generation > own.generation).then(|| Reaction::Restart {
        generation: newest.generation,
        after: node.clone(),
    })
}

/// The peers that are not ready for this node's generation.
pub fn awaited<'a>(own: &Lifecycle, peers: &[Peer<'a>]) -> Vec<&'a NodeName> {
    let is_ready = |status: &TaskStatus| status.is_ready && status.generation == own.generation;
    let late = peers
        .iter()
        .filter(|(_, status)| !status.is_some_and(is_ready));
    late.map(|(node, _)| *node).collect()
}
