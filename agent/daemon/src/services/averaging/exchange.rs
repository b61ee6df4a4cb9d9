//! One member's transfers in one attempt at an all-reduce, and its side of them as a contributor.
//!
//! Every member *reduces* one slice of the tensors, and *contributes* its part of each other slice.
//! A *pipe* joins a contributor to a reducer: it carries the part up while the mean comes down.
//! Every pipe has a task of its own, so encryption and codecs spread over the bulk threads. Parts
//! are read from the trainer's memory, and means land in it.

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
use zwerm_local::{StatusRecord, Window};
use zwerm_net::ConnectError;
use zwerm_net::lane::{self, Lane, LaneWriter};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{PartHeader, Purpose};

use super::AveragingService;
use super::buffers::AttemptBuffers;
use super::meter::{Meter, MeteredReader};
use super::pipes::{LocalContributor, Pipe};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// What all the tasks of one exchange share.
pub(super) struct Transfer {
    pub service: Arc<AveragingService>,
    pub plan: Exchange,
    pub buffers: Arc<AttemptBuffers>,
    pub meter: Meter,
    /// Why this member, as a reducer, refused the parts. It is the true cause, though the lanes
    /// that break as a result may be noticed first.
    pub refusal: OnceLock<Fault>,
    /// By rank: whether bytes have come from that member since the last progress report.
    has_sent: Vec<AtomicBool>,
}

/// Runs the exchange, and reports its progress and its result to the state machine. Dropping the
/// future stops every task.
pub async fn run(service: Arc<AveragingService>, plan: Exchange, buffers: Arc<AttemptBuffers>) {
    let _no_measurements =
        (!plan.is_small()).then(|| service.cluster.bandwidth.block_measurements());
    let transfer = Arc::new(Transfer {
        meter: Meter::new(plan.traffic()),
        refusal: OnceLock::new(),
        has_sent: plan
            .group
            .participants
            .iter()
            .map(|_| AtomicBool::new(false))
            .collect(),
        service,
        plan,
        buffers,
    });
    let saved = transfer
        .plan
        .saves_first
        .then(|| transfer.service.start_saving_records());
    let mut moving = std::pin::pin!(async {
        let result = transfer.clone().move_all().await;
        if let Some(saved) = saved {
            saved.await;
        }
        result.map_err(|fault| transfer.refusal.get().cloned().unwrap_or(fault))
    });
    loop {
        let result = tokio::time::timeout(PROGRESS_INTERVAL.into(), &mut moving)
            .await
            .ok();
        let ended = result.is_some();
        let of = (transfer.plan.member(), &transfer.plan.group.attempt);
        let traffic = transfer.meter.traffic().clone();
        transfer
            .service
            .drive_machine(|machine, now| machine.exchange_progress(now, of, traffic, result));
        if ended {
            return;
        }
        transfer.service.announce_progress();
        transfer.report_live_nodes();
    }
}

impl Transfer {
    /// Tells the failure detector of each node that has sent bytes since the last call.
    fn report_live_nodes(&self) {
        let mut nodes = BTreeSet::new();
        for (participant, has_sent) in self.plan.group.participants.iter().zip(&self.has_sent) {
            let node = &participant.ticket.member.node;
            if has_sent.swap(false, Ordering::Relaxed) && nodes.insert(node) {
                self.service.cluster.health.heard_on_lane(node);
            }
        }
    }

