//! What an agent sees inside its trainers: their processes, their stacks, and their pauses.
//!
//! A *pause* is a time in which a trainer neither steps nor waits for its agent. A [`StackWindow`]
//! says where it spends one. Whether that is a hang depends on the other members, and is left to
//! the diagnosis.

mod stack;
mod status;
mod window;

pub use stack::{Frame, Origin, Thread, shared_depth};
pub use status::{PastPause, Pause, Trainer};
pub use window::StackWindow;
