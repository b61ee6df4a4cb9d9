//! The CPU's matrix product. A decoding step takes as long as reading the weights does, so they stay
//! as narrow as they were stored, are widened in registers, and are read by all threads at once.
//!
//! Each output is summed in f32 in one fixed order, whatever the batch and the threads.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod lanes;
#[cfg(target_arch = "x86_64")]
mod tiles;

use std::ffi::{c_uint, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use libloading::os::unix::Library;
use tch::{Device, Kind, Tensor};

/// The outputs whose weights lie side by side, for each input in turn.
pub const PANEL: i64 = 64;
const CHOICE: &str = "ZWERM_TORCH_KERNELS";
/// Fewer products than this are done before another thread could wake.
const WORTH_SHARING: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq)]
pub enum Kernels {
    Avx2,
    Avx512,
}

/// Rows × inputs, times panels × inputs × [`PANEL`], into rows × (panels · [`PANEL`]).
struct Product {
    x: *const f32,
    weights: *const u8,
    y: *mut f32,
    stored: Kind,
    rows: usize,
    inputs: usize,
    panels: usize,
}

// SAFETY: its threads only read `x` and `weights`, and each writes other columns of `y`.
unsafe impl Sync for Product {}

impl Kernels {
    /// The best that this processor has, unless the environment says otherwise.
    pub fn choose() -> Result<Option<Self>> {
        #[cfg(target_arch = "x86_64")]
        let (avx2, avx512) = tiles::available();
        #[cfg(not(target_arch = "x86_64"))]
        let (avx2, avx512) = (false, false);
        Ok(match std::env::var(CHOICE).unwrap_or_default().as_str() {
            "libtorch" => None,
            "" if avx512 => Some(Self::Avx512),
            "" | "avx2" => avx2.then_some(Self::Avx2),
            other => bail!("{CHOICE} is \"{other}\": it can be avx2 or libtorch"),
        })
    }

    pub fn multiply(self, x: &Tensor, weights: &Tensor, outputs: i64) -> Tensor {
        let x = x.contiguous();
        let ((rows, inputs), shape) = (x.size2().unwrap_or_default(), weights.size());
        assert!(
            x.kind() == Kind::Float && shape[1..] == [inputs, PANEL] && weights.is_contiguous()
        );
        let y = Tensor::empty([rows, shape[0] * PANEL], (Kind::Float, Device::Cpu));
        let product = Product {
            x: x.data_ptr().cast(),
            weights: weights.data_ptr().cast(),
            y: y.data_ptr().cast(),
            stored: weights.kind(),
            rows: rows as usize,
            inputs: inputs as usize,
            panels: shape[0] as usize,
        };
        share(
            product.panels,
            (rows * inputs * outputs) as usize,
            |panel| {
                // SAFETY: `choose` has found the instructions, and the sizes are the tensors' own.
                #[cfg(target_arch = "x86_64")]
                unsafe {
                    tiles::panel(self, &product, panel);
                }
            },
        );
        match outputs % PANEL {
            0 => y,
            _ => y.narrow(1, 0, outputs).contiguous(),
        }
    }
}

/// Does each of `count` parts once, on libtorch's own OpenMP threads. A second pool would spin on
/// the cores that those need. `work` is about the number of products in all.
pub fn share(count: usize, work: usize, part: impl Fn(usize) + Sync) {
    type Job<'a> = &'a (dyn Fn() + Sync);
    type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
    static PARALLEL: LazyLock<Option<Parallel>> = LazyLock::new(|| {
        // SAFETY: that is the function's type in libgomp's ABI.
        unsafe { Library::this().get::<Parallel>("GOMP_parallel") }
            .ok()
            .map(|symbol| *symbol)
    });
    extern "C" fn run(job: *mut c_void) {
        // SAFETY: it is the job below, which outlasts the call that starts this.
        unsafe { (*job.cast::<Job>())() }
    }
    let next = AtomicUsize::new(0);
    let mut job: Job = &|| {
        while let index = next.fetch_add(1, Relaxed)
            && index < count
        {
            part(index);
        }
    };
    match PARALLEL.filter(|_| work >= WORTH_SHARING && count > 1) {
        // SAFETY: it returns when every thread has. With 0 it takes the number that libtorch set.
        Some(parallel) => unsafe { parallel(run, (&raw mut job).cast(), 0, 0) },
        None => job(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_agrees_with_libtorch_and_a_row_does_not_depend_on_its_batch() {
        let all = match Kernels::choose().unwrap() {
            Some(Kernels::Avx512) => vec![Kernels::Avx512, Kernels::Avx2],
            Some(only) => vec![only],
            None => return eprintln!("the kernels were not tested: this processor has no AVX2"),
        };
        let floats = (Kind::Float, Device::Cpu);
        for (kernels, rows) in all.iter().flat_map(|k| (1..15).map(move |rows| (k, rows))) {
            for kind in [Kind::Float, Kind::BFloat16, Kind::Half, Kind::Int8] {
                let weights = (Tensor::randn([3, 301, PANEL], floats) * 20).to_kind(kind);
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
