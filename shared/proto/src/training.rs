//! Checkpoints that agents keep, and the models that are saved from them.
//!
//! A trainer describes a snapshot with [`CheckpointInfo`], and the agent stores it with a
//! [`Manifest`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Position, RunName};
use zwerm_core::tensor::Dtype;
use zwerm_core::training::{Checkpoint, Curve};

/// What a trainer says of the snapshot that it gives its agent to keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointInfo {
    pub position: Position,
    /// This is the run's final checkpoint.
    pub ended: bool,
    /// The run has continued without this state, so nothing resumes from it.
    pub set_aside: bool,
    pub model: ModelFiles,
}

/// How to make a model's folder from a snapshot, without knowing what else that holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelFiles {
    /// The tensors of each weights file, by the stem of its name, such as `model`.
    pub weights: BTreeMap<String, Vec<StoredTensor>>,
    /// The text files, by name, such as `config.json`.
    pub texts: BTreeMap<String, String>,
}

/// Where one tensor lies in a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTensor {
    pub name: String,
    /// The type, as safetensors names it.
    pub dtype: String,
    pub shape: Vec<u64>,
    /// The tensor's offset in the snapshot, in bytes.
    pub offset: u64,
    pub bytes: u64,
    /// The type to round the tensor to, if the snapshot holds it as f32.
    pub narrow_to: Option<Dtype>,
}

/// Describes a checkpoint. It stands at the end of the checkpoint's file, and comes first when a
/// checkpoint is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The version of the file's format.
    pub version: u32,
    pub checkpoint: Checkpoint,
    /// The hash of each block of the snapshot. A *block* here is a fixed-size range of its bytes.
    pub hashes: Vec<u64>,
    pub model: ModelFiles,
}

/// Names a checkpoint, on whichever node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointId {
    pub run: RunName,
    /// See [`Checkpoint::id`].
    pub id: String,
}

impl From<&Checkpoint> for CheckpointId {
    fn from(checkpoint: &Checkpoint) -> Self {
        Self {
            run: checkpoint.run.clone(),
            id: checkpoint.id(),
        }
    }
}

/// A request to make a model's folder from a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SaveModel {
    pub checkpoint: CheckpointId,
    /// The folder to write, under the node's data roots. Without one, the files are sent as the
    /// answer.
    pub folder: Option<String>,
    /// Unless this is set, a folder that holds a model is refused.
    pub replace: bool,
}

/// How far the agents are with saving and replicating a member's declared state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckpointProgress {
    /// This agent is still writing a checkpoint of the run.
    pub is_writing: bool,
    /// How many nodes hold that state as the run's final checkpoint.
    pub copies: usize,
    /// How many more nodes are yet to fetch a copy.
    pub copies_due: usize,
    /// Why this agent's last write failed.
    pub trouble: Option<String>,
}

/// What one agent remembers of a run, which may have no members any more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastRun {
    pub run: RunName,
    /// The run's latest position, without its voters.
    pub tip: Position,
    pub ended: bool,
    /// The run's curves, each with the id of its history.
    pub curves: Vec<(u64, Curve)>,
}
