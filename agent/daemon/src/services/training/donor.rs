//! Sends a snapshot of a member's state to a joiner, while the member goes on training.
//!
//! Start at `serve_joiner`. `fetch` is the joiner's side.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zwerm_core::cluster::{Duration, NodeId};
use zwerm_core::training::{BLOCK, Blocks};
use zwerm_local::Snapshot;
use zwerm_net::{Channel, Lane};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Offer, StateRequest};

use super::TrainingService;
use crate::node::clock;

/// The most joiners that wait for one member. Further joiners are turned away, and ask again.
const MAX_JOINERS: usize = 512;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting joiner is told that its donor is alive.
const KEEP_ALIVE: Duration = Duration::from_millis(500);
/// How often a donor checks that its joiner is still catching up.
const JOINER_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl TrainingService {
    /// Answers a joiner's request on the channel that it has opened, until the joiner leaves its
    /// run.
    pub fn serve_joiner(
        self: &Arc<Self>,
        from: &NodeId,
        request: StateRequest,
        mut channel: Channel,
    ) {
        let service = self.clone();
        let is_from_joiner = request.asker.node == *from;
        let donating = async move {
            let joiner_gone = async {
                loop {
                    clock::sleep(JOINER_CHECK_INTERVAL).await;
                    if !service.runs.is_following(&request.run, &request.asker) {
                        break;
                    }
                }
            };
            tokio::select! {
                _ = service.donate(&request, &mut channel.lane) => {}
                () = joiner_gone => {}
            }
        };
        if is_from_joiner {
            self.bulk_runtime.spawn(donating);
        }
    }

    /// Whether a state that the donor gave now would be of use to the joiner. `None` if the donor
    /// has none to give.
    pub(super) fn can_donate(&self, request: &StateRequest) -> Option<bool> {
        self.runs.can_donate(&request.donor, &request.asker)
    }

    /// Waits for a snapshot of the donor's state, which its trainer takes at its next step. `None`
    /// if the donor cannot give one.
    pub(super) async fn snapshot_for(&self, request: &StateRequest) -> Option<Arc<Snapshot>> {
        let request = Arc::new(request.clone());
        self.can_donate(&request)?;
        self.with_member(&request.donor, |donor| {
            let joiners = &mut donor.joiners;
            joiners.retain(|request| request.strong_count() > 0);
            (joiners.len() < MAX_JOINERS).then(|| joiners.push(Arc::downgrade(&request)))
        })?;
        loop {
            let snapshot_offered = self.snapshot_offered.notified();
            if self.can_donate(&request)?
                && let Some(snapshot) =
                    self.with_member(&request.donor, |donor| donor.snapshot.clone())
            {
                return Some(snapshot);
            }
            tokio::time::timeout(POLL_INTERVAL.into(), snapshot_offered)
                .await
                .ok();
        }
    }

    /// Sends the snapshot's size, and then each block that the joiner does not hold already.
    async fn donate(&self, request: &StateRequest, lane: &mut Lane) -> io::Result<()> {
        let mut awaited = std::pin::pin!(self.snapshot_for(request));
        let snapshot = loop {
            match tokio::time::timeout(KEEP_ALIVE.into(), &mut awaited).await {
                Ok(Some(snapshot)) => break snapshot,
                Ok(None) => return Ok(()),
                Err(_) => Cbor.write(lane, &Offer { bytes: None }).await?,
            }
        };
        let bytes = Some(snapshot.bytes());
        Cbor.write(lane, &Offer { bytes }).await?;
        // A joiner that has another donor keeps this one in reserve, and may never answer.
        let joiners_hashes: Vec<u64> = Cbor.read(lane).await?;
        let mut buffer = vec![0; BLOCK];
        for (index, range) in Blocks::of(snapshot.bytes()).enumerate() {
            let block = &mut buffer[..(range.end - range.start) as usize];
            snapshot.read(range.start, block)?;
            let hash = Blocks::hash(block);
            lane.write_u64(hash).await?;
            if joiners_hashes.get(index) != Some(&hash) {
                lane.write_all(block).await?;
            }
            tokio::task::yield_now().await;
        }
        lane.flush().await?;
        // Closing a lane discards what it has yet to deliver, so wait for the joiner to close it.
        lane.read_u8().await.map(drop)
    }
}
