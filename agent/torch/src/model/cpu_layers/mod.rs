//! Our own CPU kernels for what lies between a block's matmuls: RMSNorm, RoPE, the gated
//! activation, the residual sums, and a decode step's attention.
//!
//! On one row their arithmetic is slight, and libtorch's dispatch costs far more. That is worst in a
//! step's first block, since the other workers' weights have just flushed libtorch from the caches.
//!
//! They take f32 tensors and have no backward pass. A row's result does not depend on its batch.

pub mod attention;
pub mod elementwise;
mod math;
mod slices;

use tch::{Kind, Tensor};

use super::Engine;
use super::fast_path::FastPath;

/// Whether the kernels of `path` can compute on `x`.
pub fn accepts(engine: Engine, path: FastPath, x: &Tensor) -> bool {
    engine.uses(path) && x.kind() == Kind::Float && !x.requires_grad()
}
