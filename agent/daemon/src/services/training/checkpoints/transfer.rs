//! Sends a checkpoint from one agent to another. Both sides run on blocking threads, since they
//! wait for a disk too.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_core::training::{BLOCK, Blocks};
use zwerm_net::Channel;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_proto::training::{CheckpointId, Manifest};

use super::{Checkpoints, THREADS};

/// A peer that moves no byte for this long is given up on.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A block is sent in pieces of this size, each of which has [`IDLE_TIMEOUT`].
const PIECE: usize = BLOCK / 16;

/// A checkpoint that is on its way here.
pub(super) struct Download<'a> {
    checkpoints: &'a Checkpoints,
    channel: Channel,
}

impl Download<'_> {
    pub fn read(&mut self, mut unfilled: &mut [u8]) -> io::Result<()> {
        while !unfilled.is_empty() {
            match self
                .checkpoints
                .block_on(self.channel.lane.read(unfilled))?
            {
                0 => return Err(io::Error::other("the lane closed")),
                read => unfilled = &mut unfilled[read..],
            }
        }
        Ok(())
    }
}

impl Checkpoints {
    /// Sends that checkpoint to the agent that opened the channel.
    pub fn serve_download(self: &std::sync::Arc<Self>, id: CheckpointId, mut channel: Channel) {
        let checkpoints = self.clone();
        drop(THREADS.run(move || {
            let lane = &mut channel.lane;
            let sent = checkpoints.store.read(&id, |reader| {
                checkpoints.block_on(Cbor.write(lane, &reader.manifest))?;
                reader.read(0..reader.manifest.checkpoint.bytes, |block| {
                    (block.chunks(PIECE))
                        .try_for_each(|piece| checkpoints.block_on(lane.write_all(piece)))
                })?;
                checkpoints.block_on(lane.flush())
            });
            checkpoints.publish_change();
            // Closing a lane discards what it has yet to deliver, so wait until the peer closes it.
            sent.and_then(|()| checkpoints.block_on(lane.read_u8()))
                .ok();
            Ok(())
        }));
    }

    /// Reads a checkpoint from `node`, which may be this node. `take` gets each block's offset, its
    /// bytes, and the snapshot's total size.
    pub fn read_from(
        &self,
        node: &NodeName,
        id: &CheckpointId,
        mut take: impl FnMut(u64, &[u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        if *node == self.cluster.node.name {
            let read = self.store.read(id, |reader| {
                let bytes = reader.manifest.checkpoint.bytes;
                Blocks::of(bytes).try_for_each(|range| {
                    reader.read(range.clone(), |block| take(range.start, block, bytes))
                })
            });
            self.publish_change();
            return read;
        }
        let (manifest, mut download) = self.download(node, id)?;
        let bytes = manifest.checkpoint.bytes;
        let mut buffer = vec![0; BLOCK];
        for (index, range) in Blocks::of(bytes).enumerate() {
            let block = &mut buffer[..(range.end - range.start) as usize];
            download.read(block)?;
            if manifest.hashes.get(index) != Some(&Blocks::hash(block)) {
                return Err(io::Error::other(format!("block {index} arrived damaged")));
            }
            take(range.start, block, bytes)?;
        }
        Ok(())
    }

    /// Opens a channel to `node`, and reads the checkpoint's manifest. Its snapshot follows.
    pub(super) fn download(
        &self,
        node: &NodeName,
        id: &CheckpointId,
    ) -> io::Result<(Manifest, Download<'_>)> {
        let purpose = Purpose::Checkpoint(id.clone());
        let opening = self.cluster.network.open(node, LaneClass::Bulk, &purpose);
        let mut channel = self.block_on(async { opening.await.map_err(io::Error::other) })?;
        let manifest: Manifest = self.block_on(Cbor.read(&mut channel.lane))?;
        if CheckpointId::from(&manifest.checkpoint) != *id || manifest.hashes.is_empty() {
            return Err(io::Error::other("it sent another checkpoint"));
        }
        let download = Download {
            checkpoints: self,
            channel,
        };
        Ok((manifest, download))
    }

    /// Runs network I/O with a timeout. Every error gets the kind `Other`, so that the store does
    /// not mistake it for a damaged file.
    fn block_on<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let result = self
            .bulk_runtime
            .block_on(async { timeout(IDLE_TIMEOUT.into(), work).await });
        let silent = |_| io::Error::other(format!("it was silent for {IDLE_TIMEOUT}"));
        result.map_err(silent)?.map_err(io::Error::other)
    }
}
