//! The messages between agents: calls, gossip, and the first frame of a channel.
//!
//! Start at [`Call`] for requests, [`Facts`] for gossip, and [`Purpose`] for channels.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::cluster::{
    self, AttemptId, Event, JobId, MemberId, NodeName, RecordKey, RecordVersion, RequestId, Role,
    RunName,
};
use zwerm_core::{averaging, sharing};

use crate::command::CommandResult;
use crate::handshake::{LaneClass, Signed};
use crate::serving::SessionRequest;
use crate::training::CheckpointId;

/// An announcement whose body is CBOR, of a type that its topic decides.
pub type Announcement = cluster::Announcement<ByteBuf>;
/// The version of each topic that is held of one node.
pub type Versions = BTreeMap<cluster::Topic, cluster::Version>;

/// The topics of announcements. Each constant's comment names the type of the body.
pub mod topic {
    /// A `NodeSummary`.
    pub const SUMMARY: &str = "summary";
    /// Averaging's `MemberList`.
    pub const MEMBERS: &str = "averaging.members";
    /// Averaging's `Status`.
    pub const AVERAGING: &str = "averaging.status";
    /// A list of `JobStatus`.
    pub const JOBS: &str = "jobs";
    /// Training's `Status`.
    pub const TRAINING: &str = "training.status";
    /// Training's `Checkpoints`.
    pub const CHECKPOINTS: &str = "training.checkpoints";
    /// A list of training's `Curve`.
    pub const CURVES: &str = "training.curves";
    /// A list of sharing's `RunInfo`.
    pub const SHARING_MEMBERS: &str = "sharing.members";
    /// Sharing's `Status`.
    pub const SHARING: &str = "sharing.status";
    /// A list of sharing's `Sketches`.
    pub const SKETCHES: &str = "sharing.sketches";
    /// Serving's `Status`.
    pub const SERVING: &str = "serving.status";
    /// A map from a server's id to its `WeightsInfo`.
    pub const FINGERPRINTS: &str = "serving.fingerprints";
    /// The store service's `Status`.
    pub const STORES: &str = "store.status";
    /// A `MemberLog`.
    pub const MEMBER_LOG: &str = "logbook";
    /// `Links`.
    pub const LINKS: &str = "links";
    /// A list of `TaskStatus`.
    pub const TASKS: &str = "tasks";
    /// A list of inspection's `Trainer`.
    pub const TRAINERS: &str = "trainers";
}

/// Announcements and records, as they travel by gossip or in a call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub announcements: Vec<Announcement>,
    /// The records, each a [`Signed`] [`RecordBody`], in CBOR.
    pub records: Vec<ByteBuf>,
    /// The author has gossiped this to every node, so it is not passed on.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sent_to_all: bool,
}

impl Facts {
    pub fn is_empty(&self) -> bool {
        self.announcements.is_empty() && self.records.is_empty()
    }
}

/// The versions of all the facts that an agent holds, for anti-entropy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub announcements: BTreeMap<NodeName, Versions>,
    pub records: BTreeMap<RecordKey, RecordVersion>,
}

/// The signed part of a record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordBody {
    pub key: RecordKey,
    /// Orders the versions of one key: the higher counter wins.
    pub counter: u64,
    /// CBOR, of a type that the key's kind decides. `None` is a tombstone.
    pub value: Option<ByteBuf>,
}

/// The value of `roster/node/NAME` and of `roster/person/KEY`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RosterEntry {
    pub name: NodeName,
    /// A libp2p peer id.
    pub key: String,
    pub role: Role,
    /// For listing only. A command is checked against its signer's own certificate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub can_launch: bool,
    /// The peer id of the invitation by which the holder joined.
    pub invitation: String,
}

/// The value of `drain/NODE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrainEntry {
    /// Who drained the node.
    pub by: String,
}

/// The value of `graph/RUN`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GraphEntry {
    #[serde(rename = "wiring")]
    pub topology: sharing::Topology,
    /// Who set it.
    pub by: String,
}

