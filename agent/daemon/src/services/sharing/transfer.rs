//! Moves tensors over one edge of the graph. The receiver *pulls*: it opens the lane, and adds each
//! chunk to its sum as it arrives.
//!
//! `SharingService::pull` is the receiving side, and `serve_pull` the sending side.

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
use zwerm_core::sharing::{Pull, PullError, Request};
use zwerm_net::{Channel, Lane};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use super::SharingService;
use super::buffers::{MemberBuffers, Meter, Sum, SumWindow};
use crate::node::clock;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A pull is abandoned after this many checks without a byte. Counting checks, and not time, keeps
/// a pause of this agent from being mistaken for a stall.
const STALL_CHECKS: u32 = 100;

/// The tensors that a member of this agent has offered in one step.
struct Offered {
    buffers: Arc<MemberBuffers>,
    slot: usize,
    round: u64,
    packet: Arc<Packet>,
    meter: Arc<Meter>,
}

/// One pull, from the side that asked for it.
struct Receiver {
    service: Arc<SharingService>,
    buffers: Arc<MemberBuffers>,
    sum: Arc<Sum>,
    pull: Pull,
    meter: Arc<Meter>,
    received: AtomicU64,
}

impl SharingService {
    /// The tensors that the request asks for, or `None` if their member no longer offers them.
    fn source(&self, request: &Request) -> Option<Offered> {
        let state = self.state.lock();
        let (slot, round) = state.machine.source(&request.source, request.attempt)?;
        let buffers = state.local_members.get(&request.source)?.buffers.clone();
        Some(Offered {
            slot,
            round,
            packet: buffers.packet(request.attempt),
            meter: buffers.meter(request.vertex),
            buffers,
        })
    }

    /// Answers a neighbour's pull, on the channel that it has opened.
    pub fn serve_pull(self: &Arc<Self>, from: &NodeId, request: Request, mut channel: Channel) {
        let is_from_asker = request.asker.node == *from;
        let source = if is_from_asker {
            self.source(&request)
        } else {
            None
        };
        let runtime = self.runtime(source.as_ref().is_none_or(|s| s.buffers.is_small()));
        let service = self.clone();
        runtime.spawn(async move {
            let sending = service.send_tensors(&request, source, &mut channel.lane);
            let is_served = tokio::select! {
                sent = sending => sent.is_ok(),
                // A receiver that has stalled must not keep the slot from its next use.
                () = service.offer_withdrawn(&request) => false,
            };
            if is_served {
                channel.release();
            }
        });
    }

    /// Returns once the tensors that the request asks for are no longer offered.
    async fn offer_withdrawn(&self, request: &Request) {
        loop {
            clock::sleep(CHECK_INTERVAL).await;
            if self.source(request).is_none() {
                return;
            }
        }
    }

    /// Writes a byte that says whether the tensors are there, then their chunks, and then a byte
    /// that says whether they stayed unchanged meanwhile.
    async fn send_tensors(
        &self,
        request: &Request,
        source: Option<Offered>,
        lane: &mut Lane,
    ) -> io::Result<()> {
        let Some(source) = source else {
            lane.write_u8(0).await?;
            return lane.flush().await;
        };
        let slot = source.buffers.slots[source.slot].read().await;
        let mixer = &source.buffers.mixer;
        let contribution = source.contribution(slot.bytes());
        let scratch = &mut Scratch::default();
        let is_available = mixer
            .encode(0, request.form, contribution, scratch)
            .is_some();
        lane.write_u8(is_available.into()).await?;
        if is_available {
            for index in 0..mixer.chunks.len() {
                let frame = mixer
                    .encode(index, request.form, contribution, scratch)
                    .unwrap_or_default();
                lane.write_all(frame).await?;
                source.meter.sent.fetch_add(frame.len() as u64, Relaxed);
            }
            lane.write_u8(self.source(request).is_some().into()).await?;
        }
        lane.flush().await
    }

    /// Runs a pull, and reports its result to the state machine. Dropping the future stops the
    /// pull.
    pub(super) async fn pull(
        self: Arc<Self>,
        buffers: Arc<MemberBuffers>,
        sum: Arc<Sum>,
        pull: Pull,
    ) {
        let receiver = Arc::new(Receiver {
            service: self.clone(),
            meter: buffers.meter(pull.vertex),
            buffers,
            sum,
            pull,
            received: AtomicU64::new(0),
        });
        let runtime = self.runtime(receiver.buffers.is_small());
        let mut task = AbortOnDropHandle::new(runtime.spawn(receiver.clone().receive()));
        let Pull {
            number, request, ..
        } = &receiver.pull;
        let mut last_received = 0;
        let mut idle_checks = 0;
        let result = loop {
            if let Ok(ended) = tokio::time::timeout(CHECK_INTERVAL.into(), &mut task).await {
                break ended.unwrap_or_else(|error| Err(PullError::Broken(error.to_string())));
            }
            let received = receiver.received.load(Relaxed);
            idle_checks = if received == last_received {
                idle_checks + 1
            } else {
                0
            };
            if idle_checks == STALL_CHECKS {
                let pause = CHECK_INTERVAL * STALL_CHECKS.into();
                break Err(PullError::Stalled(format!("no tensors came for {pause}")));
            }
            let has_progressed = received > last_received;
            last_received = received;
            if has_progressed && request.source.node != self.cluster.node {
                self.cluster.health.heard_on_lane(&request.source.node);
            }
        };
        // A stalled pull may yet add what is on its way, so it always counts as having begun.
        let is_stalled = matches!(result, Err(PullError::Stalled(_)));
        let has_begun = is_stalled || receiver.received.load(Relaxed) > 0;
        if matches!(result, Err(PullError::Broken(_) | PullError::Stalled(_))) {
            self.cluster
                .network
                .endpoint()
                .close_idle_lanes(&request.source.node.name);
        }
        let result = result.map_err(|error| (error, has_begun));
        self.drive_machine(|machine, now| machine.pulled(now, &request.asker, *number, result));
    }
}

