//! The results of `zwerm doctor` on one agent, which tests its paths to the others and its worker.
//!
//! Start at [`DoctorReport`].

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;
use zwerm_core::training::Devices;

/// One agent's results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DoctorReport {
    pub paths: Vec<PathCheck>,
    /// The worker's devices, or why the agent has no worker that runs.
    pub worker: Result<Devices, String>,
}

/// The test of the path to one other node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathCheck {
    pub to: NodeName,
    /// Why a call got no answer, on a connection that either side had opened.
    pub call_failure: Option<String>,
    /// Each known address of the node, with the error if a new lane to it failed.
    pub lanes: Vec<(String, Option<String>)>,
    /// How a lane was opened instead, if none of those addresses worked.
    pub detour: Option<Detour>,
}

/// A way to open a lane without dialling the other node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Detour {
    Relayed {
        relay: NodeName,
    },
    /// The other node dialled back.
    Back,
}
