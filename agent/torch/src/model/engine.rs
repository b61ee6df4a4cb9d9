//! Decides how a model is computed: on which device, in which dtypes, and with which fast paths.

use anyhow::Result;
use tch::{Kind, Tensor};
use zwerm_core::serving::Precision;

use super::cpu_matmul::CpuKernel;
use super::family::Family;
use super::fast_path::FastPath;
use super::{Config, convert};
use crate::cuda::int8_linear;
use crate::devices::Device;

/// Flash attention needs Ampere or later, and a head size that is a multiple of 8 up to this.
const MIN_FLASH_CAPABILITY: i32 = 80;
const MAX_FLASH_HEAD_DIM: i64 = 256;

#[derive(Clone, Copy)]
pub struct Engine {
    pub device: tch::Device,
    precision: Precision,
    checkpoint_dtype: Kind,
    /// Whether each of [`FastPath::ALL`] is enabled.
    fast_paths: [bool; FastPath::ALL.len()],
}

impl Engine {
    /// The engine that the self-check compares with: f32 on the CPU, with no fast path.
    pub const REFERENCE: Self = Self {
        device: tch::Device::Cpu,
        precision: Precision::F32,
        checkpoint_dtype: Kind::Float,
        fast_paths: [false; _],
    };

    /// Enables every fast path that the device and the model allow. They are not checked here.
    pub(super) fn new(device: &Device, precision: Precision, config: &Config) -> Result<Self> {
        FastPath::check_environment()?;
        let mut engine = Self {
            device: device.torch(),
            precision,
            checkpoint_dtype: config.weights_dtype,
            ..Self::REFERENCE
        };
        let kernels = CpuKernel::choose()?.filter(|_| device.gpu().is_none());
        let capability = device.gpu().map_or(0, |gpu| gpu.capability);
        engine.fast_paths = FastPath::ALL.map(|path| match path {
            FastPath::Avx512 => kernels == Some(CpuKernel::Avx512),
            FastPath::Avx2 | FastPath::CpuElementwise => kernels.is_some(),
            FastPath::CpuAttention => kernels.is_some() && config.family != Family::Bloom,
            FastPath::Int8Kernel => {
                precision == Precision::Int8 && capability >= int8_linear::MIN_CAPABILITY
            }
            FastPath::FlashAttention => {
                capability >= MIN_FLASH_CAPABILITY
                    && engine.activation_dtype() != Kind::Float
                    && config.family != Family::Bloom
                    && config.head_dim % 8 == 0
                    && config.head_dim <= MAX_FLASH_HEAD_DIM
            }
            FastPath::FusedAttention => true,
            FastPath::FusedNorm => config.is_llama_like(),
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

    /// Returns the CPU matmul kernel in use, or `None` if libtorch does the matmuls.
    pub(super) fn kernels(self) -> Option<CpuKernel> {
        let avx512 = self.uses(FastPath::Avx512).then_some(CpuKernel::Avx512);
        avx512.or(self.uses(FastPath::Avx2).then_some(CpuKernel::Avx2))
    }

    /// The dtype of activations and of the KV cache. With our CPU kernels it is always f32, which
    /// is both the quickest and the most exact there.
    pub fn activation_dtype(self) -> Kind {
        match self.precision {
            _ if self.kernels().is_some() => Kind::Float,
            Precision::Bf16 | Precision::Int8 => Kind::BFloat16,
            Precision::Auto if self.device.is_cuda() => self.checkpoint_dtype,
            _ => Kind::Float,
        }
    }

    /// The dtype in which a matrix is held in memory. Our CPU kernels upcast in registers, so they
    /// keep 16-bit weights as they are even for f32 precision.
    pub fn weight_dtype(self, checkpoint_dtype: Kind) -> Kind {
        match (self.precision, checkpoint_dtype) {
            (Precision::Int8, _) => Kind::Int8,
            (Precision::Bf16, _) => Kind::BFloat16,
            (_, Kind::BFloat16 | Kind::Half) if self.kernels().is_some() => checkpoint_dtype,
            _ => self.activation_dtype(),
        }
    }

    /// The dtype of most weights in memory, as it is shown to users.
    pub fn weight_dtype_name(self) -> &'static str {
        match self.weight_dtype(self.checkpoint_dtype) {
            Kind::Int8 => "int8",
            Kind::BFloat16 => "bf16",
            Kind::Half => "f16",
            _ => "f32",
        }
    }

    /// The memory that one block's weight matrices take.
    pub fn block_bytes(self, config: &Config) -> u64 {
        let attention =
            2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim;
        let mlp_matrices = if config.is_llama_like() { 3 } else { 2 };
        let mlp = mlp_matrices * config.intermediate_size;
        (config.hidden_size as u64 * self.bytes_per_weight(config))
            .saturating_mul((attention + mlp) as u64)
    }

    pub fn lm_head_bytes(self, config: &Config) -> u64 {
        (config.vocab_size * config.hidden_size) as u64 * self.bytes_per_weight(config)
    }

    /// The memory that one token takes in one block's KV cache.
    pub fn kv_bytes_per_token(self, config: &Config) -> u64 {
        let elements = 2 * config.num_key_value_heads * config.head_dim;
        elements as u64 * self.activation_dtype().elt_size_in_bytes() as u64
    }

    fn bytes_per_weight(self, config: &Config) -> u64 {
        self.weight_dtype(config.weights_dtype).elt_size_in_bytes() as u64
    }

    /// Moves a tensor to this engine's device and activation dtype.
    pub fn convert(self, tensor: &Tensor) -> Tensor {
        convert(tensor, self.device, self.activation_dtype())
    }

    /// Reads hidden states from their wire format, which is little-endian f32.
    pub fn deserialize_rows(self, bytes: &[u8], hidden_size: i64) -> Tensor {
        let rows = bytes.len() as i64 / size_of::<f32>() as i64 / hidden_size;
        self.convert(&Tensor::from_data_size(
            bytes,
            &[rows, hidden_size],
            Kind::Float,
        ))
    }
}
