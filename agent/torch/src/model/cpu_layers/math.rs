//! Arithmetic that the compiler can vectorize, with the same result for every instruction set.

use std::f32::consts::LOG2_E;

/// A sum is kept as this many partial sums.
const LANES: usize = 16;

#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left_chunks, left_rest) = left.as_chunks::<LANES>();
    let (right_chunks, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        sums = std::array::from_fn(|lane| left[lane].mul_add(right[lane], sums[lane]));
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| sums[lane] + sums[lane + 8]);
    let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    let total = (four[0] + four[2]) + (four[1] + four[3]);
    let rest = left_rest.iter().zip(right_rest);
    rest.fold(total, |sum, (left, right)| left.mul_add(*right, sum))
}

/// `e` to the power of `x`, to about one unit in the last place. `x` is first clamped, so that the
/// result is a normal number.
///
/// It splits `x` into `n * ln(2) + rest`, and returns 2ⁿ times the Taylor series at `rest`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// 1.5 × 2²³. Adding it leaves the nearest whole number in an f32's last bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const FACTORIALS: [f32; 8] = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let x = x.clamp(-87.0, 88.0);
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let rest = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let series = (FACTORIALS.iter()).fold(0.0, |sum: f32, factorial| {
        sum.mul_add(rest, factorial.recip())
    });
    // The last bits of `rounded` hold `n`, in two's complement. Shifting them past the 23 bits of
    // the mantissa puts `n` in the exponent's field, and adding the bits of 1.0 adds the exponent's
    // bias. The result is the f32 2ⁿ.
    let power_of_two = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    series * power_of_two
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_exact_to_rounding_and_keeps_nan() {
        for x in (-87_000..=88_000).map(|thousandths| thousandths as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert!(exp(f32::NAN).is_nan());
        assert!(exp(f32::NEG_INFINITY) < 1e-37 && exp(f32::INFINITY) > 1e38);
    }

    #[test]
    fn dot_takes_every_length() {
        for length in 0..50 {
            let values: Vec<_> = (1..=length).map(|value| value as f32).collect();
            let expected = length * (length + 1) * (2 * length + 1) / 6;
            assert_eq!(dot(&values, &values), expected as f32);
        }
    }
}
