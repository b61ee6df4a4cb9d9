//! A circuit through a relay, made to end as a socket does.
//!
//! When one end drops a circuit, the relay only closes the way towards the other. A writer there
//! would fill its window and wait for ever, so a write that must wait looks for that end.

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
    /// The lock is never taken. It only lets a lane be shared between threads.
    stream: Mutex<Stream>,
    waiting: Arc<Waiting>,
}

/// The stream wakes one task when it can be read, and both of these may want to know.
#[derive(Default)]
struct Waiting {
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Wake for Waiting {
    fn wake(self: Arc<Self>) {
        self.reader.wake();
        self.writer.wake();
    }
}

impl Circuit {
    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            stream: Mutex::new(BufReader::with_capacity(1, connection.compat())),
            waiting: Arc::default(),
        }
    }

    /// The next byte, which is left to be read. It is `None` at the end.
    pub(crate) fn poll_peek(&mut self, cx: &Context<'_>) -> Poll<io::Result<Option<u8>>> {
        self.waiting.reader.register(cx.waker());
        self.next_byte()
    }

    fn next_byte(&mut self) -> Poll<io::Result<Option<u8>>> {
        let both = Waker::from(self.waiting.clone());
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
        self.waiting.reader.register(cx.waker());
        let both = Waker::from(self.waiting.clone());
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
        self.waiting.writer.register(cx.waker());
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
