//! Channels, and the pool of lanes that carries them. Start at `Pool::open`.
//!
//! A lane returns to the pool only after a closing handshake. The opener writes a marker after its
//! last byte. The other side answers with the same marker, once it has read up to there and is
//! done. Each side must find the marker as the very next bytes, or the lane is closed. So a lane is
//! reused only when nothing of its last channel is unread or in flight, whatever the two services
//! did.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::select_ok;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use zwerm_core::cluster::NodeName;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use crate::lane::{LaneConnector, is_open_and_silent, is_relayed, move_to};
use crate::raw_stream::RawStream;
use crate::relay::Relays;
use crate::{ConnectError, Direction, Lane, Peer};

/// The most idle lanes kept to one node, of each class. Further ones are closed.
const MAX_IDLE: usize = 256;
/// This many idle lanes to a node are kept indefinitely. The others close after [`IDLE_TIMEOUT`].
const KEPT_IDLE: usize = 16;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const END_OF_CHANNEL: [u8; 16] = *b"\xffzwerm lane end\xff";
/// A lane whose closing handshake takes longer is closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// One service's byte stream on a lane. Dropping a channel without [`Self::release`] closes the
/// lane, which is how the other side learns of a failure.
pub struct Channel {
    pub lane: Lane,
    side: Side,
    pool: Arc<Pool>,
}

/// Which end of the channel this is, with what is needed to reuse its lane.
enum Side {
    /// This side opened the channel: to that node, on a lane of that class, at that time.
    Opened(NodeName, LaneClass, Instant),
    Accepted(Arc<Peer>),
}

impl Channel {
    /// Ends the channel. Its lane will carry another if the other side releases it too, and each
    /// has read all that the other sent.
    pub fn release(self) {
        tokio::spawn(self.recycle());
    }

    /// Runs the closing handshake. The opener then pools the lane, and the acceptor waits on it for
    /// the next channel.
    async fn recycle(self) -> io::Result<()> {
        let Self {
            mut lane,
            side,
            pool,
        } = self;
        let handshake = async {
            if let Side::Opened(..) = side {
                write_end(&mut lane).await?;
                read_end(&mut lane).await
            } else {
                read_end(&mut lane).await?;
                write_end(&mut lane).await
            }
        };
        tokio::time::timeout(CLOSE_TIMEOUT, handshake).await??;
        match side {
            Side::Opened(node, class, since) => {
                let mut idle = pool.idle.lock();
                let lanes = idle.entry((node, class)).or_default();
                if lanes.len() < MAX_IDLE {
                    lanes.push((lane, since));
                }
            }
            Side::Accepted(peer) => pool.await_channel(lane, peer).await,
        }
        Ok(())
    }
}

async fn write_end(lane: &mut Lane) -> io::Result<()> {
    lane.write_all(&END_OF_CHANNEL).await?;
    lane.flush().await
}

async fn read_end(lane: &mut Lane) -> io::Result<()> {
    let mut next = [0; END_OF_CHANNEL.len()];
    lane.read_exact(&mut next).await?;
    match next == END_OF_CHANNEL {
        true => Ok(()),
        false => Err(io::Error::other("the channel had unread bytes")),
    }
}

/// A channel that a peer has opened. `purpose` says which service it is for.
pub struct IncomingChannel {
    pub peer: Arc<Peer>,
    pub purpose: Purpose,
    pub channel: Channel,
}

/// An idle lane, and when its last channel was opened.
type IdleLane = (Lane, Instant);
type DialBackWaiter = oneshot::Sender<(Lane, Arc<Peer>)>;

pub(crate) struct Pool {
    pub connector: LaneConnector,
    /// The runtime and the relay swarm of control lanes.
    control: (Handle, Relays),
    /// The same for bulk lanes.
    bulk: (Handle, Relays),
    idle: Mutex<HashMap<(NodeName, LaneClass), Vec<IdleLane>>>,
    /// When each node's idle lanes were last closed.
    closed_at: Mutex<HashMap<NodeName, Instant>>,
    /// The tasks that have asked a node to dial back and wait for its lane, oldest first.
    dial_back_waiters: Mutex<Vec<(NodeName, LaneClass, DialBackWaiter)>>,
    /// Passes the channels that peers open to the agent.
    incoming: mpsc::Sender<IncomingChannel>,
}

impl Pool {
    pub fn new(
        connector: LaneConnector,
        [control, bulk]: [(Handle, Relays); 2],
        incoming: mpsc::Sender<IncomingChannel>,
    ) -> Self {
        Self {
            connector,
            control,
            bulk,
            idle: Mutex::default(),
            closed_at: Mutex::default(),
            dial_back_waiters: Mutex::default(),
            incoming,
        }
    }

    pub fn runtime(&self, class: LaneClass) -> &Handle {
        &self.runtime_and_relays(class).0
    }

    pub fn relays(&self, class: LaneClass) -> &Relays {
        &self.runtime_and_relays(class).1
    }

    /// Opens a channel on an idle lane. `new_lane` is awaited only if there is none.
    pub async fn open(
        self: &Arc<Self>,
        node: &NodeName,
        new_lane: impl Future<Output = Result<Lane, ConnectError>>,
        class: LaneClass,
        purpose: &Purpose,
    ) -> Result<Channel, ConnectError> {
        let mut lane = match self.take_idle(node, class) {
            Some(lane) => lane,
            None => new_lane.await?,
        };
        Cbor.write(&mut lane, purpose).await?;
        Ok(Channel {
            lane,
            side: Side::Opened(node.clone(), class, Instant::now()),
            pool: self.clone(),
        })
    }

