//! A lane: one admitted TLS connection, with no multiplexer on it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use crate::admission::{Admission, Secured, within_limit};
use crate::tls::{LaneTls, peer_key};
use crate::{ConnectError, Credential, Direction, Peer};

/// rustls asks its socket for a few kilobytes at a time. This turns that into fewer system calls.
const READ_BUFFER: usize = 64 << 10;
/// How much is encrypted before it is handed to the socket.
const WRITE_BUFFER: usize = 128 << 10;

pub type Lane = TlsStream<BufReader<TcpStream>>;

/// Sets the options that every connection has. Keep-alives end one whose other side has vanished.
pub(crate) fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(30))?;
    Ok(sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?)
}

/// An IPv4 peer of a dual-stack listener is shown as IPv4.
pub(crate) fn ends(socket: &TcpStream) -> io::Result<(SocketAddr, SocketAddr)> {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    Ok((plain(socket.peer_addr()?), plain(socket.local_addr()?)))
}

#[derive(Clone)]
pub(crate) struct LaneMaker {
    tls: LaneTls,
    admission: Admission,
}

impl LaneMaker {
    pub fn new(admission: Admission) -> io::Result<Self> {
        Ok(Self {
            tls: LaneTls::new(&admission.credential.key)?,
            admission,
        })
    }

    pub async fn dial(
        &self,
        address: &str,
        class: LaneClass,
    ) -> Result<(Lane, Peer), ConnectError> {
        within_limit(async {
            let socket = TcpStream::connect(address).await?;
            tune(&socket)?;
            let socket = BufReader::with_capacity(READ_BUFFER, socket);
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

    pub async fn accept(&self, socket: TcpStream) -> Result<(Lane, Peer, LaneClass), ConnectError> {
        within_limit(async {
            let socket = BufReader::with_capacity(READ_BUFFER, socket);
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
        mut lane: Lane,
        direction: Direction,
        class: LaneClass,
    ) -> Result<(Lane, Peer, LaneClass), ConnectError> {
        match &mut lane {
            TlsStream::Client(lane) => lane.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER)),
            TlsStream::Server(lane) => lane.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER)),
        }
        let (socket, connection) = lane.get_ref();
        let (remote, local) = ends(socket.get_ref())?;
        let secured = Secured {
            key: peer_key(connection)?,
            direction,
            remote,
            local,
        };
        let (peer, class) = self.admission.run(&mut lane, secured, Some(class)).await?;
        Ok((lane, peer, class))
    }
}

/// Makes another runtime the one that is woken by this lane's socket.
pub(crate) fn move_to(lane: &mut Lane, runtime: &Handle) -> io::Result<()> {
    let socket = lane.get_mut().0.get_mut();
    let copy = socket.as_fd().try_clone_to_owned()?;
    let _inside = runtime.enter();
    *socket = TcpStream::from_std(copy.into())?;
    Ok(())
}

/// Whether an idle lane has neither been closed nor spoken out of turn.
pub(crate) fn is_quiet(lane: &Lane) -> bool {
    let silent = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
    lane.get_ref()
        .0
        .get_ref()
        .try_read(&mut [0])
        .is_err_and(silent)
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
