//! Measures the bandwidth of this node's link. The node sends to a few helper nodes at once, as
//! fast as it can, and then they send to it. Start at `BandwidthMeter::measure_both_ways`.
//!
//! A node takes part in one measurement at a time, and in none while it exchanges tensors. The
//! measuring node reserves all nodes in the order of their names, so concurrent measurements cannot
//! deadlock.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration as StdDuration, Instant};

use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use zwerm_core::averaging::MEASUREMENT_TIMEOUT;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_net::{Channel, ConnectError};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use super::network::Network;

/// Each direction runs for this many round trips, so that TCP is up to speed.
const ROUND_TRIPS: f64 = 16.0;
/// Each direction also runs until this many bytes have passed, which evens out TCP's losses.
const MIN_BYTES: u64 = 8 << 20;
const MIN_DURATION: Duration = Duration::from_millis(120);
const MAX_DURATION: Duration = Duration::from_millis(600);
const SAMPLE_INTERVAL: StdDuration = StdDuration::from_millis(5);
const BLOCK: usize = 64 << 10;

/// The result of work that only an error ends.
type Endless = io::Result<Infallible>;

/// A link's measured rates, in bytes a second.
#[derive(Default)]
pub struct Rates {
    /// From this node to the helpers.
    pub up: u64,
    /// From the helpers to this node.
    pub down: u64,
}

pub struct BandwidthMeter {
    this_node: NodeName,
    network: Arc<Network>,
    /// A measurement locks this for writing, and an exchange of tensors for reading.
    link_lock: Arc<RwLock<()>>,
}

impl BandwidthMeter {
    pub fn new(this_node: &NodeName, network: &Arc<Network>) -> Self {
        Self {
            this_node: this_node.clone(),
            network: network.clone(),
            link_lock: Arc::default(),
        }
    }

    /// Returns a guard that keeps measurements from starting on this node, or `None` if a
    /// measurement is under way.
    pub fn block_measurements(&self) -> Option<OwnedRwLockReadGuard<()>> {
        self.link_lock.clone().try_read_owned().ok()
    }

    /// The rate of the slower direction, in bytes a second.
    pub async fn measure(&self, helpers: Vec<NodeName>) -> Result<u64, ConnectError> {
        let Rates { up, down } = self.measure_both_ways(helpers).await?;
        Ok(up.min(down))
    }

    /// Measures the rates to the helpers, `nodes`, and from them.
    ///
    /// It reserves each node's link and times a round trip, which sets how long to measure. It then
    /// uploads to all helpers at once, and finally downloads from all at once.
    pub async fn measure_both_ways(&self, mut nodes: Vec<NodeName>) -> Result<Rates, ConnectError> {
        let open = async |node: &NodeName, purpose| {
            self.network.open(node, LaneClass::Bulk, &purpose).await
        };
        nodes.push(self.this_node.clone());
        // All nodes reserve in this order, which prevents deadlocks.
        nodes.sort();

        let mut reserved = Vec::new();
        let mut _own_link = None;
        let mut round_trip = StdDuration::ZERO;
        for node in &nodes {
            if *node == self.this_node {
                _own_link = Some(self.link_lock.write().await);
                continue;
            }
            let mut channel = open(node, Purpose::Reserve).await?;
            channel.lane.read_u8().await?;
            let pinged = Instant::now();
            send_byte(&mut channel.lane).await?;
            channel.lane.read_u8().await?;
            round_trip = round_trip.max(pinged.elapsed());
            reserved.push(channel);
        }
        let duration = (Duration::from(round_trip) * ROUND_TRIPS).clamp(MIN_DURATION, MAX_DURATION);

        let mut sinks = Vec::new();
        for node in nodes.iter().filter(|node| **node != self.this_node) {
            sinks.push(open(node, Purpose::Sink).await?);
        }
        let sent = AtomicU64::new(0);
        let uploads = sinks.into_iter().map(|channel| upload(channel, &sent));
        let up = sample_rate(&sent, duration, try_join_all(uploads)).await?;

        let received = AtomicU64::new(0);
        let downloads = reserved
            .into_iter()
            .map(|channel| download(channel, &received));
        let down = sample_rate(&received, duration, try_join_all(downloads)).await?;
        Ok(Rates { up, down })
    }