    /// Closes the lanes that a burst of channels has left idle. Returns when the pool is gone.
    pub async fn keep_trimming(pool: Weak<Self>) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            let Some(pool) = pool.upgrade() else { return };
            for lanes in pool.idle.lock().values_mut() {
                let spare = lanes.len().saturating_sub(KEPT_IDLE);
                let is_unused = |(_, since): &mut IdleLane| since.elapsed() >= IDLE_TIMEOUT;
                lanes.extract_if(..spare, is_unused).for_each(drop);
            }
        }
    }

    #[cfg(test)]
    pub fn idle_lanes(&self) -> usize {
        self.idle.lock().values().map(Vec::len).sum()
    }

    pub fn close_idle(&self, node: &NodeName) {
        self.idle.lock().retain(|(to, _), _| to != node);
        self.closed_at.lock().insert(node.clone(), Instant::now());
    }

    /// Runs the handshake on an incoming stream, and then waits for channels on the new lane.
    pub async fn accept(self: Arc<Self>, raw: RawStream) -> Result<(), ConnectError> {
        let (lane, peer, class) = self.connector.accept(raw).await?;
        Ok(self.serve(lane, Arc::new(peer), class)?)
    }

    /// Moves a lane from the control runtime to its class's runtime, and waits there for the peer
    /// to open a channel.
    pub fn serve(
        self: Arc<Self>,
        mut lane: Lane,
        peer: Arc<Peer>,
        class: LaneClass,
    ) -> io::Result<()> {
        let runtime = self.runtime(class).clone();
        if class == LaneClass::Bulk {
            move_to(&mut lane, &runtime)?;
        }
        runtime.spawn(self.await_channel(lane, peer));
        Ok(())
    }

    /// Returns a receiver for the next lane that `node` dials back with.
    pub fn await_dial_back(
        &self,
        node: &NodeName,
        class: LaneClass,
    ) -> oneshot::Receiver<(Lane, Arc<Peer>)> {
        let (sender, receiver) = oneshot::channel();
        let mut dial_back_waiters = self.dial_back_waiters.lock();
        dial_back_waiters.retain(|(_, _, waiter)| !waiter.is_closed());
        dial_back_waiters.push((node.clone(), class, sender));
        receiver
    }

    fn runtime_and_relays(&self, class: LaneClass) -> &(Handle, Relays) {
        match class {
            LaneClass::Control => &self.control,
            LaneClass::Bulk => &self.bulk,
        }
    }

    /// Reads the purpose of the lane's next channel, and hands the lane to whoever serves that.
    async fn await_channel(self: Arc<Self>, mut lane: Lane, peer: Arc<Peer>) {
        match (Cbor.read(&mut lane).await, peer.node()) {
            (Ok(Purpose::Lent { class }), Some(_)) => self.deliver_dial_back(lane, &peer, class),
            (Ok(Purpose::Relay { class }), Some(_)) => {
                let joining = self.relays(class).join(lane, &peer, Direction::Accepted);
                joining.await.ok();
            }
            (Ok(purpose), _) => {
                let side = Side::Accepted(peer.clone());
                let pool = self.clone();
                let channel = Channel { lane, side, pool };
                let incoming = IncomingChannel {
                    peer,
                    purpose,
                    channel,
                };
                self.incoming.send(incoming).await.ok();
            }
            (Err(_), _) => {}
        }
    }

    /// Gives a lane that a peer has dialled back with to the oldest waiter, or closes it if there
    /// is none.
    fn deliver_dial_back(&self, lane: Lane, peer: &Arc<Peer>, class: LaneClass) {
        let node = &peer.identity.name;
        let mut dial_back_waiters = self.dial_back_waiters.lock();
        let mut waiting = dial_back_waiters.extract_if(.., |(dialler, wanted, waiter)| {
            (&*dialler, *wanted) == (node, class) && !waiter.is_closed()
        });
        if let Some((_, _, waiter)) = waiting.next() {
            waiter.send((lane, peer.clone())).ok();
        }
    }

    /// Takes the most recently used idle lane that is still usable.
    fn take_idle(&self, node: &NodeName, class: LaneClass) -> Option<Lane> {
        let closed_at = self.closed_at.lock().get(node).copied();
        let mut idle = self.idle.lock();
        let lanes = idle.get_mut(&(node.clone(), class))?;
        while let Some((mut lane, since)) = lanes.pop() {
            // Drop a relayed lane that was in use when the idle ones were closed. It would otherwise
            // be reused for ever, although a direct route may have opened.
            let is_outdated = Some(since) < closed_at && is_relayed(&lane);
            if !is_outdated && is_open_and_silent(&mut lane) {
                return Some(lane);
            }
        }
        None
    }

    /// Opens a new lane to `node`. All addresses are tried at once, so that a dead address costs no
    /// time.
    pub async fn dial(
        &self,
        node: &NodeName,
        addresses: &[String],
        class: LaneClass,
    ) -> Result<(Lane, Peer), ConnectError> {
        if addresses.is_empty() {
            return Err(io::Error::other(format!("no address of {node} is known")).into());
        }
        let attempts = addresses.iter().map(|address| {
            async move {
                let (lane, peer) = self.connector.dial(address, class).await?;
                expect_node(node, &peer, address).map(|()| (lane, peer))
            }
            .boxed()
        });
        select_ok(attempts).await.map(|(first, _)| first)
    }
}

/// Fails unless the peer that answered at `address` is `node`.
pub(crate) fn expect_node(node: &NodeName, peer: &Peer, address: &str) -> Result<(), ConnectError> {
    match &peer.identity.name {
        found if found == node => Ok(()),
        found => Err(io::Error::other(format!("{address} is {found}, not {node}")).into()),
    }
}
