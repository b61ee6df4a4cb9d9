//! The protocol between an endpoint and the store's home, which is the same at both ends: numbered
//! batches of messages, each of which also acknowledges what has been received.

use std::cell::Cell;
use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Notify;
use tokio::time::timeout;
use zwerm_core::cluster::Duration;
use zwerm_net::{Lane, lane};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::frame::{MAX_FRAME, read_bytes};
use zwerm_proto::store::Batch;

const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// A lane that is silent for this long is closed, and the endpoint opens another.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(6);
/// The time allowed for the rest of a frame, once its first byte has arrived.
const FRAME_TIMEOUT: Duration = Duration::from_secs(120);
/// Fewer bytes than this are acknowledged only with the next batch or keep-alive.
const ACK_AFTER_BYTES: usize = 1 << 20;

/// Runs one end of a link, until an error ends it.
///
/// Whenever `has_output` is notified, it sends `next_batch(n)`, where `n` is the number of the
/// first unsent message and starts at `first`. Each incoming batch goes to `receive`.
pub async fn run_link<Out: Serialize, In: DeserializeOwned>(
    lane: &mut Lane,
    mut first: u64,
    has_output: &Notify,
    next_batch: impl Fn(u64) -> io::Result<Batch<Out>>,
    receive: impl Fn(Batch<In>) -> io::Result<()>,
) -> io::Result<()> {
    let (reader, mut writer) = lane::split(lane);
    let mut reader = BufReader::new(reader);
    let unacknowledged_bytes = Cell::new(0);
    let reading = async {
        loop {
            timeout(IDLE_TIMEOUT.into(), reader.fill_buf()).await??;
            let bytes = timeout(FRAME_TIMEOUT.into(), read_bytes(&mut reader, MAX_FRAME)).await??;
            receive(Cbor.decode(&bytes)?)?;
            unacknowledged_bytes.set(unacknowledged_bytes.get() + bytes.len());
            if unacknowledged_bytes.get() > ACK_AFTER_BYTES {
                has_output.notify_one();
            }
        }
    };
    let writing = async {
        let mut is_keep_alive_due = false;
        loop {
            let batch = next_batch(first)?;
            if batch.messages.is_empty()
                && !is_keep_alive_due
                && unacknowledged_bytes.get() <= ACK_AFTER_BYTES
            {
                is_keep_alive_due = timeout(KEEP_ALIVE.into(), has_output.notified())
                    .await
                    .is_err();
                continue;
            }
            first += batch.messages.len() as u64;
            is_keep_alive_due = false;
            unacknowledged_bytes.set(0);
            Cbor.write(&mut writer, &batch).await?;
        }
    };
    tokio::select! {
        biased;
        ended = reading => ended,
        ended = writing => ended,
    }
}
