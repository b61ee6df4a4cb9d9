//! The handshake of every connection, inside TLS: each side sends a [`Hello`], then a [`Verdict`]
//! on the other's.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::cluster::Incarnation;

/// The longest frame that a peer may send before it is admitted, in bytes.
pub const MAX_HANDSHAKE: usize = 16 << 10;

/// A key's certificate chain: two libp2p signed envelopes. This is unrelated to a request's chain
/// of hops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    /// The invitation's key, role and expiry, signed by the cluster's authority.
    pub invitation: ByteBuf,
    /// The holder's key and name, signed by the invitation.
    pub membership: ByteBuf,
}

/// A payload, signed by the key that its chain vouches for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signed {
    pub envelope: ByteBuf,
    pub chain: Chain,
}

/// Which threads of the accepting agent serve a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaneClass {
    /// Short messages, which must not wait behind bulk work.
    #[default]
    Control,
    /// Tensors and other large transfers.
    Bulk,
}

/// The part of a hello that every version can read.
#[derive(Deserialize)]
pub struct Versioned {
    pub protocol: u32,
}

/// The first frame from each side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub chain: Chain,
    /// What an agent adds about itself. A console sends `None`.
    pub agent: Option<AgentHello>,
    pub class: LaneClass,
}

/// The part of a hello that only agents send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentHello {
    pub incarnation: Incarnation,
    /// A random number for each process, to tell two holders of one key apart.
    pub instance: u64,
    /// The port that the agent listens on.
    pub port: u16,
    /// The agent's own entry in the roster, for a peer that has not heard of it yet.
    pub admission: Option<ByteBuf>,
    /// The agent wants bulk lanes unencrypted. A lane is unencrypted only if both sides want that.
    pub plain_lanes: bool,
}

/// The second frame from each side, which admits the other unless it holds a refusal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub refusal: Option<Refusal>,
}

/// The reasons for refusing a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    Version,
    OtherCluster,
    /// The credential cannot be read or verified.
    Damaged,
    Expired,
    /// Another key already has this node's name.
    NameTaken,
    /// Another running agent has the same key.
    KeyInUse,
    /// The credential's role does not allow this kind of connection.
    Role,
    Revoked,
    /// The refusing agent has lost its records, and cannot tell who is revoked.
    Rebuilding,
    /// A kind that only another version has. It is accepted so that a refusal by that version can
    /// still be read and shown.
    #[serde(other)]
    Other,
}

/// Why a connection was refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub text: String,
}

impl RefusalKind {
    pub fn because(self, text: impl Into<String>) -> Refusal {
        Refusal {
            kind: self,
            text: text.into(),
        }
    }

    /// What the refused party can do about it.
    pub fn hint(self) -> &'static str {
        match self {
            Self::Version => "run the same release of zwerm on both sides",
            Self::OtherCluster => "check the address, or use a token of that cluster",
            Self::NameTaken => "start it under another --name",
            Self::KeyInUse => "give each agent a state folder of its own, and never copy one",
            Self::Role => "an agent needs a token from `zwerm cluster invite --role node`",
            Self::Revoked => {
                "to come back takes a new token, and for an agent an empty state folder"
            }
            Self::Rebuilding => {
                "start another node; with none, restore that file, or delete it and restart the agent"
            }
            Self::Damaged | Self::Expired | Self::Other => {
                "ask the operator for a new token: `zwerm cluster invite`"
            }
        }
    }
}

impl From<Refusal> for crate::Failure {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal.kind {
            RefusalKind::Rebuilding => crate::FailureKind::Unreachable,
            _ => crate::FailureKind::Denied,
        };
        kind.because(refusal.text).hint(refusal.kind.hint())
    }
}
