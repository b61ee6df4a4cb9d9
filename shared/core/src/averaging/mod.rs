//! Averaging: members of a run find a group, exchange their tensors, and commit the mean together.
//!
//! [`Averaging`] is one agent's whole share of that. A step goes through `search` (answered by
//! some agent's `matchmaking`), then `attempt`, which ends by the rule in `commit`.
//!
//! A training run also has a history: `lineage` says which of its states leads,
//! `voting` whether a group may go on from it, and `register` what each agent remembers of that.

mod attempt;
pub mod commit;
mod config;
mod context;
mod cuts;
mod directory;
mod exchange;
mod fault;
mod gauge;
mod grid;
mod history;
mod leader;
mod measurement;
mod options;
mod quorum;
mod rejection;
mod role;
mod run_record;
mod lineage;
mod matchmaking;
mod member;
mod messages;
mod output;
mod partition;
mod register;
mod schema;
mod search;
mod service;
mod status;
mod step;
mod voting;

pub use config::{Config, MAX_GATHER, MAX_GROUP};
pub use cuts::{Cut, Cuts};
pub use directory::{MemberCard, Roll};
pub use exchange::{Exchange, Owed, Reducer, Traffic};
pub use fault::{Fault, FaultKind};
pub use gauge::SURVEY_LIMIT;
pub use lineage::{Footing, Lineage, Quorum, Resumes};
pub use member::{MemberSpec, Resume};
pub use rejection::Rejection;
pub use role::MemberRole;
pub use messages::{Gathered, Group, Message, Seat};
pub use output::{Output, Steering, Timer};
pub use register::{MAX_RECORDS, SAVE_LIMIT};
pub use run_record::{RunRecord, Stored};
pub use schema::Schema;
pub use service::{Averaging, Outlook};
pub use status::{
    LastStep, MemberStatus, Outcome, Round, Stage, Status, StepStatus, Wait, WaitKind,
};
pub use options::{CancelScope, StepChange, StepOptions};
pub use quorum::is_quorum;
