//! The byte stream under a connection: a TCP socket, a circuit through a relay, or a console's
//! tunnel.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use libp2p::relay::client::Connection;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, ToSocketAddrs, UnixStream};
use tokio::runtime::Handle;

use crate::circuit::Circuit;

const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// A TCP connection's two addresses. An IPv4 peer of a dual-stack listener is shown as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
}

pub enum RawStream {
    Tcp(TcpStream),
    Circuit(Box<Circuit>),
    /// The standard input and output of a program such as ssh. It is only ever dialled.
    Tunnel(UnixStream),
}

trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

impl RawStream {
    /// Wraps a socket, and turns on keepalives. They end a connection whose peer has vanished, and
    /// keep a NAT's mapping alive.
    pub(crate) fn tcp(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
        Ok(Self::Tcp(socket))
    }

    pub(crate) async fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::tcp(TcpStream::connect(address).await?)
    }

    pub(crate) fn circuit(circuit: Connection) -> Self {
        Self::Circuit(Box::new(Circuit::new(circuit)))
    }

    pub(crate) fn socket(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(socket) => Some(socket),
            Self::Circuit(_) | Self::Tunnel(_) => None,
        }
    }

    pub(crate) fn ends(&self) -> io::Result<Option<Ends>> {
        let canonical = |at: SocketAddr| SocketAddr::new(at.ip().to_canonical(), at.port());
        let ends = |socket: &TcpStream| {
            let remote = canonical(socket.peer_addr()?);
            let local = canonical(socket.local_addr()?);
            Ok(Ends { remote, local })
        };
        self.socket().map(ends).transpose()
    }

    /// Returns the next byte without consuming it, or `None` at the end of the stream.
    pub(crate) async fn peek(&mut self) -> io::Result<Option<u8>> {
        match self {
            Self::Tcp(socket) => {
                let mut first = [0];
                Ok((socket.peek(&mut first).await? > 0).then_some(first[0]))
            }
            Self::Circuit(circuit) => poll_fn(|cx| circuit.poll_peek(cx)).await,
            Self::Tunnel(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Whether the stream is open, and has nothing to read.
    pub(crate) fn is_open_and_silent(&mut self) -> bool {
        match self {
            Self::Tcp(socket) => is_open_and_silent(socket),
            Self::Circuit(circuit) => circuit
                .poll_peek(&Context::from_waker(Waker::noop()))
                .is_pending(),
            Self::Tunnel(_) => false,
        }
    }

    fn duplex(&mut self) -> Pin<&mut dyn Duplex> {
        match self {
            Self::Tcp(socket) => Pin::new(socket),
            Self::Circuit(circuit) => Pin::new(&mut **circuit),
            Self::Tunnel(socket) => Pin::new(socket),
        }
    }
}

pub(crate) fn is_open_and_silent(socket: &TcpStream) -> bool {
    let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
    socket.try_read(&mut [0]).is_err_and(would_block)
}

/// Registers a socket with another runtime's reactor.
pub(crate) fn move_to(socket: &mut TcpStream, runtime: &Handle) -> io::Result<()> {
    let copy = socket.as_fd().try_clone_to_owned()?;
    let _inside = runtime.enter();
    *socket = TcpStream::from_std(copy.into())?;
    Ok(())
}

impl AsyncRead for RawStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().duplex().poll_read(cx, buffer)
    }
}

impl AsyncWrite for RawStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().duplex().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().duplex().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket().is_some()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().duplex().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().duplex().poll_shutdown(cx)
    }
}
