//! Datasets in the CPM block format: reading them for training, creating them, and the jobs that
//! change them.
//!
//! Start at `format` for the files on disk, at [`Dataset`] for reading, and at [`jobs`] for the
//! `zwerm data` commands. A convert job runs through `discovery` (which files), `input` (their
//! records), `shuffle`, and `disk` (crash-safe publishing).
//!
//! This crate knows nothing of the cluster. Every call blocks, so async code must run it on another
//! thread.

mod budget;
mod control;
mod discovery;
mod disk;
mod error;
mod format;
mod heap;
mod input;
pub mod jobs;
mod loader;
mod order;
mod page_cache;
mod pipeline;
mod shuffle;
mod source;
mod value;

pub use self::control::{Control, Gauge};
pub use self::error::Result;
pub use self::format::{DEFAULT_BLOCK_SIZE, INDEX};
pub use self::loader::{Dataset, Options, Prefetcher, State};
pub use self::order::{Range, random_range};
