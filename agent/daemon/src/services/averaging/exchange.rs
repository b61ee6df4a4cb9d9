//! Moves one member's bytes in one attempt, and is its side of them as a contributor.
//!
//! It has a pipe to each reducer, up which its part goes while the mean comes down, and as a
//! reducer a pipe from each groupmate. Every pipe has a task of its own, so encryption and codecs
//! spread over the bulk threads. Parts are read from the trainer's memory, and means land in it.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use zwerm_core::averaging::{Exchange, Fault, FaultKind};
use zwerm_core::cluster::Duration;
use zwerm_local::{Slate, Window};
use zwerm_net::ConnectError;
use zwerm_net::lane::{self, Lane, LaneWriter};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{PartHeader, Purpose};

use super::AveragingService;
use super::buffers::AttemptBuffers;
use super::meter::{Inlet, Meter};
use super::pipes::{Neighbour, Pipe};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

pub(super) struct Work {
    pub service: Arc<AveragingService>,
    pub plan: Exchange,
    pub buffers: Arc<AttemptBuffers>,
    pub meter: Meter,
    /// Why its reducer refused the parts. The lanes that break over that may be noticed first.
    pub refusal: OnceLock<Fault>,
    /// By rank: whether bytes have come from it lately.
    heard: Vec<AtomicBool>,
}

/// Runs the exchange and reports to the machine. Dropping it stops every task.
pub async fn run(service: Arc<AveragingService>, plan: Exchange, buffers: Arc<AttemptBuffers>) {
    let _busy = (!plan.is_small()).then(|| service.cluster.bandwidth.block_measurements());
    let work = Arc::new(Work {
        meter: Meter::new(plan.traffic()),
        refusal: OnceLock::new(),
        heard: plan
            .group
            .seats
            .iter()
            .map(|_| AtomicBool::new(false))
            .collect(),
        service,
        plan,
        buffers,
    });
    let saved = work
        .plan
        .saves_first
        .then(|| work.service.start_saving_records());
    let mut moving = std::pin::pin!(async {
        let result = work.clone().move_all().await;
        if let Some(saved) = saved {
            saved.await;
        }
        result.map_err(|fault| work.refusal.get().cloned().unwrap_or(fault))
    });
    loop {
        let result = tokio::time::timeout(PROGRESS_EVERY.into(), &mut moving)
            .await
            .ok();
        let ended = result.is_some();
        let (of, traffic) = (
            (work.plan.member(), &work.plan.group.attempt),
            work.meter.traffic().clone(),
        );
        work.service
            .drive(|machine, now| machine.exchange_progress(now, of, traffic, result));
        if ended {
            return;
        }
        work.service.announce_progress();
        let mut nodes = BTreeSet::new();
        for (seat, heard) in work.plan.group.seats.iter().zip(&work.heard) {
            let node = &seat.ticket.member.node;
            if heard.swap(false, Ordering::Relaxed) && nodes.insert(node) {
                work.service.cluster.health.heard_on_lane(node);
            }
        }
    }
}

