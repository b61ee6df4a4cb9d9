//! What all services have in common: the trait that they implement, and what they are given.

mod command;
mod context;
pub mod handles;
mod local_session;
mod registry;
mod round_log;
mod service;
mod stream;
mod trainers;
pub mod watchdog;

pub use self::command::{Caller, Execution, Handler};
pub use self::context::Context;
pub use self::local_session::{LocalReply, LocalSession, unknown_request};
pub use self::registry::Services;
pub use self::round_log::{LeaveReason, RoundLog};
pub use self::service::Service;
pub use self::stream::Stream;
pub use self::trainers::{Activity, MAX_COMMAND_CHARS, MAX_EXCEPTION_CHARS};
