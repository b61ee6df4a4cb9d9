//! What an agent knows of training beyond its averaging: loss curves, state transfers, checkpoints
//! and the built-in trainer.

mod blocks;
mod checkpoints;
mod curve;
mod status;

pub use blocks::{BLOCK, Blocks};
pub use checkpoints::{Checkpoint, Checkpoints, newest, surplus};
pub use curve::{ChartPoint, Curve, NodeCurve, Point, Recorder, resample};
pub use status::{Builtin, BuiltinState, Devices, Loading, Status};
