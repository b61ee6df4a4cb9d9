//! Passing a checkpoint from one agent to another. Both sides block, as they wait for a disk too.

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
const SILENCE: Duration = Duration::from_secs(30);

/// A checkpoint that is on its way here.
pub(super) struct Download<'a> {
    service: &'a Checkpoints,
    channel: Channel,
}

impl Download<'_> {
    pub fn read(&mut self, mut room: &mut [u8]) -> io::Result<()> {
        while !room.is_empty() {
            match self.service.wait_for(self.channel.lane.read(room))? {
                0 => return Err(io::Error::other("the lane closed")),
                read => room = &mut room[read..],
            }
        }
        Ok(())
    }
}

impl Checkpoints {
    /// Sends it to the agent that opened the channel.
    pub fn serve_download(self: &std::sync::Arc<Self>, id: CheckpointId, mut channel: Channel) {
        let service = self.clone();
        drop(THREADS.run(move || {
            let lane = &mut channel.lane;
            let sent = service.store.read(&id, |reader| {
                service.wait_for(Cbor.write(lane, &reader.manifest))?;
                reader.read(0..reader.manifest.checkpoint.bytes, |block| {
                    (block.chunks(BLOCK / 16))
                        .try_for_each(|piece| service.wait_for(lane.write_all(piece)))
                })?;
                service.wait_for(lane.flush())
            });
            service.changed();
            // Closing a lane discards what it has yet to deliver, so that is left to the taker.
            sent.and_then(|()| service.wait_for(lane.read_u8())).ok();
            Ok(())
        }));
    }

    /// Passes each block of a checkpoint that `node` holds to `take`, with its offset and the size
    /// of all.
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
            self.changed();
            return read;
        }
        let (manifest, mut download) = self.download(node, id)?;
        let (bytes, mut buffer) = (manifest.checkpoint.bytes, vec![0; BLOCK]);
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

    pub(super) fn download(
        &self,
        node: &NodeName,
        id: &CheckpointId,
    ) -> io::Result<(Manifest, Download<'_>)> {
        let purpose = Purpose::Checkpoint(id.clone());
        let opening = self.cluster.network.open(node, LaneClass::Bulk, &purpose);
        let mut channel = self.wait_for(async { opening.await.map_err(io::Error::other) })?;
        let manifest: Manifest = self.wait_for(Cbor.read(&mut channel.lane))?;
        if CheckpointId::from(&manifest.checkpoint) != *id || manifest.hashes.is_empty() {
            return Err(io::Error::other("it sent another checkpoint"));
        }
        let download = Download {
            service: self,
            channel,
        };
        Ok((manifest, download))
    }

    /// The error is of no kind that would be taken for a fault of the file.
    fn wait_for<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let result = self
            .bulk
            .block_on(async { timeout(SILENCE.into(), work).await });
        let silent = |_| io::Error::other(format!("it was silent for {SILENCE}"));
        result.map_err(silent)?.map_err(io::Error::other)
    }
}
