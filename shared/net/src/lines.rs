//! Ending the lanes of a peer that is no longer welcome, whichever task holds them.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures::task::AtomicWaker;
use parking_lot::Mutex;

use crate::Identity;

#[derive(Clone, Copy)]
pub(crate) enum Way {
    In,
    Out,
}

/// One for each lane. Once it is cut, every read and write fails, those that are waiting too.
#[derive(Debug, Default)]
pub(crate) struct Line {
    is_cut: AtomicBool,
    waiting: [AtomicWaker; 2],
}

impl Line {
    pub fn check(&self) -> io::Result<()> {
        match self.is_cut.load(SeqCst) {
            true => Err(io::Error::new(
                ErrorKind::ConnectionAborted,
                "the other side's key is revoked",
            )),
            false => Ok(()),
        }
    }

    pub fn guard<T>(
        &self,
        way: Way,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.check()?;
        let polled = poll(cx);
        if polled.is_pending() {
            self.waiting[way as usize].register(cx.waker());
            self.check()?;
        }
        polled
    }
}

#[derive(Clone, Default)]
pub(crate) struct Lines(Arc<Mutex<Vec<Held>>>);

struct Held {
    peer: Identity,
    line: Weak<Line>,
}

impl Lines {
    pub fn add(&self, peer: &Identity, line: &Arc<Line>) {
        let mut lines = self.0.lock();
        lines.retain(|held| held.line.strong_count() > 0);
        let (peer, line) = (peer.clone(), Arc::downgrade(line));
        lines.push(Held { peer, line });
    }

    pub fn cut(&self, is_unwelcome: impl Fn(&Identity) -> bool) {
        let mut lines = self.0.lock();
        let unwelcome = lines.extract_if(.., |held| is_unwelcome(&held.peer));
        for line in unwelcome.filter_map(|held| held.line.upgrade()) {
            line.is_cut.store(true, SeqCst);
            line.waiting.iter().for_each(AtomicWaker::wake);
        }
    }
}
