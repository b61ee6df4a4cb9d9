//! The agent's one port, and the circuits that relays pass on to it. A connection's first byte
//! tells a lane from libp2p.
//!
//! The listener is ours because libp2p's sets `SO_REUSEPORT`, under which two agents would share a
//! port in silence.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::admission::within_limit;
use crate::pool::Pool;
use crate::transport::{Upgrader, Upgrading};
use crate::wire::Wire;
use crate::{ConnectError, Direction};

/// The most connections that are not yet admitted. Further ones wait in the kernel's queue.
const MAX_STRANGERS: usize = 512;
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone)]
pub(crate) struct Sorter {
    pub pool: Arc<Pool>,
    pub upgrader: Upgrader,
    pub swarm: mpsc::Sender<Upgrading>,
}

impl Sorter {
    pub async fn serve(self, listener: TcpListener, mut circuits: mpsc::Receiver<Wire>) {
        let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
        while let Ok(place) = strangers.clone().acquire_owned().await {
            let (wire, from) = tokio::select! {
                Some(circuit) = circuits.recv() => (Ok(circuit), "a relay".to_owned()),
                accepted = listener.accept() => match accepted {
                    Ok((socket, from)) => (Wire::tcp(socket), from.to_string()),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(500)).await;
                        continue;
                    }
                },
            };
            let sorter = self.clone();
            tokio::spawn(async move {
                if let Err(error) = async { sorter.sort(wire?, place).await }.await {
                    tracing::debug!("a connection from {from} ended: {error}");
                }
            });
        }
    }

    async fn sort(self, mut wire: Wire, place: OwnedSemaphorePermit) -> Result<(), ConnectError> {
        match within_limit(async { Ok(wire.peek().await?) }).await? {
            Some(TLS_HANDSHAKE) => self.pool.accept(wire).await?,
            Some(_) => {
                let upgrading = self.upgrader.upgrade(wire, Direction::Accepted);
                let arrival = upgrading.inspect(move |_| drop(place)).boxed();
                self.swarm.send(arrival).await.ok();
            }
            None => {}
        }
        Ok(())
    }
}
