//! Wraps a *circuit*, which is a byte stream through a relay, so that it fails as a TCP socket
//! does.
//!
//! When one end drops a circuit, the relay closes only the direction towards the other end. A
//! writer there would fill its window and block for ever. So a write that blocks also watches the
//! read side for the end of the stream.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use futures::task::AtomicWaker;
use libp2p::relay::client::Connection;
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

type Stream = BufReader<Compat<Connection>>;

pub struct Circuit {
    /// The mutex is never locked. It only makes a circuit `Sync`.
    stream: Mutex<Stream>,
    wakers: Arc<Wakers>,
}

/// The stream wakes only one task when it becomes readable. This waker wakes both the reader and a
/// blocked writer.
#[derive(Default)]
struct Wakers {
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        self.reader.wake();
        self.writer.wake();
    }
}

impl Circuit {
    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            stream: Mutex::new(BufReader::with_capacity(1, connection.compat())),
            wakers: Arc::default(),
        }
    }

    /// Returns the next byte without consuming it, or `None` at the end of the stream.
    pub(crate) fn poll_peek(&mut self, cx: &Context<'_>) -> Poll<io::Result<Option<u8>>> {
        self.wakers.reader.register(cx.waker());
        self.next_byte()
    }

    fn next_byte(&mut self) -> Poll<io::Result<Option<u8>>> {
        let both = Waker::from(self.wakers.clone());
        let filling = self.stream().poll_fill_buf(&mut Context::from_waker(&both));
        filling.map_ok(|bytes| bytes.first().copied())
    }

    fn stream(&mut self) -> Pin<&mut Stream> {
        Pin::new(self.stream.get_mut())
    }
}

impl AsyncRead for Circuit {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.wakers.reader.register(cx.waker());
        let both = Waker::from(self.wakers.clone());
        (self.stream()).poll_read(&mut Context::from_waker(&both), buffer)
    }
}

impl AsyncWrite for Circuit {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = self.stream().poll_write(cx, bytes) {
            return Poll::Ready(written);
        }
        self.wakers.writer.register(cx.waker());
        match ready!(self.next_byte())? {
            Some(_) => Poll::Pending,
            None => Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(cx)
    }
}