    /// The helper's side of [`Purpose::Reserve`]: it keeps its link free of other measurements and
    /// of tensors, answers a ping, and then sends noise when asked. It lasts until the other side
    /// closes the lane.
    pub async fn serve_reserve(self: Arc<Self>, mut channel: Channel) {
        let lane = &mut channel.lane;
        let serving = async {
            let _reserved = self.link_lock.write().await;
            // The first byte says that the link is reserved, and the second answers the ping.
            for _ in 0..2 {
                send_byte(lane).await?;
                lane.read_u8().await?;
            }
            send_noise(lane).await
        };
        tokio::time::timeout(MEASUREMENT_TIMEOUT.into(), serving)
            .await
            .ok();
    }

    /// The helper's side of [`Purpose::Sink`]: it discards bytes, and reports how many it has read.
    pub async fn serve_sink(mut channel: Channel) {
        let mut block = vec![0; BLOCK];
        let mut total = 0;
        let mut last_report = Instant::now();
        let serving = async {
            loop {
                total += at_least_one(channel.lane.read(&mut block).await?)? as u64;
                if last_report.elapsed() >= SAMPLE_INTERVAL {
                    last_report = Instant::now();
                    channel.lane.write_u64(total).await?;
                    channel.lane.flush().await?;
                }
            }
        };
        let _: Result<Endless, _> = tokio::time::timeout(MEASUREMENT_TIMEOUT.into(), serving).await;
    }
}

/// Sends noise, and adds to `total` what the other side reports that it has read.
async fn upload(channel: Channel, total: &AtomicU64) -> Endless {
    let (mut reader, mut writer) = tokio::io::split(channel.lane);
    let counting = async {
        let mut previous = 0;
        loop {
            let reported = reader.read_u64().await?;
            total.fetch_add(reported.saturating_sub(previous), Relaxed);
            previous = reported;
        }
    };
    tokio::select! {
        failed = counting => failed,
        failed = send_noise(&mut writer) => failed,
    }
}

/// Asks for noise, and adds to `total` what arrives.
async fn download(mut channel: Channel, total: &AtomicU64) -> Endless {
    let mut block = vec![0; BLOCK];
    send_byte(&mut channel.lane).await?;
    loop {
        let read = at_least_one(channel.lane.read(&mut block).await?)?;
        total.fetch_add(read as u64, Relaxed);
        tokio::task::yield_now().await;
    }
}

async fn send_byte(lane: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    lane.write_u8(1).await?;
    lane.flush().await
}

/// The bytes are random, since a tunnel may compress what it carries.
async fn send_noise(lane: &mut (impl AsyncWrite + Unpin)) -> Endless {
    let mut block = vec![0; BLOCK];
    rand::fill(&mut block[..]);
    loop {
        lane.write_all(&block).await?;
        tokio::task::yield_now().await;
    }
}

/// Runs `traffic` for at least `duration` from its first byte, and returns how fast `total` grew.
/// The first third is left out, for TCP's slow start.
async fn sample_rate(
    total: &AtomicU64,
    duration: Duration,
    traffic: impl Future<Output = io::Result<Vec<Infallible>>>,
) -> io::Result<u64> {
    let sampling = async {
        let mut samples = Vec::new();
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let now = Instant::now();
            let bytes = total.load(Relaxed);
            if bytes <= samples.last().map_or(0, |&(_, before)| before) {
                continue;
            }
            samples.push((now, bytes));
            let (began, _) = samples[0];
            let elapsed = Duration::from(now - began);
            let needs_more_bytes = bytes < MIN_BYTES && elapsed < MAX_DURATION;
            if elapsed >= duration && !needs_more_bytes {
                // Leave out the first third, in which TCP is still speeding up.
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

/// Turns a read or write of no bytes, which means that the lane has closed, into an error.
pub fn at_least_one(bytes: usize) -> io::Result<usize> {
    match bytes {
        0 => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "the other side closed it",
        )),
        _ => Ok(bytes),
    }
}