impl Work {
    pub fn split<'a>(&'a self, lane: &'a mut Lane, rank: usize) -> (Inlet<'a>, LaneWriter<'a>) {
        let ((reader, writer), meter) = (lane::split(lane), &self.meter);
        (
            Inlet {
                reader,
                meter,
                heard: &self.heard[rank],
            },
            writer,
        )
    }

    async fn move_all(self: Arc<Self>) -> Result<(), Fault> {
        let plan = &self.plan;
        let runtime = if plan.is_small() {
            Handle::current()
        } else {
            self.service.bulk.clone()
        };
        let mut tasks = JoinSet::new();
        let Some(shared) = &self.buffers.shared else {
            tasks.spawn_on(self.clone().reduce(None), &runtime);
            return finish(&mut tasks).await;
        };
        let mut output = shared.output().await;
        for rank in (0..plan.group.seats.len()).filter(|&rank| !plan.slice(rank).is_empty()) {
            let (work, window) = (self.clone(), output.take(plan.slice(rank).len()));
            if rank == plan.rank {
                tasks.spawn_on(work.reduce(Some(window)), &runtime);
            } else {
                let contributing = async move {
                    work.contribute(rank, window)
                        .await
                        .map_err(|error| work.plan.lane_fault(rank, &error))
                };
                tasks.spawn_on(contributing, &runtime);
            }
        }
        drop(output);
        finish(&mut tasks).await?;
        shared
            .slate
            .iter()
            .try_for_each(Slate::note_whole_mean)
            .map_err(|_| stopped())
    }

    async fn contribute(&self, reducer: usize, mean: Window) -> Result<(), ConnectError> {
        let (plan, cluster) = (&self.plan, &self.service.cluster);
        let header = PartHeader {
            attempt: plan.group.attempt.clone(),
            from: plan.rank,
            to: reducer,
            weight: plan.weight,
        };
        let node = &plan.group.seats[reducer].ticket.member.node.name;
        if *node == cluster.node.name {
            return Ok(self.lend(header, mean).await?);
        }
        let class = if plan.is_small() {
            LaneClass::Control
        } else {
            LaneClass::Bulk
        };
        let mut channel = cluster
            .network
            .open(node, class, &Purpose::Part(header))
            .await?;
        let (inlet, writer) = self.split(&mut channel.lane, reducer);
        tokio::try_join!(
            self.send_part(reducer, writer),
            self.take_mean(reducer, inlet, mean)
        )?;
        if lane::is_plain(&channel.lane) {
            channel.lane.write_u8(0).await?;
        }
        channel.release();
        Ok(())
    }

    /// Lets a reducer on this agent read the part and write the mean where they lie.
    async fn lend(&self, header: PartHeader, mean: Window) -> io::Result<()> {
        let (mean, (done, finished)) = (Arc::new(Mutex::new(mean)), oneshot::channel());
        let neighbour = Neighbour {
            buffers: self.buffers.clone(),
            meter: self.meter.clone(),
            mean: Arc::downgrade(&mean),
            done,
        };
        let node = self.service.cluster.node.clone();
        self.service
            .pipes
            .deliver(node, header, Pipe::Memory(neighbour));
        finished
            .await
            .map_err(|_| io::Error::other("its reducer has stopped"))
    }

    async fn send_part(&self, reducer: usize, mut writer: LaneWriter<'_>) -> io::Result<()> {
        let (mut scratch, mut frame) = (Vec::new(), Vec::new());
        let codec = self.plan.schema.codec;
        for chunk in self.plan.chunks(reducer).filter(|_| self.plan.weight > 0.0) {
            let part = self
                .buffers
                .wire_part(codec, &chunk, &mut scratch, &mut frame);
            let place = self
                .buffers
                .shared
                .as_ref()
                .and_then(|shared| shared.input.place_of(part));
            self.meter.write(&mut writer, part, place).await?;
        }
        writer.flush().await
    }

    async fn take_mean(
        &self,
        reducer: usize,
        mut inlet: Inlet<'_>,
        mut mean: Window,
    ) -> io::Result<()> {
        let (codec, mut frame) = (self.plan.schema.codec, Vec::new());
        for chunk in self.plan.chunks(reducer) {
            let values = &mut mean.take(chunk.range.len());
            inlet.read_chunk(codec, &chunk, &mut frame, values).await?;
            self.meter.traffic().owed[reducer].means -= chunk.range.len();
        }
        Ok(())
    }
}

/// Waits for all tasks, or for the first that fails.
pub(super) async fn finish(tasks: &mut JoinSet<Result<(), Fault>>) -> Result<(), Fault> {
    while let Some(result) = tasks.join_next().await {
        result.map_err(|_| stopped())??;
    }
    Ok(())
}

pub(super) fn stopped() -> Fault {
    Fault::general(
        FaultKind::Other,
        "the exchange stopped unexpectedly".to_owned(),
    )
}
