//! Moves one member's bytes in one attempt.
//!
//! It has a pipe to each reducer, up which its part goes while the mean comes down, and as a
//! reducer a pipe from each groupmate. Every pipe has a task of its own, so encryption spreads over
//! the bulk threads. Parts are read from the trainer's memory, and means land in it.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use zwerm_core::averaging::{Exchange, Fault, FaultKind, Traffic};
use zwerm_core::cluster::Span;
use zwerm_local::{Buffers, Window};
use zwerm_net::ConnectError;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{PartHeader, Purpose};

use super::AveragingService;
use super::pipes::{Arrival, Pipe};

const PROGRESS_EVERY: Span = Span::millis(100);
/// Chunks of each groupmate's part that may be in hand: one being summed, one being read.
const PARTS_AHEAD: usize = 2;
/// Chunks of the mean that may wait for one slow pipe before the reducer waits too.
const MEANS_AHEAD: usize = 256;

struct Work {
    service: Arc<AveragingService>,
    plan: Exchange,
    buffers: Arc<Buffers>,
    traffic: Mutex<Traffic>,
}

/// The reducer's ends of the queues to one groupmate's pipe.
struct Feed {
    parts: mpsc::Receiver<Vec<u8>>,
    spare: mpsc::Sender<Vec<u8>>,
    means: mpsc::Sender<Arc<Window>>,
}

/// The pipe's ends of the same queues.
struct Intake {
    parts: mpsc::Sender<Vec<u8>>,
    spare: mpsc::Receiver<Vec<u8>>,
    means: mpsc::Receiver<Arc<Window>>,
}

/// Runs the exchange and reports to the machine. Dropping it stops every task.
pub async fn run(service: Arc<AveragingService>, plan: Exchange, buffers: Arc<Buffers>) {
    let traffic = Mutex::new(Traffic {
        owed: plan.owed(),
        ..Traffic::default()
    });
    let work = Arc::new(Work {
        service,
        plan,
        buffers,
        traffic,
    });
    let mut moving = std::pin::pin!(work.clone().move_all());
    loop {
        let result = tokio::time::timeout(PROGRESS_EVERY.into(), &mut moving)
            .await
            .ok();
        let ended = result.is_some();
        let (of, traffic) = (
            (work.plan.member(), &work.plan.group.attempt),
            work.traffic.lock().clone(),
        );
        work.service
            .drive(|machine, now| machine.exchange_progress(now, of, traffic, result));
        if ended {
            return;
        }
        work.service.cluster.mark_stale();
    }
}

impl Work {
    async fn move_all(self: Arc<Self>) -> Result<(), Fault> {
        let plan = &self.plan;
        let runtime = if plan.is_small() {
            Handle::current()
        } else {
            self.service.bulk.clone()
        };
        let mut output = self.buffers.output().await;
        let mut tasks = JoinSet::new();
        for rank in (0..plan.group.seats.len()).filter(|&rank| !plan.slice(rank).is_empty()) {
            let (work, window) = (self.clone(), output.take(plan.slice(rank).len()));
            if rank == plan.rank {
                tasks.spawn_on(work.reduce(window), &runtime);
            } else {
                let contributing = async move {
                    work.contribute(rank, window)
                        .await
                        .map_err(|error| work.plan.lane_fault(rank, &error))
                };
                tasks.spawn_on(contributing, &runtime);
            }
        }
        finish(&mut tasks).await
    }

    async fn contribute(&self, reducer: usize, mut mean: Window) -> Result<(), ConnectError> {
        let mut pipe = self.open(reducer).await?;
        let (mut reader, mut writer) = tokio::io::split(pipe.stream());
        let sending = async {
            let mut scratch = Vec::new();
            for chunk in self.plan.chunks(reducer).filter(|_| self.plan.weight > 0.0) {
                let part = self.buffers.input.read(chunk.range, &mut scratch);
                writer.write_all(part).await?;
                self.traffic.lock().sent += part.len() as u64;
            }
            writer.flush().await
        };
        let receiving = async {
            for piece in mean.chunks_mut(self.plan.chunk_size()) {
                reader.read_exact(piece).await?;
                let mut traffic = self.traffic.lock();
                traffic.received += piece.len() as u64;
                traffic.owed[reducer].means -= piece.len();
            }
            Ok(())
        };
        tokio::try_join!(sending, receiving)?;
        pipe.release();
        Ok(())
    }

    async fn open(&self, reducer: usize) -> Result<Pipe, ConnectError> {
        let (plan, cluster) = (&self.plan, &self.service.cluster);
        let attempt = plan.group.attempt.clone();
        let header = PartHeader {
            attempt,
            from: plan.rank,
            to: reducer,
            weight: plan.weight,
        };
        let node = &plan.group.seats[reducer].ticket.member.node.name;
        if *node == cluster.node.name {
            let (ours, theirs) = tokio::io::duplex(plan.chunk_size());
            self.service
                .switchboard
                .deliver(cluster.node.clone(), header, Pipe::Memory(theirs));
            return Ok(Pipe::Memory(ours));
        }
        let class = if plan.is_small() {
            LaneClass::Control
        } else {
            LaneClass::Bulk
        };
        let channel = cluster
            .endpoint
            .open(
                node,
                || cluster.addresses(node),
                class,
                &Purpose::Part(header),
            )
            .await?;
        Ok(Pipe::Lane(Box::new(channel)))
    }

