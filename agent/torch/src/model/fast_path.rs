//! The quick ways to compute a layer. Each has a plain way beside it, which it is checked against.

use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use tch::Tensor;

/// Names fast paths whose results are to be spoilt, to show that the self-check catches them.
const SPOIL: &str = "ZWERM_TORCH_SPOIL";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FastPath {
    Avx512,
    Avx2,
    /// Our CUDA kernel for int8 weights.
    Int8Kernel,
    FlashAttention,
    /// libtorch's `scaled_dot_product_attention`.
    FusedAttention,
    /// libtorch's `rms_norm`.
    FusedNorm,
}

/// The spoilt ones, or the name that is not known.
static SPOILT: LazyLock<Result<Vec<FastPath>, String>> = LazyLock::new(|| {
    let names = std::env::var(SPOIL).unwrap_or_default();
    let find = |name: &str| {
        let path = FastPath::ALL.into_iter().find(|path| path.name() == name);
        path.ok_or_else(|| name.to_owned())
    };
    names.split_terminator(',').map(find).collect()
});

impl FastPath {
    /// Of two that do the same work, the first is preferred.
    pub const ALL: [Self; 6] = [
        Self::Avx512,
        Self::Avx2,
        Self::Int8Kernel,
        Self::FlashAttention,
        Self::FusedAttention,
        Self::FusedNorm,
    ];

    pub fn check_environment() -> Result<()> {
        if let Err(name) = &*SPOILT {
            let known = Self::ALL.map(Self::name).join(", ");
            bail!("{SPOIL} names \"{name}\": the fast paths are {known}");
        }
        Ok(())
    }

    /// Every result of a fast path passes through here.
    pub fn deliver(self, result: Tensor) -> Tensor {
        match SPOILT.as_ref().is_ok_and(|paths| paths.contains(&self)) {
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
            Self::FusedNorm => "fused_norm",
        }
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
