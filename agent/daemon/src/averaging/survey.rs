//! Measuring this node's link: it sends to a few helpers at once as fast as it can, and then they
//! send to it. The slower direction is its bandwidth.
//!
//! A node takes part in one survey at a time, and in none during an exchange. A surveyor reserves
//! all its nodes in the order of their names, so two never wait for each other.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use zwerm_core::averaging::SURVEY_LIMIT;
use zwerm_core::cluster::{NodeName, Span};
use zwerm_net::{Channel, ConnectError};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use super::meter::at_least_one;
use crate::cluster::Cluster;

/// Each direction runs long enough for TCP to get up to speed. The first third is not counted.
const ROUND_TRIPS: f64 = 16.0;
const SHORTEST: Span = Span::millis(150);
const LONGEST: Span = Span::millis(800);
const BLOCK: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Surveyor {
    link: Arc<RwLock<()>>,
}

impl Surveyor {
    /// Keeps surveys from starting here while it is held. It never waits for one.
    pub fn hold_off(&self) -> Option<OwnedRwLockReadGuard<()>> {
        self.link.clone().try_read_owned().ok()
    }

    /// In bytes a second.
    pub async fn measure(
        &self,
        cluster: &Cluster,
        mut nodes: Vec<NodeName>,
    ) -> Result<u64, ConnectError> {
        let open = async |node: &NodeName, purpose| {
            let addresses = || cluster.addresses(node);
            cluster
                .endpoint
                .open(node, addresses, LaneClass::Bulk, &purpose)
                .await
        };
        nodes.push(cluster.node.name.clone());
        nodes.sort();
        let (mut reserved, mut _own, mut round_trip) = (Vec::new(), None, Duration::ZERO);
        for node in &nodes {
            if *node == cluster.node.name {
                _own = Some(self.link.write().await);
                continue;
            }
            let mut channel = open(node, Purpose::Reserve).await?;
            channel.lane.read_u8().await?;
            let asked = Instant::now();
            nudge(&mut channel.lane).await?;
            channel.lane.read_u8().await?;
            round_trip = round_trip.max(asked.elapsed());
            reserved.push(channel);
        }
        let seconds = (Span::from(round_trip) * ROUND_TRIPS).clamp(SHORTEST, LONGEST);

        let mut sinks = Vec::new();
        for node in nodes.iter().filter(|node| **node != cluster.node.name) {
            sinks.push(tokio::io::split(
                open(node, Purpose::Sink { seconds }).await?.lane,
            ));
        }
        let (mut readers, mut writers): (Vec<_>, Vec<_>) = sinks.into_iter().unzip();
        let up = tokio::select! {
            rates = try_join_all(readers.iter_mut().map(AsyncReadExt::read_u64)) => rates?,
            failed = try_join_all(writers.iter_mut().map(flood)) => failed?,
        };
        drop((readers, writers));

        let down = try_join_all(reserved.iter_mut().map(async |channel| {
            nudge(&mut channel.lane).await?;
            rate(&mut channel.lane, seconds).await
        }));
        let total = |rates: Vec<u64>| rates.into_iter().fold(0, u64::saturating_add);
        Ok(total(up).min(total(down.await?)))
    }

    /// Answers [`Purpose::Reserve`], until the surveyor closes the lane.
    pub async fn lend(self, mut channel: Channel) {
        let lane = &mut channel.lane;
        let lending = async {
            let _reserved = self.link.write().await;
            for _ in 0..2 {
                nudge(lane).await?;
                lane.read_u8().await?;
            }
            flood(lane).await
        };
        tokio::time::timeout(SURVEY_LIMIT.into(), lending)
            .await
            .ok();
    }
}

/// Answers [`Purpose::Sink`], until the surveyor closes the lane.
pub async fn sink(mut channel: Channel, seconds: Span) {
    let lane = &mut channel.lane;
    let sinking = async {
        let rate = rate(lane, seconds).await?;
        lane.write_u64(rate).await?;
        lane.flush().await?;
        tokio::io::copy(lane, &mut tokio::io::sink()).await
    };
    tokio::time::timeout(SURVEY_LIMIT.into(), sinking)
        .await
        .ok();
}

async fn nudge(lane: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    lane.write_u8(1).await?;
    lane.flush().await
}

/// Ends only with an error.
async fn flood(lane: &mut (impl AsyncWrite + Unpin)) -> io::Result<u64> {
    // Noise, since a tunnel may compress what it carries.
    let mut block = vec![0; BLOCK];
    rand::fill(&mut block[..]);
    loop {
        lane.write_all(&block).await?;
        tokio::task::yield_now().await;
    }
}

/// Reads for that long from the first byte, or until two more reads have come.
async fn rate(lane: &mut (impl AsyncRead + Unpin), seconds: Span) -> io::Result<u64> {
    let (mut block, whole) = (vec![0; BLOCK], Duration::from(seconds));
    lane.read_u8().await?;
    let mut read_until = async |end: Instant| {
        let mut bytes = at_least_one(lane.read(&mut block).await?)?;
        while Instant::now() < end {
            bytes += at_least_one(lane.read(&mut block).await?)?;
        }
        Ok::<_, io::Error>(bytes)
    };
    read_until(Instant::now() + whole / 3).await?;
    let began = Instant::now();
    let bytes = read_until(began + whole * 2 / 3).await?;
    Ok((bytes as f64 / began.elapsed().as_secs_f64()) as u64)
}
