//! What every service builds on: names, time, gossiped state and the failure detector.

mod announcements;
mod detector;
mod events;
mod hardware;
mod ids;
mod member_log;
mod position;
mod recent;
mod records;
mod rng;
mod summary;
mod text;
mod time;
mod traffic;

pub use announcements::{Announcement, AnnouncementTable, Topic, Version};
pub use detector::{Detector, DetectorConfig, Health, HealthChange, NodeState, Silence};
pub use events::{Event, Level};
pub use hardware::{Disk, Gpu, Gpus, Readings};
pub use ids::{
    AttemptId, Incarnation, JobId, MemberId, MemberName, ModelName, NameError, NodeId, NodeName,
    RequestId, RunName, ServerId, StepId, StoreName, TaskName,
};
pub use member_log::{
    Departure, Eviction, Incident, IncidentKind, MemberLog, MemberTimings, RoundTiming,
};
pub use position::{Branch, MAX_BRANCHES, Position, Voter, latest};
pub use recent::push_bounded;
pub use records::{Record, RecordKey, RecordSet, RecordVersion};
pub use rng::StableRng;
pub use summary::{NodeSummary, Role, StateFault, StateFaultKind};
pub use text::{SECRET_PREFIXES, count, list, redact, sanitize, shell_word, shorten, show_size};
pub use time::{Duration, Moment};
pub use traffic::{HISTORY, LinkRate, Links, Throughput, Traffic};
