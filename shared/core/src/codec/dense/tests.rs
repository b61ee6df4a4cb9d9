//! Round trips through each dense codec, at the edges of its range and with error feedback.

use proptest::prelude::*;

use super::*;
use crate::tensor::convert::BLOCK;

const FP16: DenseCodec = DenseCodec::Quantized(&fp16::Fp16);
const BF16: DenseCodec = DenseCodec::Quantized(&bf16::Bf16);
const INT8: DenseCodec = DenseCodec::Quantized(&int8::Int8);
const LOSSY: [DenseCodec; 3] = [FP16, BF16, INT8];

/// The frame's size, and what comes out of it.
fn round_trip(
    codec: DenseCodec,
    dtype: Dtype,
    bytes: &[u8],
    errors: &mut [u16],
) -> (usize, Vec<f64>) {
    let (mut frame, mut back) = (Vec::new(), vec![0; bytes.len()]);
    codec.encode(dtype, bytes, errors, &mut frame);
    codec.decode(dtype, &frame, &mut back).unwrap();
    (frame.len(), dtype.values(&back).collect())
}

proptest! {
    #[test]
    fn a_value_is_off_by_half_a_step_at_most_at_any_scale(
        values in prop::collection::vec(-1.0..1.0f64, 1..700),
        exponent in -20..4i32,
    ) {
        for (codec, dtype) in LOSSY.into_iter().flat_map(|c| Dtype::ALL.map(|d| (c, d))) {
            if !codec.applies_to(dtype) {
                continue;
            }
            let bytes = dtype.bytes_of(values.iter().map(|x| x * 10f64.powi(exponent)));
            let given: Vec<_> = dtype.values(&bytes).collect();
            let (size, got) = round_trip(codec, dtype, &bytes, &mut vec![0; given.len()]);
            prop_assert_eq!(size, codec.wire_size(dtype, bytes.len()));
            for (given, got) in given.chunks(BLOCK).zip(got.chunks(BLOCK)) {
                let top = given.iter().fold(0.0, |top, x| x.abs().max(top));
                for (x, y) in given.iter().zip(got) {
                    let bound = match codec.name() {
                        "fp16" => x.abs() / 2047.0 + 10f64.powi(exponent - 11),
                        "bf16" => x.abs() / 255.0,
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
    fn any_frame_of_the_right_size_decodes_and_no_other(
        noise in prop::collection::vec(any::<u8>(), 2_403),
    ) {
        for codec in DenseCodec::all().filter(|codec| codec.applies_to(Dtype::F64)) {
            let quantized_size = codec.wire_size(Dtype::F64, 2_400) - frame::PREFIX;
            let mut values = [0; 2_400];
            for (form, size) in [(QUANTIZED, quantized_size), (UNQUANTIZED, HEADER + 2_400)] {
                let mut decode = |form: u8, size: usize| {
                    let mut bytes = Vec::new();
                    frame::write(&mut bytes, |out| out.extend([&[form], &noise[1..size]].concat()));
                    codec.decode(Dtype::F64, &bytes, &mut values)
                };
                prop_assert_eq!(decode(form, size), Ok(()));
                for (form, size) in [(form, size - 1), (form, size + 1), (7, size)] {
                    prop_assert_eq!(decode(form, size), Err(Malformed));
                }
            }
            prop_assert_eq!(&values, &noise[HEADER..][..2_400]);
        }
    }
}

#[test]
fn what_a_codec_cannot_hold_travels_as_it_is() {
    let cases = [
        (FP16, Dtype::F32, [1.1, 65_520.0]),
        (BF16, Dtype::F32, [1.1, f32::MAX.into()]),
        (INT8, Dtype::F32, [1.1, f32::MIN.into()]),
        (INT8, Dtype::F16, [1.1, f64::INFINITY]),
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
    let sent = (0..1_000).map(|_| round_trip(INT8, Dtype::F32, &bytes, &mut errors).1[1]);
    let total: f64 = sent.sum();
    assert!((total - 0.3).abs() < 0.01, "{total}");
}

#[test]
fn the_error_of_large_values_does_not_drown_small_ones() {
    let mut errors = [0; 2];
    round_trip(
        INT8,
        Dtype::F32,
        &Dtype::F32.bytes_of([1e9, 3e6]),
        &mut errors,
    );
    let (_, got) = round_trip(
        INT8,
        Dtype::F32,
        &Dtype::F32.bytes_of([1.0, 0.5]),
        &mut errors,
    );
    assert!((got[1] - 0.5).abs() < 2.6 / 127.0, "{got:?}");
}