    async fn reduce(self: Arc<Self>, mean: Window) -> Result<(), Fault> {
        let plan = &self.plan;
        let size = plan.group.seats.len();
        let mut weights = vec![plan.weight; size];
        let mut feeds: Vec<Option<Feed>> = (0..size).map(|_| None).collect();
        let mut pipes = JoinSet::new();
        let mut arrivals = self
            .service
            .switchboard
            .claim(&plan.group.attempt, plan.rank)
            .ok_or_else(stopped)?;
        while pipes.len() < size - 1 {
            let Arrival { from, header, pipe } = arrivals.recv().await.ok_or_else(stopped)?;
            let rank = header.from;
            let seated = plan
                .group
                .seats
                .get(rank)
                .is_some_and(|seat| seat.ticket.member.node == from);
            if seated && rank != plan.rank && feeds[rank].is_none() {
                let (feed, intake) = queues();
                (weights[rank], feeds[rank]) = (header.weight, Some(feed));
                let work = self.clone();
                pipes.spawn(async move {
                    work.tend(&header, pipe, intake)
                        .await
                        .map_err(|error| work.plan.lane_fault(rank, &error))
                });
            }
        }
        // If a pipe fails, the sum finds its queue closed and stops, and the pipe gives the cause.
        self.sum(&weights, feeds, mean).await?;
        finish(&mut pipes).await
    }

    async fn sum(
        &self,
        weights: &[f64],
        mut feeds: Vec<Option<Feed>>,
        mut mean: Window,
    ) -> Result<(), Fault> {
        let reducer = self.plan.reducer(weights)?;
        let mut scratch = Vec::new();
        for chunk in self.plan.chunks(self.plan.rank) {
            let mut received = Vec::with_capacity(feeds.len());
            for &rank in reducer.contributors() {
                received.push(match &mut feeds[rank] {
                    Some(feed) => match feed.parts.recv().await {
                        None => return Ok(()),
                        part => part,
                    },
                    None => None,
                });
            }
            let own = self.buffers.input.read(chunk.range.clone(), &mut scratch);
            let parts: Vec<_> = received
                .iter()
                .map(|part| part.as_deref().unwrap_or(own))
                .collect();
            let mut piece = mean.take(chunk.range.len());
            reducer.reduce(&chunk, &parts, &mut piece)?;

            for (&rank, part) in reducer.contributors().iter().zip(received) {
                if let Some((feed, part)) = feeds[rank].as_ref().zip(part) {
                    feed.spare.try_send(part).ok();
                }
            }
            let piece = Arc::new(piece);
            for feed in feeds.iter().flatten() {
                if feed.means.send(piece.clone()).await.is_err() {
                    return Ok(());
                }
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    /// Reads one groupmate's part, and writes the mean back to it.
    async fn tend(&self, header: &PartHeader, mut pipe: Pipe, intake: Intake) -> io::Result<()> {
        let Intake {
            parts,
            mut spare,
            mut means,
        } = intake;
        let (mut reader, mut writer) = tokio::io::split(pipe.stream());
        let cut_short = || io::Error::other("another lane of the exchange failed");
        let receiving = async {
            for chunk in self
                .plan
                .chunks(self.plan.rank)
                .filter(|_| header.weight > 0.0)
            {
                let mut part = spare.recv().await.ok_or_else(cut_short)?;
                part.resize(chunk.range.len(), 0);
                reader.read_exact(&mut part).await?;
                parts.send(part).await.map_err(|_| cut_short())?;
                let mut traffic = self.traffic.lock();
                traffic.received += chunk.range.len() as u64;
                traffic.owed[header.from].parts -= chunk.range.len();
            }
            self.traffic.lock().owed[header.from].parts = 0;
            Ok::<_, io::Error>(())
        };
        let sending = async {
            for _ in self.plan.chunks(self.plan.rank) {
                let piece = means.recv().await.ok_or_else(cut_short)?;
                writer.write_all(&piece).await?;
                writer.flush().await?;
                self.traffic.lock().sent += piece.len() as u64;
            }
            Ok(())
        };
        tokio::try_join!(receiving, sending)?;
        pipe.release();
        Ok(())
    }
}

fn queues() -> (Feed, Intake) {
    let (part_sender, parts) = mpsc::channel(PARTS_AHEAD);
    let (spare_sender, spare) = mpsc::channel(PARTS_AHEAD);
    let (mean_sender, means) = mpsc::channel(MEANS_AHEAD);
    while spare_sender.try_send(Vec::new()).is_ok() {}
    (
        Feed {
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

/// Waits for all tasks, or for the first that fails.
async fn finish(tasks: &mut JoinSet<Result<(), Fault>>) -> Result<(), Fault> {
    while let Some(result) = tasks.join_next().await {
        result.map_err(|_| stopped())??;
    }
    Ok(())
}

fn stopped() -> Fault {
    Fault::general(
        FaultKind::Other,
        "the exchange stopped unexpectedly".to_owned(),
    )
}
