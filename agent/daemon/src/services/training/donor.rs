//! Giving a member's state to a joiner, from a snapshot, while the member goes on training.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zwerm_core::cluster::{Duration, NodeId};
use zwerm_core::training::{BLOCK, Blocks};
use zwerm_local::Snapshot;
use zwerm_net::{Channel, Lane};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Offer, Wish};

use super::TrainingService;
use crate::node::clock;

/// The most joiners that wait for one member. Further ones are turned away, and ask again.
const MAX_WISHES: usize = 512;
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How often a joiner is told that its donor lives, and is itself looked for.
const REASSURE_EVERY: Duration = Duration::from_millis(500);

impl TrainingService {
    pub fn serve_joiner(self: &Arc<Self>, from: &NodeId, wish: Wish, mut channel: Channel) {
        let (service, is_own) = (self.clone(), wish.asker.node == *from);
        let donating = async move {
            let joiner_gone = async {
                while {
                    clock::sleep(REASSURE_EVERY * 2.0).await;
                    service.runs.is_following(&wish.run, &wish.asker)
                } {}
            };
            tokio::select! {
                _ = service.donate(&wish, &mut channel.lane) => {}
                () = joiner_gone => {}
            }
        };
        is_own.then(|| self.bulk.spawn(donating));
    }

    /// See [`zwerm_core::averaging::Averaging::can_donate`].
    pub(super) fn can_donate(&self, wish: &Wish) -> Option<bool> {
        self.runs.can_donate(&wish.donor, &wish.asker)
    }

    /// Has the donor's trainer take a snapshot if there is none. `None` if it cannot give one.
    pub(super) async fn snapshot_for(&self, wish: &Wish) -> Option<Arc<Snapshot>> {
        let wish = Arc::new(wish.clone());
        self.can_donate(&wish)?;
        self.with_member(&wish.donor, |donor| {
            let joiners = &mut donor.joiners;
            joiners.retain(|wish| wish.strong_count() > 0);
            (joiners.len() < MAX_WISHES).then(|| joiners.push(Arc::downgrade(&wish)))
        })?;
        loop {
            let snapshot_offered = self.snapshot_offered.notified();
            if self.can_donate(&wish)?
                && let Some(snapshot) = self.with_member(&wish.donor, |t| t.snapshot.clone())
            {
                return Some(snapshot);
            }
            tokio::time::timeout(LOOK_EVERY.into(), snapshot_offered)
                .await
                .ok();
        }
    }

    async fn donate(&self, wish: &Wish, lane: &mut Lane) -> io::Result<()> {
        let mut awaited = std::pin::pin!(self.snapshot_for(wish));
        let snapshot = loop {
            match tokio::time::timeout(REASSURE_EVERY.into(), &mut awaited).await {
                Ok(Some(snapshot)) => break snapshot,
                Ok(None) => return Ok(()),
                Err(_) => Cbor.write(lane, &Offer { bytes: None }).await?,
            }
        };
        let bytes = Some(snapshot.bytes());
        Cbor.write(lane, &Offer { bytes }).await?;
        // A joiner that has another donor keeps this one in reserve, and may never answer.
        let held: Vec<u64> = Cbor.read(lane).await?;
        let mut buffer = vec![0; BLOCK];
        for (index, range) in Blocks::of(snapshot.bytes()).enumerate() {
            let block = &mut buffer[..(range.end - range.start) as usize];
            snapshot.read(range.start, block)?;
            let hash = Blocks::hash(block);
            lane.write_u64(hash).await?;
            if held.get(index) != Some(&hash) {
                lane.write_all(block).await?;
            }
            tokio::task::yield_now().await;
        }
        lane.flush().await?;
        // Closing a lane discards what it has yet to deliver, so that is left to the joiner.
        lane.read_u8().await.map(drop)
    }
}
