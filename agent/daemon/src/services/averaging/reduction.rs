//! A member's side of an exchange as a reducer: it receives the others' parts of its slice, and
//! sends each of them the weighted mean, one chunk at a time.
//!
//! Start at [`Transfer::reduce`].

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use zwerm_core::averaging::Fault;
use zwerm_core::codec::DenseCodec;
use zwerm_core::tensor::Chunk;
use zwerm_local::Window;
use zwerm_net::{Channel, lane};
use zwerm_proto::peer::PartHeader;

use super::exchange::{Transfer, join_tasks, stopped_fault};
use super::pipes::{Arrival, LocalContributor, Pipe};

/// Chunks of each contributor's part that may be in memory: one being summed, one being read.
const PARTS_AHEAD: usize = 2;
/// Chunks of the mean that may queue for one slow lane before the reducer waits too. Chunks in the
/// member's own buffer cost no extra memory, so more of those may queue.
const MEANS_AHEAD_IN_PLACE: usize = 256;
const MEANS_AHEAD: usize = 32;

/// A chunk of the mean: as values in the member's own buffer, or as values or a frame elsewhere.
enum MeanChunk {
    InPlace(Window),
    Owned(Vec<u8>),
}

impl MeanChunk {
    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::InPlace(window) => window,
            Self::Owned(bytes) => bytes,
        }
    }
}

/// How one member's part reaches the reducer, and how the mean gets back to it.
enum Contributor {
    /// An auxiliary member, which sends no part and gets no mean.
    Auxiliary,
    /// The reducer itself, which reads its part from its own buffers.
    Own,
    /// Queues to the task that serves its lane. `spare` returns emptied buffers for reuse.
    Lane {
        parts: mpsc::Receiver<Vec<u8>>,
        spare: mpsc::Sender<Vec<u8>>,
        means: mpsc::Sender<Arc<MeanChunk>>,
    },
    /// A member on this agent.
    Memory(LocalContributor),
}

/// The lane task's ends of the queues in [`Contributor::Lane`].
struct LaneQueues {
    parts: mpsc::Sender<Vec<u8>>,
    spare: mpsc::Receiver<Vec<u8>>,
    means: mpsc::Receiver<Arc<MeanChunk>>,
}

impl Transfer {
    /// Waits for every contributor's pipe, and then reduces the slice. `mean` is this member's own
    /// buffer for the result, unless it has no tensors.
    pub(super) async fn reduce(self: Arc<Self>, mean: Option<Window>) -> Result<(), Fault> {
        let plan = &self.plan;
        let mut weights = vec![0.0; plan.group.participants.len()];
        weights[plan.rank] = plan.weight;
        let mut contributors: Vec<_> = weights.iter().map(|_| Contributor::Auxiliary).collect();
        contributors[plan.rank] = Contributor::Own;
        let mut missing: Vec<_> = plan.mean_receivers().collect();
        let mut lanes = JoinSet::new();
        let pipes = &self.service.pipes;
        let mut arrivals = pipes
            .claim(&plan.group.attempt, plan.rank)
            .ok_or_else(stopped_fault)?;
        while !missing.is_empty() {
            let Arrival { from, header, pipe } = arrivals.recv().await.ok_or_else(stopped_fault)?;
            let rank = header.from;
            // Ignore a second pipe from one member, and a pipe from the wrong node.
            if !missing.contains(&rank) || plan.group.participants[rank].ticket.member.node != from
            {
                continue;
            }
            missing.retain(|other| *other != rank);
            weights[rank] = header.weight;
            if header.weight == 0.0 || matches!(pipe, Pipe::Memory(_)) {
                self.meter.traffic().owed[rank].part_bytes = 0;
            }
            contributors[rank] = match pipe {
                Pipe::Memory(local) => Contributor::Memory(local),
                Pipe::Lane(channel) => {
                    let is_in_place = mean.is_some() && plan.schema.codec == DenseCodec::None;
                    let (contributor, lane_queues) = queues(is_in_place);
                    let transfer = self.clone();
                    lanes.spawn(async move {
                        let served = transfer
                            .serve_contributor(&header, *channel, lane_queues)
                            .await;
                        served.map_err(|error| transfer.plan.lane_fault(rank, &error))
                    });
                    contributor
                }
            };
        }
        // If a lane fails, its queue closes and this returns early. The lane gives the cause.
        let is_complete = self.reduce_and_send(&weights, contributors, mean).await?;
        join_tasks(&mut lanes).await?;
        if is_complete {
            Ok(())
        } else {
            Err(stopped_fault())
        }
    }

