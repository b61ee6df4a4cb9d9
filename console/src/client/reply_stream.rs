//! A request whose reply comes in parts, such as a model's tokens or an agent's log. It has a
//! connection of its own, so dropping it ends the work on the agent.
//!
//! Make a `StreamRequest`, send it with `ReplyStream::open`, and read the parts with `next`.

use std::time::Duration;

use tokio::io::BufReader;
use tokio::time::timeout;
use zwerm_core::cluster::NodeName;
use zwerm_core::diagnosis::ClusterState;
use zwerm_net::dial_as_console;
use zwerm_proto::console::{ReplyPart, Request, Update};
use zwerm_proto::frame::Encoding;
use zwerm_proto::{Failure, FailureKind};

use super::dial::{Access, ByteStream, Transport, new_command};
use super::host_list::HostList;
use crate::operation::AgentRequest;

/// An agent sends a part at least every second, so an agent that is silent this long counts as
/// lost.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long to try the target itself, before going through another agent.
const DIRECT_DIAL_LIMIT: Duration = Duration::from_secs(1);

/// What to ask of which node.
#[derive(Debug, PartialEq)]
pub struct StreamRequest {
    pub node: NodeName,
    /// Where that node can be dialled.
    address: Option<String>,
    body: Body,
}

#[derive(Debug, PartialEq)]
enum Body {
    /// A command, which is signed when it is sent and needs the operator's role.
    Command(AgentRequest),
    /// A read-only request, which a viewer may send too.
    Unsigned(Request),
}

impl StreamRequest {
    /// A command, which needs the operator's role.
    pub fn command(cluster_state: &ClusterState, request: AgentRequest) -> Self {
        let node = request.target.name.clone();
        Self::new(cluster_state, node, Body::Command(request))
    }

    /// A request that a viewer may send too.
    pub fn unsigned(cluster_state: &ClusterState, node: &NodeName, request: Request) -> Self {
        Self::new(cluster_state, node.clone(), Body::Unsigned(request))
    }

    /// As [`Self::command`], with an address from [`Self::address_of`].
    pub fn command_at(address: Option<String>, request: AgentRequest) -> Self {
        Self {
            node: request.target.name.clone(),
            address,
            body: Body::Command(request),
        }
    }

    /// Where a node can be dialled. `None` if it is behind NAT or a firewall.
    pub fn address_of(cluster_state: &ClusterState, node: &NodeName) -> Option<String> {
        let summary = cluster_state.node(node)?.summary.as_ref()?;
        summary
            .addresses
            .first()
            .filter(|_| summary.relays.is_none())
            .cloned()
    }

    fn new(cluster_state: &ClusterState, node: NodeName, body: Body) -> Self {
        let address = Self::address_of(cluster_state, &node);
        Self {
            node,
            address,
            body,
        }
    }

    #[cfg(test)]
    pub fn action(&self) -> Option<&zwerm_proto::command::Action> {
        match &self.body {
            Body::Command(request) => Some(&request.action),
            Body::Unsigned(_) => None,
        }
    }

    /// Tries to connect to the target node itself, so that the loss of another agent cannot end the
    /// stream. Returns `None` if that is not possible.
    async fn dial_directly(&self, access: &Access) -> Option<Transport> {
        let Access::Context(context) = access else {
            return None;
        };
        if context.tunnel.is_some() {
            return None;
        }
        let hosts = HostList::load(context)
            .map(|host_list| host_list.hosts)
            .unwrap_or_default();
        let (lane, peer) = match hosts
            .iter()
            .find(|host| host.node == self.node && !host.is_direct)
        {
            Some(host) => host
                .ssh
                .dial(&context.credential, &host.local_address)
                .await
                .ok()?,
            None => {
                let dialling = dial_as_console(&context.credential, self.address.as_ref()?);
                timeout(DIRECT_DIAL_LIMIT, dialling).await.ok()?.ok()?
            }
        };
        Some(Transport::over_lane(lane, &peer.identity.name))
    }
}

/// The connection on which the parts of one reply arrive.
pub struct ReplyStream {
    stream: BufReader<Box<dyn ByteStream>>,
    encoding: Encoding,
    node: NodeName,
    /// How long the next part may take.
    silence_limit: Duration,
}

impl ReplyStream {
    /// Connects to the node, directly if it can, and sends the request.
    pub async fn open(access: &Access, request: StreamRequest) -> Result<Self, Failure> {
        let transport = match request.dial_directly(access).await {
            Some(direct) => direct,
            None => access.connect().await?,
        };
        let replies = Self {
            stream: BufReader::new(transport.stream),
            encoding: transport.encoding,
            node: request.node.clone(),
            silence_limit: SILENCE_LIMIT,
        };
        replies.reuse(access, request).await
    }

    /// Sends another request to the same node, after the last reply has ended.
    pub async fn reuse(mut self, access: &Access, request: StreamRequest) -> Result<Self, Failure> {
        let request = Box::new(match request.body {
            Body::Command(request) => access.wrap(&new_command(request)),
            Body::Unsigned(request) => request,
        });
        let sent = self
            .encoding
            .write(&mut self.stream, &Request::Stream { request })
            .await;
        sent.map_err(|error| self.lost(&error))?;
        Ok(self)
    }

    /// For a large request, which may take long to reach the agent.
    pub fn allow_silence_before_first_part(&mut self, limit: Duration) {
        self.silence_limit = limit;
    }

    /// The next part, or `None` when the work is done. Do not call it after `None` or an error.
    pub async fn next(&mut self) -> Result<Option<ReplyPart>, Failure> {
        loop {
            let limit = std::mem::replace(&mut self.silence_limit, SILENCE_LIMIT);
            let update = timeout(limit, self.encoding.read(&mut self.stream)).await;
            let update = update.map_err(|_| self.lost(&"it has stopped answering"))?;
            let update = update.map_err(|_| self.lost(&"its connection closed"))?;
            if let Update::Part { part } = update {
                return match part {
                    ReplyPart::Done => Ok(None),
                    ReplyPart::Failed(failure) => Err(failure),
                    next_part => Ok(Some(next_part)),
                };
            }
        }
    }

    /// The node that replies.
    pub fn node(&self) -> &NodeName {
        &self.node
    }

    fn lost(&self, cause: &dyn std::fmt::Display) -> Failure {
        FailureKind::Unreachable.because(format!("lost {}: {cause}", self.node))
    }
}
