//! The network: credentials, and the two things that it offers. A *call* is one request and one
//! reply, on libp2p. A *channel* is an ordered stream on a *lane*, a pooled TLS connection under
//! the same identity. Both come in on one port, and both begin with the same admission.

mod admission;
mod codec;
mod credentials;
mod endpoint;
pub mod lane;
mod lines;
mod listener;
mod meter;
mod pool;
mod swarm;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

pub use admission::{ConnectError, Direction, Gate, Peer};
pub use credentials::{Authority, Credential, CredentialError, Domain, Identity, Invitation};
pub use endpoint::{CallError, Endpoint, Inbox, Responder, SwarmEvent};
pub use lane::{Lane, dial_as_console};
pub use pool::{Channel, IncomingChannel};
