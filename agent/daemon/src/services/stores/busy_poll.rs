//! Busy-polls a store's thread while a single client sends requests back to back.
//!
//! Waking a sleeping thread takes longer than serving a request. With several clients there is no
//! polling: the thread stays busy anyway, and the clients need the cores.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use zwerm_core::store::ClientNo;

/// Polling starts after [`STREAK`] replies to one client, each within this time of the last. It
/// stops when no reply has been sent for this long.
const WINDOW: Duration = Duration::from_micros(80);
const STREAK: u32 = 16;

#[derive(Default)]
pub struct BusyPoll {
    /// The client that was last answered, and when.
    last: Cell<Option<(ClientNo, Instant)>>,
    streak: Cell<u32>,
    /// Wakes [`BusyPoll::run`].
    streak_begun: Notify,
}

impl BusyPoll {
    /// Counts a reply towards the streak, and starts the polling when that is long enough.
    pub fn note_reply(&self, client: ClientNo) {
        let now = Instant::now();
        let last = self.last.replace(Some((client, now)));
        let continues_streak = last.is_some_and(|(same, at)| same == client && now - at < WINDOW);
        self.streak.set(if continues_streak {
            self.streak.get().saturating_add(1)
        } else {
            0
        });
        if self.streak.get() == STREAK {
            self.streak_begun.notify_one();
        }
    }

    /// Keeps the thread awake for as long as a streak lasts.
    pub async fn run(&self) {
        loop {
            self.streak_begun.notified().await;
            while self.streak.get() >= STREAK
                && self.last.get().is_some_and(|(_, at)| at.elapsed() < WINDOW)
            {
                tokio::task::yield_now().await;
            }
        }
    }
}