    /// The two directions of the lane to the member `rank`.
    pub fn split<'a>(
        &'a self,
        lane: &'a mut Lane,
        rank: usize,
    ) -> (MeteredReader<'a>, LaneWriter<'a>) {
        let (reader, writer) = lane::split(lane);
        let meter = &self.meter;
        (
            MeteredReader {
                reader,
                meter,
                has_sent: &self.has_sent[rank],
            },
            writer,
        )
    }

    /// Starts a task for each slice: it reduces this member's own, and contributes to the others.
    async fn move_all(self: Arc<Self>) -> Result<(), Fault> {
        let plan = &self.plan;
        let runtime = if plan.is_small() {
            Handle::current()
        } else {
            self.service.bulk_runtime.clone()
        };
        let mut tasks = JoinSet::new();
        let Some(shared) = &self.buffers.shared else {
            // An auxiliary member only reduces, and has no buffer for the mean.
            let mean = None;
            tasks.spawn_on(self.clone().reduce(mean), &runtime);
            return join_tasks(&mut tasks).await;
        };
        let mut output = shared.output().await;
        for rank in (0..plan.group.participants.len()).filter(|&rank| !plan.slice(rank).is_empty())
        {
            let transfer = self.clone();
            let window = output.take(plan.slice(rank).len());
            if rank == plan.rank {
                tasks.spawn_on(transfer.reduce(Some(window)), &runtime);
            } else {
                let contributing = async move {
                    transfer
                        .contribute(rank, window)
                        .await
                        .map_err(|error| transfer.plan.lane_fault(rank, &error))
                };
                tasks.spawn_on(contributing, &runtime);
            }
        }
        drop(output);
        join_tasks(&mut tasks).await?;
        shared
            .status_record
            .iter()
            .try_for_each(StatusRecord::set_mean_complete)
            .map_err(|_| stopped_fault())
    }

    /// Sends this member's part of a slice to its reducer, and receives the slice's mean into
    /// `mean`.
    async fn contribute(&self, reducer: usize, mean: Window) -> Result<(), ConnectError> {
        let plan = &self.plan;
        let cluster = &self.service.cluster;
        let header = PartHeader {
            attempt: plan.group.attempt.clone(),
            from: plan.rank,
            to: reducer,
            weight: plan.weight,
        };
        let node = &plan.group.participants[reducer].ticket.member.node.name;
        if *node == cluster.node.name {
            return Ok(self.contribute_locally(header, mean).await?);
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
        let (metered, writer) = self.split(&mut channel.lane, reducer);
        tokio::try_join!(
            self.send_part(reducer, writer),
            self.receive_mean(reducer, metered, mean)
        )?;
        // The reducer waits for this byte before it lets its pages be overwritten.
        if lane::is_plain(&channel.lane) {
            channel.lane.write_u8(0).await?;
        }
        channel.release();
        Ok(())
    }

    /// For a reducer on this agent, which reads the part and writes the mean in place.
    async fn contribute_locally(&self, header: PartHeader, mean: Window) -> io::Result<()> {
        let mean = Arc::new(Mutex::new(mean));
        let (done, finished) = oneshot::channel();
        let local = LocalContributor {
            buffers: self.buffers.clone(),
            meter: self.meter.clone(),
            mean: Arc::downgrade(&mean),
            done,
        };
        let node = self.service.cluster.node.clone();
        self.service
            .pipes
            .deliver(node, header, Pipe::Memory(local));
        finished
            .await
            .map_err(|_| io::Error::other("its reducer has stopped"))
    }

    /// Writes this member's part of a slice to its reducer, chunk by chunk.
    async fn send_part(&self, reducer: usize, mut writer: LaneWriter<'_>) -> io::Result<()> {
        let mut scratch = Vec::new();
        let mut frame = Vec::new();
        let codec = self.plan.schema.codec;
        // A member with no weight sends no part.
        if self.plan.weight > 0.0 {
            for chunk in self.plan.chunks(reducer) {
                let part = self
                    .buffers
                    .wire_part(codec, &chunk, &mut scratch, &mut frame);
                let place = self
                    .buffers
                    .shared
                    .as_ref()
                    .and_then(|shared| shared.input.file_offset_of(part));
                self.meter.write(&mut writer, part, place).await?;
            }
        }
        writer.flush().await
    }

    /// Reads a slice's mean from its reducer into `mean`, chunk by chunk.
    async fn receive_mean(
        &self,
        reducer: usize,
        mut metered: MeteredReader<'_>,
        mut mean: Window,
    ) -> io::Result<()> {
        let codec = self.plan.schema.codec;
        let mut frame = Vec::new();
        for chunk in self.plan.chunks(reducer) {
            let values = &mut mean.take(chunk.range.len());
            metered
                .read_chunk(codec, &chunk, &mut frame, values)
                .await?;
            self.meter.traffic().owed[reducer].mean_bytes -= chunk.range.len();
        }
        Ok(())
    }
}

/// Waits for all tasks, or for the first that fails.
pub(super) async fn join_tasks(tasks: &mut JoinSet<Result<(), Fault>>) -> Result<(), Fault> {
    while let Some(result) = tasks.join_next().await {
        result.map_err(|_| stopped_fault())??;
    }
    Ok(())
}

pub(super) fn stopped_fault() -> Fault {
    Fault::general(
        FaultKind::Other,
        "the exchange stopped unexpectedly".to_owned(),
    )
}
