//! What an agent announces about its training, apart from the curves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::{MemberName, RunName};

/// One node's announcement about training.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The node's members that are catching up.
    pub loading: Vec<Loading>,
    /// The node's processes of the built-in trainer.
    pub builtin: Vec<Builtin>,
    /// The node's devices, or `None` until the worker has been asked.
    pub devices: Option<Devices>,
}

/// A member that is loading the state of its run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loading {
    pub run: RunName,
    pub member: MemberName,
    /// The donors that give the state, or have been asked to.
    pub from: Vec<MemberName>,
    /// The bytes that have arrived so far.
    pub bytes: u64,
    /// The size of the state, known once a donor has a snapshot.
    pub total: Option<u64>,
    /// The speed, in bytes a second.
    pub rate: Option<u64>,
    /// Why the last try failed.
    pub trouble: Option<String>,
}

impl Loading {
    pub fn fraction(&self) -> Option<f64> {
        Some(self.bytes as f64 / self.total?.max(1) as f64)
    }
}

/// What `zwerm-torch devices` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Devices {
    /// The usable devices, such as `cuda:0`, or only `cpu`.
    pub usable: Vec<String>,
    /// Why a GPU of this machine is not usable.
    pub trouble: Option<String>,
    /// For each GPU that CUDA lists, usable or not, its UUID as `nvidia-smi -L` shows it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub uuids: BTreeMap<String, String>,
}

/// The states of a built-in trainer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuiltinState {
    Starting,
    Running,
    /// The process exited by itself, and is about to be started again.
    Restarting,
    Done,
    Stopped,
    Failed,
}

impl BuiltinState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Restarting => "restarting",
            Self::Done => "done",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
        }
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Stopped | Self::Failed)
    }
}

/// One process of the built-in trainer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Builtin {
    pub run: RunName,
    /// The device, or an empty string until the devices are known.
    pub device: String,
    pub state: BuiltinState,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// The last thing that the process reported, or why it ended.
    pub text: String,
}
