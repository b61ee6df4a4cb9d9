//! Blocks of any element type as f32, and back. All is inlined, so that it takes on the caller's
//! instruction set.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Dtype;

/// The most values in a block. It is also how many share a step in `int8`, so part of the format.
pub(super) const BLOCK: usize = 256;

/// An f64 that is too small for an f32 becomes the smallest one, so that it is not taken for zero.
#[inline(always)]
pub(super) fn load<'a>(dtype: Dtype, bytes: &[u8], block: &'a mut [f32; BLOCK]) -> &'a mut [f32] {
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
                *value = from_brain(u16::from_le_bytes(*element));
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

#[inline(always)]
pub(super) fn store(dtype: Dtype, block: &[f32], bytes: &mut [u8]) {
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
                *element = to_brain(*value).to_le_bytes();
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
pub(super) fn largest(values: &[f32]) -> f32 {
    let magnitudes = values.iter().map(|value| value.abs().to_bits());
    f32::from_bits(magnitudes.fold(0, u32::max))
}

#[inline(always)]
pub(super) fn from_brain(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// To the nearest bf16, ties to even.
#[inline(always)]
pub(super) fn to_brain(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16
}
