//! The optimized implementations of layers. Each has a plain implementation beside it, and the
//! self-check compares the two.

use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use tch::Tensor;

/// For tests: names fast paths whose results are corrupted on purpose, to show that the self-check
/// catches them.
const CORRUPT_VAR: &str = "ZWERM_TORCH_SPOIL";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FastPath {
    Avx512,
    Avx2,
    /// Our CUDA kernel for int8 weights.
    Int8Kernel,
    /// Our CPU kernel for a decode step.
    CpuAttention,
    FlashAttention,
    /// libtorch's `scaled_dot_product_attention`.
    FusedAttention,
    /// Our CPU kernels for RMSNorm, RoPE, the gated activation and residual sums.
    CpuElementwise,
    /// libtorch's `rms_norm`.
    FusedNorm,
}

/// The paths that [`CORRUPT_VAR`] names, or the first name in it that is unknown.
static CORRUPTED: LazyLock<Result<Vec<FastPath>, String>> = LazyLock::new(|| {
    let names = std::env::var(CORRUPT_VAR).unwrap_or_default();
    let find = |name: &str| {
        let path = FastPath::ALL.into_iter().find(|path| path.name() == name);
        path.ok_or_else(|| name.to_owned())
    };
    names.split_terminator(',').map(find).collect()
});

impl FastPath {
    /// Every fast path. Where two implement the same layer, the earlier is preferred.
    pub const ALL: [Self; 8] = [
        Self::Avx512,
        Self::Avx2,
        Self::Int8Kernel,
        Self::CpuAttention,
        Self::FlashAttention,
        Self::FusedAttention,
        Self::CpuElementwise,
        Self::FusedNorm,
    ];

    /// Fails if [`CORRUPT_VAR`] names an unknown path.
    pub fn check_environment() -> Result<()> {
        if let Err(name) = &*CORRUPTED {
            let known = Self::ALL.map(Self::name).join(", ");
            bail!("{CORRUPT_VAR} names \"{name}\": the fast paths are {known}");
        }
        Ok(())
    }

    /// Returns a fast path's result unchanged, unless a test has asked to corrupt it.
    pub fn output(self, result: Tensor) -> Tensor {
        match CORRUPTED.as_ref().is_ok_and(|paths| paths.contains(&self)) {
            true => result.roll(1, -1),
            false => result,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Int8Kernel => "int8_kernel",
            Self::FlashAttention => "flash_attention",
            Self::FusedAttention => "fused_attention",
            Self::CpuAttention => "cpu_attention",
            Self::CpuElementwise => "cpu_elementwise",
            Self::FusedNorm => "fused_norm",
        }
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
