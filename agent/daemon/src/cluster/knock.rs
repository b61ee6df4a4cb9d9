//! Telling a frozen agent from a machine that is gone: the kernel still opens a frozen one's port.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::select_ok;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use zwerm_core::cluster::{NodeName, Silence};

use super::Cluster;

const LIMIT: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 64;

impl Cluster {
    /// Once for each fall: in time, knocks would fill the frozen agent's queue.
    pub(super) async fn keep_knocking(self: Arc<Self>, mut silent: mpsc::Receiver<NodeName>) {
        let nodes = futures::stream::poll_fn(|cx| silent.poll_recv(cx));
        nodes.for_each_concurrent(AT_ONCE, |n| self.knock(n)).await;
    }

    async fn knock(&self, node: NodeName) {
        let addresses = self.state.lock().addresses.of(&node);
        if addresses.is_empty() || self.state.lock().routing.is_hidden(&node) {
            return;
        }
        let knocks = addresses.into_iter().map(TcpStream::connect).map(Box::pin);
        let reason = match tokio::time::timeout(LIMIT, select_ok(knocks)).await {
            Ok(Ok(_)) => Silence::Frozen.reason(),
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                "its agent is not running (nothing listens on its port)"
            }
            _ => Silence::CutOff.reason(),
        };
        self.judge(|detector| detector.explain(&node, reason));
        self.changed.send_replace(());
    }
}
