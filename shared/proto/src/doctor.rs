//! What one agent finds when it tries its ways to the others, and its worker.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;
use zwerm_core::training::Devices;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DoctorReport {
    pub paths: Vec<PathCheck>,
    /// An error says why it has no worker, or why that does not run.
    pub worker: Result<Devices, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathCheck {
    pub to: NodeName,
    /// Why a call got no answer, on a connection that either side had opened.
    pub call_failure: Option<String>,
    /// Each address that is known of it, with why a new lane to that failed.
    pub lanes: Vec<(String, Option<String>)>,
    /// How a lane was opened all the same, if none of those worked.
    pub detour: Option<Detour>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Detour {
    Relayed {
        relay: NodeName,
    },
    /// The other node dialled.
    Back,
}
