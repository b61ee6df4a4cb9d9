//! What agents say to one another about averaging. Any message may be lost, late or repeated.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Fault;
use super::commit::Standing;
use crate::cluster::{AttemptId, MemberId, MemberName, RunName, Span};
use crate::tensor::{Fingerprint, Layout};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    /// Member to matchmaker, repeated until answered.
    Seek(Seek),
    /// Member to matchmaker.
    Withdraw {
        run: RunName,
        ticket: Ticket,
    },
    /// Matchmaker to member.
    Answer {
        ticket: Ticket,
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
    },
    /// Member to groupmate, on every change and repeated until the attempt is over.
    Report(Report),
    #[serde(other)]
    Unknown,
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
pub struct Seek {
    pub run: RunName,
    pub ticket: Ticket,
    pub name: MemberName,
    pub fingerprint: Fingerprint,
    pub bytes: usize,
    pub target: Option<usize>,
    pub min: usize,
    /// The last round that it committed, or 0.
    pub round: u64,
    /// See [`super::MemberCard::turn`].
    pub turn: u64,
    /// It has been in a group before, so the run is not still starting up.
    pub seasoned: bool,
    /// It is triggered, and its tensors are in place.
    pub ready: bool,
    pub scheduled_in: Option<Span>,
    pub time_left: Span,
    pub gather: Gathered,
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
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    pub have: usize,
    pub need: usize,
    /// Attached members that have not asked for a group.
    pub missing: Vec<MemberName>,
    /// When a group will start without them.
    pub starts_in: Option<Span>,
    pub turn: u64,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub attempt: AttemptId,
    /// The round that committing this attempt completes.
    pub round: u64,
    pub turn: u64,
    /// A member's index here is its *rank*, and sums are taken in this order.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub ticket: Ticket,
    pub name: MemberName,
    pub ready: bool,
    /// The bytes of the flat buffer that this member reduces.
    pub slice: Range<usize>,
    pub gather: Gathered,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub attempt: AttemptId,
    pub from: Ticket,
    pub to: Ticket,
    pub standing: Standing,
    /// Comes with [`Standing::Aborted`]. It is absent from a member that was never in the group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
}
