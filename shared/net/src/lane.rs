//! A lane: one admitted connection, with no multiplexer on it.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, Interest, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, tcp};
use tokio::runtime::Handle;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use crate::admission::{Admission, Secured, within_limit};
use crate::lines::Lines;
use crate::meter::{Metered, Meters};
use crate::tls::{LaneTls, peer_key};
use crate::wire::{self, Wire};
use crate::{ConnectError, Credential, Direction, Peer};

/// rustls asks its socket for a few kilobytes at a time. This turns that into fewer system calls.
const READ_BUFFER: usize = 64 << 10;
/// How much is encrypted before it is handed to the socket.
const WRITE_BUFFER: usize = 128 << 10;

type Socket = Metered<TcpStream>;
type Encrypted = TlsStream<BufReader<Metered<Wire>>>;

/// A plain one was admitted over TLS like any other, which both sides then agreed to drop.
pub type Lane = Either<Box<Encrypted>, Socket>;
pub type LaneReader<'a> = Either<ReadHalf<&'a mut Encrypted>, Metered<tcp::ReadHalf<'a>>>;
pub type LaneWriter<'a> = Either<WriteHalf<&'a mut Encrypted>, Metered<tcp::WriteHalf<'a>>>;

pub fn split(lane: &mut Lane) -> (LaneReader<'_>, LaneWriter<'_>) {
    match lane {
        Either::Left(stream) => {
            let (reader, writer) = tokio::io::split(&mut **stream);
            (Either::Left(reader), Either::Left(writer))
        }
        Either::Right(Metered {
            socket,
            meter,
            line,
        }) => {
            let (reader, writer) = socket.split();
            (
                Either::Right(Metered::part(reader, meter, line)),
                Either::Right(Metered::part(writer, meter, line)),
            )
        }
    }
}

pub fn is_plain(lane: &Lane) -> bool {
    matches!(lane, Either::Right(_))
}

pub(crate) fn is_relayed(lane: &Lane) -> bool {
    matches!(lane, Either::Left(stream) if stream.get_ref().0.get_ref().socket.socket().is_none())
}

/// Writes some of `bytes`, which also lie in `file` at `offset`. A plain lane sends the file's own
/// pages, so they must not change until the other side has read them.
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
        writer.line.check()?;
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

#[derive(Clone)]
pub(crate) struct LaneMaker {
    tls: LaneTls,
    admission: Admission,
    pub meters: Meters,
    pub lines: Lines,
}

impl LaneMaker {
    pub fn new(admission: Admission) -> io::Result<Self> {
        Ok(Self {
            tls: LaneTls::new(&admission.credential.key)?,
            admission,
            meters: Meters::default(),
            lines: Lines::default(),
        })
    }

    pub async fn dial(
        &self,
        address: &str,
        class: LaneClass,
    ) -> Result<(Lane, Peer), ConnectError> {
        within_limit(async { self.over(Wire::connect(address).await?, class).await }).await
    }

    /// For a wire that this side has opened.
    pub async fn over(&self, wire: Wire, class: LaneClass) -> Result<(Lane, Peer), ConnectError> {
        within_limit(async {
            let socket = BufReader::with_capacity(READ_BUFFER, Metered::new(wire));
            // An address in place of a name, so that no name is sent in the clear.
            let nameless = std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
            let lane = TlsConnector::from(self.tls.client.clone())
                .connect(nameless, socket)
                .await?;
            let (lane, peer, _) = self.admit(lane.into(), Direction::Dialled, class).await?;
            Ok((lane, peer))
        })
        .await
    }

    pub async fn accept(&self, wire: Wire) -> Result<(Lane, Peer, LaneClass), ConnectError> {
        within_limit(async {
            let socket = BufReader::with_capacity(READ_BUFFER, Metered::new(wire));
            let lane = TlsAcceptor::from(self.tls.server.clone())
                .accept(socket)
                .await?;
            self.admit(lane.into(), Direction::Accepted, LaneClass::Control)
                .await
        })
        .await
    }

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
        let (socket, connection) = lane.get_ref();
        let ends = socket.get_ref().socket.ends()?;
        let secured = Secured {
            key: peer_key(connection)?,
            direction,
            ends,
        };
        let (peer, theirs) = self.admission.run(&mut lane, secured, Some(class)).await?;
        (self.lines).add(&peer.identity, &lane.get_ref().0.get_ref().line);
        // What a circuit carries is counted on the lane to its relay.
        if let Some(node) = peer
            .node()
            .filter(|_| self.admission.gate.is_some() && ends.is_some())
        {
            lane.get_mut().0.get_mut().meter = self.meters.of(&node.name);
        }
        let class = if direction == Direction::Dialled {
            class
        } else {
            theirs
        };
        if class == LaneClass::Bulk
            && let Some(socket) = lane.get_ref().0.get_ref().socket.socket()
        {
            // What is unsent when such a lane closes is of no use, and would clog a slow link.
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

/// TLS reads ahead, so neither side may send a plain byte until the other has stopped reading
/// through it. The dialler's last encrypted byte says that it has, and a plain one answers.
async fn drop_tls(mut lane: Encrypted, direction: Direction) -> io::Result<Socket> {
    let bare = |lane: Encrypted| {
        let metered = match lane {
            TlsStream::Client(lane) => lane.into_inner().0.into_inner(),
            TlsStream::Server(lane) => lane.into_inner().0.into_inner(),
        };
        match metered.socket {
            Wire::Tcp(socket) => Ok(Metered::part(socket, &metered.meter, &metered.line)),
            Wire::Circuit(_) => Err(io::Error::other("a circuit is always encrypted")),
        }
    };
    if direction == Direction::Dialled {
        lane.write_u8(0).await?;
        lane.flush().await?;
        let mut socket = bare(lane)?;
        socket.read_u8().await.map(|_| socket)
    } else {
        lane.read_u8().await?;
        let mut socket = bare(lane)?;
        socket.write_u8(0).await.map(|()| socket)
    }
}

/// Makes another runtime the one that is woken by this lane's socket, if it has one.
pub fn move_to(lane: &mut Lane, runtime: &Handle) -> io::Result<()> {
    match lane {
        Either::Left(stream) => match &mut stream.get_mut().0.get_mut().socket {
            Wire::Tcp(socket) => wire::move_to(socket, runtime),
            Wire::Circuit(_) => Ok(()),
        },
        Either::Right(plain) => wire::move_to(&mut plain.socket, runtime),
    }
}

/// Whether an idle lane has neither been closed nor spoken out of turn.
pub(crate) fn is_quiet(lane: &mut Lane) -> bool {
    match lane {
        Either::Left(stream) => stream.get_mut().0.get_mut().socket.is_quiet(),
        Either::Right(plain) => wire::is_quiet(&plain.socket),
    }
}

/// Opens a console's channel to the agent at `address`.
pub async fn dial_as_console(
    credential: &Credential,
    address: &str,
) -> Result<(Lane, Peer), ConnectError> {
    let maker = LaneMaker::new(Admission {
        credential: credential.clone(),
        gate: None,
    })?;
    let (mut lane, peer) = maker.dial(address, LaneClass::Control).await?;
    Cbor.write(&mut lane, &Purpose::Console).await?;
    Ok((lane, peer))
}
