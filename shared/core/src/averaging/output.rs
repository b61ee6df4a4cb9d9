//! What the averaging machine asks of whoever drives it.

use super::commit::CommitState;
use super::{Exchange, Fault, Message, StepStatus};
use crate::cluster::{AttemptId, MemberId, MemberName, NodeName, RunName, StepId};

/// An action for the driver to carry out.
#[derive(Debug)]
pub enum Output {
    /// Send this if it can be done soon. Losing it costs only time.
    Send { to: NodeName, message: Message },
    /// Move and reduce the tensors, reporting through the `exchange_*` inputs.
    Exchange(Exchange),
    /// Stop that attempt's exchange, if one is running.
    AttemptEnded {
        member: MemberId,
        run: RunName,
        attempt: AttemptId,
        /// `Committed`, `Aborted` or `Gone`.
        commit_state: CommitState,
        fault: Option<Fault>,
        /// The peers that this member had given up on.
        lost: Vec<MemberName>,
    },
    /// A step has finished. If its outcome is `done`, the member's second buffer holds the mean.
    Finished(Box<StepStatus>),
    /// Announce [`super::Averaging::member_list`] without delay.
    AnnouncementChanged,
    /// Save [`super::Averaging::records`] soon, and call [`super::Averaging::records_saved`].
    RecordsChanged,
    /// Measure this node's bandwidth with these nodes, in place of any measurement under way, and
    /// report through [`super::Averaging::link_measured`].
    MeasureLink { helpers: Vec<NodeName> },
    /// Stop the measurement under way, and report nothing.
    CancelMeasurement,
    /// A step was changed. Record that where its trainer will find it, should this agent die.
    Steered {
        member: MemberId,
        step: StepId,
        steering: Steering,
    },
    /// Add an entry to the event log.
    Event { kind: &'static str, text: String },
}

/// The changes made to a step since it began, by its trainer or by an operator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Steering {
    Running { weight: f64, triggered: bool },
    Cancelled,
}

/// What the next deadline is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Repeating messages, and noticing silence.
    Resend,
    /// A step's own deadline, or the end of its patience.
    StepDeadline,
    /// Waiting a moment to learn why a lane broke.
    LaneGrace,
    /// Starting a group that is short of its target, or telling its members whom they wait for.
    Matchmaking,
    /// Taking back a node that was avoided.
    Ban,
    /// Releasing the vote of a training member that has left.
    Vacancy,
}