/// A request from one agent to another, which gets one [`Reply`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Call {
    /// Answered with the callee's own announcements that are newer than `known`. With `refresh`,
    /// it first brings them up to date.
    Heartbeat {
        known: Versions,
        refresh: bool,
    },
    /// A heartbeat for a large cluster, with a digest of the versions of the caller's own
    /// announcements. It is answered with the callee's.
    Pulse {
        digest: u64,
    },
    /// Answered with what the caller lacks, and the callee's inventory.
    Reconcile {
        inventory: Inventory,
    },
    /// Gives the callee facts that it may lack.
    Tell {
        facts: Facts,
    },
    /// The caller is stopping.
    Leaving,
    Ping,
    /// Answered with the newest `most` events of the node `of`, from the callee's log or replicas.
    /// Only events whose sequence number is above `after` count.
    Events {
        after: u64,
        of: NodeName,
        most: usize,
    },
    /// The caller's own events, which the callee is to replicate.
    Keep {
        events: Vec<Event>,
    },
    /// A signed `Command`, passed on for a console.
    Command {
        signed: Signed,
    },
    /// Frames of [`ServiceMessage`], sent by call in place of a channel. With `stuck`, the callee
    /// is asked to send its own this way too.
    Messages {
        frames: ByteBuf,
        stuck: bool,
    },
    /// The callee is to dial the caller, and open with [`Purpose::Lent`].
    DialBack {
        class: LaneClass,
    },
    /// The caller has tried to dial the callee. If that failed, the caller could be its relay.
    Dialled {
        reached: bool,
    },
}

/// The answer to a [`Call`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Done,
    Pulse {
        digest: u64,
    },
    Facts {
        facts: Facts,
        /// The callee's inventory. Only the answer to `Reconcile` has it.
        inventory: Option<Inventory>,
    },
    Events {
        events: Vec<Event>,
    },
    Command {
        result: CommandResult,
    },
    Failed {
        cause: String,
    },
}

/// The first frame of a channel, from the side that opened it. It says what the channel carries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Purpose {
    /// Batches of service messages, in one direction. Each is a frame that holds frames of
    /// [`ServiceMessage`].
    Messages,
    /// One member's part of an all-reduce. It follows chunk by chunk, unless its weight is 0, and
    /// the mean comes back. A chunk is its bare values, or a frame of the group's codec. On a plain
    /// lane, one byte then says that the whole mean has been read.
    Part(PartHeader),
    /// A measurement of the opener's link. The other side sends a byte when its own link is free,
    /// and answers a byte with another. After one more it sends noise until the lane closes.
    Reserve,
    /// A measurement of the opener's sending. Noise follows, and every few milliseconds the number
    /// of bytes read so far comes back as a big-endian u64.
    Sink,
    /// A training state for a joiner. The other side sends frames of [`Offer`] until one has a
    /// size. The opener then sends a frame that lists the hashes of the first blocks as it holds
    /// them. For each block come its hash, as a big-endian u64, and its bytes unless the opener
    /// holds them.
    State(StateRequest),
    /// A copy of a checkpoint. The other side sends a frame with its `Manifest`, and then its
    /// snapshot.
    Checkpoint(CheckpointId),
    /// A sharing member's tensors. The other side sends a byte, which is 0 if it does not have
    /// them. Otherwise a frame for each piece follows, and then a byte that is 0 if they were
    /// overwritten meanwhile.
    Share(sharing::Request),
    /// A serving session. Frames of `ToHop` follow, and `FromHop` come back. Each side ends with an
    /// empty frame.
    Hop(Box<SessionRequest>),
    /// As `Hop`, from the server before in a chain. Nothing comes back but the empty frame.
    Feed { session: RequestId },
    /// The opener fetches its share of a dataset: see `zwerm_dataset::jobs::scatter`.
    Scatter { job: JobId },
    /// The link from a store's endpoint to its home.
    Store(crate::store::Hello),
    /// Frames of `console::Request` follow, answered by `console::Update`.
    Console,
    /// The other side has asked for this lane, and opens channels on it as if it had dialled.
    Lent { class: LaneClass },
    /// yamux follows, and on it libp2p's circuit relay, for lanes of that class.
    Relay { class: LaneClass },
}

/// A joiner's request for the state of a training member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateRequest {
    pub run: RunName,
    pub donor: MemberId,
    /// The joiner.
    pub asker: MemberId,
}

/// A donor's answer to a [`StateRequest`]. This is unrelated to an offer in sharing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The size of the snapshot. `None` is a keep-alive, while the donor has no snapshot yet.
    pub bytes: Option<u64>,
}

/// The header of a part: the attempt, the two ranks, and the weight.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartHeader {
    pub attempt: AttemptId,
    /// The ranks of the contributor and of the reducer.
    pub from: usize,
    pub to: usize,
    /// The contributor's weight in the mean. With 0, no part follows.
    pub weight: f64,
}

/// A message for one service's state machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "service", rename_all = "snake_case")]
pub enum ServiceMessage {
    Averaging(averaging::Message),
    Sharing(sharing::Message),
}
