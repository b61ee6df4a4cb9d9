//! The admission handshake, which runs on every connection after TLS and before any other message.
//!
//! Each side sends a `Hello` with its certificate chain, checks the other's, and sends a `Verdict`
//! that either accepts it or says why not.
//!
//! Start at `Admission::run`.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use zwerm_core::cluster::{NodeId, Role};
use zwerm_proto::PROTOCOL;
use zwerm_proto::frame::{Encoding::Cbor, read_bytes};
use zwerm_proto::handshake::{
    AgentHello, Hello, LaneClass, MAX_HANDSHAKE, Refusal, RefusalKind, Verdict, Versioned,
};

use crate::{Credential, Ends, Identity};

/// The time allowed from the first packet to the last verdict.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether this side opened the connection or accepted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Dialled,
    Accepted,
}

/// The other side of a connection, once its chain has been checked.
#[derive(Clone, Debug)]
pub struct Peer {
    pub identity: Identity,
    /// How the peer describes its agent. `None` for a console.
    pub agent: Option<AgentHello>,
    pub direction: Direction,
    /// The TCP connection's addresses. `None` for a circuit through a relay.
    pub ends: Option<Ends>,
}

impl Peer {
    /// Returns the peer's node id, or `None` for a console.
    pub fn node(&self) -> Option<NodeId> {
        let incarnation = self.agent.as_ref()?.incarnation;
        Some(NodeId {
            name: self.identity.name.clone(),
            incarnation,
        })
    }

    /// Where an agent can be dialled, as far as this connection shows.
    pub fn address(&self) -> Option<SocketAddr> {
        let remote = self.ends?.remote;
        match self.direction {
            Direction::Dialled => Some(remote),
            Direction::Accepted => Some(SocketAddr::new(remote.ip(), self.agent.as_ref()?.port)),
        }
    }
}

/// The agent's admission policy, which checks peers against its roster.
pub trait Gate: Send + Sync + 'static {
    /// Describes this agent to a peer.
    fn hello(&self) -> AgentHello;
    /// Called for a peer whose chain leads to this cluster's authority.
    fn admit(&self, peer: &Peer) -> Result<(), Refusal>;
    /// Called for every peer that this side turns away.
    fn refused(&self, from: Option<Ends>, refusal: &Refusal);
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("no answer")]
    TimedOut,
    /// The other side refused this one.
    #[error("refused: {0}")]
    Refused(Refusal),
    /// This side refused the other.
    #[error("not admitted: {0}")]
    Refusing(Refusal),
    #[error("that is this agent's own address")]
    Itself,
}

pub(crate) async fn with_handshake_timeout<T>(
    handshake: impl Future<Output = Result<T, ConnectError>>,
) -> Result<T, ConnectError> {
    tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
        .await
        .unwrap_or(Err(ConnectError::TimedOut))
}

/// What TLS has established about a connection.
pub(crate) struct TlsInfo {
    /// The peer id of the key that the other side has proved that it holds.
    pub key: String,
    pub direction: Direction,
    pub ends: Option<Ends>,
}

/// This side of the handshake: its credential, and its policy for peers.
#[derive(Clone)]
pub(crate) struct Admission {
    pub credential: Credential,
    /// `None` in a console, which accepts any agent of its cluster.
    pub gate: Option<Arc<dyn Gate>>,
}

impl Admission {
    /// Runs the handshake, and returns the peer and the lane class that it asked for. `class` is
    /// `None` on a libp2p connection, which only agents may open.
    pub async fn run(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        tls_info: TlsInfo,
        class: Option<LaneClass>,
    ) -> Result<(Peer, LaneClass), ConnectError> {
        let ours = Hello {
            protocol: PROTOCOL,
            chain: self.credential.chain.clone(),
            agent: self.gate.as_ref().map(|gate| gate.hello()),
            class: class.unwrap_or_default(),
        };
        Cbor.write(stream, &ours).await?;
        let theirs = read_hello(&read_bytes(stream, MAX_HANDSHAKE).await?);
        // A peer with this agent's own instance id is this agent, which has dialled itself.
        let instance = |hello: &Hello| hello.agent.as_ref().map(|agent| agent.instance);
        if theirs
            .as_ref()
            .is_ok_and(|theirs| instance(theirs) == instance(&ours))
        {
            return Err(ConnectError::Itself);
        }
        let ends = tls_info.ends;
        let checked = theirs.and_then(|hello| self.check_peer(hello, tls_info, class.is_none()));
        let refusal = checked.as_ref().err().cloned();
        if let (Some(gate), Some(refusal)) = (&self.gate, &refusal) {
            gate.refused(ends, refusal);
        }
        Cbor.write(stream, &Verdict { refusal }).await?;
        let verdict: Verdict = Cbor.decode(&read_bytes(stream, MAX_HANDSHAKE).await?)?;
        match verdict.refusal {
            Some(refusal) => Err(ConnectError::Refused(refusal)),
            None => checked.map_err(ConnectError::Refusing),
        }
    }

    /// Checks the peer's chain and role, and then asks the gate.
    fn check_peer(
        &self,
        hello: Hello,
        tls_info: TlsInfo,
        agents_only: bool,
    ) -> Result<(Peer, LaneClass), Refusal> {
        let TlsInfo {
            key,
            direction,
            ends,
        } = tls_info;
        let identity = self.credential.verify_chain(&hello.chain, &key)?;
        let acts_as_agent = agents_only || hello.agent.is_some() || direction == Direction::Dialled;
        let is_agent = identity.role == Role::Node && hello.agent.is_some();
        if acts_as_agent && !is_agent {
            let name = &identity.name;
            let role = identity.role;
            return Err(RefusalKind::Role.because(format!("{name} is a {role}, not an agent")));
        }
        let peer = Peer {
            identity,
            agent: hello.agent,
            direction,
            ends,
        };
        if let Some(gate) = &self.gate {
            gate.admit(&peer)?;
        }
        Ok((peer, hello.class))
    }
}

/// Decodes a `Hello`. The version is read first, so that another version gets a clear refusal
/// whatever else has changed.
fn read_hello(bytes: &[u8]) -> Result<Hello, Refusal> {
    let damaged = |_| RefusalKind::Damaged.because("the greeting cannot be read");
    match Cbor.decode::<Versioned>(bytes).map_err(damaged)?.protocol {
        PROTOCOL => Cbor.decode(bytes).map_err(damaged),
        other => Err(RefusalKind::Version.because(format!(
            "one side speaks protocol {other}, and the other {PROTOCOL}"
        ))),
    }
}
