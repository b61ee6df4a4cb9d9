//! The demo's fault: an agent is killed, and later started again.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use zwerm_core::cluster::NodeName;
use zwerm_core::diagnosis::{Finding, FindingKind, diagnose, is_healthy};

use super::scaffold::Scaffold;
use crate::commands::session::Session;
use crate::link::Wish;

/// Long enough to read what the console says of it.
pub const ABSENCE: Duration = Duration::from_secs(20);

pub fn kill(scaffold: &Scaffold, node: &NodeName) -> Result<()> {
    let index = node.as_str().strip_prefix('n').and_then(|n| n.parse().ok());
    let killed = index.and_then(|index| scaffold.cluster.kill(index));
    killed.with_context(|| format!("{node} has no agent of the demo's"))
}

/// Returns when that node's death is the first finding.
pub async fn diagnosis(session: &mut Session, node: &NodeName) -> Result<Finding> {
    let is_it = |f: &Finding| f.kind == FindingKind::NodeDown && f.nodes == [node.clone()];
    loop {
        match diagnose(&session.cluster_state)
            .into_iter()
            .next()
            .filter(is_it)
        {
            Some(finding) => return Ok(finding),
            None => session.next_cluster_state().await?,
        }
    }
}

/// Returns when the node is back in its work, and the cluster is healthy.
pub async fn revive(scaffold: &mut Scaffold) -> Result<()> {
    scaffold.start().await?;
    let session = &mut Session::begin(scaffold.link(Wish::ClusterStates)?).await?;
    while !is_healthy(&diagnose(&session.cluster_state)) {
        session.next_cluster_state().await?;
    }
    Ok(())
}

/// Kills each node that the console names, and starts the dead again when they have been missed.
pub async fn obey(scaffold: &mut Scaffold, mut victims: mpsc::Receiver<NodeName>) {
    let report = |result: Result<()>| result.unwrap_or_else(|error| tracing::error!("{error:#}"));
    let mut is_missed = false;
    loop {
        tokio::select! {
            Some(node) = victims.recv() => {
                report(kill(scaffold, &node));
                is_missed = true;
            }
            () = tokio::time::sleep(ABSENCE), if is_missed => {
                let revived = tokio::time::timeout(ABSENCE, revive(scaffold)).await;
                report(revived.context("the cluster is slow to recover").flatten());
                is_missed = false;
            }
            else => return,
        }
    }
}
