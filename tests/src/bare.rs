//! A node that has lanes and nothing else, for the baselines that `make bench` compares with.

use std::sync::Arc;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use zwerm_core::cluster::{Incarnation, NodeName};
use zwerm_net::{Endpoint, Ends, Gate, Inbox, Invitation, Peer};
use zwerm_proto::handshake::{AgentHello, Refusal};

/// Admits every peer. The number is this node's `instance` in its hello.
struct OpenGate(u64);

impl Gate for OpenGate {
    fn hello(&self) -> AgentHello {
        AgentHello {
            incarnation: Incarnation(1),
            instance: self.0,
            port: 0,
            admission: None,
            plain_lanes: false,
        }
    }

    fn admit(&self, _: &Peer) -> Result<(), Refusal> {
        Ok(())
    }

    fn refused(&self, _: Option<Ends>, _: &Refusal) {}
}

/// Starts the node `n{index}`, listening on `host`. Returns its name, its address, its network
/// endpoint, and the inbox of what peers send it.
pub async fn node(
    invitation: &Invitation,
    index: usize,
    host: &str,
) -> Result<(NodeName, String, Endpoint, Inbox)> {
    let listener = TcpListener::bind((host, 0)).await?;
    let name = format!("n{index}").parse()?;
    let address = listener.local_addr()?.to_string();
    let gate = Arc::new(OpenGate(index as u64));
    let (endpoint, inbox) =
        Endpoint::start(invitation.accept(&name), gate, listener, Handle::current())?;
    Ok((name, address, endpoint, inbox))
}
