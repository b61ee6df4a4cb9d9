//! Our own matmul for the CPU.
//!
//! A decode step is bound by memory bandwidth. So the weights stay in their narrow dtype, are
//! upcast in registers, and are read by all threads at once.
//!
//! Each output is summed in f32 in one fixed order, so it does not depend on the batch or on the
//! number of threads.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod simd;
#[cfg(target_arch = "x86_64")]
mod tiles;

use anyhow::{Result, bail};

use tch::{Device, Kind, Tensor};

use super::parallel::parallel_for;

/// A weight matrix is packed into panels of this many outputs. A panel has the shape `[inputs,
/// PANEL_WIDTH]`, and one thread reads it from start to end.
pub const PANEL_WIDTH: i64 = 64;
const KERNELS_VAR: &str = "ZWERM_TORCH_KERNELS";

#[derive(Clone, Copy, PartialEq)]
pub enum CpuKernel {
    Avx2,
    Avx512,
}

/// The operands of one matmul: `x` is `[rows, inputs]`, `weights` is `[panels, inputs,
/// PANEL_WIDTH]`, and `y` is `[rows, panels * PANEL_WIDTH]`.
struct Matmul {
    x: *const f32,
    weights: *const u8,
    y: *mut f32,
    dtype: Kind,
    rows: usize,
    inputs: usize,
    panels: usize,
}

// SAFETY: its threads only read `x` and `weights`, and each writes other columns of `y`.
unsafe impl Sync for Matmul {}

impl CpuKernel {
    /// Returns the best kernel that this CPU supports, unless [`KERNELS_VAR`] asks for a lesser
    /// one.
    pub fn choose() -> Result<Option<Self>> {
        #[cfg(target_arch = "x86_64")]
        let (avx2, avx512) = tiles::detect_features();
        #[cfg(not(target_arch = "x86_64"))]
        let (avx2, avx512) = (false, false);
        Ok(
            match std::env::var(KERNELS_VAR).unwrap_or_default().as_str() {
                "libtorch" => None,
                "" if avx512 => Some(Self::Avx512),
                "" | "avx2" => avx2.then_some(Self::Avx2),
                other => bail!("{KERNELS_VAR} is \"{other}\": it can be avx2 or libtorch"),
            },
        )
    }

    /// Multiplies `x` by packed weights, and returns `[rows, outputs]` without the last panel's
    /// padding.
    pub fn multiply(self, x: &Tensor, weights: &Tensor, outputs: i64) -> Tensor {
        let x = x.contiguous();
        let (rows, inputs) = x.size2().unwrap_or_default();
        let shape = weights.size();
        assert!(
            x.kind() == Kind::Float
                && shape[1..] == [inputs, PANEL_WIDTH]
                && weights.is_contiguous()
        );
        let y = Tensor::empty([rows, shape[0] * PANEL_WIDTH], (Kind::Float, Device::Cpu));
        let matmul = Matmul {
            x: x.data_ptr().cast(),
            weights: weights.data_ptr().cast(),
            y: y.data_ptr().cast(),
            dtype: weights.kind(),
            rows: rows as usize,
            inputs: inputs as usize,
            panels: shape[0] as usize,
        };
        parallel_for(matmul.panels, (rows * inputs * outputs) as usize, |panel| {
            // SAFETY: `choose` has found the instructions, and the sizes are the tensors' own.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                tiles::panel(self, &matmul, panel);
            }
        });
        match outputs % PANEL_WIDTH {
            0 => y,
            _ => y.narrow(1, 0, outputs).contiguous(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_agrees_with_libtorch_and_a_row_does_not_depend_on_its_batch() {
        let all = match CpuKernel::choose().unwrap() {
            Some(CpuKernel::Avx512) => vec![CpuKernel::Avx512, CpuKernel::Avx2],
            Some(only) => vec![only],
            None => return eprintln!("the kernels were not tested: this processor has no AVX2"),
        };
        let floats = (Kind::Float, Device::Cpu);
        for (kernels, rows) in all.iter().flat_map(|k| (1..15).map(move |rows| (k, rows))) {
            for kind in [Kind::Float, Kind::BFloat16, Kind::Half, Kind::Int8] {
                let weights = (Tensor::randn([3, 301, PANEL_WIDTH], floats) * 20).to_kind(kind);
                let matrix = weights.transpose(1, 2).flatten(0, 1).narrow(0, 0, 150);
                let x = Tensor::randn([rows, 301], floats);
                let found = kernels.multiply(&x, &weights, 150);
                let expected = x.matmul(&matrix.to_kind(Kind::Float).tr());
                assert!(
                    found.allclose(&expected, 1e-5, 5e-3, false),
                    "{kind:?} {rows}"
                );
                let alone = kernels.multiply(&x.narrow(0, rows - 1, 1), &weights, 150);
                assert!(alone.equal(&found.narrow(0, rows - 1, 1)));
            }
        }
    }
}
