//! libp2p's transport: a wire of our own, TLS, admission, then yamux. With admission
//! inside the upgrade, a stranger never reaches any behaviour.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::{DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::core::upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade, UpgradeInfo};
use libp2p::multiaddr::Protocol;
use libp2p::{Multiaddr, PeerId, tls, yamux};
use multistream_select::{Negotiated, Version, dialer_select_proto, listener_select_proto};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use crate::admission::{Admission, Secured, within_limit};
use crate::wire::Wire;
use crate::{ConnectError, Direction, Peer};

/// What admission learnt about each peer, for the swarm, which is told only a peer id.
pub(crate) type Admitted = Arc<Mutex<HashMap<PeerId, Arc<Peer>>>>;
type Upgraded = Result<(PeerId, StreamMuxerBox), ConnectError>;
pub(crate) type Upgrading = BoxFuture<'static, Upgraded>;

pub(crate) fn multiaddr(address: SocketAddr) -> Multiaddr {
    Multiaddr::from(address.ip()).with(Protocol::Tcp(address.port()))
}

fn socket_address(address: &Multiaddr) -> Option<SocketAddr> {
    let mut parts = address.iter();
    match (parts.next()?, parts.next()?) {
        (Protocol::Ip4(ip), Protocol::Tcp(port)) => Some((ip, port).into()),
        (Protocol::Ip6(ip), Protocol::Tcp(port)) => Some((ip, port).into()),
        _ => None,
    }
}

#[derive(Clone)]
pub(crate) struct Upgrader {
    tls: tls::Config,
    admission: Admission,
    pub admitted: Admitted,
}

impl Upgrader {
    pub fn new(admission: Admission) -> io::Result<Self> {
        Ok(Self {
            tls: tls::Config::new(&admission.credential.key).map_err(io::Error::other)?,
            admission,
            admitted: Admitted::default(),
        })
    }

    pub async fn upgrade(self, wire: Wire, direction: Direction) -> Upgraded {
        within_limit(async {
            let ends = wire.ends()?;
            let (id, secure) = apply(self.tls, wire.compat(), direction).await?;
            let mut secure = secure.compat();
            let secured = Secured {
                key: id.to_string(),
                direction,
                ends,
            };
            let (peer, _) = self.admission.run(&mut secure, secured, None).await?;
            let muxer = apply(yamux::Config::default(), secure.into_inner(), direction).await?;
            self.admitted.lock().insert(id, Arc::new(peer));
            Ok((id, StreamMuxerBox::new(muxer)))
        })
        .await
    }
}

/// Agrees on an upgrade with the other side, and applies it.
async fn apply<S, U, T, E>(upgrade: U, stream: S, direction: Direction) -> io::Result<T>
where
    S: futures::AsyncRead + futures::AsyncWrite + Unpin,
    U: UpgradeInfo
        + InboundConnectionUpgrade<Negotiated<S>, Output = T, Error = E>
        + OutboundConnectionUpgrade<Negotiated<S>, Output = T, Error = E>,
    E: std::error::Error + Send + Sync + 'static,
{
    let names: Vec<_> = upgrade.protocol_info().into_iter().collect();
    let upgraded = match direction {
        Direction::Dialled => {
            let (name, stream) = dialer_select_proto(stream, names, Version::V1).await?;
            upgrade.upgrade_outbound(stream, name).await
        }
        Direction::Accepted => {
            let (name, stream) = listener_select_proto(stream, names).await?;
            upgrade.upgrade_inbound(stream, name).await
        }
    };
    upgraded.map_err(io::Error::other)
}

pub(crate) struct Transport {
    /// Without one, it dials nobody.
    upgrader: Option<Upgrader>,
    /// The connections that the swarm has not dialled itself.
    arrivals: mpsc::Receiver<Upgrading>,
    listener_id: ListenerId,
}

impl Transport {
    pub fn new(upgrader: Option<Upgrader>, arrivals: mpsc::Receiver<Upgrading>) -> Self {
        Self {
            upgrader,
            arrivals,
            listener_id: ListenerId::next(),
        }
    }
}

impl libp2p::Transport for Transport {
    type Output = (PeerId, StreamMuxerBox);
    type Error = ConnectError;
    type ListenerUpgrade = Upgrading;
    type Dial = Upgrading;

    fn listen_on(
        &mut self,
        _: ListenerId,
        at: Multiaddr,
    ) -> Result<(), TransportError<ConnectError>> {
        Err(TransportError::MultiaddrNotSupported(at))
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(
        &mut self,
        to: Multiaddr,
        _: DialOpts,
    ) -> Result<Self::Dial, TransportError<ConnectError>> {
        let (address, upgrader) = (socket_address(&to).zip(self.upgrader.clone()))
            .ok_or(TransportError::MultiaddrNotSupported(to))?;
        let dialling = async move {
            let wire = Wire::connect(address).await?;
            upgrader.upgrade(wire, Direction::Dialled).await
        };
        Ok(within_limit(dialling).boxed())
    }

    fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<TransportEvent<Upgrading, ConnectError>> {
        match self.arrivals.poll_recv(cx) {
            Poll::Ready(Some(upgrade)) => Poll::Ready(TransportEvent::Incoming {
                listener_id: self.listener_id,
                upgrade,
                local_addr: Multiaddr::empty(),
                send_back_addr: Multiaddr::empty(),
            }),
            _ => Poll::Pending,
        }
    }
}
