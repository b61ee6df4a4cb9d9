//! The messages between agents about averaging. Any message may be lost, delayed or repeated.
//!
//! Start at [`Message`].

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

/// A message from one agent's averaging to another's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    /// Member to matchmaker, repeated until answered.
    GroupRequest(Box<GroupRequest>),
    /// Member to matchmaker: it no longer wants a group on that ticket.
    Withdraw { run: RunName, ticket: Ticket },
    /// Matchmaker to those members of one agent that get the same answer.
    Answer {
        tickets: Vec<Ticket>,
        answer: Answer,
    },
    /// Matchmaker to a member's agent: asks for a schema, to explain a mismatch.
    Describe {
        run: RunName,
        fingerprint: Fingerprint,
    },
    /// The answer to `Describe`.
    Description {
        run: RunName,
        layout: Arc<Layout>,
        #[serde(default)]
        codec: DenseCodec,
    },
    /// Matchmaker to the agent of a voter that is away, repeated until that agent announces the
    /// proxy.
    AskProxy(Box<ProxyRequest>),
    /// Member to its peers on one agent, on every change and repeated until the attempt is
    /// over.
    Report(Arc<Report>),
}

/// A request for the votes of a node's absent members, from a group that lacks a quorum of its own
/// and would continue from `tip`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProxyRequest {
    pub run: RunName,
    pub tip: Position,
    /// The member of the group that is to hold the proxy.
    pub holder: Voter,
    pub group: Vec<MemberId>,
}

/// Identifies one search for a group by one member. A member joins at most one group on a ticket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub member: MemberId,
    pub number: u64,
}

/// A member's contribution to the all-gather that comes with a round: a few bytes of metadata.
pub type Gathered = serde_bytes::ByteBuf;

/// A member's request for a group. It holds all that the matchmaker needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupRequest {
    pub run: RunName,
    pub ticket: Ticket,
    pub name: MemberName,
    /// A hash of the member's schema, which all members of a group must share.
    pub fingerprint: Fingerprint,
    /// The size of the member's tensors, in bytes.
    pub bytes: usize,
    /// See [`super::MemberSpec::target`].
    pub target: Option<usize>,
    /// The smallest group that the member accepts now.
    pub min: usize,
    /// The last round that the member committed, or 0.
    pub round: u64,
    /// See [`super::MemberInfo::sequence`].
    pub sequence: u64,
    /// The member has been in a group, so the run is past its start.
    pub has_had_group: bool,
    /// The member's agent has seen all the expected members attach. Other agents may not have yet.
    #[serde(default, skip_serializing_if = "core::ops::Not::not")]
    pub saw_all: bool,
    /// The member is triggered, and its tensors are in place.
    pub ready: bool,
    /// The time until the member wants a group to start, even if that is not full.
    pub scheduled_in: Option<Duration>,
    /// The time until the member's step times out.
    pub time_left: Duration,
    pub gather: Gathered,
    #[serde(default)]
    pub role: MemberRole,
    /// The shape of the member's tensors. It is sent only while the run has an auxiliary member.
    #[serde(default)]
    pub outline: Option<SchemaOutline>,
    /// The bandwidth of the member's node, in bytes a second.
    #[serde(default)]
    pub bandwidth: Option<u64>,
    /// The node's bandwidth is being measured now.
    #[serde(default)]
    pub measuring: bool,
    /// The run's nodes that the member's node does not exchange with.
    #[serde(default)]
    pub cuts: Cuts,
    /// The attempt that the member last committed.
    #[serde(default)]
    pub parent: Option<AttemptId>,
    /// The line of the Moshpit grid that the member's last group sent it to.
    #[serde(default)]
    pub grid_line: Option<GridLine>,
    /// The time from the member's last group to the start of this step.
    #[serde(default)]
    pub pace: Duration,
    /// The state that the member holds, if it is a training member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// The record that the member's agent keeps of the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<Box<RunRecord>>,
}

