//! Our libp2p transport: a raw stream, then TLS, admission and yamux. Admission is part of the
//! *upgrade*, libp2p's word for those steps, so a non-member never reaches any *behaviour*, its
//! word for a protocol such as gossip.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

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

use crate::admission::{Admission, TlsInfo, with_handshake_timeout};
use crate::raw_stream::RawStream;
use crate::{ConnectError, Direction, Peer};

/// A swarm closes a connection that no behaviour has used for this long.
pub(crate) const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// What admission learnt about each peer. The swarm looks it up here, since libp2p passes on only a
/// peer id.
pub(crate) type Admitted = Arc<Mutex<HashMap<PeerId, Arc<Peer>>>>;
type Upgraded = Result<(PeerId, StreamMuxerBox), ConnectError>;
/// A connection whose handshakes are yet to finish.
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

/// Turns a raw stream into an admitted, multiplexed libp2p connection.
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

    pub async fn upgrade(self, raw: RawStream, direction: Direction) -> Upgraded {
        with_handshake_timeout(async {
            let ends = raw.ends()?;
            let (id, secure) = negotiate(self.tls, raw.compat(), direction).await?;
            let mut secure = secure.compat();
            let tls_info = TlsInfo {
                key: id.to_string(),
                direction,
                ends,
            };
            let (peer, _) = self.admission.run(&mut secure, tls_info, None).await?;
            let muxer = negotiate(yamux::Config::default(), secure.into_inner(), direction).await?;
            self.admitted.lock().insert(id, Arc::new(peer));
            Ok((id, StreamMuxerBox::new(muxer)))
        })
        .await
    }
}

/// Agrees on an upgrade with the other side by multistream-select, and applies it.
async fn negotiate<S, U, T, E>(upgrade: U, stream: S, direction: Direction) -> io::Result<T>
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

/// Dials TCP addresses for a swarm. It never listens: accepted connections arrive through
/// `incoming`.
pub(crate) struct Transport {
    /// Without an upgrader, the transport cannot dial.
    upgrader: Option<Upgrader>,
    /// The connections that are handed to the swarm, which did not dial them itself.
    incoming: mpsc::Receiver<Upgrading>,
    listener_id: ListenerId,
}

impl Transport {
    pub fn new(upgrader: Option<Upgrader>, incoming: mpsc::Receiver<Upgrading>) -> Self {
        Self {
            upgrader,
            incoming,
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
            let raw = RawStream::connect(address).await?;
            upgrader.upgrade(raw, Direction::Dialled).await
        };
        Ok(with_handshake_timeout(dialling).boxed())
    }

    fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<TransportEvent<Upgrading, ConnectError>> {
        match self.incoming.poll_recv(cx) {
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
