//! Threads for work that may hang on a file system. A thread that hangs is abandoned, and counts
//! against a limit.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use zwerm_proto::{Failure, FailureKind};

/// The nice value of [`Priority::Low`].
const LOW_NICENESS: i32 = 10;

/// A bounded set of threads for one kind of disk work. Each piece of work gets a new thread.
pub struct DiskThreads {
    free_threads: Semaphore,
    /// What the threads do, as a plural noun for an error message.
    work_name: &'static str,
    priority: Priority,
}

#[derive(PartialEq)]
pub enum Priority {
    Normal,
    /// Below the threads that answer heartbeats and average.
    Low,
}

impl DiskThreads {
    pub const fn new(work_name: &'static str, max_threads: usize, priority: Priority) -> Self {
        let free_threads = Semaphore::const_new(max_threads);
        Self {
            free_threads,
            work_name,
            priority,
        }
    }

    /// Runs `work` on a new thread, or fails as busy if the limit is reached. The work starts at
    /// once, and goes on whether or not its result is awaited.
    pub fn run<T: Send + 'static, Work: FnOnce() -> Result<T, Failure> + Send + 'static>(
        &'static self,
        work: Work,
    ) -> impl Future<Output = Result<T, Failure>> + use<T, Work> {
        let (sender, result) = oneshot::channel();
        let runtime = Handle::current();
        let is_started = match self.free_threads.try_acquire() {
            Ok(permit) => {
                let thread = std::thread::Builder::new().name("disk".to_owned());
                let thread_main = move || {
                    let _runtime = runtime.enter();
                    if self.priority == Priority::Low {
                        rustix::process::nice(LOW_NICENESS).ok();
                    }
                    let outcome = catch_unwind(AssertUnwindSafe(work));
                    drop(permit);
                    // After a panic nothing is sent, which the receiver reports as a bug.
                    if let Ok(done) = outcome {
                        sender.send(done).ok();
                    }
                };
                thread.spawn(thread_main).is_ok()
            }
            Err(_) => false,
        };
        async move {
            if !is_started {
                let text = format!("too many {} are still waiting for a disk", self.work_name);
                return Err(FailureKind::Busy
                    .because(text)
                    .hint("see whether a mount under data.roots hangs"));
            }
            let panicked =
                |_| Err(FailureKind::Failed.because("it met a bug: see the agent's log"));
            result.await.unwrap_or_else(panicked)
        }
    }
}
