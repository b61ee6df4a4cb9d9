//! Reads and writes an exchange's lanes, and counts every byte as it passes. Counting whole chunks
//! would not do: on a slow link, one chunk can take longer than the stall timeout.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zwerm_core::averaging::Traffic;
use zwerm_core::codec::DenseCodec;
use zwerm_core::codec::frame::{self, PREFIX};
use zwerm_core::tensor::Chunk;
use zwerm_local::FileOffset;
use zwerm_net::lane::{LaneReader, LaneWriter, write_in_place};

use crate::cluster::at_least_one;

#[derive(Clone)]
pub struct Meter {
    traffic: Arc<Mutex<Traffic>>,
}

/// The reading side of the lane to one other member.
pub struct MeteredReader<'a> {
    pub reader: LaneReader<'a>,
    pub meter: &'a Meter,
    /// Set whenever bytes arrive.
    pub has_sent: &'a AtomicBool,
}

impl Meter {
    pub fn new(traffic: Traffic) -> Self {
        Self {
            traffic: Arc::new(Mutex::new(traffic)),
        }
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock()
    }

    /// Writes all of `bytes`. `place` is their file and offset if they lie in shared memory, from
    /// where a plain lane sends them without a copy.
    pub async fn write(
        &self,
        to: &mut LaneWriter<'_>,
        bytes: &[u8],
        place: Option<FileOffset<'_>>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            let written = at_least_one(match place {
                Some((file, offset)) => {
                    write_in_place(to, &bytes[done..], (file, offset + done as u64)).await?
                }
                None => to.write(&bytes[done..]).await?,
            })?;
            self.traffic().sent += written as u64;
            done += written;
        }
        Ok(())
    }
}

impl MeteredReader<'_> {
    /// Reads one chunk into `values`. If the codec applies, it arrives in `frame` and is decoded.
    pub async fn read_chunk(
        &mut self,
        codec: DenseCodec,
        chunk: &Chunk,
        frame: &mut Vec<u8>,
        values: &mut [u8],
    ) -> io::Result<()> {
        if !codec.applies_to(chunk.dtype) {
            return self.read(values).await;
        }
        let mut prefix = [0; PREFIX];
        self.read(&mut prefix).await?;
        frame.resize(frame::size(prefix, chunk).map_err(io::Error::other)?, 0);
        frame[..PREFIX].copy_from_slice(&prefix);
        self.read(&mut frame[PREFIX..]).await?;
        codec
            .decode(chunk.dtype, frame, values)
            .map_err(io::Error::other)
    }

    async fn read(&mut self, mut unfilled: &mut [u8]) -> io::Result<()> {
        while !unfilled.is_empty() {
            let read = at_least_one(self.reader.read(unfilled).await?)?;
            self.meter.traffic().received += read as u64;
            self.has_sent.store(true, Ordering::Relaxed);
            unfilled = &mut unfilled[read..];
        }
        Ok(())
    }
}
