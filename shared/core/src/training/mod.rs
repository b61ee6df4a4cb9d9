//! What an agent knows of training beyond its averaging: curves, loads of state, and workers.

mod blocks;
mod curve;
mod status;

pub use blocks::{BLOCK, Blocks};
pub use curve::{Curve, Point, Recorder, Sample, resample};
pub use status::{Builtin, BuiltinState, Devices, Loading, Status};
