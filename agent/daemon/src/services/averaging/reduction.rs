//! A member's side of an exchange as a reducer: taking in parts, and giving out their mean.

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

use super::exchange::{Work, finish, stopped};
use super::pipes::{Arrival, Neighbour, Pipe};

/// Chunks of each groupmate's part that may be in hand: one being summed, one being read.
const PARTS_AHEAD: usize = 2;
/// Chunks of the mean that may wait for one slow lane before the reducer waits too: many if they
/// lie in the member's own buffer, and few if they take memory.
const MEANS_AHEAD_IN_PLACE: usize = 256;
const MEANS_AHEAD: usize = 32;

/// A chunk of the mean, as values or as a frame.
enum Piece {
    InPlace(Window),
    Apart(Vec<u8>),
}

impl Piece {
    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::InPlace(window) => window,
            Self::Apart(bytes) => bytes,
        }
    }
}

/// Where one member's part comes from, and its mean goes.
enum Feed {
    /// This member itself, or an auxiliary one.
    None,
    Lane {
        parts: mpsc::Receiver<Vec<u8>>,
        spare: mpsc::Sender<Vec<u8>>,
        means: mpsc::Sender<Arc<Piece>>,
    },
    Memory(Neighbour),
}

/// The lane's ends of the same queues.
struct Intake {
    parts: mpsc::Sender<Vec<u8>>,
    spare: mpsc::Receiver<Vec<u8>>,
    means: mpsc::Receiver<Arc<Piece>>,
}

impl Work {
    /// `mean` is this member's own buffer for its slice, unless it has no tensors.
    pub(super) async fn reduce(self: Arc<Self>, mean: Option<Window>) -> Result<(), Fault> {
        let plan = &self.plan;
        let mut weights = vec![0.0; plan.group.seats.len()];
        weights[plan.rank] = plan.weight;
        let mut feeds: Vec<_> = weights.iter().map(|_| Feed::None).collect();
        let mut awaited: Vec<_> = plan.takers().collect();
        let mut lanes = JoinSet::new();
        let pipes = &self.service.pipes;
        let mut arrivals = pipes
            .claim(&plan.group.attempt, plan.rank)
            .ok_or_else(stopped)?;
        while !awaited.is_empty() {
            let Arrival { from, header, pipe } = arrivals.recv().await.ok_or_else(stopped)?;
            let rank = header.from;
            if !awaited.contains(&rank) || plan.group.seats[rank].ticket.member.node != from {
                continue;
            }
            awaited.retain(|other| *other != rank);
            weights[rank] = header.weight;
            if header.weight == 0.0 || matches!(pipe, Pipe::Memory(_)) {
                self.meter.traffic().owed[rank].parts = 0;
            }
            feeds[rank] = match pipe {
                Pipe::Memory(neighbour) => Feed::Memory(neighbour),
                Pipe::Lane(channel) => {
                    let (feed, intake) =
                        queues(mean.is_some() && plan.schema.codec == DenseCodec::None);
                    let work = self.clone();
                    lanes.spawn(async move {
                        let tended = work.tend(&header, *channel, intake).await;
                        tended.map_err(|error| work.plan.lane_fault(rank, &error))
                    });
                    feed
                }
            };
        }
        // If a lane fails, the sum finds its queue closed and stops, and the lane gives the cause.
        let whole = self.sum(&weights, feeds, mean).await?;
        finish(&mut lanes).await?;
        whole.then_some(()).ok_or_else(stopped)
    }

    /// Says whether it came to the end of the slice.
    async fn sum(
        &self,
        weights: &[f64],
        mut feeds: Vec<Feed>,
        mut mean: Option<Window>,
    ) -> Result<bool, Fault> {
        let refuse = |fault: &Fault| _ = self.refusal.set(fault.clone());
        let reducer = self.plan.reducer(weights).inspect_err(refuse)?;
        let codec = self.plan.schema.codec;
        self.meter.traffic().weight = Some(reducer.total);
        let mut held: Vec<Vec<u8>> = reducer.contributors().iter().map(|_| Vec::new()).collect();
        let mut frame = Vec::new();
        for chunk in self.plan.chunks(self.plan.rank) {
            for (&rank, held) in reducer.contributors().iter().zip(&mut held) {
                if let Feed::Lane { parts, .. } = &mut feeds[rank] {
                    let Some(part) = parts.recv().await else {
                        return Ok(false);
                    };
                    *held = part;
                }
            }
            let sources = reducer.contributors().iter().zip(&mut held);
            let parts = sources.map(|(&rank, held)| match &feeds[rank] {
                Feed::Lane { .. } => &held[..],
                Feed::Memory(neighbour) => neighbour
                    .buffers
                    .local_part(codec, &chunk, held, &mut frame),
                Feed::None => self.buffers.local_part(codec, &chunk, held, &mut frame),
            });
            let parts: Vec<_> = parts.collect();
            let mut piece = match &mut mean {
                Some(mean) => Piece::InPlace(mean.take(chunk.range.len())),
                None => Piece::Apart(vec![0; chunk.range.len()]),
            };
            (reducer.reduce(&chunk, &parts, piece.bytes_mut())).inspect_err(refuse)?;
            let packed = self.pack(&chunk, piece.bytes_mut());
            self.hand_to_neighbours(&chunk, piece.bytes_mut(), &feeds, weights);
            let piece = Arc::new(packed.map_or(piece, Piece::Apart));
            for (&rank, held) in reducer.contributors().iter().zip(&mut held) {
                if let Feed::Lane { spare, .. } = &feeds[rank] {
                    spare.try_send(std::mem::take(held)).ok();
                }
            }
            for feed in &feeds {
                if let Feed::Lane { means, .. } = feed
                    && means.send(piece.clone()).await.is_err()
                {
                    return Ok(false);
                }
            }
            tokio::task::consume_budget().await;
        }
        for feed in feeds {
            if let Feed::Memory(neighbour) = feed {
                neighbour.done.send(()).ok();
            }
        }
        Ok(true)
    }

