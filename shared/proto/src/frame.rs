//! Frames: a 4-byte big-endian length, then that many bytes of CBOR or JSON.
//!
//! Start at [`Encoding::write`] and [`Encoding::read`].

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The longest frame between admitted parties, in bytes. A longer frame is an error on both sides.
pub const MAX_FRAME: usize = 32 << 20;
/// How much memory is allocated for a frame ahead of the bytes that have arrived.
const TRUSTED_LENGTH: usize = 64 << 10;

/// The encoding of a frame's body.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    Cbor,
    Json,
}

impl Encoding {
    /// Encodes the message alone, with no length before it.
    pub fn encode(self, message: &impl Serialize) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append(message, &mut bytes);
        bytes
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> io::Result<T> {
        let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
        match self {
            Self::Cbor => ciborium::from_reader(bytes).map_err(|error| invalid(error.to_string())),
            Self::Json => serde_json::from_slice(bytes).map_err(|error| invalid(error.to_string())),
        }
    }

    /// Adds a whole frame to `buffer`, or nothing if it would be too long.
    pub fn frame(self, message: &impl Serialize, buffer: &mut Vec<u8>) -> io::Result<()> {
        let start = buffer.len();
        buffer.extend([0; 4]);
        self.append(message, buffer);
        let length = buffer.len() - start - 4;
        if length > MAX_FRAME {
            buffer.truncate(start);
            return Err(too_long(length, MAX_FRAME));
        }
        buffer[start..start + 4].copy_from_slice(&(length as u32).to_be_bytes());
        Ok(())
    }

    /// Writes one message as a frame, and flushes it.
    pub async fn write(
        self,
        to: &mut (impl AsyncWrite + Unpin),
        message: &impl Serialize,
    ) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(512);
        self.frame(message, &mut buffer)?;
        to.write_all(&buffer).await?;
        to.flush().await
    }

    /// Reads one frame and not a byte more. Dropping it midway leaves the stream unusable.
    pub async fn read<T: DeserializeOwned>(
        self,
        from: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<T> {
        self.decode(&read_bytes(from, MAX_FRAME).await?)
    }

    /// As `encode`, onto the end of `to`.
    pub fn append(self, message: &impl Serialize, to: &mut Vec<u8>) {
        let written = match self {
            Self::Cbor => ciborium::into_writer(message, to).is_ok(),
            Self::Json => serde_json::to_writer(to, message).is_ok(),
        };
        assert!(written, "every message type can be written to memory");
    }
}

/// Reads the body of one frame of at most `limit` bytes.
pub async fn read_bytes(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await? as usize;
    if length > limit {
        return Err(too_long(length, limit));
    }
    let mut bytes = Vec::new();
    while bytes.len() < length {
        let have = bytes.len();
        bytes.resize(length.min(2 * have + TRUSTED_LENGTH), 0);
        from.read_exact(&mut bytes[have..]).await?;
    }
    Ok(bytes)
}

fn too_long(length: usize, limit: usize) -> io::Error {
    let text = format!("a message of {length} bytes is over the limit of {limit}");
    io::Error::new(io::ErrorKind::InvalidData, text)
}
