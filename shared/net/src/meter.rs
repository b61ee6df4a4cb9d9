//! Counting the bytes on the lanes to each node.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use zwerm_core::cluster::NodeName;

use crate::lines::{Line, Way};

#[derive(Debug, Default)]
pub(crate) struct Meter {
    sent: AtomicU64,
    received: AtomicU64,
}

impl Meter {
    pub fn count_sent(&self, bytes: usize) -> usize {
        self.sent.fetch_add(bytes as u64, Relaxed);
        bytes
    }
}

/// One for each node that has been admitted.
#[derive(Clone, Default)]
pub(crate) struct Meters(Arc<Mutex<BTreeMap<NodeName, Arc<Meter>>>>);

impl Meters {
    pub fn of(&self, node: &NodeName) -> Arc<Meter> {
        self.0.lock().entry(node.clone()).or_default().clone()
    }

    pub fn read(&self) -> BTreeMap<NodeName, (u64, u64)> {
        let read = |meter: &Meter| (meter.sent.load(Relaxed), meter.received.load(Relaxed));
        let meters = self.0.lock();
        meters.iter().map(|(n, m)| (n.clone(), read(m))).collect()
    }
}

#[derive(Debug)]
pub struct Metered<S> {
    pub(crate) socket: S,
    pub(crate) meter: Arc<Meter>,
    pub(crate) line: Arc<Line>,
}

impl<S> Metered<S> {
    /// What passes is added to no node's count until it is given that node's meter.
    pub(crate) fn new(socket: S) -> Self {
        let (meter, line) = Default::default();
        Self {
            socket,
            meter,
            line,
        }
    }

    /// Part of a lane that has that meter and line.
    pub(crate) fn part(socket: S, meter: &Arc<Meter>, line: &Arc<Line>) -> Self {
        let (meter, line) = (meter.clone(), line.clone());
        Self {
            socket,
            meter,
            line,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let Self { socket, line, .. } = &mut *self;
        ready!(line.guard(Way::In, cx, |cx| Pin::new(socket).poll_read(cx, buffer)))?;
        let read = buffer.filled().len() - before;
        self.meter.received.fetch_add(read as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, line, .. } = &mut *self;
        let written = line.guard(Way::Out, cx, |cx| Pin::new(socket).poll_write(cx, bytes));
        written.map_ok(|bytes| self.meter.count_sent(bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, line, .. } = &mut *self;
        let written = line.guard(Way::Out, cx, |cx| {
            Pin::new(socket).poll_write_vectored(cx, slices)
        });
        written.map_ok(|bytes| self.meter.count_sent(bytes))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
