//! The element types, as the kernels read them. Every function is inlined, so that it takes on the
//! caller's instruction set.
//!
//! A kernel is generic over [`Element`], and is called through `for_dtype!`.

use std::ops::{Add, Mul, Sub};

/// A type in which flows are summed.
pub trait Wide:
    Element<Wide = Self>
    + Copy
    + From<f32>
    + Into<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
{
    fn nearest(value: f64) -> Self;
    fn put(self, bytes: &mut [u8]);
    fn is_finite(self) -> bool;
}

/// A stored element type, and the wider type that arithmetic on it uses.
pub trait Element {
    type Wide: Wide;
    const SIZE: usize;
    /// Reads one element from exactly `SIZE` bytes.
    fn get(bytes: &[u8]) -> Self::Wide;
}

macro_rules! wide {
    ($type:ty) => {
        impl Element for $type {
            type Wide = Self;
            const SIZE: usize = size_of::<Self>();

            #[inline(always)]
            fn get(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().unwrap_or_default())
            }
        }

        impl Wide for $type {
            #[inline(always)]
            fn nearest(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn put(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_le_bytes());
            }

            #[inline(always)]
            fn is_finite(self) -> bool {
                self.is_finite()
            }
        }
    };
}

wide!(f32);
wide!(f64);

pub struct Bf16;

impl Element for Bf16 {
    type Wide = f32;
    const SIZE: usize = 2;

    #[inline(always)]
    fn get(bytes: &[u8]) -> f32 {
        f32::from_bits(bits_of(bytes) << 16)
    }
}

pub struct F16;

impl Element for F16 {
    type Wide = f32;
    const SIZE: usize = 2;

    /// Converts without branches, so that loops over this are vectorised.
    #[inline(always)]
    fn get(bytes: &[u8]) -> f32 {
        let bits = bits_of(bytes);
        let (sign, size) = ((bits & 0x8000) << 16, bits & 0x7fff);
        let magnitude = match size {
            // Subnormals first, then infinity and NaN, and then normal numbers, whose exponent's
            // bias grows by 127 − 15.
            ..0x400 => (size as f32 / 16_777_216.0).to_bits(),
            0x7c00.. => size << 13 | 0x7f80_0000,
            _ => (size << 13) + (112 << 23),
        };
        f32::from_bits(sign | magnitude)
    }
}

#[inline(always)]
fn bits_of(bytes: &[u8]) -> u32 {
    u16::from_le_bytes(bytes.try_into().unwrap_or_default()).into()
}

/// Calls a function that is generic over [`Element`] for a `Dtype`.
macro_rules! for_dtype {
    ($dtype:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $dtype {
            $crate::tensor::Dtype::F64 => $function::<f64>($($argument),*),
            $crate::tensor::Dtype::F32 => $function::<f32>($($argument),*),
            $crate::tensor::Dtype::F16 => $function::<$crate::tensor::element::F16>($($argument),*),
            $crate::tensor::Dtype::Bf16 => $function::<$crate::tensor::element::Bf16>($($argument),*),
        }
    };
}

pub(crate) use for_dtype;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_reads_as_the_library_reads_it() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (F16::get(&bits.to_le_bytes()), half::f16::from_bits(bits));
            assert!(
                ours.to_bits() == theirs.to_f32().to_bits() || ours.is_nan() && theirs.is_nan()
            );
        }
    }
}
