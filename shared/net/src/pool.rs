//! Channels, and the pool of lanes that carries them. A lane carries one channel at a time.
//!
//! A lane returns to the pool only after a closing handshake. The opener writes a mark after its last
//! byte, and the other side answers with the same mark once it has read up to there and is done.
//! Each side must find the mark as the very next bytes. So a lane is reused only when nothing of its
//! last channel is unread or in flight, whatever the two services did; otherwise it is closed.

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

use crate::lane::{LaneMaker, is_quiet, is_relayed, move_to};
use crate::relay::Relays;
use crate::wire::Wire;
use crate::{ConnectError, Direction, Lane, Peer};

/// The most idle lanes kept to one node, of each class. Further ones are closed.
const MAX_IDLE: usize = 256;
/// This many of them are kept for good, and the others until they have been idle for `SPARE_TIME`.
const KEPT_IDLE: usize = 16;
const SPARE_TIME: Duration = Duration::from_secs(30);
const END_OF_CHANNEL: [u8; 16] = *b"\xffzwerm lane end\xff";
/// A lane whose closing handshake takes longer is closed.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

/// Dropping one closes its lane, which is how the other side learns of a failure.
pub struct Channel {
    pub lane: Lane,
    home: Home,
    pool: Arc<Pool>,
}

enum Home {
    Opened(NodeName, LaneClass, Instant),
    Accepted(Arc<Peer>),
}

impl Channel {
    /// Ends the channel. Its lane will carry another if the other side releases it too, and each
    /// has read all that the other sent.
    pub fn release(self) {
        tokio::spawn(self.recycle());
    }

    async fn recycle(self) -> io::Result<()> {
        let Self {
            mut lane,
            home,
            pool,
        } = self;
        let handshake = async {
            if let Home::Opened(..) = home {
                write_end(&mut lane).await?;
                read_end(&mut lane).await
            } else {
                read_end(&mut lane).await?;
                write_end(&mut lane).await
            }
        };
        tokio::time::timeout(HANDSHAKE_LIMIT, handshake).await??;
        match home {
            Home::Opened(node, class, since) => {
                let mut idle = pool.idle.lock();
                let lanes = idle.entry((node, class)).or_default();
                if lanes.len() < MAX_IDLE {
                    lanes.push((lane, since));
                }
            }
            Home::Accepted(peer) => pool.await_channel(lane, peer).await,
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

pub struct IncomingChannel {
    pub peer: Arc<Peer>,
    pub purpose: Purpose,
    pub channel: Channel,
}

/// A lane, and when its last channel was opened.
type Idle = (Lane, Instant);
type Loan = oneshot::Sender<(Lane, Arc<Peer>)>;

pub(crate) struct Pool {
    pub maker: LaneMaker,
    control: (Handle, Relays),
    bulk: (Handle, Relays),
    idle: Mutex<HashMap<(NodeName, LaneClass), Vec<Idle>>>,
    /// When the lanes to each node were last forgotten.
    forgotten: Mutex<HashMap<NodeName, Instant>>,
    /// Those who have asked a node to dial, oldest first.
    borrowers: Mutex<Vec<(NodeName, LaneClass, Loan)>>,
    incoming: mpsc::Sender<IncomingChannel>,
}

impl Pool {
    pub fn new(
        maker: LaneMaker,
        [control, bulk]: [(Handle, Relays); 2],
        incoming: mpsc::Sender<IncomingChannel>,
    ) -> Self {
        Self {
            maker,
            control,
            bulk,
            idle: Mutex::default(),
            forgotten: Mutex::default(),
            borrowers: Mutex::default(),
            incoming,
        }
    }

    pub fn runtime(&self, class: LaneClass) -> &Handle {
        &self.of(class).0
    }

    pub fn relays(&self, class: LaneClass) -> &Relays {
        &self.of(class).1
    }

    /// `new_lane` is awaited only if none is idle.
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
            home: Home::Opened(node.clone(), class, Instant::now()),
            pool: self.clone(),
        })
    }

