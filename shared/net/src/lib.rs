//! The network between agents and consoles. Start at [`Endpoint`].
//!
//! It offers two things. A *call* is one request and one reply, over libp2p. A *channel* is an
//! ordered byte stream over a *lane*, which is a pooled TLS connection. Both arrive on one port,
//! use the same key, and begin with the same admission handshake. Between two nodes that cannot
//! dial each other, both run over circuits through a relay.

mod admission;
mod circuit;
mod codec;
mod credentials;
mod endpoint;
mod kill_switch;
pub mod lane;
mod listener;
mod meter;
mod pool;
mod raw_stream;
mod relay;
mod routes;
mod swarm;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

pub use admission::{ConnectError, Direction, Gate, Peer};
pub use credentials::{Authority, Credential, CredentialError, Domain, Identity, Invitation};
pub use endpoint::{Endpoint, Inbox};
pub use lane::{Lane, dial_as_console, tunnel_as_console};
pub use pool::{Channel, IncomingChannel};
pub use raw_stream::Ends;
pub use routes::{RelayRoute, Route};
pub use swarm::{CallError, Responder, SwarmEvent};
