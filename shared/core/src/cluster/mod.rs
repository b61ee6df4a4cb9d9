//! What every service stands on: names, time, shared facts and the failure detector.

mod announcements;
mod detector;
mod dice;
mod events;
mod ids;
mod records;
mod summary;
mod text;
mod time;

pub use announcements::{Announcement, Board, Topic, Version};
pub use detector::{Detector, DetectorConfig, Health, HealthChange, NodeState};
pub use dice::Dice;
pub use events::{Event, Level};
pub use ids::{
    AttemptId, Incarnation, JobId, MemberId, MemberName, ModelName, NameError, NodeId, NodeName,
    RequestId, RunName, ServerId, StepId, StoreName,
};
pub use records::{Record, RecordKey, RecordSet, RecordVersion};
pub use summary::{NodeSummary, Readings, Role};
pub use text::{clean, count, list, shell_word};
pub use time::{Moment, Span};