    /// A chunk's frame, if it travels in one. What the others will decode from that is the result,
    /// so it replaces `values` here too.
    fn pack(&self, chunk: &Chunk, values: &mut [u8]) -> Option<Vec<u8>> {
        let (codec, mut frame) = (self.plan.schema.codec, Vec::new());
        codec.applies_to(chunk.dtype).then(|| {
            self.buffers.means.encode(codec, chunk, values, &mut frame);
            codec.decode_own(chunk.dtype, &frame, values);
            frame
        })
    }

    fn hand_to_neighbours(&self, chunk: &Chunk, values: &[u8], feeds: &[Feed], weights: &[f64]) {
        let size = self.plan.schema.codec.wire_size(chunk.dtype, values.len()) as u64;
        for (feed, &weight) in feeds.iter().zip(weights) {
            let Feed::Memory(neighbour) = feed else {
                continue;
            };
            // A neighbour that has taken its buffer back has left, and its word is on the way.
            if let Some(theirs) = neighbour.mean.upgrade() {
                theirs.lock().take(values.len()).copy_from_slice(values);
            }
            let part = if weight > 0.0 { size } else { 0 };
            for (meter, sent, received) in
                [(&self.meter, size, part), (&neighbour.meter, part, size)]
            {
                let traffic = &mut *meter.traffic();
                (traffic.sent, traffic.received) =
                    (traffic.sent + sent, traffic.received + received);
            }
            neighbour.meter.traffic().owed[self.plan.rank].means -= values.len();
        }
    }

    /// Reads one groupmate's part, and writes the mean back to it.
    async fn tend(
        &self,
        header: &PartHeader,
        mut channel: Channel,
        intake: Intake,
    ) -> io::Result<()> {
        let Intake {
            parts,
            mut spare,
            mut means,
        } = intake;
        let (mut inlet, mut writer) = self.split(&mut channel.lane, header.from);
        let cut_short = || io::Error::other("another lane of the exchange failed");
        let receiving = async {
            let (codec, mut frame) = (self.plan.schema.codec, Vec::new());
            for chunk in self
                .plan
                .chunks(self.plan.rank)
                .filter(|_| header.weight > 0.0)
            {
                let mut part = spare.recv().await.ok_or_else(cut_short)?;
                part.resize(chunk.range.len(), 0);
                inlet
                    .read_chunk(codec, &chunk, &mut frame, &mut part)
                    .await?;
                self.meter.traffic().owed[header.from].parts -= chunk.range.len();
                parts.send(part).await.map_err(|_| cut_short())?;
            }
            Ok::<_, io::Error>(())
        };
        let sending = async {
            for _ in self.plan.chunks(self.plan.rank) {
                let piece = means.recv().await.ok_or_else(cut_short)?;
                self.meter.traffic().owed[header.from].blocked = true;
                match &*piece {
                    Piece::InPlace(window) => {
                        self.meter
                            .write(&mut writer, window, window.place())
                            .await?
                    }
                    Piece::Apart(bytes) => self.meter.write(&mut writer, bytes, None).await?,
                }
                writer.flush().await?;
                self.meter.traffic().owed[header.from].blocked = false;
            }
            Ok(())
        };
        tokio::try_join!(receiving, sending)?;
        // Until it has read the mean, a plain lane carries this member's own pages. A member that
        // reported before then might retry, and write over them while the other goes on to commit.
        if lane::is_plain(&channel.lane) {
            self.meter.traffic().owed[header.from].blocked = true;
            channel.lane.read_u8().await?;
            self.meter.traffic().owed[header.from].blocked = false;
        }
        channel.release();
        Ok(())
    }
}

fn queues(in_place: bool) -> (Feed, Intake) {
    let (part_sender, parts) = mpsc::channel(PARTS_AHEAD);
    let (spare_sender, spare) = mpsc::channel(PARTS_AHEAD);
    let (mean_sender, means) = mpsc::channel(if in_place {
        MEANS_AHEAD_IN_PLACE
    } else {
        MEANS_AHEAD
    });
    while spare_sender.try_send(Vec::new()).is_ok() {}
    (
        Feed::Lane {
            parts,
            spare: spare_sender,
            means: mean_sender,
        },
        Intake {
            parts: part_sender,
            spare,
            means,
        },
    )
}
