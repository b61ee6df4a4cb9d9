//! Sharing: each member mixes its tensors with those of its neighbours in a graph (D-PSGD).
//!
//! [`Sharing`] is one agent's state machine. The protocol has three layers, and each stays safe if
//! the layer before it goes wrong.
//!
//! First, the run's nodes agree on which member has which vertex, and from which round
//! (`membership`, `epochs`). Then the two ends of each edge agree to use it in a round, and pull
//! each other's tensors (`member`). An edge that either end does not know of is left out by both.
//! Last, if only one end used an edge after all, the other compensates for that later (`ledger`).

mod announcement;
mod config;
mod epochs;
mod graph;
mod ledger;
mod member;
mod membership;
mod messages;
pub mod mixing;
mod output;
mod rejection;
mod run;
mod service;
mod spread;
mod status;

pub use announcement::{RunInfo, TrainerToken};
pub use config::Config;
pub use graph::{
    Format, Graph, Kind, MAX_VERTICES, ParseError, StoredGraph, Topology, Vertex, metropolis, parse,
};
pub use ledger::SLOTS;
pub use member::{Begin, Instruction, MemberSpec, PullError, Resume, SavedState};
pub use messages::Message;
pub use output::{Output, Pull, Request};
pub use rejection::Rejection;
pub use service::Sharing;
pub use spread::{SketchSampler, Sketches, Spread, SpreadPoint};
pub use status::{
    Absence, Balance, EdgeState, EdgeStatus, Ending, LastStep, MemberStatus, RunStatus, Status,
    StepStatus, Unsettled, Wait, WaitKind,
};