impl Offered {
    fn contribution<'a>(&'a self, values: &'a [u8]) -> Contribution<'a> {
        Contribution {
            values,
            round: self.round,
            packet: &self.packet,
        }
    }
}

fn broken(error: impl std::fmt::Display) -> PullError {
    PullError::Broken(format!("the lane failed: {error}"))
}

impl Receiver {
    /// Fetches the neighbour's chunks, and adds each to the sum.
    async fn receive(self: Arc<Self>) -> Result<(), PullError> {
        let Pull { request, .. } = &self.pull;
        let cluster = &self.service.cluster;
        let node = &request.source.node;
        if *node == cluster.node {
            return self.receive_locally().await;
        }
        let class = match self.buffers.is_small() {
            true => LaneClass::Control,
            false => LaneClass::Bulk,
        };
        let purpose = Purpose::Share(request.clone());
        let opening = cluster.network.open(&node.name, class, &purpose);
        let mut channel = opening.await.map_err(broken)?;
        let lane = &mut channel.lane;
        let mut is_valid = lane.read_u8().await.map_err(broken)? != 0;
        if is_valid {
            let mut frame = Vec::new();
            let mut scratch = Scratch::default();
            for index in 0..self.buffers.mixer.chunks.len() {
                self.read_frame(lane, index, &mut frame).await?;
                self.add(index, &frame, &mut scratch).await?;
            }
            is_valid = lane.read_u8().await.map_err(broken)? != 0;
        }
        channel.release();
        if is_valid {
            Ok(())
        } else {
            Err(PullError::Refused)
        }
    }

    /// As `receive`, for a neighbour on this agent, whose slot is read directly.
    async fn receive_locally(&self) -> Result<(), PullError> {
        let request = &self.pull.request;
        let source = self.service.source(request).ok_or(PullError::Refused)?;
        let mixer = &source.buffers.mixer;
        if mixer.sum_bytes() != self.buffers.mixer.sum_bytes() {
            return Err(PullError::Refused);
        }
        let mut sending = Scratch::default();
        let mut adding = Scratch::default();
        for index in 0..self.buffers.mixer.chunks.len().min(mixer.chunks.len()) {
            let slot = source.buffers.slots[source.slot].read().await;
            let frame = mixer.encode(
                index,
                request.form,
                source.contribution(slot.bytes()),
                &mut sending,
            );
            let frame = frame.ok_or(PullError::Refused)?;
            source.meter.sent.fetch_add(frame.len() as u64, Relaxed);
            self.count(frame.len());
            self.add(index, frame, &mut adding).await?;
        }
        self.service
            .source(request)
            .map(drop)
            .ok_or(PullError::Refused)
    }

    /// Reads one chunk as it is on the wire: bare values, or a frame that begins with its size.
    async fn read_frame(
        &self,
        lane: &mut Lane,
        index: usize,
        frame: &mut Vec<u8>,
    ) -> Result<(), PullError> {
        let mixer = &self.buffers.mixer;
        let chunk = &mixer.chunks[index];
        if mixer.is_bare(index, self.pull.request.form) {
            frame.resize(chunk.range.len(), 0);
            return self.read(lane, frame).await;
        }
        let mut prefix = [0; PREFIX];
        self.read(lane, &mut prefix).await?;
        frame.resize(
            frame::size(prefix, chunk).map_err(|_| PullError::Corrupt)?,
            0,
        );
        frame[..PREFIX].copy_from_slice(&prefix);
        self.read(lane, &mut frame[PREFIX..]).await
    }

    /// Fills `unfilled`, and counts the bytes as they arrive. On a slow link, one chunk can take
    /// longer than the stall timeout.
    async fn read(&self, lane: &mut Lane, mut unfilled: &mut [u8]) -> Result<(), PullError> {
        while !unfilled.is_empty() {
            match lane.read(unfilled).await.map_err(broken)? {
                0 => return Err(broken("the other side closed it")),
                read => {
                    self.count(read);
                    unfilled = &mut unfilled[read..];
                }
            }
        }
        Ok(())
    }

    fn count(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
        self.meter.received.fetch_add(bytes as u64, Relaxed);
    }

    /// Adds the flow from one received chunk to the sum.
    async fn add(
        &self,
        index: usize,
        frame: &[u8],
        scratch: &mut Scratch,
    ) -> Result<(), PullError> {
        let pull = &self.pull;
        let buffers = &self.buffers;
        let chunks = self.sum.chunks(buffers).await;
        let slot = buffers.slots[pull.slot].read().await;
        let ours = Contribution {
            values: slot.bytes(),
            round: pull.round,
            packet: &buffers.packet(pull.attempt),
        };
        let SumWindow { window, is_blank } = &mut *chunks[index].lock();
        let sum = ChunkSum {
            bytes: window,
            is_blank: std::mem::take(is_blank),
        };
        let added = buffers.mixer.add_flow(
            (index, pull.request.form),
            ours,
            frame,
            pull.weight,
            sum,
            scratch,
        );
        added.map_err(|_| PullError::Corrupt)
    }
}
