//! Tasks: commands that agents run and supervise, with one process tree on each of their nodes.
//!
//! [`Lifecycle`] decides what follows when a process ends, [`gang`] keeps the nodes of a gang in
//! step, and [`TaskStatus`] is what a node announces.

pub mod gang;
mod lifecycle;
mod status;

pub use lifecycle::{Attempt, Lifecycle, MAX_FAILURES, Progress};
pub use status::{Crash, LaunchId, RestartPolicy, StopCounts, TaskState, TaskStatus};
