//! The `bf16` codec: each value is rounded to the nearest bfloat16.

use super::{MAX_MAGNITUDE, Quantizer, is_in_range};
use crate::tensor::Dtype;
use crate::tensor::convert::{convert_scaled, largest_magnitude_of};

pub struct Bf16;

impl Quantizer for Bf16 {
    fn name(&self) -> &'static str {
        "bf16"
    }

    fn size(&self, elements: usize) -> usize {
        2 * elements
    }

    fn shrinks(&self, dtype: Dtype) -> bool {
        dtype.size() > 2
    }

    fn quantize(&self, dtype: Dtype, values: &[u8], _: &mut [u16], out: &mut [u8]) -> Option<u8> {
        if !is_in_range(largest_magnitude_of(dtype, values), MAX_MAGNITUDE) {
            return None;
        }
        convert_scaled(dtype, values, 1.0, Dtype::Bf16, out);
        Some(0)
    }

    fn dequantize(&self, dtype: Dtype, _: u8, quantized: &[u8], values: &mut [u8]) {
        convert_scaled(Dtype::Bf16, quantized, 1.0, dtype, values);
    }
}
