//! The lane between an endpoint and the home, which is the same from both ends.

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
/// After this the lane is given up, and the endpoint opens another.
pub const SILENCE: Duration = Duration::from_secs(6);
/// For the rest of a frame that has begun.
const FRAME_LIMIT: Duration = Duration::from_secs(120);
/// Fewer bytes than this are confirmed only with the next batch or keep-alive.
const UNCONFIRMED: usize = 1 << 20;

/// Sends what `next` has from the number `first` on, whenever `stirred`. It ends only with an error.
pub async fn converse<Out: Serialize, In: DeserializeOwned>(
    lane: &mut Lane,
    mut first: u64,
    stirred: &Notify,
    next: impl Fn(u64) -> io::Result<Batch<Out>>,
    take: impl Fn(Batch<In>) -> io::Result<()>,
) -> io::Result<()> {
    let (reader, mut writer) = lane::split(lane);
    let (mut reader, unconfirmed) = (BufReader::new(reader), Cell::new(0));
    let reading = async {
        loop {
            timeout(SILENCE.into(), reader.fill_buf()).await??;
            let bytes = timeout(FRAME_LIMIT.into(), read_bytes(&mut reader, MAX_FRAME)).await??;
            take(Cbor.decode(&bytes)?)?;
            unconfirmed.set(unconfirmed.get() + bytes.len());
            if unconfirmed.get() > UNCONFIRMED {
                stirred.notify_one();
            }
        }
    };
    let writing = async {
        let mut is_due = false;
        loop {
            let batch = next(first)?;
            if batch.messages.is_empty() && !is_due && unconfirmed.get() <= UNCONFIRMED {
                is_due = timeout(KEEP_ALIVE.into(), stirred.notified())
                    .await
                    .is_err();
                continue;
            }
            (first, is_due) = (first + batch.messages.len() as u64, false);
            unconfirmed.set(0);
            Cbor.write(&mut writer, &batch).await?;
        }
    };
    tokio::select! {
        biased;
        ended = reading => ended,
        ended = writing => ended,
    }
}
