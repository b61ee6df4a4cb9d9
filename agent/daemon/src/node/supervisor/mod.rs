//! The supervisor of every child process: it starts one from a [`Spec`], notices when it freezes,
//! restarts it with a backoff when it crashes, and ends it. A task's process must outlive the
//! agent, so it runs under a [`keeper`], with a bounded [`log_file`] and its GPUs' [`leases`].

mod freeze;
pub mod keeper;
pub mod leases;
pub mod libtorch;
pub mod log_file;
pub mod output;
mod process;
mod restart;
mod workers;

pub use self::freeze::{FreezeDetector, Liveness};
pub use self::process::{ChildProcess, Spec};
pub use self::restart::{Ending, Exit, Supervised, supervise};
pub use self::workers::Workers;
