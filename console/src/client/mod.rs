//! The console's client side: how it talks to agents.
//!
//! A [`Connection`] receives the cluster state and sends requests, and moves to another agent when
//! its agent is lost. A [`Session`] wraps a connection for a command that sends requests and awaits
//! their results. A [`ReplyStream`] is a separate connection, for a reply that comes in parts.

mod connection;
mod context;
mod dial;
mod host_list;
pub mod invitations;
mod reply_stream;
mod session;
mod ssh;

pub use self::connection::{Connection, Incoming, Subscription};
pub use self::context::Context;
pub use self::dial::{Access, dial_any};
pub use self::host_list::{Host, HostList};
pub use self::reply_stream::{ReplyStream, StreamRequest};
pub use self::session::{Session, combine_failures};
pub use self::ssh::{Ssh, complaint};
