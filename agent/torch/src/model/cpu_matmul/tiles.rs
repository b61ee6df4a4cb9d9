//! The matmul's inner loops. They compute one panel, in tiles whose accumulators fill the
//! registers.

use std::arch::x86_64::{__m256, __m512, _MM_HINT_T0, _mm_prefetch};

use tch::Kind;

use super::simd::{BF16, F16, F32, I8, Vector, element_bytes};
use super::{CpuKernel, Matmul};

const CACHE_LINE_BYTES: usize = 64;
const PANEL_WIDTH: usize = super::PANEL_WIDTH as usize;
const MAX_TILE_ROWS: usize = 6;
/// How far ahead weights are prefetched. The CPU's own prefetcher stops at each page boundary.
const PREFETCH_BYTES: usize = 4_096;

/// Returns whether the CPU has AVX2, and whether it has AVX-512.
pub fn detect_features() -> (bool, bool) {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    (avx2, avx2 && is_x86_feature_detected!("avx512f"))
}

/// Computes one panel's outputs for all rows. The CPU must have the kernel's instructions, and
/// `panel` must be below `matmul.panels`.
pub unsafe fn panel(kernels: CpuKernel, matmul: &Matmul, panel: usize) {
    type Kernel = unsafe fn(&Matmul, usize);
    let (with_avx512, with_avx2): (Kernel, Kernel) = match matmul.dtype {
        Kind::Float => (avx512::<F32>, avx2::<F32>),
        Kind::BFloat16 => (avx512::<BF16>, avx2::<BF16>),
        Kind::Half => (avx512::<F16>, avx2::<F16>),
        _ => (avx512::<I8>, avx2::<I8>),
    };
    let kernel = match kernels {
        CpuKernel::Avx512 => with_avx512,
        CpuKernel::Avx2 => with_avx2,
    };
    // SAFETY: the caller has promised the instructions and the panel.
    unsafe { kernel(matmul, panel) }
}

/// Splits the rows into near-equal groups that fit a tile. Yields each group's first row and size.
fn row_groups(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    let count = rows.div_ceil(MAX_TILE_ROWS);
    let first = move |group: usize| group * rows / count;
    (0..count).map(move |group| (first(group), first(group + 1) - first(group)))
}

#[target_feature(enable = "avx512f,avx2,fma,f16c")]
unsafe fn avx512<const DTYPE: u8>(matmul: &Matmul, panel: usize) {
    for (row, rows) in row_groups(matmul.rows) {
        // SAFETY: the rows are the product's, and the rest is as for `panel`.
        unsafe {
            match rows {
                1 => tiles::<__m512, DTYPE, 1, 4>(matmul, panel, row),
                2 => tiles::<__m512, DTYPE, 2, 4>(matmul, panel, row),
                3 => tiles::<__m512, DTYPE, 3, 4>(matmul, panel, row),
                4 => tiles::<__m512, DTYPE, 4, 4>(matmul, panel, row),
                5 => tiles::<__m512, DTYPE, 5, 4>(matmul, panel, row),
                _ => tiles::<__m512, DTYPE, 6, 4>(matmul, panel, row),
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn avx2<const DTYPE: u8>(matmul: &Matmul, panel: usize) {
    for (row, rows) in row_groups(matmul.rows) {
        // SAFETY: the rows are the product's, and the rest is as for `panel`.
        unsafe {
            match rows {
                1 => tiles::<__m256, DTYPE, 1, 8>(matmul, panel, row),
                2 => tiles::<__m256, DTYPE, 2, 4>(matmul, panel, row),
                3 => tiles::<__m256, DTYPE, 3, 2>(matmul, panel, row),
                4 => tiles::<__m256, DTYPE, 4, 2>(matmul, panel, row),
                5 => tiles::<__m256, DTYPE, 5, 2>(matmul, panel, row),
                _ => tiles::<__m256, DTYPE, 6, 2>(matmul, panel, row),
            }
        }
    }
}

/// Multiplies `ROWS` rows, starting at `row`, by the panel. Each pass over the inputs computes
/// `VECTORS` registers of outputs for each row.
#[inline(always)]
unsafe fn tiles<V: Vector, const DTYPE: u8, const ROWS: usize, const VECTORS: usize>(
    matmul: &Matmul,
    panel: usize,
    row: usize,
) {
    let inputs = matmul.inputs;
    let weight_bytes = element_bytes(DTYPE);
    let output_stride = matmul.panels * PANEL_WIDTH;
    for column in (0..PANEL_WIDTH).step_by(VECTORS * V::WIDTH) {
        // SAFETY: all offsets lie within those rows and that panel. A prefetch may go anywhere.
        unsafe {
            let x = matmul.x.add(row * inputs);
            let first = matmul
                .weights
                .add((panel * inputs * PANEL_WIDTH + column) * weight_bytes);
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            for input in 0..inputs {
                let at = first.add(input * PANEL_WIDTH * weight_bytes);
                for line in 0..weight_bytes {
                    _mm_prefetch::<_MM_HINT_T0>(
                        at.wrapping_add(PREFETCH_BYTES + CACHE_LINE_BYTES * line)
                            .cast(),
                    );
                }
                let mut weights = [V::splat(0.0); VECTORS];
                for (vector, weight) in weights.iter_mut().enumerate() {
                    *weight = V::load_as_f32::<DTYPE>(at.add(vector * V::WIDTH * weight_bytes));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let value = V::splat(*x.add(row * inputs + input));
                    for (sum, weight) in sums.iter_mut().zip(weights) {
                        *sum = sum.add_product(value, weight);
                    }
                }
            }
            for (offset, sums) in sums.iter().enumerate() {
                let y = matmul
                    .y
                    .add((row + offset) * output_stride + panel * PANEL_WIDTH + column);
                for (vector, sum) in sums.iter().enumerate() {
                    sum.store(y.add(vector * V::WIDTH));
                }
            }
        }
    }
}
