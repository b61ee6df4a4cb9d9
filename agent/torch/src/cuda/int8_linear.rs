//! Compiles and launches `int8_linear.cu`, the matmul of a small bf16 batch with int8 weights.
//!
//! libtorch's own int8 matmul is a plain loop, and dequantizing the weights first moves five times
//! as many bytes.

use std::ffi::{c_int, c_uint};
use std::ptr::from_ref;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use super::driver::{Driver, Kernel};
use super::nvrtc;

/// The kernel uses bf16 tensor cores, which came with Ampere.
pub const MIN_CAPABILITY: c_int = 80;
/// With a larger batch than this, it is quicker to dequantize the weights and use cuBLAS.
pub const MAX_ROWS: i64 = 128;
/// One variant is compiled for each of these numbers of rows in a block.
const BLOCK_ROWS: [i64; 2] = [16, 32];
/// This constant and the next two must match those in `int8_linear.cu`.
const BLOCK_OUTPUTS: i64 = 16;
const THREAD_INPUTS: i64 = 16;
const THREADS: c_uint = 256;
const MAX_GRID_Y: i64 = 65_535;

/// One kernel for each entry of [`BLOCK_ROWS`], compiled on first use.
static KERNELS: LazyLock<Result<(&Driver, Vec<Kernel>)>> = LazyLock::new(|| {
    let driver = Driver::get().context("there is no driver")?;
    let architecture = format!("--gpu-architecture=sm_{}", driver.gpus()?[0].capability);
    let compile = |rows| {
        let options = [architecture.clone(), format!("-DROWS={rows}")];
        let cubin = nvrtc::compile(include_str!("int8_linear.cu"), &options)?;
        driver.load(&cubin, c"int8_linear")
    };
    let kernels = BLOCK_ROWS.into_iter().map(compile).collect::<Result<_>>()?;
    Ok((driver, kernels))
});

/// Whether the kernel supports a matmul of these sizes.
pub fn fits(rows: i64, inputs: i64, outputs: i64) -> bool {
    (1..=MAX_ROWS).contains(&rows)
        && inputs % THREAD_INPUTS == 0
        && outputs <= MAX_GRID_Y * BLOCK_OUTPUTS
}

/// Returns `(x @ weights.T) * scales`, where `x` is `[rows, inputs]`, `weights` is `[outputs,
/// inputs]` and `scales` is `[outputs]`. The sizes must pass [`fits`]. Panics on an error, as tch
/// does.
pub fn multiply(x: &Tensor, weights: &Tensor, scales: &Tensor) -> Tensor {
    let x = x.contiguous();
    let (rows, inputs) = x.size2().unwrap_or_default();
    let outputs = scales.size()[0];
    let y = Tensor::empty([rows, outputs], (Kind::BFloat16, x.device()));
    let addresses = [&x, weights, scales, &y].map(Tensor::data_ptr);
    assert!(
        fits(rows, inputs, outputs)
            && [x.kind(), weights.kind(), scales.kind()]
                == [Kind::BFloat16, Kind::Int8, Kind::Float]
            && weights.size() == [outputs, inputs]
            && addresses.iter().all(|address| address.addr() % 16 == 0)
    );
    let sizes = [rows, inputs, outputs].map(|size| size as c_int);
    let arguments: Vec<_> = (addresses.iter().map(|address| from_ref(address).cast()))
        .chain(sizes.iter().map(|size| from_ref(size).cast()))
        .collect();
    let variant = usize::from(rows > BLOCK_ROWS[0]);
    let grid = [(rows, BLOCK_ROWS[variant]), (outputs, BLOCK_OUTPUTS)]
        .map(|(size, per_block)| (size as c_uint).div_ceil(per_block as c_uint));
    let (driver, kernels) = KERNELS.as_ref().unwrap_or_else(|error| panic!("{error:#}"));
    // SAFETY: the arguments are in the kernel's order, and the sizes are the tensors' own.
    unsafe { driver.launch(&kernels[variant], grid, THREADS, &arguments) }
        .unwrap_or_else(|error| panic!("{error:#}"));
    y
}
