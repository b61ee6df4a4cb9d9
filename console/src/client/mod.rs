//! Talking to agents.
//!
//! A [`Connection`] receives the cluster's state and sends requests, and moves to another agent
//! when its own is lost. A [`Session`] wraps one for a command that goes step by step. A
//! [`ReplyStream`] is a connection of its own, for a reply that comes in parts.

mod connection;
mod context;
mod dial;
pub mod invitations;
mod reply_stream;
mod session;

pub use self::connection::{Connection, Incoming, Subscription};
pub use self::context::Context;
pub use self::dial::{Access, dial_any};
pub use self::reply_stream::{ReplyStream, StreamRequest};
pub use self::session::{Session, combine_failures};