    /// Computes the mean chunk by chunk, and hands it to each contributor. Returns `false` if a
    /// lane's task ended first.
    async fn reduce_and_send(
        &self,
        weights: &[f64],
        mut contributors: Vec<Contributor>,
        mut mean: Option<Window>,
    ) -> Result<bool, Fault> {
        let record_refusal = |fault: &Fault| _ = self.refusal.set(fault.clone());
        let reducer = self.plan.reducer(weights).inspect_err(record_refusal)?;
        let codec = self.plan.schema.codec;
        self.meter.traffic().weight = Some(reducer.total);
        let ranks = reducer.weighted_ranks();
        let mut part_buffers = vec![Vec::new(); ranks.len()];
        let mut frame = Vec::new();
        for chunk in self.plan.chunks(self.plan.rank) {
            if !receive_parts(&mut contributors, ranks, &mut part_buffers).await {
                return Ok(false);
            }
            let sources = ranks.iter().zip(&mut part_buffers);
            let parts = sources.map(|(&rank, buffer)| match &contributors[rank] {
                Contributor::Lane { .. } => &buffer[..],
                Contributor::Memory(local) => {
                    local.buffers.local_part(codec, &chunk, buffer, &mut frame)
                }
                Contributor::Own => self.buffers.local_part(codec, &chunk, buffer, &mut frame),
                Contributor::Auxiliary => unreachable!("an auxiliary member has no weight"),
            });
            let parts: Vec<_> = parts.collect();
            let mut mean_chunk = match &mut mean {
                Some(mean) => MeanChunk::InPlace(mean.take(chunk.range.len())),
                None => MeanChunk::Owned(vec![0; chunk.range.len()]),
            };
            (reducer.reduce(&chunk, &parts, mean_chunk.bytes_mut())).inspect_err(record_refusal)?;
            let frame_to_send = self.encode_mean(&chunk, mean_chunk.bytes_mut());
            self.deliver_locally(&chunk, mean_chunk.bytes_mut(), &contributors, weights);
            let mean_chunk = Arc::new(frame_to_send.map_or(mean_chunk, MeanChunk::Owned));
            recycle_buffers(&contributors, ranks, &mut part_buffers);
            if !send_mean(&contributors, &mean_chunk).await {
                return Ok(false);
            }
            tokio::task::consume_budget().await;
        }
        for contributor in contributors {
            if let Contributor::Memory(local) = contributor {
                local.done.send(()).ok();
            }
        }
        Ok(true)
    }

    /// The chunk's frame, if the codec applies. What the others will decode from it is the round's
    /// result, so it replaces `values` here too.
    fn encode_mean(&self, chunk: &Chunk, values: &mut [u8]) -> Option<Vec<u8>> {
        let codec = self.plan.schema.codec;
        let mut frame = Vec::new();
        codec.applies_to(chunk.dtype).then(|| {
            self.buffers.means.encode(codec, chunk, values, &mut frame);
            codec.decode_own(chunk.dtype, &frame, values);
            frame
        })
    }

    /// Copies a chunk of the mean to each contributor on this agent, and counts it as traffic.
    fn deliver_locally(
        &self,
        chunk: &Chunk,
        values: &[u8],
        contributors: &[Contributor],
        weights: &[f64],
    ) {
        let mean_bytes = self.plan.schema.codec.wire_size(chunk.dtype, values.len()) as u64;
        for (contributor, &weight) in contributors.iter().zip(weights) {
            let Contributor::Memory(local) = contributor else {
                continue;
            };
            // A contributor that has taken its buffer back has left, and the state machine will
            // hear so.
            if let Some(theirs) = local.mean.upgrade() {
                theirs.lock().take(values.len()).copy_from_slice(values);
            }
            let part_bytes = if weight > 0.0 { mean_bytes } else { 0 };
            self.meter.traffic().sent += mean_bytes;
            self.meter.traffic().received += part_bytes;
            local.meter.traffic().sent += part_bytes;
            local.meter.traffic().received += mean_bytes;
            local.meter.traffic().owed[self.plan.rank].mean_bytes -= values.len();
        }
    }

