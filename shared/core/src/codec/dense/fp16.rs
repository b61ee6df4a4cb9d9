//! The `fp16` codec. A chunk is first scaled up by a power of two, which the header holds, so that
//! small values such as gradients keep all of fp16's digits.

use super::{MAX_F16, Quantizer, is_in_range};
use crate::tensor::Dtype;
use crate::tensor::convert::{convert_scaled, largest_magnitude_of};

/// The largest value of a chunk is given this exponent, which is one below fp16's largest.
const TARGET_EXPONENT: i32 = 14;
/// The largest power of two that a chunk is scaled by. Its inverse is still a normal f32.
const MAX_SHIFT: u8 = 126;
const F32_EXPONENT_BIAS: i32 = 127;
const F32_MANTISSA_BITS: u32 = 23;

pub struct Fp16;

impl Quantizer for Fp16 {
    fn name(&self) -> &'static str {
        "fp16"
    }

    fn size(&self, elements: usize) -> usize {
        2 * elements
    }

    fn shrinks(&self, dtype: Dtype) -> bool {
        dtype.size() > 2
    }

    fn quantize(&self, dtype: Dtype, values: &[u8], _: &mut [u16], out: &mut [u8]) -> Option<u8> {
        let largest = largest_magnitude_of(dtype, values);
        if !is_in_range(largest, MAX_F16) {
            return None;
        }
        let exponent = (largest.to_bits() >> F32_MANTISSA_BITS) as i32 - F32_EXPONENT_BIAS;
        let shift = (TARGET_EXPONENT - exponent).clamp(0, MAX_SHIFT.into());
        convert_scaled(dtype, values, power_of_two(shift), Dtype::F16, out);
        Some(shift as u8)
    }

    fn dequantize(&self, dtype: Dtype, shift: u8, quantized: &[u8], values: &mut [u8]) {
        let factor = power_of_two(-i32::from(shift.min(MAX_SHIFT)));
        convert_scaled(Dtype::F16, quantized, factor, dtype, values);
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((F32_EXPONENT_BIAS + exponent) as u32) << F32_MANTISSA_BITS)
}
