//! What trainers and operators may ask of a step.

use serde::{Deserialize, Serialize};

use crate::averaging::Gathered;
use crate::cluster::Duration;

/// The options with which a step starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepOptions {
    /// The member's weight in the mean. At 0 it receives the mean, and adds nothing to it.
    pub weight: f64,
    /// A hard deadline, which bounds every stage.
    pub timeout: Option<Duration>,
    /// When the trainer itself will end the step. The agent only shows this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer_timeout: Option<Duration>,
    /// The time until a group should start, even if it is not full.
    pub scheduled_in: Option<Duration>,
    /// A failed attempt leads to a new search for a group, and does not end the step.
    pub allow_retries: bool,
    /// The step waits for a trigger. Otherwise it starts triggered, with its tensors in place.
    pub require_trigger: bool,
    /// A few bytes that every member of the group receives with the result.
    pub gather: Gathered,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self {
            weight: 1.0,
            timeout: None,
            trainer_timeout: None,
            scheduled_in: None,
            allow_retries: true,
            require_trigger: false,
            gather: Gathered::new(),
        }
    }
}

/// The options of a step that may change until its exchange begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepChange {
    pub weight: Option<f64>,
    pub scheduled_in: Option<Duration>,
}

/// Whose steps a cancel ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CancelScope {
    /// The steps of the whole group. Cancelling a run's steps one by one could leave the last of
    /// them to average alone.
    Group,
    /// This step alone. Its peers continue without it.
    #[default]
    Step,
}
