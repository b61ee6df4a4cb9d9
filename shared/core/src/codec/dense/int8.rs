//! The `int8` codec: blockwise absmax quantization, with error feedback.
//!
//! A block is its scale as an f32, and then each of up to 256 values as a multiple of that scale.
//!
//! A *block* here is that group of values, and not a layer of a model. Start at [`quantize_block`].

use multiversion::multiversion;

use super::{MAX_F16, MAX_MAGNITUDE, Quantizer, is_in_range};
use crate::tensor::Dtype;
use crate::tensor::convert::{BLOCK, from_bf16, largest_magnitude, load, store, to_bf16};

const SCALE_BYTES: usize = size_of::<f32>();
const MAX_LEVEL: f32 = 127.0;
/// The most earlier error that is fed into one value, in multiples of the scale. The error of a
/// round with far larger values would otherwise drown this round's.
const MAX_FEEDBACK: f32 = 2.0;
/// 1.5 × 2²³. Adding it leaves the nearest whole number in an f32's last bits.
const ROUNDER: f32 = 12_582_912.0;

pub struct Int8;

impl Quantizer for Int8 {
    fn name(&self) -> &'static str {
        "int8"
    }

    fn size(&self, elements: usize) -> usize {
        elements + SCALE_BYTES * elements.div_ceil(BLOCK)
    }

    fn shrinks(&self, _: Dtype) -> bool {
        true
    }

    fn has_feedback(&self) -> bool {
        true
    }

    fn quantize(
        &self,
        dtype: Dtype,
        values: &[u8],
        errors: &mut [u16],
        out: &mut [u8],
    ) -> Option<u8> {
        quantize_blocks(dtype, values, errors, out).map(|()| 0)
    }

    fn dequantize(&self, dtype: Dtype, _: u8, quantized: &[u8], values: &mut [u8]) {
        dequantize_blocks(dtype, quantized, values);
    }
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
fn quantize_blocks(dtype: Dtype, values: &[u8], errors: &mut [u16], out: &mut [u8]) -> Option<()> {
    assert!(errors.len() * dtype.size() == values.len());
    let limit = if dtype == Dtype::F16 {
        MAX_F16
    } else {
        MAX_MAGNITUDE
    };
    let mut block = [0.0; BLOCK];
    let outputs = out
        .chunks_mut(SCALE_BYTES + BLOCK)
        .zip(errors.chunks_mut(BLOCK));
    for (bytes, (out, errors)) in values.chunks(BLOCK * dtype.size()).zip(outputs) {
        quantize_block(load(dtype, bytes, &mut block), limit, errors, out)?;
    }
    Some(())
}

/// Adds each value's earlier error to it, writes the block to `out`, and stores the new errors.
/// Returns `None` if a value is beyond `limit`, with or without its earlier error.
#[inline(always)]
fn quantize_block(
    values: &mut [f32],
    limit: f32,
    errors: &mut [u16],
    out: &mut [u8],
) -> Option<()> {
    let largest = largest_magnitude(values);
    if !is_in_range(largest, limit) {
        return None;
    }
    let max_error = largest * (MAX_FEEDBACK / MAX_LEVEL);
    for (value, error) in values.iter_mut().zip(&*errors) {
        *value += from_bf16(*error).max(-max_error).min(max_error);
    }

    let largest = Some(largest_magnitude(values)).filter(|largest| *largest <= limit)?;
    let scale = largest / MAX_LEVEL;
    let inverse = if largest > 0.0 {
        MAX_LEVEL / largest
    } else {
        0.0
    };
    let (scale_bytes, levels) = out.split_at_mut(SCALE_BYTES);
    scale_bytes.copy_from_slice(&scale.to_le_bytes());
    for ((value, error), level) in values.iter().zip(errors).zip(levels) {
        let rounded = value * inverse + ROUNDER;
        *level = rounded.to_bits() as u8;
        *error = to_bf16(value - (rounded - ROUNDER) * scale);
    }
    Some(())
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
fn dequantize_blocks(dtype: Dtype, quantized: &[u8], values: &mut [u8]) {
    let mut block = [0.0; BLOCK];
    let outputs = values.chunks_mut(BLOCK * dtype.size());
    for (out, quantized) in outputs.zip(quantized.chunks(SCALE_BYTES + BLOCK)) {
        let (scale, levels) = quantized.split_at(SCALE_BYTES);
        let scale = f32::from_le_bytes([scale[0], scale[1], scale[2], scale[3]]);
        for (value, level) in block.iter_mut().zip(levels) {
            *value = f32::from(level.cast_signed()) * scale;
        }
        store(dtype, &block[..levels.len()], out);
    }
}
