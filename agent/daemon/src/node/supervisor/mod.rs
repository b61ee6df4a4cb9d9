//! The supervisor of every child process: it starts one from a [`Spec`], notices when it freezes,
//! restarts it with a backoff when it crashes, and ends it.

mod freeze;
pub mod libtorch;
mod process;
mod restart;
mod workers;

pub use self::freeze::{FreezeDetector, Liveness};
pub use self::process::{ChildProcess, Spec};
pub use self::restart::{Ending, Exit, Supervised, supervise};
pub use self::workers::Workers;
