//! Accepts connections on the agent's one port, and circuits from relays. A connection's first byte
//! decides whether it is a lane or libp2p.
//!
//! libp2p's own listener is not used, because it sets `SO_REUSEPORT`. Two agents would then share a
//! port without any error.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::admission::with_handshake_timeout;
use crate::pool::Pool;
use crate::raw_stream::RawStream;
use crate::transport::{Upgrader, Upgrading};
use crate::{ConnectError, Direction};

/// The most connections that are not yet admitted. Further connections wait in the kernel's queue.
const MAX_PENDING_HANDSHAKES: usize = 512;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(500);
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone)]
pub(crate) struct Acceptor {
    pub pool: Arc<Pool>,
    pub upgrader: Upgrader,
    /// The queue that hands libp2p connections to the swarm's task, which runs their handshakes.
    pub upgrade_sender: mpsc::Sender<Upgrading>,
}

impl Acceptor {
    /// Accepts TCP connections and circuits, and dispatches each in a task of its own.
    pub async fn serve(self, listener: TcpListener, mut circuits: mpsc::Receiver<RawStream>) {
        let handshake_slots = Arc::new(Semaphore::new(MAX_PENDING_HANDSHAKES));
        while let Ok(slot) = handshake_slots.clone().acquire_owned().await {
            let (raw, from) = tokio::select! {
                Some(circuit) = circuits.recv() => (Ok(circuit), "a relay".to_owned()),
                accepted = listener.accept() => match accepted {
                    Ok((socket, from)) => (RawStream::tcp(socket), from.to_string()),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                        continue;
                    }
                },
            };
            let acceptor = self.clone();
            tokio::spawn(async move {
                if let Err(error) = async { acceptor.dispatch(raw?, slot).await }.await {
                    tracing::debug!("a connection from {from} ended: {error}");
                }
            });
        }
    }

    /// Hands a new connection to the lane pool or to the swarm. `slot` is held until admission
    /// ends.
    async fn dispatch(
        self,
        mut raw: RawStream,
        slot: OwnedSemaphorePermit,
    ) -> Result<(), ConnectError> {
        match with_handshake_timeout(async { Ok(raw.peek().await?) }).await? {
            Some(TLS_HANDSHAKE) => self.pool.accept(raw).await?,
            Some(_) => {
                let upgrading = self.upgrader.upgrade(raw, Direction::Accepted);
                let upgrade = async move {
                    let upgraded = upgrading.await;
                    drop(slot);
                    upgraded
                };
                self.upgrade_sender.send(upgrade.boxed()).await.ok();
            }
            None => {}
        }
        Ok(())
    }
}
