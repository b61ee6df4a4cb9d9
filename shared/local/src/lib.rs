//! What an agent shares with programs on its own machine: a Unix socket, memory, and files.

mod arena;
mod buffers;
mod client;
mod connection;
pub mod files;
pub mod memory;
mod model_folder;
pub mod paths;
mod process;
mod sharer;
mod slate;
mod snapshot;
pub mod tcp_peer;

pub use arena::{Arena, Place};
pub use buffers::{Buffers, Input, Lender, Window};
pub use client::Trainer;
pub use connection::{Connection, Listener};
pub use model_folder::ModelFolder;
pub use process::{Condition, Process};
pub use sharer::Sharer;
pub use slate::Slate;
pub use snapshot::Snapshot;
