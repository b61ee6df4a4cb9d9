//! What agents say to one another about averaging. Any message may be lost, late or repeated.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::commit::{CommitState, Electorate};
use super::grid::GridLine;
use super::lineage::StateClaim;
use super::schema::SchemaOutline;
use super::{Cuts, Fault, Lineage, MemberRole, RunRecord};
use crate::cluster::{AttemptId, Duration, MemberId, MemberName, NodeId, Position, RunName, Voter};
use crate::codec::DenseCodec;
use crate::tensor::{Fingerprint, Layout};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    /// Member to matchmaker, repeated until answered.
    GroupRequest(Box<GroupRequest>),
    /// Member to matchmaker.
    Withdraw { run: RunName, ticket: Ticket },
    /// Matchmaker to those members of one agent that get the same answer.
    Answer {
        tickets: Vec<Ticket>,
        answer: Answer,
    },
    /// Matchmaker to a member's agent, to put a difference into words.
    Describe {
        run: RunName,
        fingerprint: Fingerprint,
    },
    Description {
        run: RunName,
        layout: Arc<Layout>,
        #[serde(default)]
        codec: DenseCodec,
    },
    /// Matchmaker to the agent of a voter that is away, repeated until its member list has the proxy.
    AskProxy(Box<ProxyRequest>),
    /// Member to its peers on one agent, on every change and repeated until the attempt is
    /// over.
    Report(Arc<Report>),
}

/// A group that lacks a quorum of its own would go on from `tip`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProxyRequest {
    pub run: RunName,
    pub tip: Position,
    /// One of the group.
    pub holder: Voter,
    pub group: Vec<MemberId>,
}

/// One search of one member. A member joins at most one group on a ticket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub member: MemberId,
    pub number: u64,
}

/// The few bytes that a member hands to all with the result.
pub type Gathered = serde_bytes::ByteBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupRequest {
    pub run: RunName,
    pub ticket: Ticket,
    pub name: MemberName,
    pub fingerprint: Fingerprint,
    pub bytes: usize,
    pub target: Option<usize>,
    pub min: usize,
    /// The last round that it committed, or 0.
    pub round: u64,
    /// See [`super::MemberInfo::sequence`].
    pub sequence: u64,
    /// It has been in a group, so the run is not still starting up.
    pub has_had_group: bool,
    /// Its agent has seen all the members that it expects attach. Other agents may not have yet.
    #[serde(default, skip_serializing_if = "core::ops::Not::not")]
    pub saw_all: bool,
    /// It is triggered, and its tensors are in place.
    pub ready: bool,
    pub scheduled_in: Option<Duration>,
    pub time_left: Duration,
    pub gather: Gathered,
    #[serde(default)]
    pub role: MemberRole,
    /// Only while the run has an auxiliary member.
    #[serde(default)]
    pub outline: Option<SchemaOutline>,
    /// Of its node's link, in bytes a second.
    #[serde(default)]
    pub bandwidth: Option<u64>,
    /// That is being measured now.
    #[serde(default)]
    pub measuring: bool,
    #[serde(default)]
    pub cuts: Cuts,
    /// The attempt that it last committed.
    #[serde(default)]
    pub parent: Option<AttemptId>,
    #[serde(default)]
    pub grid_line: Option<GridLine>,
    /// From its last group to the start of this step.
    #[serde(default)]
    pub pace: Duration,
    /// Of a training member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// What its agent remembers of its run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<Box<RunRecord>>,
}

impl GroupRequest {
    pub(super) fn follows(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.follows)
    }

    pub(super) fn claim(&self) -> Option<StateClaim<'_>> {
        Some(StateClaim {
            id: &self.ticket.member,
            name: &self.name,
            role: self.role,
            lineage: self.lineage.as_ref().filter(|lineage| !lineage.follows)?,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Answer {
    Pending(Pending),
    Group {
        group: Arc<Group>,
        warnings: Vec<String>,
    },
    Refused {
        fault: Fault,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    pub have: usize,
    pub need: usize,
    /// Attached members that have not asked for a group.
    pub missing: Vec<MemberName>,
    /// When a group will start without them.
    pub starts_in: Option<Duration>,
    pub sequence: u64,
    pub warnings: Vec<String>,
    /// What it waits for, if that is not just more members. It follows the words "waiting for".
    #[serde(default)]
    pub obstacle: Option<String>,
    /// The obstacle is that `missing` are needed for a quorum.
    #[serde(default, skip_serializing_if = "core::ops::Not::not")]
    pub lacks_quorum: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub attempt: AttemptId,
    /// The round that committing this attempt completes.
    pub round: u64,
    pub sequence: u64,
    /// A member's index here is its *rank*, and sums are taken in this order.
    pub participants: Vec<Participant>,
    /// For an auxiliary member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outline: Option<SchemaOutline>,
    /// Where committing takes a run that has a history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Position>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub electorate: Option<Electorate>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Participant {
    pub ticket: Ticket,
    pub name: MemberName,
    pub ready: bool,
    /// The bytes of the flat buffer that this member reduces.
    pub slice: Range<usize>,
    pub gather: Gathered,
    #[serde(default)]
    pub role: MemberRole,
    /// The ranks of those that it cannot reach, or that cannot reach it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cut_from: Vec<usize>,
    /// The attempt that it last committed.
    #[serde(default)]
    pub parent: Option<AttemptId>,
    /// Where it goes next, once it has committed this one.
    #[serde(default)]
    pub grid_line: Option<GridLine>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub attempt: AttemptId,
    pub from: Ticket,
    /// The sender's rank.
    pub rank: usize,
    /// The agent of the recipients.
    pub node: NodeId,
    pub to: Vec<Recipient>,
    pub commit_state: CommitState,
    /// Comes with [`CommitState::Aborted`]. It is absent from a member that was never in the group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// The bytes that it has sent and received.
    #[serde(default)]
    pub moved: u64,
    /// The sum of the weights, once it knows. Reducers are the first to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// The ranks that it has given up on, for those who are cut from them and cannot tell.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<usize>,
    /// The node that passes this on, and the answer back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<NodeId>,
    /// Comes with [`CommitState::Ready`], if it is no longer what the member's participant says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gather: Option<Gathered>,
}

impl Report {
    /// Where its sender sends it.
    pub(super) fn first_hop(&self) -> NodeId {
        self.via.as_ref().unwrap_or(&self.node).clone()
    }
}

/// A peer's participant, without the node that all recipients of a report share. A large group's
/// reports are mostly these, so it travels as three bare numbers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(usize, u64, u64)", into = "(usize, u64, u64)")]
pub struct Recipient {
    pub rank: usize,
    /// The serial of its member's id.
    pub member: u64,
    /// The number of its ticket.
    pub ticket: u64,
}

impl Recipient {
    pub(super) fn new(rank: usize, ticket: &Ticket) -> Self {
        (rank, ticket.member.serial, ticket.number).into()
    }

    pub(super) fn ticket_on(&self, node: &NodeId) -> Ticket {
        Ticket {
            member: MemberId {
                node: node.clone(),
                serial: self.member,
            },
            number: self.ticket,
        }
    }
}

impl From<(usize, u64, u64)> for Recipient {
    fn from((rank, member, ticket): (usize, u64, u64)) -> Self {
        Self {
            rank,
            member,
            ticket,
        }
    }
}

impl From<Recipient> for (usize, u64, u64) {
    fn from(recipient: Recipient) -> Self {
        (recipient.rank, recipient.member, recipient.ticket)
    }
}
