//! The agent's one port. A connection's first byte tells a lane from libp2p.
//!
//! The listener is ours because libp2p's sets `SO_REUSEPORT`, under which two agents would share a
//! port in silence.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::ConnectError;
use crate::admission::within_limit;
use crate::lane::tune;
use crate::pool::Pool;

/// The most connections that are not yet admitted. Further ones wait in the kernel's queue.
const MAX_STRANGERS: usize = 512;
const TLS_HANDSHAKE: u8 = 0x16;

/// A connection, and its place among the strangers.
pub(crate) type Arrival = (TcpStream, OwnedSemaphorePermit);

pub(crate) async fn serve(listener: TcpListener, pool: Arc<Pool>, swarm: mpsc::Sender<Arrival>) {
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    while let Ok(permit) = strangers.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((socket, from)) => {
                let sorting = sort((socket, permit), pool.clone(), swarm.clone());
                tokio::spawn(async move {
                    if let Err(error) = sorting.await {
                        tracing::debug!("a connection from {from} ended: {error}");
                    }
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

async fn sort(
    (socket, permit): Arrival,
    pool: Arc<Pool>,
    swarm: mpsc::Sender<Arrival>,
) -> Result<(), ConnectError> {
    tune(&socket)?;
    let mut first = [0];
    within_limit(async { Ok(socket.peek(&mut first).await?) }).await?;
    match first {
        [TLS_HANDSHAKE] => pool.accept(socket).await?,
        _ => drop(swarm.send((socket, permit)).await),
    }
    Ok(())
}
