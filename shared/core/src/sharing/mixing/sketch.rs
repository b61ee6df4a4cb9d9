//! Count sketches of tensors: a few sums with random signs. The distance between two members'
//! sketches estimates that between their tensors, as a root mean square over the values.
//!
//! Start at [`sketch`].

use multiversion::multiversion;

use crate::cluster::StableRng;
use crate::tensor::element::{Element, for_dtype};
use crate::tensor::{Chunk, Dtype};

/// The size of a sketch. With this many sums, a distance is right to about an eighth.
const SUMS: usize = 32;

pub type Sketch = [f32; SUMS];

/// Sketches `values`. The error is the offset of the first value that is not finite.
pub fn sketch(chunks: &[Chunk], values: &[u8]) -> Result<Sketch, usize> {
    let mut total = [0.0; SUMS];
    for Chunk { dtype, range } in chunks {
        let values = &values[range.clone()];
        let sums = sums(*dtype, values, StableRng::new(0, range.start as u64));
        if !sums.iter().all(|sum| sum.is_finite())
            && let Some(index) = dtype.values(values).position(|value| !value.is_finite())
        {
            return Err(range.start + index * dtype.size());
        }
        total = std::array::from_fn(|index| total[index] + sums[index]);
    }
    let scale = (chunks.iter().map(Chunk::elements).sum::<usize>() as f64).sqrt();
    Ok(total.map(|sum| (sum / scale) as f32))
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
fn sums(dtype: Dtype, values: &[u8], rng: StableRng) -> [f64; SUMS] {
    for_dtype!(dtype, signed_sums(values, rng))
}

#[inline(always)]
fn signed_sums<T: Element>(values: &[u8], mut rng: StableRng) -> [f64; SUMS] {
    let mut sums = [T::Wide::from(0.0); SUMS];
    let rows = values.chunks_exact(SUMS * T::SIZE);
    let mut last = [0; SUMS * 8];
    last[..rows.remainder().len()].copy_from_slice(rows.remainder());
    for row in rows {
        add_row::<T>(&mut sums, row, rng.bits() as u32);
    }
    add_row::<T>(&mut sums, &last[..SUMS * T::SIZE], rng.bits() as u32);
    sums.map(Into::into)
}

#[inline(always)]
fn add_row<T: Element>(sums: &mut [T::Wide; SUMS], row: &[u8], signs: u32) {
    for (index, sum) in sums.iter_mut().enumerate() {
        let sign = f32::from_bits(1f32.to_bits() | (signs << index & 1 << 31));
        *sum = *sum + T::Wide::from(sign) * T::get(&row[index * T::SIZE..][..T::SIZE]);
    }
}
