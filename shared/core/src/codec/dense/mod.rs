//! Dense codecs, which send every value in fewer bits.
//!
//! A frame's payload is two bytes of header, and then the values. The first byte says whether they
//! are quantized. The second is the quantizer's own. A chunk that a quantizer cannot hold (a value
//! too large or too small for it, NaN, infinity) travels as it is, so nothing is ever clipped.
//!
//! Callers use [`DenseCodec::encode`] and [`DenseCodec::decode`]. Each codec implements
//! [`Quantizer`].

mod bf16;
mod fp16;
mod int8;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::CodecError;
use super::frame::{self, Malformed};
use crate::cluster::sanitize;
use crate::tensor::Dtype;

const QUANTIZERS: &[&dyn Quantizer] = &[&fp16::Fp16, &bf16::Bf16, &int8::Int8];

/// The size of a payload's header, in bytes.
const HEADER: usize = 2;
const UNQUANTIZED: u8 = 0;
const QUANTIZED: u8 = 1;

/// Beyond these magnitudes, f32 arithmetic on a value or on its scale would overflow.
const MAX_MAGNITUDE: f32 = 1e38;
const MIN_MAGNITUDE: f32 = 1e-33;
const MAX_F16: f32 = 65_504.0;

/// One way to store values in fewer bits. It must give the same bits on every CPU, so its loops are
/// plain, and compiled once for each instruction set.
pub trait Quantizer: Sync {
    /// The codec's name, as users type it.
    fn name(&self) -> &'static str;

    /// The size in bytes of that many quantized values.
    fn size(&self, elements: usize) -> usize;

    /// Whether it makes values of that type smaller. Others travel bare.
    fn shrinks(&self, dtype: Dtype) -> bool;

    /// Whether it uses error feedback: what it leaves out in one round is added in the next.
    fn has_feedback(&self) -> bool {
        false
    }

    /// Fills `out`, and returns a byte for the header. `None` if the values are beyond its range.
    /// With feedback, `errors` holds a bf16 for each value, which it reads and then replaces.
    fn quantize(
        &self,
        dtype: Dtype,
        values: &[u8],
        errors: &mut [u16],
        out: &mut [u8],
    ) -> Option<u8>;

    /// Fills `values` from what `quantize` wrote. `quantized` has the right size, but comes from a
    /// peer and may hold anything.
    fn dequantize(&self, dtype: Dtype, header: u8, quantized: &[u8], values: &mut [u8]);
}

/// A choice of dense codec, or of none. It is parsed from its name, and serialized as that.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum DenseCodec {
    #[default]
    None,
    Quantized(&'static dyn Quantizer),
}

impl DenseCodec {
    pub fn all() -> impl Iterator<Item = Self> {
        let quantized = QUANTIZERS.iter().copied().map(Self::Quantized);
        [Self::None].into_iter().chain(quantized)
    }

    pub(super) fn names() -> impl Iterator<Item = &'static str> {
        Self::all().map(Self::name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Quantized(quantizer) => quantizer.name(),
        }
    }

    /// Whether values of that type travel in frames. Otherwise they travel bare.
    pub fn applies_to(self, dtype: Dtype) -> bool {
        self.quantizer(dtype).is_some()
    }

    pub fn has_feedback(self) -> bool {
        match self {
            Self::None => false,
            Self::Quantized(quantizer) => quantizer.has_feedback(),
        }
    }

    /// What that many bytes of values take on the wire, if they are within the codec's range.
    pub fn wire_size(self, dtype: Dtype, bytes: usize) -> usize {
        match self.quantizer(dtype) {
            None => bytes,
            Some(quantizer) => frame::PREFIX + HEADER + quantizer.size(bytes / dtype.size()),
        }
    }

    /// Replaces `out` with the frame of `values`. For `errors`, see [`Quantizer::quantize`].
    pub fn encode(self, dtype: Dtype, values: &[u8], errors: &mut [u16], out: &mut Vec<u8>) {
        if let Some(quantizer) = self.quantizer(dtype) {
            let size = quantizer.size(values.len() / dtype.size());
            let (header, body) = frame::with_length(out, HEADER + size).split_at_mut(HEADER);
            if let Some(own_byte) = quantizer.quantize(dtype, values, errors, body) {
                header.copy_from_slice(&[QUANTIZED, own_byte]);
                return;
            }
        }
        errors.fill(0);
        frame::write(out, |payload| {
            payload.extend([UNQUANTIZED, 0]);
            payload.extend_from_slice(values);
        });
    }

    /// Fills `values` from a frame, which may hold anything.
    pub fn decode(self, dtype: Dtype, frame: &[u8], values: &mut [u8]) -> Result<(), Malformed> {
        let elements = values.len() / dtype.size();
        match (frame::payload(frame)?, self.quantizer(dtype)) {
            ([QUANTIZED, header, body @ ..], Some(quantizer))
                if body.len() == quantizer.size(elements) =>
            {
                quantizer.dequantize(dtype, *header, body, values);
            }
            ([UNQUANTIZED, _, body @ ..], _) if body.len() == values.len() => {
                values.copy_from_slice(body)
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }

    /// Fills `values` from a frame that this agent has just encoded.
    pub fn decode_own(self, dtype: Dtype, frame: &[u8], values: &mut [u8]) {
        self.decode(dtype, frame, values)
            .expect("a codec can decode its own frames");
    }

    fn quantizer(self, dtype: Dtype) -> Option<&'static dyn Quantizer> {
        match self {
            Self::None => None,
            Self::Quantized(quantizer) => quantizer.shrinks(dtype).then_some(quantizer),
        }
    }
}

/// Whether values whose largest magnitude is `largest` can be scaled safely. False for NaN.
#[inline(always)]
fn is_in_range(largest: f32, limit: f32) -> bool {
    largest == 0.0 || (MIN_MAGNITUDE..=limit).contains(&largest)
}

impl PartialEq for DenseCodec {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for DenseCodec {}

impl fmt::Debug for DenseCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for DenseCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DenseCodec {
    type Err = CodecError;

    fn from_str(text: &str) -> Result<Self, CodecError> {
        let codec = Self::all().find(|codec| codec.name() == text);
        codec.ok_or_else(|| CodecError::NoSuchDenseCodec(sanitize(text)))
    }
}

impl TryFrom<String> for DenseCodec {
    type Error = CodecError;

    fn try_from(text: String) -> Result<Self, CodecError> {
        text.parse()
    }
}

impl From<DenseCodec> for String {
    fn from(codec: DenseCodec) -> Self {
        codec.name().to_owned()
    }
}
