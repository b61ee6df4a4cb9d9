//! Reading and writing an exchange's lanes, counting every byte as it passes. On a slow link a
//! whole chunk can take longer than a stall.

use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use zwerm_core::averaging::Traffic;
use zwerm_core::tensor::{Codec, Dtype, FRAME_HEADER};

#[derive(Clone)]
pub struct Meter(Arc<Mutex<Traffic>>);

impl Meter {
    pub fn new(traffic: Traffic) -> Self {
        Self(Arc::new(Mutex::new(traffic)))
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.0.lock()
    }

    pub async fn write(
        &self,
        to: &mut (impl AsyncWrite + Unpin),
        mut bytes: &[u8],
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = at_least_one(to.write(bytes).await?)?;
            self.traffic().sent += written as u64;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    /// Reads one chunk into `values`, by way of `frame` if the codec packs it.
    pub async fn read_chunk(
        &self,
        from: &mut (impl AsyncRead + Unpin),
        (codec, dtype): (Codec, Dtype),
        frame: &mut Vec<u8>,
        values: &mut [u8],
    ) -> io::Result<()> {
        if !codec.packs(dtype) {
            return self.read(from, values).await;
        }
        let mut header = [0; FRAME_HEADER];
        self.read(from, &mut header).await?;
        frame.resize(codec.frame_size(header, dtype, values.len()), 0);
        frame[..FRAME_HEADER].copy_from_slice(&header);
        self.read(from, &mut frame[FRAME_HEADER..]).await?;
        codec.decode(dtype, frame, values);
        Ok(())
    }

    async fn read(
        &self,
        from: &mut (impl AsyncRead + Unpin),
        mut room: &mut [u8],
    ) -> io::Result<()> {
        while !room.is_empty() {
            let read = at_least_one(from.read(room).await?)?;
            self.traffic().received += read as u64;
            room = &mut room[read..];
        }
        Ok(())
    }
}

pub fn at_least_one(bytes: usize) -> io::Result<usize> {
    match bytes {
        0 => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "the other side closed it",
        )),
        _ => Ok(bytes),
    }
}
