//! Published transformers, block by block, with the arithmetic of Hugging Face's.

mod attention;
mod block;
mod config;
mod ends;
mod engine;
mod fast_path;
mod generation;
mod inert_keys;
mod kernel;
mod layout;
mod linear;
mod norm;
mod positions;
mod self_check;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

pub use self::attention::{Cache, Segment};
pub use self::block::Block;
pub use self::config::Config;
pub use self::ends::Ends;
pub use self::engine::Engine;
pub use self::generation::GenerationConfig;
pub use self::layout::{PREFIXES, is_inert_tensor, tensor_names};
pub use self::positions::Positions;
pub use self::self_check::{Role, checked_engine};

/// Where weights come from. Each tensor has the type that it was stored in.
pub trait Tensors {
    fn has(&mut self, name: &str) -> Result<bool>;

    fn rows(&mut self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor>;

    fn whole(&mut self, name: &str, shape: &[i64]) -> Result<Tensor> {
        self.rows(name, shape, 0..shape[0])
    }
}

/// To rows as they travel.
pub fn pack(tensor: &Tensor) -> Vec<u8> {
    let tensor = tensor.to_kind(Kind::Float).to_device(Device::Cpu);
    let mut bytes = vec![0; 4 * tensor.numel()];
    tensor.copy_data_u8(&mut bytes, tensor.numel());
    bytes
}