    /// Closes the lanes that a burst of channels has left idle. Returns when the pool is gone.
    pub async fn keep_trimming(pool: Weak<Self>) {
        loop {
            tokio::time::sleep(SPARE_TIME).await;
            let Some(pool) = pool.upgrade() else { return };
            for lanes in pool.idle.lock().values_mut() {
                let spare = lanes.len().saturating_sub(KEPT_IDLE);
                let is_unused = |(_, since): &mut Idle| since.elapsed() >= SPARE_TIME;
                lanes.extract_if(..spare, is_unused).for_each(drop);
            }
        }
    }

    #[cfg(test)]
    pub fn idle_lanes(&self) -> usize {
        self.idle.lock().values().map(Vec::len).sum()
    }

    pub fn forget(&self, node: &NodeName) {
        self.idle.lock().retain(|(to, _), _| to != node);
        self.forgotten.lock().insert(node.clone(), Instant::now());
    }

    pub async fn accept(self: Arc<Self>, wire: Wire) -> Result<(), ConnectError> {
        let (lane, peer, class) = self.maker.accept(wire).await?;
        Ok(self.serve(lane, Arc::new(peer), class)?)
    }

    /// Waits for the peer to open channels on a lane that the control thread holds.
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

    pub fn await_loan(
        &self,
        node: &NodeName,
        class: LaneClass,
    ) -> oneshot::Receiver<(Lane, Arc<Peer>)> {
        let ((sender, loan), mut borrowers) = (oneshot::channel(), self.borrowers.lock());
        borrowers.retain(|(_, _, borrower)| !borrower.is_closed());
        borrowers.push((node.clone(), class, sender));
        loan
    }

    fn of(&self, class: LaneClass) -> &(Handle, Relays) {
        match class {
            LaneClass::Control => &self.control,
            LaneClass::Bulk => &self.bulk,
        }
    }

    async fn await_channel(self: Arc<Self>, mut lane: Lane, peer: Arc<Peer>) {
        match (Cbor.read(&mut lane).await, peer.node()) {
            (Ok(Purpose::Lent { class }), Some(_)) => self.pass_on(lane, &peer, class),
            (Ok(Purpose::Relay { class }), Some(_)) => {
                let joining = self.relays(class).join(lane, &peer, Direction::Accepted);
                joining.await.ok();
            }
            (Ok(purpose), _) => {
                let (home, pool) = (Home::Accepted(peer.clone()), self.clone());
                let channel = Channel { lane, home, pool };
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

    /// A lent lane that nobody waits for any more is closed.
    fn pass_on(&self, lane: Lane, peer: &Arc<Peer>, class: LaneClass) {
        let (node, mut borrowers) = (&peer.identity.name, self.borrowers.lock());
        let mut waiting = borrowers.extract_if(.., |(lender, wanted, borrower)| {
            (&*lender, *wanted) == (node, class) && !borrower.is_closed()
        });
        if let Some((_, _, borrower)) = waiting.next() {
            borrower.send((lane, peer.clone())).ok();
        }
    }

    /// A relayed lane that was in use when a direct way opened would otherwise be used for ever.
    fn take_idle(&self, node: &NodeName, class: LaneClass) -> Option<Lane> {
        let forgotten = self.forgotten.lock().get(node).copied();
        let mut idle = self.idle.lock();
        let lanes = idle.get_mut(&(node.clone(), class))?;
        std::iter::from_fn(|| lanes.pop()).find_map(|(mut lane, since)| {
            let is_outdated = Some(since) < forgotten && is_relayed(&lane);
            (!is_outdated && is_quiet(&mut lane)).then_some(lane)
        })
    }

    /// Tries all addresses at once, so that a dead one costs no time.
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
                let (lane, peer) = self.maker.dial(address, class).await?;
                expect_node(node, &peer, address).map(|()| (lane, peer))
            }
            .boxed()
        });
        select_ok(attempts).await.map(|(first, _)| first)
    }
}

pub(crate) fn expect_node(node: &NodeName, peer: &Peer, place: &str) -> Result<(), ConnectError> {
    match &peer.identity.name {
        found if found == node => Ok(()),
        found => Err(io::Error::other(format!("{place} is {found}, not {node}")).into()),
    }
}
