//! Tells a frozen agent from a machine that is gone, by opening a TCP connection to its port:
//! the kernel still accepts connections for a frozen process.
//!
//! A *probe* here is that connection, and not a test of link speeds.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::select_ok;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use zwerm_core::cluster::{HealthChange, NodeName, NodeState, Silence};

use super::addresses::AddressBook;
use super::health::HealthMonitor;
use super::local_node::LocalNode;
use super::observer::Observer;

const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_CONCURRENT: usize = 64;
/// A node that falls silent while this many wait is not probed.
const MAX_QUEUED: usize = 1_024;

/// Probes a node once each time that it goes down. Repeats would fill a frozen agent's backlog.
pub struct TcpProbe {
    queue: mpsc::Sender<NodeName>,
}

impl TcpProbe {
    /// Starts the task that probes silent nodes, and tells the failure detector what it finds.
    pub fn start(
        local: &Arc<LocalNode>,
        health: &Arc<HealthMonitor>,
        addresses: &Arc<AddressBook>,
    ) -> Arc<Self> {
        let (queue, mut silent) = mpsc::channel::<NodeName>(MAX_QUEUED);
        let local = local.clone();
        let health = health.clone();
        let addresses = addresses.clone();
        tokio::spawn(async move {
            let explain = async |node: NodeName| {
                if let Some(reason) = probe(&addresses, &node).await {
                    health.feed_detector(|detector| detector.explain(&node, reason));
                    local.observers.notify_subscribers();
                }
            };
            let nodes = futures::stream::poll_fn(|cx| silent.poll_recv(cx));
            nodes.for_each_concurrent(MAX_CONCURRENT, explain).await;
        });
        Arc::new(Self { queue })
    }
}

impl Observer for TcpProbe {
    fn health_changed(&self, change: &HealthChange) {
        let is_silent = change.reason.as_deref().and_then(Silence::of).is_some();
        if change.state == NodeState::Down && is_silent {
            self.queue.try_send(change.node.name.clone()).ok();
        }
    }
}

/// Returns why the node is silent, or `None` if it has no port that can be reached.
async fn probe(address_book: &AddressBook, node: &NodeName) -> Option<&'static str> {
    let addresses = address_book.of(node);
    if addresses.is_empty() || address_book.reachability.is_behind_nat(node) {
        return None;
    }
    let attempts = addresses.into_iter().map(TcpStream::connect).map(Box::pin);
    Some(
        match tokio::time::timeout(TIMEOUT, select_ok(attempts)).await {
            Ok(Ok(_)) => Silence::Frozen.reason(),
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                "its agent is not running (nothing listens on its port)"
            }
            _ => Silence::CutOff.reason(),
        },
    )
}
