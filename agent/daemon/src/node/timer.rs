//! The timer of a state machine. It expires at the earliest deadline that it has been given.

use parking_lot::Mutex;
use tokio::sync::Notify;
use zwerm_core::cluster::{Duration, Moment};

use super::clock;

#[derive(Default)]
pub struct Timer {
    deadline: Mutex<Option<Moment>>,
    /// Wakes [`Timer::expired`] when the deadline has become earlier.
    moved: Notify,
}

impl Timer {
    /// Brings the deadline forward. A later deadline is ignored, since the state machine gives it
    /// again when the timer expires.
    pub fn set(&self, deadline: Moment) {
        let current = &mut *self.deadline.lock();
        if current.is_none_or(|current| deadline < current) {
            *current = Some(deadline);
            self.moved.notify_one();
        }
    }

    /// Waits for the deadline, and clears it. Only one task may wait.
    pub async fn expired(&self) {
        loop {
            let deadline = *self.deadline.lock();
            let left = deadline.map_or(Duration::from_secs(3_600), |at| at - clock::now());
            tokio::select! {
                () = self.moved.notified() => {}
                () = clock::sleep(left) => break,
            }
        }
        *self.deadline.lock() = None;
    }
}
