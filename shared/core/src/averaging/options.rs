//! What trainers and operators may ask of a step.

use serde::{Deserialize, Serialize};

use crate::averaging::Gathered;
use crate::cluster::Duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepOptions {
    pub weight: f64,
    /// A hard deadline, which bounds every stage.
    pub timeout: Option<Duration>,
    /// After this long its trainer will end it, whatever it has come to. It is only shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer_timeout: Option<Duration>,
    pub scheduled_in: Option<Duration>,
    pub allow_retries: bool,
    /// Unless this is set, the step is triggered and the tensors are in place.
    pub require_trigger: bool,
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

/// What may change until the exchange begins.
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
    /// Its peers' too. Otherwise cancelling a run's steps one by one could free the last of
    /// them to average alone.
    Group,
    /// The peers go on without it.
    #[default]
    Step,
}
