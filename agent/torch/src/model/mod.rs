//! Published transformers, block by block, with the arithmetic of Hugging Face's.

mod attention;
mod block;
mod config;
mod ends;
mod generation;
mod inert_keys;
mod kernel;
mod layout;
mod linear;
mod norm;
mod positions;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use zwerm_core::serving::Precision;

pub use self::attention::{Cache, Segment};
pub use self::block::Block;
pub use self::config::Config;
pub use self::ends::Ends;
pub use self::generation::GenerationConfig;
use self::kernel::Kernels;
pub use self::layout::{PREFIXES, is_inert_tensor, tensor_names};
pub use self::positions::Positions;

/// Where weights come from. Each tensor has the type that it was stored in.
pub trait Tensors {
    fn has(&mut self, name: &str) -> Result<bool>;

    fn rows(&mut self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor>;

    fn whole(&mut self, name: &str, shape: &[i64]) -> Result<Tensor> {
        self.rows(name, shape, 0..shape[0])
    }
}

/// How and where a model is computed.
#[derive(Clone, Copy)]
pub struct Engine {
    pub device: Device,
    precision: Precision,
    /// With none, products are libtorch's.
    kernels: Option<Kernels>,
}

impl Engine {
    pub fn new(device: Device, precision: Precision) -> Result<Self> {
        Ok(Self {
            device,
            precision,
            kernels: Kernels::choose()?.filter(|_| device == Device::Cpu),
        })
    }

    /// Of activations, and of the cache.
    pub fn kind(self) -> Kind {
        match self.precision == Precision::F32 || self.kernels.is_some() {
            true => Kind::Float,
            false => Kind::BFloat16,
        }
    }

    /// Of a matrix in memory. The kernels widen as they go, so f32 needs no more than was stored.
    pub fn weight_kind(self, stored: Kind) -> Kind {
        match (self.precision, stored) {
            (Precision::Int8, _) => Kind::Int8,
            (Precision::Bf16, _) => Kind::BFloat16,
            (_, Kind::BFloat16 | Kind::Half) if self.kernels.is_some() => stored,
            _ => Kind::Float,
        }
    }

    pub fn adopt(self, tensor: &Tensor) -> Tensor {
        tensor.to_device(self.device).to_kind(self.kind())
    }

    /// From rows as they travel.
    pub fn unpack(self, bytes: &[u8], hidden: i64) -> Tensor {
        let rows = bytes.len() as i64 / 4 / hidden;
        self.adopt(&Tensor::from_data_size(bytes, &[rows, hidden], Kind::Float))
    }
}

/// To rows as they travel.
pub fn pack(tensor: &Tensor) -> Vec<u8> {
    let tensor = tensor.to_device(Device::Cpu).to_kind(Kind::Float);
    let mut bytes = vec![0; 4 * tensor.numel()];
    tensor.copy_data_u8(&mut bytes, tensor.numel());
    bytes
}
