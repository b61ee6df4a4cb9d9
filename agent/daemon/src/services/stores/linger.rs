//! Keeps a store's thread awake between the requests of one client that asks without a pause.
//!
//! To wake the thread takes longer than a request does. With several clients it is kept busy
//! anyway, and they need the cores.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use zwerm_core::store::ClientNo;

/// It lingers this long, once that many replies to one client have each come within it.
const PAUSE: Duration = Duration::from_micros(80);
const STREAK: u32 = 16;

#[derive(Default)]
pub struct Linger {
    last: Cell<Option<(ClientNo, Instant)>>,
    streak: Cell<u32>,
    begun: Notify,
}

impl Linger {
    pub fn note_reply(&self, client: ClientNo) {
        let now = Instant::now();
        let last = self.last.replace(Some((client, now)));
        let goes_on = last.is_some_and(|(same, at)| same == client && now - at < PAUSE);
        self.streak.set(if goes_on {
            self.streak.get().saturating_add(1)
        } else {
            0
        });
        if self.streak.get() == STREAK {
            self.begun.notify_one();
        }
    }

    pub async fn run(&self) {
        loop {
            self.begun.notified().await;
            while self.streak.get() >= STREAK
                && self.last.get().is_some_and(|(_, at)| at.elapsed() < PAUSE)
            {
                tokio::task::yield_now().await;
            }
        }
    }
}
