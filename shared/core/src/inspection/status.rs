//! What a node announces of each of its trainers.

use serde::{Deserialize, Serialize};

use super::Frame;
use crate::cluster::{Duration, MemberName, RunName, TaskName};

/// The process of one member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trainer {
    pub run: RunName,
    pub member: MemberName,
    pub pid: u32,
    /// Its command line, shortened if it is long.
    pub command: String,
    /// Its resident memory in bytes.
    pub memory: Option<u64>,
    /// The task that started it.
    pub task: Option<TaskName>,
    /// The median time of its recent steps, without its waits for other members.
    pub usual_step: Option<Duration>,
    pub pause: Option<Pause>,
    /// Its latest pauses that have ended.
    pub past_pauses: Vec<PastPause>,
    /// One sample of its stack, while another member pauses and this one does not.
    pub stack: Vec<Frame>,
}

/// A pause that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// The agent's uptime when the pause began.
    pub since: Duration,
    /// The process that `frames` are of. It may be another rank of the member.
    pub pid: u32,
    /// The calls that it has stayed within, the outermost first. Empty if its stack is unknown.
    pub frames: Vec<Frame>,
    /// It makes no further calls that could be seen.
    pub is_still: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastPause {
    pub length: Duration,
    /// The calls that any of its samples was within, with the files' names alone.
    pub visited: Vec<Frame>,
}
