//! Moving tensors over one edge. The receiver opens the lane, and adds each piece as it arrives.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, NodeId};
use zwerm_core::codec::frame::{self, PREFIX};
use zwerm_core::codec::{Contribution, Packet};
use zwerm_core::sharing::mixing::{ChunkSum, Scratch};
use zwerm_core::sharing::{Pull, Request, Trouble};
use zwerm_net::{Channel, Lane};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use super::SharingService;
use super::buffers::{MemberBuffers, Meter, Sum};
use crate::node::clock;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A pull is given up after this many looks without a byte. Looks are counted, not time, so that a
/// pause of this agent's own is no stall.
const STALL: u32 = 100;

/// The tensors that a member offered in one turn.
struct Source {
    buffers: Arc<MemberBuffers>,
    slot: usize,
    round: u64,
    packet: Arc<Packet>,
    meter: Arc<Meter>,
}

struct Intake {
    service: Arc<SharingService>,
    buffers: Arc<MemberBuffers>,
    sum: Arc<Sum>,
    pull: Pull,
    meter: Arc<Meter>,
    received: AtomicU64,
}

impl SharingService {
    fn source(&self, request: &Request) -> Option<Source> {
        let state = self.state.lock();
        let (slot, round) = state.machine.source(&request.source, request.turn)?;
        let buffers = state.attachments.get(&request.source)?.buffers.clone();
        Some(Source {
            slot,
            round,
            packet: buffers.packet(request.turn),
            meter: buffers.meter(request.vertex),
            buffers,
        })
    }

    pub fn serve_pull(self: &Arc<Self>, from: &NodeId, request: Request, mut channel: Channel) {
        let source = self
            .source(&request)
            .filter(|_| request.asker.node == *from);
        let runtime = self.runtime(source.as_ref().is_none_or(|s| s.buffers.is_small()));
        let service = self.clone();
        runtime.spawn(async move {
            // A receiver that has stalled must not keep the slot from its next use.
            let released = async {
                while {
                    clock::sleep(LOOK_EVERY).await;
                    service.source(&request).is_some()
                } {}
            };
            let served = tokio::select! {
                served = service.serve(&request, source, &mut channel.lane) => served.is_ok(),
                () = released => false,
            };
            served.then(|| channel.release());
        });
    }

    async fn serve(
        &self,
        request: &Request,
        source: Option<Source>,
        lane: &mut Lane,
    ) -> io::Result<()> {
        let Some(source) = source else {
            lane.write_u8(0).await?;
            return lane.flush().await;
        };
        let (slot, mixer) = (
            source.buffers.slots[source.slot].read().await,
            &source.buffers.mixer,
        );
        let (side, scratch) = (source.side(slot.bytes()), &mut Scratch::default());
        let has_them = mixer.encode(0, request.form, side, scratch).is_some();
        lane.write_u8(has_them.into()).await?;
        if has_them {
            for index in 0..mixer.chunks.len() {
                let frame = mixer
                    .encode(index, request.form, side, scratch)
                    .unwrap_or_default();
                lane.write_all(frame).await?;
                source.meter.sent.fetch_add(frame.len() as u64, Relaxed);
            }
            lane.write_u8(self.source(request).is_some().into()).await?;
        }
        lane.flush().await
    }

    /// Runs a pull and reports to the machine. Dropping it stops the pull.
    pub(super) async fn pull(
        self: Arc<Self>,
        buffers: Arc<MemberBuffers>,
        sum: Arc<Sum>,
        pull: Pull,
    ) {
        let intake = Arc::new(Intake {
            service: self.clone(),
            meter: buffers.meter(pull.vertex),
            buffers,
            sum,
            pull,
            received: AtomicU64::new(0),
        });
        let runtime = self.runtime(intake.buffers.is_small());
        let mut task = AbortOnDropHandle::new(runtime.spawn(intake.clone().take_in()));
        let Pull {
            number, request, ..
        } = &intake.pull;
        let (mut seen, mut still) = (0, 0);
        let result = loop {
            if let Ok(ended) = tokio::time::timeout(LOOK_EVERY.into(), &mut task).await {
                break ended.unwrap_or_else(|error| Err(Trouble::Broken(error.to_string())));
            }
            let received = intake.received.load(Relaxed);
            still = if received == seen { still + 1 } else { 0 };
            if still == STALL {
                let pause = LOOK_EVERY * STALL.into();
                break Err(Trouble::Stalled(format!("no tensors came for {pause}")));
            }
            if std::mem::replace(&mut seen, received) < received
                && request.source.node != self.cluster.node
            {
                self.cluster.health.heard_on_lane(&request.source.node);
            }
        };
        // A stalled pull may yet add what is on its way, so it always counts as having begun.
        let is_stalled = matches!(result, Err(Trouble::Stalled(_)));
        let has_begun = is_stalled || intake.received.load(Relaxed) > 0;
        if matches!(result, Err(Trouble::Broken(_) | Trouble::Stalled(_))) {
            self.cluster
                .network
                .endpoint()
                .close_idle_lanes(&request.source.node.name);
        }
        let result = result.map_err(|trouble| (trouble, has_begun));
        self.drive(|machine, now| machine.pulled(now, &request.asker, *number, result));
    }
}

