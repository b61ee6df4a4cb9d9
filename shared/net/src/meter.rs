//! Counts the bytes sent to and received from each node on lanes.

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

use crate::kill_switch::{IoDirection, KillSwitch};

#[derive(Debug, Default)]
pub(crate) struct Meter {
    sent: AtomicU64,
    received: AtomicU64,
}

impl Meter {
    /// Adds to the count, and returns `bytes`.
    pub fn count_sent(&self, bytes: usize) -> usize {
        self.sent.fetch_add(bytes as u64, Relaxed);
        bytes
    }
}

/// The meter of each node that has been admitted.
#[derive(Clone, Default)]
pub(crate) struct Meters(Arc<Mutex<BTreeMap<NodeName, Arc<Meter>>>>);

impl Meters {
    pub fn of(&self, node: &NodeName) -> Arc<Meter> {
        self.0.lock().entry(node.clone()).or_default().clone()
    }

    /// Returns the bytes sent to each node, and the bytes received from it.
    pub fn read(&self) -> BTreeMap<NodeName, (u64, u64)> {
        let read = |meter: &Meter| (meter.sent.load(Relaxed), meter.received.load(Relaxed));
        let meters = self.0.lock();
        meters.iter().map(|(n, m)| (n.clone(), read(m))).collect()
    }
}

/// A socket that counts its bytes, and fails once its kill switch is triggered.
#[derive(Debug)]
pub struct Metered<S> {
    pub(crate) socket: S,
    pub(crate) meter: Arc<Meter>,
    pub(crate) kill_switch: Arc<KillSwitch>,
}

impl<S> Metered<S> {
    /// Wraps a socket whose peer is not known yet. Admission later gives it that node's meter.
    pub(crate) fn new(socket: S) -> Self {
        Self {
            socket,
            meter: Arc::default(),
            kill_switch: Arc::default(),
        }
    }

    /// Wraps a socket, or half of one, of a lane that already has a meter and a kill switch.
    pub(crate) fn with_shared_state(
        socket: S,
        meter: &Arc<Meter>,
        kill_switch: &Arc<KillSwitch>,
    ) -> Self {
        let meter = meter.clone();
        let kill_switch = kill_switch.clone();
        Self {
            socket,
            meter,
            kill_switch,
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
        let Self {
            socket,
            kill_switch,
            ..
        } = &mut *self;
        ready!(kill_switch.guard(IoDirection::In, cx, |cx| {
            Pin::new(socket).poll_read(cx, buffer)
        }))?;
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
        let Self {
            socket,
            kill_switch,
            ..
        } = &mut *self;
        let written = kill_switch.guard(IoDirection::Out, cx, |cx| {
            Pin::new(socket).poll_write(cx, bytes)
        });
        written.map_ok(|bytes| self.meter.count_sent(bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self {
            socket,
            kill_switch,
            ..
        } = &mut *self;
        let written = kill_switch.guard(IoDirection::Out, cx, |cx| {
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