    /// Reads one contributor's part from its lane, and writes the mean back to it.
    async fn serve_contributor(
        &self,
        header: &PartHeader,
        mut channel: Channel,
        lane_queues: LaneQueues,
    ) -> io::Result<()> {
        let LaneQueues {
            parts,
            mut spare,
            mut means,
        } = lane_queues;
        let (mut metered, mut writer) = self.split(&mut channel.lane, header.from);
        let cut_short = || io::Error::other("another lane of the exchange failed");
        let receiving = async {
            let codec = self.plan.schema.codec;
            let mut frame = Vec::new();
            // A member with no weight sends no part.
            if header.weight > 0.0 {
                for chunk in self.plan.chunks(self.plan.rank) {
                    let mut part = spare.recv().await.ok_or_else(cut_short)?;
                    part.resize(chunk.range.len(), 0);
                    metered
                        .read_chunk(codec, &chunk, &mut frame, &mut part)
                        .await?;
                    self.meter.traffic().owed[header.from].part_bytes -= chunk.range.len();
                    parts.send(part).await.map_err(|_| cut_short())?;
                }
            }
            Ok::<_, io::Error>(())
        };
        let sending = async {
            for _ in self.plan.chunks(self.plan.rank) {
                let mean_chunk = means.recv().await.ok_or_else(cut_short)?;
                self.meter.traffic().owed[header.from].is_send_blocked = true;
                match &*mean_chunk {
                    MeanChunk::InPlace(window) => {
                        self.meter
                            .write(&mut writer, window, window.file_offset())
                            .await?
                    }
                    MeanChunk::Owned(bytes) => {
                        let file_offset = None;
                        self.meter.write(&mut writer, bytes, file_offset).await?
                    }
                }
                writer.flush().await?;
                self.meter.traffic().owed[header.from].is_send_blocked = false;
            }
            Ok(())
        };
        tokio::try_join!(receiving, sending)?;
        // A plain lane carries this member's own pages until the other side has read them. If this
        // member reported before then, a retry could overwrite them while the other side commits.
        if lane::is_plain(&channel.lane) {
            self.meter.traffic().owed[header.from].is_send_blocked = true;
            channel.lane.read_u8().await?;
            self.meter.traffic().owed[header.from].is_send_blocked = false;
        }
        channel.release();
        Ok(())
    }
}

/// Receives the next chunk from each of these ranks that has a lane, into that rank's buffer.
/// Returns `false` if a lane's task has ended.
async fn receive_parts(
    contributors: &mut [Contributor],
    ranks: &[usize],
    buffers: &mut [Vec<u8>],
) -> bool {
    for (&rank, buffer) in ranks.iter().zip(buffers) {
        if let Contributor::Lane { parts, .. } = &mut contributors[rank] {
            let Some(part) = parts.recv().await else {
                return false;
            };
            *buffer = part;
        }
    }
    true
}

/// Returns the buffers that [`receive_parts`] has taken to their lanes' tasks.
fn recycle_buffers(contributors: &[Contributor], ranks: &[usize], buffers: &mut [Vec<u8>]) {
    for (&rank, buffer) in ranks.iter().zip(buffers) {
        if let Contributor::Lane { spare, .. } = &contributors[rank] {
            spare.try_send(std::mem::take(buffer)).ok();
        }
    }
}

/// Queues a chunk of the mean for each lane. Returns `false` if a lane's task has ended.
async fn send_mean(contributors: &[Contributor], chunk: &Arc<MeanChunk>) -> bool {
    for contributor in contributors {
        if let Contributor::Lane { means, .. } = contributor
            && means.send(chunk.clone()).await.is_err()
        {
            return false;
        }
    }
    true
}

/// Makes both ends of the queues between the reducer and one lane's task. `in_place` says that the
/// mean's chunks lie in the member's own buffer.
fn queues(in_place: bool) -> (Contributor, LaneQueues) {
    let (part_sender, parts) = mpsc::channel(PARTS_AHEAD);
    let (spare_sender, spare) = mpsc::channel(PARTS_AHEAD);
    let (mean_sender, means) = mpsc::channel(if in_place {
        MEANS_AHEAD_IN_PLACE
    } else {
        MEANS_AHEAD
    });
    for _ in 0..PARTS_AHEAD {
        spare_sender.try_send(Vec::new()).ok();
    }
    (
        Contributor::Lane {
            parts,
            spare: spare_sender,
            means: mean_sender,
        },
        LaneQueues {
            parts: part_sender,
            spare,
            means,
        },
    )
}
