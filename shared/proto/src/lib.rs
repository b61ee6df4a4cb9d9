//! The messages between zwerm's programs, and their framing.
//!
//! Peers and remote consoles speak CBOR with named fields; the local socket speaks JSON. A
//! connection states its version first. Programs of different versions refuse each other, so any
//! change to a message raises the version.

pub mod command;
pub mod console;
pub mod data;
pub mod doctor;
mod failure;
pub mod fields;
pub mod frame;
pub mod handshake;
pub mod host;
pub mod local;
pub mod manifest;
pub mod peer;
pub mod roster;
pub mod serving;
pub mod store;
pub mod task;
pub mod text;
pub mod training;
pub mod units;
pub mod worker;

pub use failure::{Failure, FailureKind};

/// The version of everything that crosses the network.
pub const PROTOCOL: u32 = 4;
/// The version of the local socket. While it stays the same, trainers outlast an upgrade of their
/// agent.
pub const LOCAL_PROTOCOL: u32 = 2;
/// The port of an address that names none.
pub const DEFAULT_PORT: u16 = 7411;
