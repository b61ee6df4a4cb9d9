//! Averaging: the members of a run form a group, all-reduce their tensors, and commit the mean
//! together.
//!
//! [`Averaging`] is one agent's state machine for all of that. A `step` first has a `search`, which
//! some agent's `matchmaking` answers with a group. It then has an `attempt`, which ends by the
//! protocol in `commit`. A failed attempt leads to a new search.
//!
//! A training run also keeps one history. `leader` says which of its states it continues from,
//! `voting` whether a group may continue it, and `registry` what each agent remembers of that.

mod attempt;
pub mod commit;
mod config;
mod context;
mod cuts;
mod directory;
mod exchange;
mod fault;
mod grid;
mod history;
mod leader;
mod lineage;
mod link_estimator;
mod matchmaking;
mod measurement;
mod member;
mod messages;
mod options;
mod output;
mod partition;
mod quorum;
mod registry;
mod rejection;
mod role;
mod run_record;
mod schema;
mod search;
mod service;
mod status;
mod step;
mod voting;

pub use config::{Config, MAX_GATHER, MAX_GROUP};
pub use cuts::{Cut, Cuts};
pub use directory::{MemberInfo, MemberList};
pub use exchange::{Exchange, Owed, Reducer, Traffic};
pub use fault::{Fault, FaultKind};
pub use lineage::{Lineage, Quorum, Relation, Resumes};
pub use link_estimator::MEASUREMENT_TIMEOUT;
pub use member::{MemberSpec, Resume};
pub use messages::{Gathered, Group, Message, Participant};
pub use options::{CancelScope, StepChange, StepOptions};
pub use output::{Output, Steering, Timer};
pub use quorum::is_quorum;
pub use registry::{MAX_RECORDS, SAVE_LIMIT};
pub use rejection::Rejection;
pub use role::MemberRole;
pub use run_record::{RunRecord, StoredCheckpoint};
pub use schema::Schema;
pub use service::{Averaging, RunView};
pub use status::{
    LastStep, MemberStatus, Outcome, Round, Stage, Status, StepStatus, Wait, WaitKind,
};
