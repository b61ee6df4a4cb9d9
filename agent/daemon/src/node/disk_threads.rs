//! Threads for work that may hang on a file system. A thread that hangs is abandoned, and counts
//! against a limit.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use zwerm_proto::{Failure, FailureKind};

const LOW_NICENESS: i32 = 10;

pub struct DiskThreads {
    free: Semaphore,
    /// What they are for, in the plural.
    what: &'static str,
    priority: Priority,
}

#[derive(PartialEq)]
pub enum Priority {
    Normal,
    /// Below the threads that answer heartbeats and average.
    Low,
}

impl DiskThreads {
    pub const fn new(what: &'static str, most: usize, priority: Priority) -> Self {
        let free = Semaphore::const_new(most);
        Self {
            free,
            what,
            priority,
        }
    }

    /// The work starts at once, and goes on whether or not its result is awaited.
    pub fn run<T: Send + 'static, Work: FnOnce() -> Result<T, Failure> + Send + 'static>(
        &'static self,
        work: Work,
    ) -> impl Future<Output = Result<T, Failure>> + use<T, Work> {
        let ((sender, result), runtime) = (oneshot::channel(), Handle::current());
        let started = self.free.try_acquire().ok().and_then(|permit| {
            let thread = std::thread::Builder::new().name("disk".to_owned());
            let work = move || {
                let _runtime = runtime.enter();
                if self.priority == Priority::Low {
                    rustix::process::nice(LOW_NICENESS).ok();
                }
                let done = catch_unwind(AssertUnwindSafe(work));
                drop(permit);
                done.map(|done| sender.send(done).ok()).ok();
            };
            thread.spawn(work).ok()
        });
        async move {
            let busy = || {
                let text = format!("too many {} are still waiting for a disk", self.what);
                FailureKind::Busy
                    .because(text)
                    .hint("see whether a mount under data.roots hangs")
            };
            started.ok_or_else(busy)?;
            let panicked =
                |_| Err(FailureKind::Failed.because("it met a bug: see the agent's log"));
            result.await.unwrap_or_else(panicked)
        }
    }
}
