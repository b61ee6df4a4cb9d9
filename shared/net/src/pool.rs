//! Channels, and the pool of lanes that carries them. A lane carries one channel at a time.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::select_ok;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use zwerm_core::cluster::NodeName;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use crate::lane::{LaneMaker, is_quiet, move_to};
use crate::{ConnectError, Lane, Peer};

/// The most idle lanes kept to one node, of each class. Further ones are closed.
const MAX_IDLE: usize = 16;

/// Dropping one closes its lane, which is how the other side learns of a failure.
pub struct Channel {
    pub lane: Lane,
    home: Home,
    pool: Arc<Pool>,
}

enum Home {
    Opened(NodeName, LaneClass),
    Accepted(Arc<Peer>),
}

impl Channel {
    /// Frees the lane for another channel. Both sides must have read all that the other sent.
    pub fn release(self) {
        let Self { lane, home, pool } = self;
        match home {
            Home::Opened(node, class) => {
                let mut idle = pool.idle.lock();
                let lanes = idle.entry((node, class)).or_default();
                if lanes.len() < MAX_IDLE {
                    lanes.push(lane);
                }
            }
            Home::Accepted(peer) => drop(tokio::spawn(pool.await_channel(lane, peer))),
        }
    }
}

pub struct IncomingChannel {
    pub peer: Arc<Peer>,
    pub purpose: Purpose,
    pub channel: Channel,
}

pub(crate) struct Pool {
    pub maker: LaneMaker,
    bulk: Handle,
    idle: Mutex<HashMap<(NodeName, LaneClass), Vec<Lane>>>,
    incoming: mpsc::Sender<IncomingChannel>,
}

impl Pool {
    pub fn new(maker: LaneMaker, bulk: Handle, incoming: mpsc::Sender<IncomingChannel>) -> Self {
        Self {
            maker,
            bulk,
            idle: Mutex::default(),
            incoming,
        }
    }

    /// A new lane is woken by the runtime that this is called on.
    pub async fn open(
        self: &Arc<Self>,
        node: &NodeName,
        addresses: impl FnOnce() -> Vec<String>,
        class: LaneClass,
        purpose: &Purpose,
    ) -> Result<Channel, ConnectError> {
        let mut lane = match self.take_idle(node, class) {
            Some(lane) => lane,
            None => self.dial(node, &addresses(), class).await?,
        };
        Cbor.write(&mut lane, purpose).await?;
        Ok(Channel {
            lane,
            home: Home::Opened(node.clone(), class),
            pool: self.clone(),
        })
    }

    pub fn forget(&self, node: &NodeName) {
        self.idle.lock().retain(|(to, _), _| to != node);
    }

    pub async fn accept(self: Arc<Self>, socket: TcpStream) -> Result<(), ConnectError> {
        let (mut lane, peer, class) = self.maker.accept(socket).await?;
        let runtime = match class {
            LaneClass::Control => Handle::current(),
            LaneClass::Bulk => move_to(&mut lane, &self.bulk).map(|()| self.bulk.clone())?,
        };
        runtime.spawn(self.await_channel(lane, Arc::new(peer)));
        Ok(())
    }

    async fn await_channel(self: Arc<Self>, mut lane: Lane, peer: Arc<Peer>) {
        if let Ok(purpose) = Cbor.read(&mut lane).await {
            let channel = Channel {
                lane,
                home: Home::Accepted(peer.clone()),
                pool: self.clone(),
            };
            self.incoming
                .send(IncomingChannel {
                    peer,
                    purpose,
                    channel,
                })
                .await
                .ok();
        }
    }

    fn take_idle(&self, node: &NodeName, class: LaneClass) -> Option<Lane> {
        let mut idle = self.idle.lock();
        let lanes = idle.get_mut(&(node.clone(), class))?;
        std::iter::from_fn(|| lanes.pop()).find_map(|mut lane| is_quiet(&mut lane).then_some(lane))
    }

    /// Tries all addresses at once, so that a dead one costs no time.
    pub async fn dial(
        &self,
        node: &NodeName,
        addresses: &[String],
        class: LaneClass,
    ) -> Result<Lane, ConnectError> {
        if addresses.is_empty() {
            return Err(io::Error::other(format!("no address of {node} is known")).into());
        }
        let attempts = addresses.iter().map(|address| {
            async move {
                let (lane, peer) = self.maker.dial(address, class).await?;
                let found = &peer.identity.name;
                match found == node {
                    true => Ok(lane),
                    false => {
                        Err(io::Error::other(format!("{address} is {found}, not {node}")).into())
                    }
                }
            }
            .boxed()
        });
        select_ok(attempts).await.map(|(lane, _)| lane)
    }
}
