//! A lane: one admitted TLS connection with no multiplexer, which carries one channel at a time.
//!
//! `LaneConnector` makes lanes, and `pool` reuses them. A lane has a *class*: control lanes carry
//! small messages on the control thread, and bulk lanes carry large data on the bulk threads.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, Interest, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UnixStream, tcp};
use tokio::runtime::Handle;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use crate::admission::{Admission, TlsInfo, with_handshake_timeout};
use crate::kill_switch::KillSwitches;
use crate::meter::{Metered, Meters};
use crate::raw_stream::{self, RawStream};
use crate::tls::{LaneTls, peer_key};
use crate::{ConnectError, Credential, Direction, Peer};

/// rustls asks its socket for a few kilobytes at a time. This turns that into fewer system calls.
const READ_BUFFER: usize = 64 << 10;
/// How many encrypted bytes rustls may buffer before they are written to the socket.
const WRITE_BUFFER: usize = 128 << 10;

type Socket = Metered<TcpStream>;
type Encrypted = TlsStream<BufReader<Metered<RawStream>>>;

/// An encrypted lane (`Left`) or a plain one (`Right`). A plain lane was admitted over TLS like any
/// other, and both sides then agreed to drop the encryption.
pub type Lane = Either<Box<Encrypted>, Socket>;
pub type LaneReader<'a> = Either<ReadHalf<&'a mut Encrypted>, Metered<tcp::ReadHalf<'a>>>;
pub type LaneWriter<'a> = Either<WriteHalf<&'a mut Encrypted>, Metered<tcp::WriteHalf<'a>>>;

/// Borrows a lane's two directions separately.
pub fn split(lane: &mut Lane) -> (LaneReader<'_>, LaneWriter<'_>) {
    match lane {
        Either::Left(stream) => {
            let (reader, writer) = tokio::io::split(&mut **stream);
            (Either::Left(reader), Either::Left(writer))
        }
        Either::Right(Metered {
            socket,
            meter,
            kill_switch,
        }) => {
            let (reader, writer) = socket.split();
            (
                Either::Right(Metered::with_shared_state(reader, meter, kill_switch)),
                Either::Right(Metered::with_shared_state(writer, meter, kill_switch)),
            )
        }
    }
}

/// The metered socket or circuit beneath a lane's TLS and its read buffer.
fn under_tls(stream: &Encrypted) -> &Metered<RawStream> {
    let (buffered, _session) = stream.get_ref();
    buffered.get_ref()
}

fn under_tls_mut(stream: &mut Encrypted) -> &mut Metered<RawStream> {
    let (buffered, _session) = stream.get_mut();
    buffered.get_mut()
}

pub fn is_plain(lane: &Lane) -> bool {
    matches!(lane, Either::Right(_))
}

pub(crate) fn is_relayed(lane: &Lane) -> bool {
    matches!(lane, Either::Left(stream) if under_tls(stream).socket.socket().is_none())
}

/// Writes some of `bytes`, which also lie in `file` at `offset`. A plain lane uses `sendfile`, so
/// the bytes must not change until the other side has read them.
pub async fn write_in_place(
    writer: &mut LaneWriter<'_>,
    bytes: &[u8],
    (file, offset): (BorrowedFd<'_>, u64),
) -> io::Result<usize> {
    let Either::Right(writer) = writer else {
        return writer.write(bytes).await;
    };
    let socket: &TcpStream = writer.socket.as_ref();
    let send = || {
        writer.kill_switch.check()?;
        Ok(rustix::fs::sendfile(
            socket,
            file,
            Some(&mut { offset }),
            bytes.len(),
        )?)
    };
    let sent = socket.async_io(Interest::WRITABLE, send).await?;
    Ok(writer.meter.count_sent(sent))
}

/// Turns raw streams into lanes, by running TLS and admission on them.
#[derive(Clone)]
pub(crate) struct LaneConnector {
    tls: LaneTls,
    admission: Admission,
    pub meters: Meters,
    pub kill_switches: KillSwitches,
}

impl LaneConnector {
    pub fn new(admission: Admission) -> io::Result<Self> {
        Ok(Self {
            tls: LaneTls::new(&admission.credential.key)?,
            admission,
            meters: Meters::default(),
            kill_switches: KillSwitches::default(),
        })
    }

    pub async fn dial(
        &self,
        address: &str,
        class: LaneClass,
    ) -> Result<(Lane, Peer), ConnectError> {
        with_handshake_timeout(async {
            self.handshake(RawStream::connect(address).await?, class)
                .await
        })
        .await
    }

    /// Runs the client's side of the handshake on a stream that this side has opened.
    pub async fn handshake(
        &self,
        raw: RawStream,
        class: LaneClass,
    ) -> Result<(Lane, Peer), ConnectError> {
        with_handshake_timeout(self.handshake_without_timeout(raw, class)).await
    }

    async fn handshake_without_timeout(
        &self,
        raw: RawStream,
        class: LaneClass,
    ) -> Result<(Lane, Peer), ConnectError> {
        let socket = BufReader::with_capacity(READ_BUFFER, Metered::new(raw));
        // Pass an IP address as the server's name, so that no SNI is sent in the clear.
        let no_server_name = std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
        let lane = TlsConnector::from(self.tls.client.clone())
            .connect(no_server_name, socket)
            .await?;
        let (lane, peer, _) = self.admit(lane.into(), Direction::Dialled, class).await?;
        Ok((lane, peer))
    }

    /// Runs the server's side of the handshake. Also returns the class that the peer asked for.
    pub async fn accept(&self, raw: RawStream) -> Result<(Lane, Peer, LaneClass), ConnectError> {
        with_handshake_timeout(async {
            let socket = BufReader::with_capacity(READ_BUFFER, Metered::new(raw));
            let lane = TlsAcceptor::from(self.tls.server.clone())
                .accept(socket)
                .await?;
            self.admit(lane.into(), Direction::Accepted, LaneClass::Control)
                .await
        })
        .await
    }

    /// Runs admission on a TLS stream, attaches the peer's meter, and drops TLS if both sides want
    /// plain bulk lanes.
    async fn admit(
        &self,
        mut lane: Encrypted,
        direction: Direction,
        class: LaneClass,
    ) -> Result<(Lane, Peer, LaneClass), ConnectError> {
        match &mut lane {
            TlsStream::Client(lane) => lane.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER)),
            TlsStream::Server(lane) => lane.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER)),
        }
        let (_, connection) = lane.get_ref();
        let ends = under_tls(&lane).socket.ends()?;
        let tls_info = TlsInfo {
            key: peer_key(connection)?,
            direction,
            ends,
        };
        let (peer, requested_class) = self.admission.run(&mut lane, tls_info, Some(class)).await?;
        (self.kill_switches).add(&peer.identity, &under_tls(&lane).kill_switch);
        // A circuit gets no meter, since its bytes are counted on the lane to its relay.
        if let Some(node) = peer
            .node()
            .filter(|_| self.admission.gate.is_some() && ends.is_some())
        {
            under_tls_mut(&mut lane).meter = self.meters.of(&node.name);
        }
        let class = if direction == Direction::Dialled {
            class
        } else {
            requested_class
        };
        if class == LaneClass::Bulk
            && let Some(socket) = under_tls(&lane).socket.socket()
        {
            // Discard unsent data on close: it is of no use then, and would clog a slow link.
            sockopt::set_socket_linger(socket, Some(Duration::ZERO)).map_err(io::Error::from)?;
            let ours = self.admission.gate.as_ref().map(|gate| gate.hello());
            if [&ours, &peer.agent]
                .iter()
                .all(|hello| hello.as_ref().is_some_and(|hello| hello.plain_lanes))
            {
                return Ok((Either::Right(drop_tls(lane, direction).await?), peer, class));
            }
        }
        Ok((Either::Left(Box::new(lane)), peer, class))
    }
}

