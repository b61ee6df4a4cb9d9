//! Stores on the wire: the clients' two protocols, an endpoint's link to the home, and commands.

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
    pub id: u32,
    pub resume: Resume,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// The number of the request to go on with. With none, the endpoint's clients are given up.
    pub applied: Option<u64>,
}

/// An empty one only confirms, or shows that the link lives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch<T> {
    /// The number of its first message.
    pub first: u64,
    pub messages: Vec<(ClientNo, T)>,
    /// How many of the other side's messages the sender has had.
    pub had: u64,
}

pub type Requests = Batch<Request>;
pub type Replies = Batch<Reply>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StoreAction {
    /// These two are for the whole cluster.
    Open {
        spec: Box<Spec>,
    },
    Close {
        name: StoreName,
        id: u32,
    },
    /// These go to the home.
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

/// For a key's value or, with none named, for all that the home can tell.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreQuestion {
    pub name: StoreName,
    pub id: u32,
    pub key: Option<Blob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StoreAnswer {
    Contents(Contents),
    /// The next part of a value.
    Value {
        bytes: Blob,
    },
}
