//! Tells a frozen process from a busy one, by its state in `/proc`.

use zwerm_core::cluster::{Duration, Moment};
use zwerm_local::{Process, ProcessState};

use crate::node::clock;

#[derive(Clone, Copy, PartialEq)]
pub enum Liveness {
    Running,
    Frozen,
    Gone,
}

pub struct FreezeDetector {
    process: Process,
    /// A process that has been stopped for this long is frozen.
    threshold: Duration,
    last_running: Moment,
}

impl FreezeDetector {
    pub fn new(process: Process, threshold: Duration) -> Self {
        Self {
            process,
            threshold,
            last_running: clock::now(),
        }
    }

    /// Reads the process's state. Call this a few times a second.
    pub fn check(&mut self) -> Liveness {
        match self.process.state() {
            ProcessState::Gone => return Liveness::Gone,
            ProcessState::Running => self.last_running = clock::now(),
            ProcessState::Stopped => {}
        }
        match clock::now() - self.last_running >= self.threshold {
            true => Liveness::Frozen,
            false => Liveness::Running,
        }
    }
}
