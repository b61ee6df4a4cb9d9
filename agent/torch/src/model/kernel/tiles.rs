//! One panel of a product, in tiles whose sums fill the registers.

use std::arch::x86_64::{__m256, __m512, _MM_HINT_T0, _mm_prefetch};

use tch::Kind;

use super::lanes::{BF16, F16, F32, I8, Lanes, bytes};
use super::{Kernels, Product};

const PANEL: usize = super::PANEL as usize;
const MAX_ROWS: usize = 6;
/// The processor's own prefetching stops at each page.
const AHEAD: usize = 4_096;

/// Whether it has AVX2, and AVX-512.
pub fn available() -> (bool, bool) {
    let avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    (avx2, avx2 && is_x86_feature_detected!("avx512f"))
}

/// The processor must have those kernels' instructions, and the product must have that panel.
pub unsafe fn panel(kernels: Kernels, product: &Product, panel: usize) {
    type Kernel = unsafe fn(&Product, usize);
    let (wide, narrow): (Kernel, Kernel) = match product.stored {
        Kind::Float => (avx512::<F32>, avx2::<F32>),
        Kind::BFloat16 => (avx512::<BF16>, avx2::<BF16>),
        Kind::Half => (avx512::<F16>, avx2::<F16>),
        _ => (avx512::<I8>, avx2::<I8>),
    };
    // SAFETY: as this function's comment says.
    unsafe {
        (if kernels == Kernels::Avx512 {
            wide
        } else {
            narrow
        })(product, panel)
    }
}

/// Even groups of rows: each one's first, and how many it has.
fn groups(rows: usize) -> impl Iterator<Item = (usize, usize)> {
    let count = rows.div_ceil(MAX_ROWS);
    let first = move |group: usize| group * rows / count;
    (0..count).map(move |group| (first(group), first(group + 1) - first(group)))
}

#[target_feature(enable = "avx512f,avx2,fma,f16c")]
unsafe fn avx512<const STORED: u8>(product: &Product, panel: usize) {
    for (row, rows) in groups(product.rows) {
        // SAFETY: the rows are the product's, and the rest is as for `panel`.
        unsafe {
            match rows {
                1 => tiles::<__m512, STORED, 1, 4>(product, panel, row),
                2 => tiles::<__m512, STORED, 2, 4>(product, panel, row),
                3 => tiles::<__m512, STORED, 3, 4>(product, panel, row),
                4 => tiles::<__m512, STORED, 4, 4>(product, panel, row),
                5 => tiles::<__m512, STORED, 5, 4>(product, panel, row),
                _ => tiles::<__m512, STORED, 6, 4>(product, panel, row),
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn avx2<const STORED: u8>(product: &Product, panel: usize) {
    for (row, rows) in groups(product.rows) {
        // SAFETY: the rows are the product's, and the rest is as for `panel`.
        unsafe {
            match rows {
                1 => tiles::<__m256, STORED, 1, 8>(product, panel, row),
                2 => tiles::<__m256, STORED, 2, 4>(product, panel, row),
                3 => tiles::<__m256, STORED, 3, 2>(product, panel, row),
                4 => tiles::<__m256, STORED, 4, 2>(product, panel, row),
                5 => tiles::<__m256, STORED, 5, 2>(product, panel, row),
                _ => tiles::<__m256, STORED, 6, 2>(product, panel, row),
            }
        }
    }
}

/// `ROWS` rows from `row`, times the panel, `VECTORS` vectors of its outputs at a time.
#[inline(always)]
unsafe fn tiles<L: Lanes, const STORED: u8, const ROWS: usize, const VECTORS: usize>(
    product: &Product,
    panel: usize,
    row: usize,
) {
    let (inputs, size, width) = (product.inputs, bytes(STORED), product.panels * PANEL);
    for column in (0..PANEL).step_by(VECTORS * L::WIDTH) {
        // SAFETY: all offsets lie within those rows and that panel. A prefetch may go anywhere.
        unsafe {
            let x = product.x.add(row * inputs);
            let first = product
                .weights
                .add((panel * inputs * PANEL + column) * size);
            let mut sums = [[L::splat(0.0); VECTORS]; ROWS];
            for input in 0..inputs {
                let at = first.add(input * PANEL * size);
                for line in 0..size {
                    _mm_prefetch::<_MM_HINT_T0>(at.wrapping_add(AHEAD + 64 * line).cast());
                }
                let mut weights = [L::splat(0.0); VECTORS];
                for (vector, weight) in weights.iter_mut().enumerate() {
                    *weight = L::widen::<STORED>(at.add(vector * L::WIDTH * size));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let value = L::splat(*x.add(row * inputs + input));
                    for (sum, weight) in sums.iter_mut().zip(weights) {
                        *sum = sum.add_product(value, weight);
                    }
                }
            }
            for (offset, sums) in sums.iter().enumerate() {
                let y = product
                    .y
                    .add((row + offset) * width + panel * PANEL + column);
                for (vector, sum) in sums.iter().enumerate() {
                    sum.store(y.add(vector * L::WIDTH));
                }
            }
        }
    }
}