impl GroupRequest {
    /// Whether this is a training member that is catching up.
    pub(super) fn follows(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.follows)
    }

    /// The training state that the member holds, unless it is catching up.
    pub(super) fn claim(&self) -> Option<StateClaim<'_>> {
        Some(StateClaim {
            id: &self.ticket.member,
            name: &self.name,
            role: self.role,
            lineage: self.lineage.as_ref().filter(|lineage| !lineage.follows)?,
        })
    }
}

/// A matchmaker's answer to a [`GroupRequest`]. A group or a refusal closes the ticket, and a
/// refusal fails the step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Answer {
    /// No group has started yet, and the ticket stays open.
    Pending(Pending),
    Group {
        group: Arc<Group>,
        warnings: Vec<String>,
    },
    Refused {
        fault: Fault,
    },
}

/// Why no group has started yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    /// How many members are in the pool.
    pub have: usize,
    /// How many members a full group has.
    pub need: usize,
    /// Attached members that have not asked for a group.
    pub missing: Vec<MemberName>,
    /// When a group will start without them.
    pub starts_in: Option<Duration>,
    /// The highest sequence number in the pool, which the member adopts.
    pub sequence: u64,
    /// Why other members of the run were refused.
    pub warnings: Vec<String>,
    /// What the group waits for, if not just more members. It follows the words "waiting for".
    #[serde(default)]
    pub obstacle: Option<String>,
    /// The obstacle is that `missing` are needed for a quorum.
    #[serde(default, skip_serializing_if = "core::ops::Not::not")]
    pub lacks_quorum: bool,
}

/// The members of one attempt, and the work of each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub attempt: AttemptId,
    /// The round that committing this attempt completes.
    pub round: u64,
    /// The highest sequence number among the candidates, which all members adopt.
    pub sequence: u64,
    /// The members. An index here is a member's *rank*, and sums are taken in this order.
    pub participants: Vec<Participant>,
    /// The shape of the tensors, if the group has an auxiliary member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outline: Option<SchemaOutline>,
    /// The run's position once this attempt is committed, if the run keeps a history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Position>,
    /// The voters of the commit, if the run needs a quorum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub electorate: Option<Electorate>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Participant {
    pub ticket: Ticket,
    pub name: MemberName,
    /// The member was triggered and had its tensors when the group formed.
    pub ready: bool,
    /// The bytes of the flat buffer that this member reduces.
    pub slice: Range<usize>,
    pub gather: Gathered,
    #[serde(default)]
    pub role: MemberRole,
    /// The ranks of the members that this member cannot reach, or that cannot reach it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cut_from: Vec<usize>,
    /// The attempt that the member last committed.
    #[serde(default)]
    pub parent: Option<AttemptId>,
    /// The member's grid line for the next round, if it commits this round.
    #[serde(default)]
    pub grid_line: Option<GridLine>,
}

/// A member's state in the commit protocol, sent to its peers on one agent.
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
    /// Why the sender aborted. A member that was never in the group sends none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// The bytes that the sender has sent and received.
    #[serde(default)]
    pub moved: u64,
    /// The sum of the weights, once the sender knows it. Reducers learn it first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// The ranks that the sender has given up on. A peer that is cut from such a rank cannot notice
    /// the loss itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<usize>,
    /// The node that relays this report, and the answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<NodeId>,
    /// The sender's gathered data, if it has changed since the group formed. It comes with
    /// [`CommitState::Ready`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gather: Option<Gathered>,
}

impl Report {
    /// The node to which the sender sends this report.
    pub(super) fn first_hop(&self) -> NodeId {
        self.via.as_ref().unwrap_or(&self.node).clone()
    }
}

/// One recipient of a report, without the node that all of them share. A large group's reports
/// consist mostly of these, so each travels as three bare numbers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(usize, u64, u64)", into = "(usize, u64, u64)")]
pub struct Recipient {
    pub rank: usize,
    /// The serial of the member's id.
    pub member: u64,
    /// The number of the member's ticket.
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
