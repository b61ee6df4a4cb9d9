//! Stores on the wire: the clients' two protocols, an endpoint's link to the home, and commands.
//!
//! `c10d` is PyTorch's protocol, and `klv` CuPy's. A link begins with a [`Hello`], and an
//! operator's command is a [`StoreAction`].

pub mod c10d;
pub mod klv;

use std::fmt;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::StoreName;
use zwerm_core::store::{Blob, ClientNo, Contents, Reply, Request, Resume, Spec};

/// Opens a link. The home answers with a [`Welcome`], and frames of [`Batch`] then go both ways.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub name: StoreName,
    /// Tells this store from an earlier one of the same name.
    pub id: u32,
    pub resume: Resume,
}

/// The home's answer to a [`Hello`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// The number of the request to resume from. `None` means that the endpoint's clients were
    /// dropped.
    pub applied: Option<u64>,
}

/// Consecutive messages of a link. An empty batch is an acknowledgement or a keep-alive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch<T> {
    /// The sequence number of the first message.
    pub first: u64,
    pub messages: Vec<(ClientNo, T)>,
    /// Acknowledges this many of the other side's messages.
    pub had: u64,
}

pub type Requests = Batch<Request>;
pub type Replies = Batch<Reply>;

/// An operator's change to a store. `id` tells the store from an earlier one of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StoreAction {
    /// `Open` and `Close` apply to the whole cluster, and may go to any agent.
    Open {
        spec: Box<Spec>,
    },
    Close {
        name: StoreName,
        id: u32,
    },
    /// `Set` and `Reset` go to the store's home.
    Set {
        name: StoreName,
        id: u32,
        key: Blob,
        value: Blob,
    },
    Reset {
        name: StoreName,
        id: u32,
    },
}

/// A value is never shown, since this goes into the event log.
impl fmt::Display for StoreAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open { spec } => write!(f, "open store {}", spec.name),
            Self::Close { name, .. } => write!(f, "close store {name}"),
            Self::Set { name, key, .. } => write!(f, "set the key \"{key}\" of store {name}"),
            Self::Reset { name, .. } => write!(f, "reset store {name}"),
        }
    }
}

/// Asks a store's home for one key's value or, with no key, for the store's contents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreQuestion {
    pub name: StoreName,
    pub id: u32,
    pub key: Option<Blob>,
}

/// The answer to a [`StoreQuestion`], or one part of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StoreAnswer {
    Contents(Contents),
    /// The next part of a value.
    Value {
        bytes: Blob,
    },
}
