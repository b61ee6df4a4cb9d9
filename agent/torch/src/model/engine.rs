//! How and where a model is computed: the device, the types, and the fast paths in use.

use anyhow::Result;
use tch::{Kind, Tensor};
use zwerm_core::serving::Precision;

use super::Config;
use super::config::Family;
use super::fast_path::FastPath;
use super::kernel::Kernels;
use crate::cuda::int8_linear;
use crate::devices::Device;

/// Flash attention needs Ampere or later, and a head size that is a multiple of 8 up to this.
const FLASH_CAPABILITY: i32 = 80;
const MAX_FLASH_HEAD_SIZE: i64 = 256;

#[derive(Clone, Copy)]
pub struct Engine {
    pub device: tch::Device,
    precision: Precision,
    /// The type of the checkpoint's weights.
    stored: Kind,
    /// By their place in [`FastPath::ALL`].
    fast_paths: [bool; FastPath::ALL.len()],
}

impl Engine {
    /// The plain paths on the CPU, in f32.
    pub const REFERENCE: Self = Self {
        device: tch::Device::Cpu,
        precision: Precision::F32,
        stored: Kind::Float,
        fast_paths: [false; _],
    };

    /// With every fast path that the device and the model allow. None has been checked yet.
    pub(super) fn new(device: &Device, precision: Precision, config: &Config) -> Result<Self> {
        FastPath::check_environment()?;
        let mut engine = Self {
            device: device.torch(),
            precision,
            stored: config.stored,
            ..Self::REFERENCE
        };
        let kernels = Kernels::choose()?.filter(|_| device.gpu().is_none());
        let capability = device.gpu().map_or(0, |gpu| gpu.capability);
        engine.fast_paths = FastPath::ALL.map(|path| match path {
            FastPath::Avx512 => kernels == Some(Kernels::Avx512),
            FastPath::Avx2 => kernels.is_some(),
            FastPath::Int8Kernel => {
                precision == Precision::Int8 && capability >= int8_linear::MIN_CAPABILITY
            }
            FastPath::FlashAttention => {
                capability >= FLASH_CAPABILITY
                    && engine.kind() != Kind::Float
                    && config.family != Family::Bloom
                    && config.head_size % 8 == 0
                    && config.head_size <= MAX_FLASH_HEAD_SIZE
            }
            FastPath::FusedAttention => true,
            FastPath::FusedNorm => config.is_modern(),
        });
        Ok(engine)
    }

    pub(super) fn uses(self, path: FastPath) -> bool {
        self.fast_paths[path as usize]
    }

    pub(super) fn without(mut self, path: FastPath) -> Self {
        self.fast_paths[path as usize] = false;
        self
    }

    /// With none, products are libtorch's.
    pub(super) fn kernels(self) -> Option<Kernels> {
        let avx512 = self.uses(FastPath::Avx512).then_some(Kernels::Avx512);
        avx512.or(self.uses(FastPath::Avx2).then_some(Kernels::Avx2))
    }

    /// Of activations, and of the cache. On a CPU, f32 is both the quickest and the most exact.
    pub fn kind(self) -> Kind {
        match self.precision {
            _ if self.kernels().is_some() => Kind::Float,
            Precision::Bf16 | Precision::Int8 => Kind::BFloat16,
            Precision::Auto if self.device.is_cuda() => self.stored,
            _ => Kind::Float,
        }
    }

    /// Of a matrix in memory. The kernels widen as they go, so f32 needs no more than was stored.
    pub fn weight_kind(self, stored: Kind) -> Kind {
        match (self.precision, stored) {
            (Precision::Int8, _) => Kind::Int8,
            (Precision::Bf16, _) => Kind::BFloat16,
            (_, Kind::BFloat16 | Kind::Half) if self.kernels().is_some() => stored,
            _ => self.kind(),
        }
    }

    /// The type of most weights in memory, as users name it.
    pub fn weights(self) -> &'static str {
        match self.weight_kind(self.stored) {
            Kind::Int8 => "int8",
            Kind::BFloat16 => "bf16",
            Kind::Half => "f16",
            _ => "f32",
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
