//! Restarts a process that crashes, with an exponential backoff.

use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::Duration;

use crate::node::clock;

/// A process that crashes within [`STABLE_AFTER`] of starting, this many times in a row, is not
/// restarted.
const MAX_CRASHES: u32 = 5;
const STABLE_AFTER: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);

/// Work that a child process does, and that a new process can continue after a crash.
pub trait Supervised {
    type Output;

    /// Starts a process, and attends to it until it ends.
    fn run(&mut self) -> impl Future<Output = Exit<Self::Output>> + Send;

    /// The process has crashed, and another will start after the backoff.
    fn crashed(&mut self, cause: String);

    /// The backoff is over.
    fn restarting(&mut self);
}

/// How one process ended.
pub enum Exit<T> {
    /// The work is done, or has failed in a way that a restart would not change.
    Final(T),
    /// The process may be restarted. Holds the cause.
    Crashed(String),
}

/// How the supervision ended.
pub enum Ending<T> {
    Final(T),
    /// The process crashed too often. Holds the last cause.
    GaveUp(String),
    /// The stop token was cancelled during a backoff.
    Stopped,
}

/// Runs `work` again after each crash, until it ends for good, crashes too often, or is stopped.
pub async fn supervise<S: Supervised>(mut work: S, stop: &CancellationToken) -> Ending<S::Output> {
    let mut backoff = Backoff::default();
    loop {
        let started = clock::now();
        let cause = match work.run().await {
            Exit::Final(output) => return Ending::Final(output),
            Exit::Crashed(cause) => cause,
        };
        let Some(pause) = backoff.after_crash(clock::now() - started) else {
            return Ending::GaveUp(cause);
        };
        work.crashed(cause);
        if stop
            .run_until_cancelled(clock::sleep(pause))
            .await
            .is_none()
        {
            return Ending::Stopped;
        }
        work.restarting();
    }
}

#[derive(Default)]
struct Backoff {
    crashes_in_a_row: u32,
}

impl Backoff {
    /// How long to wait after a process that ran for `uptime`, or `None` to give up.
    fn after_crash(&mut self, uptime: Duration) -> Option<Duration> {
        if uptime >= STABLE_AFTER {
            self.crashes_in_a_row = 0;
        }
        let pause = FIRST_BACKOFF * f64::from(1 << self.crashes_in_a_row);
        self.crashes_in_a_row += 1;
        (self.crashes_in_a_row < MAX_CRASHES).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_until_the_fifth_crash_and_a_stable_run_resets_it() {
        let pauses = |uptimes: [u64; 5]| {
            let mut backoff = Backoff::default();
            let pauses = uptimes.map(|uptime| backoff.after_crash(Duration::from_secs(uptime)));
            pauses.map(|pause| pause.map(Duration::as_secs_f64))
        };
        assert_eq!(
            pauses([29; 5]),
            [Some(0.25), Some(0.5), Some(1.0), Some(2.0), None]
        );
        assert_eq!(
            pauses([0, 0, 0, 30, 0]),
            [0.25, 0.5, 1.0, 0.25, 0.5].map(Some)
        );
    }
}
