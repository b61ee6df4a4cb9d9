//! What a connection runs on: a TCP socket, or a circuit through a relay.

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
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::runtime::Handle;

use crate::circuit::Circuit;

/// An IPv4 peer of a dual-stack listener is shown as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
}

pub enum Wire {
    Tcp(TcpStream),
    Circuit(Box<Circuit>),
}

trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

impl Wire {
    /// Keep-alives end a connection whose other side has vanished, and keep a NAT's entry for it.
    pub(crate) fn tcp(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(30))?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(10))?;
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
            Self::Circuit(_) => None,
        }
    }

    pub(crate) fn ends(&self) -> io::Result<Option<Ends>> {
        let plain = |at: SocketAddr| SocketAddr::new(at.ip().to_canonical(), at.port());
        let ends = |socket: &TcpStream| {
            let (remote, local) = (plain(socket.peer_addr()?), plain(socket.local_addr()?));
            Ok(Ends { remote, local })
        };
        self.socket().map(ends).transpose()
    }

    /// The next byte, which is left to be read. It is `None` at the end.
    pub(crate) async fn peek(&mut self) -> io::Result<Option<u8>> {
        match self {
            Self::Tcp(socket) => {
                let mut first = [0];
                Ok((socket.peek(&mut first).await? > 0).then_some(first[0]))
            }
            Self::Circuit(circuit) => poll_fn(|cx| circuit.poll_peek(cx)).await,
        }
    }

    /// Whether it is open, with nothing to read.
    pub(crate) fn is_quiet(&mut self) -> bool {
        match self {
            Self::Tcp(socket) => is_quiet(socket),
            Self::Circuit(circuit) => circuit
                .poll_peek(&Context::from_waker(Waker::noop()))
                .is_pending(),
        }
    }

    fn duplex(&mut self) -> Pin<&mut dyn Duplex> {
        match self {
            Self::Tcp(socket) => Pin::new(socket),
            Self::Circuit(circuit) => Pin::new(&mut **circuit),
        }
    }
}

pub(crate) fn is_quiet(socket: &TcpStream) -> bool {
    let silent = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
    socket.try_read(&mut [0]).is_err_and(silent)
}

/// Makes another runtime the one that is woken by this socket.
pub(crate) fn move_to(socket: &mut TcpStream, runtime: &Handle) -> io::Result<()> {
    let copy = socket.as_fd().try_clone_to_owned()?;
    let _inside = runtime.enter();
    *socket = TcpStream::from_std(copy.into())?;
    Ok(())
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().duplex().poll_read(cx, buffer)
    }
}

impl AsyncWrite for Wire {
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
