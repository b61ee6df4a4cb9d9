//! Converts blocks of any element type to f32, and back. The functions on one block are inlined, so
//! that they take on the caller's instruction set.
//!
//! [`load`] and [`store`] convert one block, which here is a run of up to [`BLOCK`] values.

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use super::Dtype;

/// The most values in a block. It is also how many share a scale in `int8`, so part of the format.
pub const BLOCK: usize = 256;

/// The largest magnitude among `values`, or NaN if there is one.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
pub fn largest_magnitude_of(dtype: Dtype, values: &[u8]) -> f32 {
    let mut block = [0.0; BLOCK];
    let mut largest = 0.0;
    for bytes in values.chunks(BLOCK * dtype.size()) {
        largest = largest_magnitude(&[largest, largest_magnitude(load(dtype, bytes, &mut block))]);
    }
    largest
}

/// Writes each of `values`, multiplied by `factor`, to `out` as the type `to`.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
pub fn convert_scaled(from: Dtype, values: &[u8], factor: f32, to: Dtype, out: &mut [u8]) {
    let mut block = [0.0; BLOCK];
    let outputs = out.chunks_mut(BLOCK * to.size());
    for (bytes, out) in values.chunks(BLOCK * from.size()).zip(outputs) {
        let block = load(from, bytes, &mut block);
        block.iter_mut().for_each(|value| *value *= factor);
        store(to, block, out);
    }
}

/// Converts `bytes` to f32 in `block`. An f64 that is too small for an f32 becomes the smallest
/// subnormal f32, so that it is not taken for zero.
#[inline(always)]
pub fn load<'a>(dtype: Dtype, bytes: &[u8], block: &'a mut [f32; BLOCK]) -> &'a mut [f32] {
    let block = &mut block[..bytes.len() / dtype.size()];
    match dtype {
        Dtype::F64 => {
            for (value, element) in block.iter_mut().zip(bytes.as_chunks().0) {
                let wide = f64::from_le_bytes(*element);
                let vanishes = (wide != 0.0) & (wide as f32 == 0.0);
                *value = f32::from_bits((wide as f32).to_bits() | u32::from(vanishes));
            }
        }
        Dtype::F32 => {
            for (value, element) in block.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_le_bytes(*element);
            }
        }
        Dtype::Bf16 => {
            for (value, element) in block.iter_mut().zip(bytes.as_chunks().0) {
                *value = from_bf16(u16::from_le_bytes(*element));
            }
        }
        Dtype::F16 => {
            let mut halves = [f16::ZERO; BLOCK];
            for (half, element) in halves.iter_mut().zip(bytes.as_chunks().0) {
                *half = f16::from_le_bytes(*element);
            }
            halves[..block.len()].convert_to_f32_slice(block);
        }
    }
    block
}

/// Converts `block` to `dtype` in `bytes`.
#[inline(always)]
pub fn store(dtype: Dtype, block: &[f32], bytes: &mut [u8]) {
    match dtype {
        Dtype::F64 => {
            for (value, element) in block.iter().zip(bytes.as_chunks_mut().0) {
                *element = f64::from(*value).to_le_bytes();
            }
        }
        Dtype::F32 => {
            for (value, element) in block.iter().zip(bytes.as_chunks_mut().0) {
                *element = value.to_le_bytes();
            }
        }
        Dtype::Bf16 => {
            for (value, element) in block.iter().zip(bytes.as_chunks_mut().0) {
                *element = to_bf16(*value).to_le_bytes();
            }
        }
        Dtype::F16 => {
            let mut halves = [f16::ZERO; BLOCK];
            halves[..block.len()].convert_from_f32_slice(block);
            for (half, element) in halves.iter().zip(bytes.as_chunks_mut().0) {
                *element = half.to_le_bytes();
            }
        }
    }
}

/// The largest magnitude, or NaN if there is one. Magnitudes are ordered as their bits are.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    let magnitudes = values.iter().map(|value| value.abs().to_bits());
    f32::from_bits(magnitudes.fold(0, u32::max))
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to the nearest bf16, ties to even.
#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16
}
