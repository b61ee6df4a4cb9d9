//! The timer of a state machine, which rings at the earliest deadline that it has been given.

use parking_lot::Mutex;
use tokio::sync::Notify;
use zwerm_core::cluster::{Duration, Moment};

use crate::clock;

#[derive(Default)]
pub struct Alarm {
    due: Mutex<Option<Moment>>,
    moved: Notify,
}

impl Alarm {
    /// A deadline after the one that it has is passed over: the machine gives it again at the ring.
    pub fn set(&self, deadline: Moment) {
        let due = &mut *self.due.lock();
        if due.is_none_or(|due| deadline < due) {
            *due = Some(deadline);
            self.moved.notify_one();
        }
    }

    /// It has no deadline afterwards. Only one task may wait for it.
    pub async fn ring(&self) {
        loop {
            let left =
                (self.due.lock()).map_or(Duration::from_secs(3_600), |due| due - clock::now());
            tokio::select! {
                () = self.moved.notified() => {}
                () = clock::sleep(left) => return *self.due.lock() = None,
            }
        }
    }
}
