//! Inference for Hugging Face language models, one block at a time, with the same arithmetic as
//! transformers.

mod attention;
mod block;
mod config;
mod cpu_layers;
mod cpu_matmul;
mod engine;
mod family;
mod fast_path;
mod generation;
mod inert_keys;
mod layout;
mod linear;
mod norm;
mod outer_layers;
mod parallel;
mod positions;
mod rope;
mod self_check;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

pub use self::attention::{KvCache, Segment};
pub use self::block::Block;
pub use self::config::Config;
pub use self::engine::Engine;
pub use self::generation::GenerationConfig;
pub use self::layout::{TENSOR_PREFIXES, is_inert_tensor, tensor_names};
pub use self::outer_layers::OuterLayers;
pub use self::positions::Positions;
pub use self::self_check::{Role, checked_engine};

/// Provides a model's weights by name, each in the dtype that it is stored in.
pub trait WeightSource {
    fn has(&mut self, name: &str) -> Result<bool>;

    /// Reads a range along the first dimension. Fails unless the whole tensor has the given
    /// `shape`.
    fn rows(&mut self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor>;

    fn whole(&mut self, name: &str, shape: &[i64]) -> Result<Tensor> {
        self.rows(name, shape, 0..shape[0])
    }
}

/// Moves a tensor to that device and dtype. One that has both costs no call to libtorch's
/// dispatcher, whose code is cold at the start of a step.
fn convert(tensor: &Tensor, device: Device, dtype: Kind) -> Tensor {
    match tensor.device() == device && tensor.kind() == dtype {
        true => tensor.shallow_clone(),
        false => tensor.to_device(device).to_kind(dtype),
    }
}

/// Writes hidden states in their wire format, which is little-endian f32.
pub fn serialize_rows(tensor: &Tensor) -> Vec<u8> {
    let tensor = convert(tensor, Device::Cpu, Kind::Float);
    let mut bytes = vec![0; size_of::<f32>() * tensor.numel()];
    tensor.copy_data_u8(&mut bytes, tensor.numel());
    bytes
}
