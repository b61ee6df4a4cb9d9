//! Writes a queue of messages as frames, with as few writes as their pace allows.

use std::io;

use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use zwerm_proto::frame::Encoding::Cbor;

/// Frames that are waiting are sent together, up to about this many bytes.
const BATCH: usize = 256 << 10;

/// Returns when the queue ends.
pub async fn write_all(
    writer: &mut (impl AsyncWrite + Unpin),
    messages: &mut mpsc::Receiver<impl Serialize>,
) -> io::Result<()> {
    while let Some(first) = messages.recv().await {
        let mut batch = Vec::with_capacity(1_024);
        Cbor.frame(&first, &mut batch)?;
        while batch.len() < BATCH
            && let Ok(next) = messages.try_recv()
        {
            Cbor.frame(&next, &mut batch)?;
        }
        writer.write_all(&batch).await?;
        writer.flush().await?;
    }
    Ok(())
}