impl Source {
    fn side<'a>(&'a self, values: &'a [u8]) -> Contribution<'a> {
        Contribution {
            values,
            round: self.round,
            packet: &self.packet,
        }
    }
}

fn broken(error: impl std::fmt::Display) -> Trouble {
    Trouble::Broken(format!("the lane failed: {error}"))
}

impl Intake {
    async fn take_in(self: Arc<Self>) -> Result<(), Trouble> {
        let Pull { request, .. } = &self.pull;
        let (cluster, node) = (&self.service.cluster, &request.source.node);
        if *node == cluster.node {
            return self.take_from_memory().await;
        }
        let class = match self.buffers.is_small() {
            true => LaneClass::Control,
            false => LaneClass::Bulk,
        };
        let purpose = Purpose::Share(request.clone());
        let opening = cluster.network.open(&node.name, class, &purpose);
        let mut channel = opening.await.map_err(broken)?;
        let lane = &mut channel.lane;
        let mut is_sound = lane.read_u8().await.map_err(broken)? != 0;
        if is_sound {
            let (mut frame, mut scratch) = (Vec::new(), Scratch::default());
            for index in 0..self.buffers.mixer.chunks.len() {
                self.read_frame(lane, index, &mut frame).await?;
                self.add(index, &frame, &mut scratch).await?;
            }
            is_sound = lane.read_u8().await.map_err(broken)? != 0;
        }
        channel.release();
        is_sound.then_some(()).ok_or(Trouble::Refused)
    }

    async fn take_from_memory(&self) -> Result<(), Trouble> {
        let request = &self.pull.request;
        let source = self.service.source(request).ok_or(Trouble::Refused)?;
        let mixer = &source.buffers.mixer;
        if mixer.sum_bytes() != self.buffers.mixer.sum_bytes() {
            return Err(Trouble::Refused);
        }
        let [mut sending, mut adding] = [(); 2].map(|()| Scratch::default());
        for index in 0..self.buffers.mixer.chunks.len().min(mixer.chunks.len()) {
            let slot = source.buffers.slots[source.slot].read().await;
            let frame = mixer.encode(index, request.form, source.side(slot.bytes()), &mut sending);
            let frame = frame.ok_or(Trouble::Refused)?;
            source.meter.sent.fetch_add(frame.len() as u64, Relaxed);
            self.count(frame.len());
            self.add(index, frame, &mut adding).await?;
        }
        self.service
            .source(request)
            .map(drop)
            .ok_or(Trouble::Refused)
    }

    async fn read_frame(
        &self,
        lane: &mut Lane,
        index: usize,
        frame: &mut Vec<u8>,
    ) -> Result<(), Trouble> {
        let mixer = &self.buffers.mixer;
        let chunk = &mixer.chunks[index];
        if mixer.is_bare(index, self.pull.request.form) {
            frame.resize(chunk.range.len(), 0);
            return self.read(lane, frame).await;
        }
        let mut prefix = [0; PREFIX];
        self.read(lane, &mut prefix).await?;
        frame.resize(frame::size(prefix, chunk).map_err(|_| Trouble::Spoilt)?, 0);
        frame[..PREFIX].copy_from_slice(&prefix);
        self.read(lane, &mut frame[PREFIX..]).await
    }

    /// Counts bytes as they come: on a slow link, a whole piece can take longer than a stall.
    async fn read(&self, lane: &mut Lane, mut room: &mut [u8]) -> Result<(), Trouble> {
        while !room.is_empty() {
            match lane.read(room).await.map_err(broken)? {
                0 => return Err(broken("the other side closed it")),
                read => {
                    self.count(read);
                    room = &mut room[read..];
                }
            }
        }
        Ok(())
    }

    fn count(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
        self.meter.received.fetch_add(bytes as u64, Relaxed);
    }

    async fn add(&self, index: usize, frame: &[u8], scratch: &mut Scratch) -> Result<(), Trouble> {
        let (pull, buffers) = (&self.pull, &self.buffers);
        let pieces = self.sum.pieces(buffers).await;
        let slot = buffers.slots[pull.slot].read().await;
        let ours = Contribution {
            values: slot.bytes(),
            round: pull.round,
            packet: &buffers.packet(pull.turn),
        };
        let (window, blank) = &mut *pieces[index].lock();
        let sum = ChunkSum {
            bytes: window,
            is_blank: std::mem::take(blank),
        };
        let added = buffers.mixer.add_flow(
            (index, pull.request.form),
            ours,
            frame,
            pull.weight,
            sum,
            scratch,
        );
        added.map_err(|_| Trouble::Spoilt)
    }
}
