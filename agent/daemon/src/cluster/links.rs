//! Services' messages to other nodes: in order, on one lasting channel to each.
//!
//! A call costs a new stream and its negotiation, which a round of two dozen messages cannot
//! afford. The rules repeat whatever matters, so a message that cannot be sent is dropped.

use std::sync::Arc;

use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::NodeName;
use zwerm_net::ConnectError;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Purpose, ServiceMessage};

use super::Cluster;

const QUEUE: usize = 4_096;
/// Messages that are waiting are sent together, up to about this many bytes.
const BATCH: usize = 64 << 10;

pub struct Link {
    queue: mpsc::Sender<ServiceMessage>,
    _writer: AbortOnDropHandle<()>,
}

impl Cluster {
    pub fn send(self: &Arc<Self>, to: &NodeName, message: ServiceMessage) {
        let links = &mut self.state.lock().links;
        if links.get(to).is_none_or(|link| link.queue.is_closed()) {
            let (queue, messages) = mpsc::channel(QUEUE);
            let (cluster, node) = (self.clone(), to.clone());
            let writer = tokio::spawn(async move {
                if let Err(error) = cluster.carry(&node, messages).await {
                    tracing::debug!("messages to {node} were dropped: {error}");
                }
            });
            links.insert(
                to.clone(),
                Link {
                    queue,
                    _writer: AbortOnDropHandle::new(writer),
                },
            );
        }
        links[to].queue.try_send(message).ok();
    }

    async fn carry(
        &self,
        to: &NodeName,
        mut messages: mpsc::Receiver<ServiceMessage>,
    ) -> Result<(), ConnectError> {
        let addresses = || self.addresses(to);
        let mut channel = self
            .endpoint
            .open(to, addresses, LaneClass::Control, &Purpose::Messages)
            .await?;
        while let Some(first) = messages.recv().await {
            let mut batch = Vec::with_capacity(1_024);
            Cbor.frame(&first, &mut batch)?;
            while batch.len() < BATCH
                && let Ok(next) = messages.try_recv()
            {
                Cbor.frame(&next, &mut batch)?;
            }
            channel.lane.write_all(&batch).await?;
            channel.lane.flush().await?;
        }
        Ok(())
    }
}
