//! Codecs: how a chunk of values is made smaller for the wire.
//!
//! A *frame* is a header and a payload. A chunk that its codec cannot hold (a value too large or
//! too small for it, NaN, infinity) travels as it is, so nothing is ever clipped. As in `mean`,
//! the loops are plain and compiled for each instruction set, and every version gives the same bits.

use std::fmt;
use std::str::FromStr;

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::Dtype;
use super::convert::{BLOCK, from_brain, largest, load, store, to_brain};
use crate::cluster::clean;

/// The first byte says whether the payload is packed. The second is `fp16`'s shift.
pub const FRAME_HEADER: usize = 2;
const AS_IT_IS: u8 = 0;
const PACKED: u8 = 1;

/// Beyond these, f32 arithmetic on a value or on its scale would overflow.
const LARGEST: f32 = 1e38;
const SMALLEST: f32 = 1e-33;
const LARGEST_HALF: f32 = 65_504.0;
/// An `int8` block is its step as an f32, and then each value as a number of steps.
const STEPS: f32 = 127.0;
/// The most steps of earlier error that are fed into one value. Error from a round of far larger
/// values would otherwise drown this one's.
const MAX_FEEDBACK: f32 = 2.0;
/// Adding this leaves the nearest whole number in an f32's last bits.
const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    #[default]
    None,
    Fp16,
    Bf16,
    Int8,
    /// One of a later version. No member here has it.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("there is no codec \"{0}\": choose none, fp16, bf16 or int8")]
pub struct NoSuchCodec(String);

impl Codec {
    pub const ALL: [Self; 4] = [Self::None, Self::Fp16, Self::Bf16, Self::Int8];

    /// Whether values of that type travel in frames. Those that it would not shrink travel bare.
    pub fn packs(self, dtype: Dtype) -> bool {
        match self {
            Self::None | Self::Unknown => false,
            Self::Fp16 | Self::Bf16 => dtype.size() > 2,
            Self::Int8 => true,
        }
    }

    pub fn has_feedback(self) -> bool {
        self == Self::Int8
    }

    /// What that many bytes of values take on the wire, if they are within the codec's range.
    pub fn wire_size(self, dtype: Dtype, bytes: usize) -> usize {
        let elements = bytes / dtype.size();
        match self {
            _ if !self.packs(dtype) => bytes,
            Self::Int8 => FRAME_HEADER + elements + 4 * elements.div_ceil(BLOCK),
            _ => FRAME_HEADER + 2 * elements,
        }
    }

    /// The size of the frame that starts with `header`, and stands for that many bytes of values.
    pub fn frame_size(self, header: [u8; FRAME_HEADER], dtype: Dtype, bytes: usize) -> usize {
        match header[0] {
            PACKED => self.wire_size(dtype, bytes),
            _ => FRAME_HEADER + bytes,
        }
    }

    /// Replaces `frame`. `errors` has an entry for each value: what earlier frames left out of it,
    /// and afterwards what this one does. Only a codec with feedback uses them.
    pub fn encode(self, dtype: Dtype, values: &[u8], errors: &mut [u16], frame: &mut Vec<u8>) {
        assert!(self.packs(dtype));
        frame.resize(self.wire_size(dtype, values.len()), 0);
        match pack(self, dtype, values, errors, &mut frame[FRAME_HEADER..]) {
            Some(shift) => frame[..FRAME_HEADER].copy_from_slice(&[PACKED, shift]),
            None => {
                errors.fill(0);
                frame.clear();
                frame.extend_from_slice(&[AS_IT_IS, 0]);
                frame.extend_from_slice(values);
            }
        }
    }

    /// `frame` must be as long as [`Self::frame_size`] says, and may hold anything.
    pub fn decode(self, dtype: Dtype, frame: &[u8], values: &mut [u8]) {
        let header = [frame[0], frame[1]];
        assert!(frame.len() == self.frame_size(header, dtype, values.len()));
        match header {
            [PACKED, shift] => unpack(self, dtype, shift, &frame[FRAME_HEADER..], values),
            _ => values.copy_from_slice(&frame[FRAME_HEADER..]),
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Unknown => "unknown",
        })
    }
}

impl FromStr for Codec {
    type Err = NoSuchCodec;

    fn from_str(text: &str) -> Result<Self, NoSuchCodec> {
        let named = |codec: &Self| codec.to_string() == text;
        (Self::ALL.into_iter().find(named)).ok_or_else(|| NoSuchCodec(clean(text)))
    }
}

