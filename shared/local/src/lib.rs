//! What an agent shares with programs on its own machine: a Unix socket, shared memory, and files.

mod arena;
mod buffers;
mod connection;
pub mod files;
pub mod memory;
mod model_folder;
pub mod paths;
mod process;
pub mod procfs;
mod reply;
pub mod safetensors_header;
mod sharer;
mod snapshot;
mod status_record;
pub mod tcp_peer;
mod trainer;

pub use arena::{Arena, FileOffset};
pub use buffers::{Buffers, Input, OutputBuffer, Window};
pub use connection::{Connection, Listener};
pub use model_folder::ModelFolder;
pub use process::{Process, ProcessState};
pub use sharer::Sharer;
pub use snapshot::Snapshot;
pub use status_record::StatusRecord;
pub use trainer::Trainer;
