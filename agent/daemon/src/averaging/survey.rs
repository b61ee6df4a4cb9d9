//! Measuring this node's link: it sends to a few helpers at once as fast as it can, and then they
//! send to it. The slower direction is its bandwidth.
//!
//! A node takes part in one survey at a time, and in none during an exchange. A surveyor reserves
//! all its nodes in the order of their names, so two never wait for each other.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration as StdDuration, Instant};

use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use zwerm_core::averaging::SURVEY_LIMIT;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_net::{Channel, ConnectError};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use super::meter::at_least_one;
use crate::cluster::Cluster;

/// Each direction runs until TCP is up to speed and enough bytes have passed to even out its
/// losses, within these times. The first third is not counted.
const ROUND_TRIPS: f64 = 16.0;
const ENOUGH: u64 = 8 << 20;
const SHORTEST: Duration = Duration::from_millis(120);
const LONGEST: Duration = Duration::from_millis(600);
const SAMPLE_EVERY: StdDuration = StdDuration::from_millis(5);
const BLOCK: usize = 64 << 10;

/// Of work that ends only with an error.
type Endless = io::Result<Infallible>;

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
        nodes: Vec<NodeName>,
    ) -> Result<u64, ConnectError> {
        let (up, down) = self.both_ways(cluster, nodes).await?;
        Ok(up.min(down))
    }

    /// To those nodes, and from them.
    pub async fn both_ways(
        &self,
        cluster: &Cluster,
        mut nodes: Vec<NodeName>,
    ) -> Result<(u64, u64), ConnectError> {
        let open =
            async |node: &NodeName, purpose| cluster.open(node, LaneClass::Bulk, &purpose).await;
        nodes.push(cluster.node.name.clone());
        nodes.sort();
        let (mut reserved, mut _own, mut round_trip) = (Vec::new(), None, StdDuration::ZERO);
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
        let seconds = (Duration::from(round_trip) * ROUND_TRIPS).clamp(SHORTEST, LONGEST);

        let mut sinks = Vec::new();
        for node in nodes.iter().filter(|node| **node != cluster.node.name) {
            sinks.push(open(node, Purpose::Sink).await?);
        }
        let total = AtomicU64::new(0);
        let sending = sinks.into_iter().map(|channel| send(channel, &total));
        let up = rate(&total, seconds, try_join_all(sending)).await?;

        let total = AtomicU64::new(0);
        let receiving = reserved.into_iter().map(|channel| receive(channel, &total));
        Ok((up, rate(&total, seconds, try_join_all(receiving)).await?))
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
pub async fn sink(mut channel: Channel) {
    let (mut block, mut total, mut told) = (vec![0; BLOCK], 0, Instant::now());
    let sinking = async {
        loop {
            total += at_least_one(channel.lane.read(&mut block).await?)? as u64;
            if told.elapsed() >= SAMPLE_EVERY {
                told = Instant::now();
                channel.lane.write_u64(total).await?;
                channel.lane.flush().await?;
            }
        }
    };
    let _: Result<Endless, _> = tokio::time::timeout(SURVEY_LIMIT.into(), sinking).await;
}

/// Adds to `total` what the other side says that it has had.
async fn send(channel: Channel, total: &AtomicU64) -> Endless {
    let (mut reader, mut writer) = tokio::io::split(channel.lane);
    let counting = async {
        let mut before = 0;
        loop {
            let now = reader.read_u64().await?;
            total.fetch_add(
                now.saturating_sub(std::mem::replace(&mut before, now)),
                Relaxed,
            );
        }
    };
    tokio::select! {
        failed = counting => failed,
        failed = flood(&mut writer) => failed,
    }
}

async fn receive(mut channel: Channel, total: &AtomicU64) -> Endless {
    let mut block = vec![0; BLOCK];
    nudge(&mut channel.lane).await?;
    loop {
        total.fetch_add(
            at_least_one(channel.lane.read(&mut block).await?)? as u64,
            Relaxed,
        );
        tokio::task::yield_now().await;
    }
}

async fn nudge(lane: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    lane.write_u8(1).await?;
    lane.flush().await
}

async fn flood(lane: &mut (impl AsyncWrite + Unpin)) -> Endless {
    // Noise, since a tunnel may compress what it carries.
    let mut block = vec![0; BLOCK];
    rand::fill(&mut block[..]);
    loop {
        lane.write_all(&block).await?;
        tokio::task::yield_now().await;
    }
}

/// How fast `total` grows while `traffic` runs, which is for at least `seconds` from its first byte.
async fn rate(
    total: &AtomicU64,
    seconds: Duration,
    traffic: impl Future<Output = io::Result<Vec<Infallible>>>,
) -> io::Result<u64> {
    let sampling = async {
        let mut samples = Vec::new();
        loop {
            tokio::time::sleep(SAMPLE_EVERY).await;
            let (now, bytes) = (Instant::now(), total.load(Relaxed));
            if bytes <= samples.last().map_or(0, |&(_, before)| before) {
                continue;
            }
            samples.push((now, bytes));
            let ran = Duration::from(now - samples[0].0);
            if ran >= seconds && (bytes >= ENOUGH || ran >= LONGEST) {
                let (from, before) = samples[samples.len() / 3];
                return ((bytes - before) as f64 / (now - from).as_secs_f64()) as u64;
            }
        }
    };
    tokio::select! {
        rate = sampling => Ok(rate),
        failed = traffic => failed.and(Err(io::Error::other("there are no helpers"))),
    }
}