/// Returns the header's shift, or `None` if the values are beyond the codec's range.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
fn pack(
    codec: Codec,
    dtype: Dtype,
    values: &[u8],
    errors: &mut [u16],
    out: &mut [u8],
) -> Option<u8> {
    let blocks = || values.chunks(BLOCK * dtype.size());
    let mut block = [0.0; BLOCK];
    if codec == Codec::Int8 {
        assert!(errors.len() * dtype.size() == values.len());
        let limit = if dtype == Dtype::F16 {
            LARGEST_HALF
        } else {
            LARGEST
        };
        let places = out.chunks_mut(4 + BLOCK).zip(errors.chunks_mut(BLOCK));
        for (bytes, (out, errors)) in blocks().zip(places) {
            quantise(load(dtype, bytes, &mut block), limit, errors, out)?;
        }
        return Some(0);
    }
    let mut top = 0.0;
    for bytes in blocks() {
        top = largest(&[top, largest(load(dtype, bytes, &mut block))]);
    }
    let (narrow, shift) = match codec {
        // Small values are moved up into the range in which fp16 has all its digits.
        Codec::Fp16 if within(top, LARGEST_HALF) => {
            let exponent = (top.to_bits() >> 23) as i32 - 127;
            (Dtype::F16, (14 - exponent).clamp(0, 126) as u8)
        }
        Codec::Bf16 if within(top, LARGEST) => (Dtype::Bf16, 0),
        _ => return None,
    };
    let factor = power_of_two(shift.into());
    for (bytes, out) in blocks().zip(out.chunks_mut(2 * BLOCK)) {
        let block = load(dtype, bytes, &mut block);
        block.iter_mut().for_each(|value| *value *= factor);
        store(narrow, block, out);
    }
    Some(shift)
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
fn unpack(codec: Codec, dtype: Dtype, shift: u8, packed: &[u8], values: &mut [u8]) {
    let blocks = values.chunks_mut(BLOCK * dtype.size());
    let mut block = [0.0; BLOCK];
    if codec == Codec::Int8 {
        for (out, packed) in blocks.zip(packed.chunks(4 + BLOCK)) {
            let (step, counts) = packed.split_at(4);
            let step = f32::from_le_bytes([step[0], step[1], step[2], step[3]]);
            for (value, count) in block.iter_mut().zip(counts) {
                *value = f32::from(count.cast_signed()) * step;
            }
            store(dtype, &block[..counts.len()], out);
        }
        return;
    }
    let narrow = if codec == Codec::Fp16 {
        Dtype::F16
    } else {
        Dtype::Bf16
    };
    let factor = power_of_two(-i32::from(shift.min(126)));
    for (out, packed) in blocks.zip(packed.chunks(2 * BLOCK)) {
        let block = load(narrow, packed, &mut block);
        block.iter_mut().for_each(|value| *value *= factor);
        store(dtype, block, out);
    }
}

#[inline(always)]
fn quantise(values: &mut [f32], limit: f32, errors: &mut [u16], out: &mut [u8]) -> Option<()> {
    let top = largest(values);
    within(top, limit).then_some(())?;
    let most = top * (MAX_FEEDBACK / STEPS);
    for (value, error) in values.iter_mut().zip(&*errors) {
        *value += from_brain(*error).max(-most).min(most);
    }
    let top = largest(values);
    (top <= limit).then_some(())?;
    let (step, inverse) = (top / STEPS, if top > 0.0 { STEPS / top } else { 0.0 });
    let (head, counts) = out.split_at_mut(4);
    head.copy_from_slice(&step.to_le_bytes());
    for ((value, error), count) in values.iter().zip(errors).zip(counts) {
        let rounded = value * inverse + ROUNDER;
        *count = rounded.to_bits() as u8;
        *error = to_brain(value - (rounded - ROUNDER) * step);
    }
    Some(())
}

/// False for NaN.
#[inline(always)]
fn within(top: f32, limit: f32) -> bool {
    top == 0.0 || (SMALLEST..=limit).contains(&top)
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LOSSY: [Codec; 3] = [Codec::Fp16, Codec::Bf16, Codec::Int8];

    /// The frame's size, and what comes out of it.
    fn round_trip(
        codec: Codec,
        dtype: Dtype,
        bytes: &[u8],
        errors: &mut [u16],
    ) -> (usize, Vec<f64>) {
        let (mut frame, mut back) = (Vec::new(), vec![0; bytes.len()]);
        codec.encode(dtype, bytes, errors, &mut frame);
        codec.decode(dtype, &frame, &mut back);
        (frame.len(), dtype.values(&back).collect())
    }

    proptest! {
        #[test]
        fn a_value_is_off_by_half_a_step_at_most_at_any_scale(
            values in prop::collection::vec(-1.0..1.0f64, 1..700),
            exponent in -20..4i32,
        ) {
            for (codec, dtype) in LOSSY.into_iter().flat_map(|c| Dtype::ALL.map(|d| (c, d))) {
                if !codec.packs(dtype) {
                    continue;
                }
                let bytes = dtype.bytes_of(values.iter().map(|x| x * 10f64.powi(exponent)));
                let given: Vec<_> = dtype.values(&bytes).collect();
                let (size, got) = round_trip(codec, dtype, &bytes, &mut vec![0; given.len()]);
                prop_assert_eq!(size, codec.wire_size(dtype, bytes.len()));
                for (given, got) in given.chunks(BLOCK).zip(got.chunks(BLOCK)) {
                    let top = given.iter().fold(0.0, |top, x| x.abs().max(top));
                    for (x, y) in given.iter().zip(got) {
                        let bound = match codec {
                            Codec::Fp16 => x.abs() / 2047.0 + 10f64.powi(exponent - 11),
                            Codec::Bf16 => x.abs() / 255.0,
                            // Rounding to a 16-bit type at most doubles the error.
                            _ if dtype.size() == 2 => top / 126.0,
                            _ => top / 253.0,
                        };
                        prop_assert!((x - y).abs() <= bound, "{codec} {dtype}: {y} for {x}");
                    }
                }
            }
        }

        #[test]
        fn any_frame_of_the_right_size_decodes(noise in prop::collection::vec(any::<u8>(), 2_402)) {
            for (codec, form) in LOSSY.into_iter().flat_map(|c| [(c, 0), (c, 1), (c, 7)]) {
                let size = codec.frame_size([form, noise[1]], Dtype::F64, 2_400);
                let frame = [&[form], &noise[1..size]].concat();
                let mut values = [0; 2_400];
                codec.decode(Dtype::F64, &frame, &mut values);
                prop_assert!(form == PACKED || values == frame[FRAME_HEADER..]);
            }
        }
    }

    #[test]
    fn what_a_codec_cannot_hold_travels_as_it_is() {
        let cases = [
            (Codec::Fp16, Dtype::F32, [1.1, 65_520.0]),
            (Codec::Bf16, Dtype::F32, [1.1, f32::MAX.into()]),
            (Codec::Int8, Dtype::F32, [1.1, f32::MIN.into()]),
            (Codec::Int8, Dtype::F16, [1.1, f64::INFINITY]),
        ];
        let doubles = [[1.1, 1e300], [1e-300, 0.0], [1.1, f64::NAN]];
        let doubles = LOSSY
            .into_iter()
            .flat_map(|c| doubles.map(|x| (c, Dtype::F64, x)));
        for (codec, dtype, values) in cases.into_iter().chain(doubles) {
            let bytes = dtype.bytes_of(values);
            let (_, got) = round_trip(codec, dtype, &bytes, &mut [0; 2]);
            assert_eq!(dtype.bytes_of(got), bytes, "{codec} {dtype} {values:?}");
        }
    }

    #[test]
    fn feedback_delivers_a_value_far_below_one_step() {
        let bytes = Dtype::F32.bytes_of([1.0, 0.0003]);
        let mut errors = [0; 2];
        let sent =
            (0..1_000).map(|_| round_trip(Codec::Int8, Dtype::F32, &bytes, &mut errors).1[1]);
        let total: f64 = sent.sum();
        assert!((total - 0.3).abs() < 0.01, "{total}");
    }

    #[test]
    fn the_error_of_large_values_does_not_drown_small_ones() {
        let mut errors = [0; 2];
        round_trip(
            Codec::Int8,
            Dtype::F32,
            &Dtype::F32.bytes_of([1e9, 3e6]),
            &mut errors,
        );
        let (_, got) = round_trip(
            Codec::Int8,
            Dtype::F32,
            &Dtype::F32.bytes_of([1.0, 0.5]),
            &mut errors,
        );
        assert!((got[1] - 0.5).abs() < 2.6 / 127.0, "{got:?}");
    }
}
