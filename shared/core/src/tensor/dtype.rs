//! The element types that can be averaged. All are stored little-endian.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// An element type. They are ordered widest first, as they lie in a flat buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    F64,
    F32,
    F16,
    Bf16,
}

impl Dtype {
    pub const ALL: [Self; 4] = [Self::F64, Self::F32, Self::F16, Self::Bf16];

    /// The bytes of one element.
    pub fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The type in which values of this type are summed: f64 for f64, and otherwise f32.
    pub fn widened(self) -> Self {
        self.min(Self::F32)
    }

    /// The values in `bytes`, one at a time. It is slow, and meant for explaining and checking.
    pub fn values(self, bytes: &[u8]) -> impl Iterator<Item = f64> {
        bytes.chunks_exact(self.size()).map(move |element| {
            let mut padded = [0; 8];
            padded[..element.len()].copy_from_slice(element);
            let bits = u64::from_le_bytes(padded);
            match self {
                Self::F64 => f64::from_bits(bits),
                Self::F32 => f32::from_bits(bits as u32).into(),
                Self::F16 => f16::from_bits(bits as u16).into(),
                Self::Bf16 => bf16::from_bits(bits as u16).into(),
            }
        })
    }

    /// The f32 values in `bytes`, each rounded to the nearest of this type, as torch rounds them.
    pub fn cast_from_f32(self, bytes: &[u8]) -> Vec<u8> {
        let values = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        match self {
            Self::F16 => values
                .flat_map(|value| f16::from_f32(value).to_le_bytes())
                .collect(),
            Self::Bf16 => values
                .flat_map(|value| bf16::from_f32(value).to_le_bytes())
                .collect(),
            Self::F64 | Self::F32 => self.bytes_of(values.map(f64::from)),
        }
    }

    /// The reverse of [`Self::values`], and as slow.
    pub fn bytes_of(self, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for value in values {
            match self {
                Self::F64 => bytes.extend(value.to_le_bytes()),
                Self::F32 => bytes.extend((value as f32).to_le_bytes()),
                Self::F16 => bytes.extend(f16::from_f64(value).to_le_bytes()),
                Self::Bf16 => bytes.extend(bf16::from_f64(value).to_le_bytes()),
            }
        }
        bytes
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F64 => "f64",
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}
