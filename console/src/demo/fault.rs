//! The demo's fault: an agent is killed, and later started again.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use zwerm_core::cluster::NodeName;
use zwerm_core::diagnosis::{Finding, FindingKind, diagnose, is_healthy};

use super::cluster::DemoCluster;
use crate::client::Session;

/// How long a killed agent stays down: long enough to read what the console says of it.
pub const DOWNTIME: Duration = Duration::from_secs(20);

/// Waits until the first finding says that this node is down, and returns that finding.
pub async fn await_finding(session: &mut Session, node: &NodeName) -> Result<Finding> {
    let is_about_node = |finding: &Finding| {
        finding.kind == FindingKind::NodeDown && finding.nodes == [node.clone()]
    };
    loop {
        match diagnose(&session.cluster_state)
            .into_iter()
            .next()
            .filter(is_about_node)
        {
            Some(finding) => return Ok(finding),
            None => session.next_cluster_state().await?,
        }
    }
}

/// Restarts the dead agents, and waits until the cluster is healthy.
pub async fn restart(cluster: &mut DemoCluster) -> Result<()> {
    cluster.start().await?;
    let mut session = cluster.session().await?;
    while !is_healthy(&diagnose(&session.cluster_state)) {
        session.next_cluster_state().await?;
    }
    Ok(())
}

/// Kills each node that the UI names, and restarts the dead agents [`DOWNTIME`] after the last
/// kill.
pub async fn kill_on_request(cluster: &mut DemoCluster, mut requests: mpsc::Receiver<NodeName>) {
    let mut has_dead_agent = false;
    loop {
        let result = tokio::select! {
            Some(node) = requests.recv() => {
                has_dead_agent = true;
                cluster.kill(&node)
            }
            () = tokio::time::sleep(DOWNTIME), if has_dead_agent => {
                has_dead_agent = false;
                let restarted = tokio::time::timeout(DOWNTIME, restart(cluster)).await;
                restarted.context("the cluster is slow to recover").flatten()
            }
            else => return,
        };
        if let Err(error) = result {
            tracing::error!("{error:#}");
        }
    }
}
