//! Checkpoints that agents keep, and the models that are saved from them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Position, RunName};
use zwerm_core::tensor::Dtype;
use zwerm_core::training::{Checkpoint, Curve};

/// What a trainer says of the snapshot that it gives its agent to keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointInfo {
    pub position: Position,
    pub ended: bool,
    pub set_aside: bool,
    pub model: ModelFiles,
}

/// How to make a model's folder from a snapshot, without knowing what else that holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelFiles {
    /// By the stem of their file's name, such as `model`.
    pub weights: BTreeMap<String, Vec<StoredTensor>>,
    /// By name, such as `config.json`.
    pub texts: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTensor {
    pub name: String,
    /// As safetensors names it.
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Where it lies in the snapshot.
    pub offset: u64,
    pub bytes: u64,
    /// It lies there as f32, and is to be rounded to this.
    pub narrow_to: Option<Dtype>,
}

/// Stands at the end of a checkpoint's file, and comes first when one is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub checkpoint: Checkpoint,
    /// Of each block of the snapshot.
    pub hashes: Vec<u64>,
    pub model: ModelFiles,
}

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SaveModel {
    pub checkpoint: CheckpointId,
    /// Under the node's data roots. With none, the files are the answer.
    pub folder: Option<String>,
    /// Unless this is set, a folder that holds a model is refused.
    pub replace: bool,
}

/// How far the agents are with keeping a member's declared state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckpointProgress {
    /// This agent is still writing a checkpoint of the run.
    pub is_writing: bool,
    /// The nodes that hold that state as the run's final one, and how many more are to.
    pub copies: usize,
    pub copies_due: usize,
    /// Why this agent's last write failed.
    pub trouble: Option<String>,
}

/// What one agent remembers of a run, which may have no members any more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastRun {
    pub run: RunName,
    /// Without its voters.
    pub tip: Position,
    pub ended: bool,
    /// Each with the history that it is of.
    pub curves: Vec<(u64, Curve)>,
}
