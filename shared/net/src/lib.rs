//! The network: credentials, and the two things that it offers. A *call* is one request and one
//! reply, on libp2p. A *channel* is an ordered stream on a *lane*, a pooled TLS connection under
//! the same identity. Both come in on one port, and both begin with the same admission. Between two
//! nodes that cannot be dialled, both run on circuits through a relay.

mod admission;
mod circuit;
mod codec;
mod credentials;
mod endpoint;
pub mod lane;
mod lines;
mod listener;
mod meter;
mod pool;
mod relay;
mod routes;
mod swarm;
#[cfg(test)]
mod tests;
mod tls;
mod transport;
mod wire;

pub use admission::{ConnectError, Direction, Gate, Peer};
pub use credentials::{Authority, Credential, CredentialError, Domain, Identity, Invitation};
pub use endpoint::{CallError, Endpoint, Inbox, Responder, SwarmEvent};
pub use lane::{Lane, dial_as_console};
pub use pool::{Channel, IncomingChannel};
pub use routes::{Detour, Route};
pub use wire::Ends;