/// Switches a lane to plain TCP. TLS reads ahead, so neither side may send a plain byte until the
/// other has stopped reading through TLS. The dialler signals that with a last encrypted byte, and
/// the acceptor answers with a plain byte.
async fn drop_tls(mut lane: Encrypted, direction: Direction) -> io::Result<Socket> {
    let strip_tls = |lane: Encrypted| {
        let metered = match lane {
            TlsStream::Client(lane) => lane.into_inner().0.into_inner(),
            TlsStream::Server(lane) => lane.into_inner().0.into_inner(),
        };
        match metered.socket {
            RawStream::Tcp(socket) => Ok(Metered::with_shared_state(
                socket,
                &metered.meter,
                &metered.kill_switch,
            )),
            RawStream::Circuit(_) | RawStream::Tunnel(_) => {
                Err(io::Error::other("only TCP may be plain"))
            }
        }
    };
    if direction == Direction::Dialled {
        lane.write_u8(0).await?;
        lane.flush().await?;
        let mut socket = strip_tls(lane)?;
        socket.read_u8().await?;
        Ok(socket)
    } else {
        lane.read_u8().await?;
        let mut socket = strip_tls(lane)?;
        socket.write_u8(0).await?;
        Ok(socket)
    }
}

/// Registers the lane's socket with another runtime. No-op for a circuit.
pub fn move_to(lane: &mut Lane, runtime: &Handle) -> io::Result<()> {
    match lane {
        Either::Left(stream) => match &mut under_tls_mut(stream).socket {
            RawStream::Tcp(socket) => raw_stream::move_to(socket, runtime),
            RawStream::Circuit(_) | RawStream::Tunnel(_) => Ok(()),
        },
        Either::Right(plain) => raw_stream::move_to(&mut plain.socket, runtime),
    }
}

/// Whether an idle lane is still open, and has received no unexpected bytes.
pub(crate) fn is_open_and_silent(lane: &mut Lane) -> bool {
    match lane {
        Either::Left(stream) => under_tls_mut(stream).socket.is_open_and_silent(),
        Either::Right(plain) => raw_stream::is_open_and_silent(&plain.socket),
    }
}

/// Opens a console's channel to the agent at `address`.
pub async fn dial_as_console(
    credential: &Credential,
    address: &str,
) -> Result<(Lane, Peer), ConnectError> {
    with_handshake_timeout(async {
        open_console(credential, RawStream::connect(address).await?).await
    })
    .await
}

/// Opens a console's channel to the agent at the far end of a tunnel. The caller must set a time
/// limit, since the tunnel may not be open yet.
pub async fn tunnel_as_console(
    credential: &Credential,
    tunnel: UnixStream,
) -> Result<(Lane, Peer), ConnectError> {
    open_console(credential, RawStream::Tunnel(tunnel)).await
}

async fn open_console(
    credential: &Credential,
    raw: RawStream,
) -> Result<(Lane, Peer), ConnectError> {
    let connector = LaneConnector::new(Admission {
        credential: credential.clone(),
        gate: None,
    })?;
    let (mut lane, peer) = connector
        .handshake_without_timeout(raw, LaneClass::Control)
        .await?;
    Cbor.write(&mut lane, &Purpose::Console).await?;
    Ok((lane, peer))
}
