//! Aborts the lanes of a peer whose key is revoked, whichever task is using them.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures::task::AtomicWaker;
use parking_lot::Mutex;

use crate::Identity;

#[derive(Clone, Copy)]
pub(crate) enum IoDirection {
    In,
    Out,
}

/// One lane's abort flag. Once it is triggered, every read and write fails, including those that
/// are blocked.
#[derive(Debug, Default)]
pub(crate) struct KillSwitch {
    is_triggered: AtomicBool,
    /// The blocked reader and writer, indexed by [`IoDirection`].
    wakers: [AtomicWaker; 2],
}

impl KillSwitch {
    pub fn check(&self) -> io::Result<()> {
        match self.is_triggered.load(SeqCst) {
            true => Err(io::Error::new(
                ErrorKind::ConnectionAborted,
                "the other side's key is revoked",
            )),
            false => Ok(()),
        }
    }

    /// Runs `poll` unless the switch is triggered. If `poll` blocks, the task is also woken by a
    /// trigger.
    pub fn guard<T>(
        &self,
        direction: IoDirection,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.check()?;
        let polled = poll(cx);
        if polled.is_pending() {
            self.wakers[direction as usize].register(cx.waker());
            self.check()?;
        }
        polled
    }
}

/// The kill switches of all open lanes, with their peers.
#[derive(Clone, Default)]
pub(crate) struct KillSwitches(Arc<Mutex<Vec<Registration>>>);

struct Registration {
    peer: Identity,
    kill_switch: Weak<KillSwitch>,
}

impl KillSwitches {
    pub fn add(&self, peer: &Identity, kill_switch: &Arc<KillSwitch>) {
        let mut kill_switches = self.0.lock();
        kill_switches.retain(|registration| registration.kill_switch.strong_count() > 0);
        let peer = peer.clone();
        let kill_switch = Arc::downgrade(kill_switch);
        kill_switches.push(Registration { peer, kill_switch });
    }

    pub fn abort_lanes(&self, is_revoked: impl Fn(&Identity) -> bool) {
        let mut kill_switches = self.0.lock();
        let revoked = kill_switches.extract_if(.., |registration| is_revoked(&registration.peer));
        for kill_switch in revoked.filter_map(|registration| registration.kill_switch.upgrade()) {
            kill_switch.is_triggered.store(true, SeqCst);
            for waker in &kill_switch.wakers {
                waker.wake();
            }
        }
    }
}
