//! The weighted mean: summed in member order in a wider type, and rounded once.
//!
//! The loops are plain, and compiled once for each instruction set named below; the best that the
//! processor has is chosen at run time. Every version gives the same bits.
//!
//! Start at [`weighted_mean`].

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use super::Dtype;
use super::convert::{from_bf16, to_bf16};

/// How many elements are summed at a time: few enough for the sums to stay in the first-level
/// cache.
const BLOCK: usize = 512;

/// Positive weights, scaled so that no product or sum of finite values can overflow.
#[derive(Debug)]
pub struct Weights {
    scaled: Vec<f64>,
    /// The sum of `scaled`, and its rounding error.
    total: (f64, f64),
}

impl Weights {
    /// Returns `None` unless there is a weight, and all are finite and above 0.
    pub fn new(weights: &[f64]) -> Option<Self> {
        if !weights
            .iter()
            .all(|weight| weight.is_finite() && *weight > 0.0)
        {
            return None;
        }
        let largest = weights.iter().copied().reduce(f64::max)?;
        // Powers of two scale exactly. It takes two steps because one factor may not be finite.
        let exponent = (largest.to_bits() >> 52) as i64 - 1023;
        let shift = -exponent - 2 - i64::from(weights.len().next_power_of_two().ilog2());
        let power = |shift: i64| f64::from_bits(((1023 + shift) as u64) << 52);
        let scale = |weight: &f64| weight * power(shift / 2) * power(shift - shift / 2);
        let scaled: Vec<_> = weights.iter().map(scale).collect();
        let total = scaled.iter().fold((0.0, 0.0), |(sum, lost), &weight| {
            let (sum, error) = two_sum(sum, weight);
            (sum, lost + error)
        });
        Some(Self { scaled, total })
    }
}

/// The first NaN or infinity of the first part that has one.
#[derive(Debug, PartialEq)]
pub struct NotFinite {
    pub part: usize,
    /// The value's offset from the start of the part, in bytes.
    pub offset: usize,
    pub value: f64,
}

/// Writes sum(w·x) / sum(w) to `out`. There is one part for each weight, each as long as `out`.
pub fn weighted_mean(
    dtype: Dtype,
    parts: &[&[u8]],
    weights: &Weights,
    out: &mut [u8],
) -> Result<(), NotFinite> {
    assert!(parts.len() == weights.scaled.len() && parts.iter().all(|p| p.len() == out.len()));
    if mean_is_finite(dtype, parts, weights, out) {
        return Ok(());
    }
    // The sums show at no cost that some part is bad. Only then is the value searched for.
    let fault = parts.iter().enumerate().find_map(|(part, bytes)| {
        let (index, value) = dtype
            .values(bytes)
            .enumerate()
            .find(|(_, x)| !x.is_finite())?;
        Some(NotFinite {
            part,
            offset: index * dtype.size(),
            value,
        })
    });
    Err(fault.unwrap_or(NotFinite {
        part: 0,
        offset: 0,
        value: f64::NAN,
    }))
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
/// Writes the mean to `out`, and returns whether all the sums were finite.
fn mean_is_finite(dtype: Dtype, parts: &[&[u8]], weights: &Weights, out: &mut [u8]) -> bool {
    match dtype {
        Dtype::F64 => mean_of_doubles(parts, weights, out),
        Dtype::F32 => mean_of::<AsF32>(parts, weights, out),
        Dtype::F16 => mean_of::<AsF16>(parts, weights, out),
        Dtype::Bf16 => mean_of::<AsBf16>(parts, weights, out),
    }
}

/// A type narrower than f64. The methods are inlined so that they take on the caller's
/// instruction set.
trait Narrow {
    const SIZE: usize;
    fn accumulate(sums: &mut [f64], weight: f64, bytes: &[u8]);
    fn round(means: &[f64], out: &mut [u8]);
}

/// As `mean_is_finite`, for a type whose sums fit an f64.
#[inline(always)]
fn mean_of<T: Narrow>(parts: &[&[u8]], weights: &Weights, out: &mut [u8]) -> bool {
    let total = weights.total.0;
    // Dividing by a power of two equals multiplying by its inverse, which is several times quicker.
    let inverse = (total.to_bits() << 12 == 0).then_some(1.0 / total);
    let mut finite = true;
    let mut sums = [0.0; BLOCK];
    for (index, out) in out.chunks_mut(BLOCK * T::SIZE).enumerate() {
        let sums = &mut sums[..out.len() / T::SIZE];
        // Starting from -0 keeps the sign of a mean of zeros.
        sums.fill(-0.0);
        for (part, &weight) in parts.iter().zip(&weights.scaled) {
            T::accumulate(sums, weight, &part[index * BLOCK * T::SIZE..][..out.len()]);
        }
        finite &= sums.iter().fold(true, |all, sum| all & sum.is_finite());
        match inverse {
            Some(inverse) => sums.iter_mut().for_each(|sum| *sum *= inverse),
            None => sums.iter_mut().for_each(|sum| *sum /= total),
        }
        T::round(sums, out);
    }
    finite
}

struct AsF32;

impl Narrow for AsF32 {
    const SIZE: usize = 4;

    #[inline(always)]
    fn accumulate(sums: &mut [f64], weight: f64, bytes: &[u8]) {
        for (sum, element) in sums.iter_mut().zip(bytes.as_chunks().0) {
            *sum += weight * f64::from(f32::from_le_bytes(*element));
        }
    }

    #[inline(always)]
    fn round(means: &[f64], out: &mut [u8]) {
        for (mean, element) in means.iter().zip(out.as_chunks_mut().0) {
            *element = (*mean as f32).to_le_bytes();
        }
    }
}

struct AsBf16;

impl Narrow for AsBf16 {
    const SIZE: usize = 2;

    #[inline(always)]
    fn accumulate(sums: &mut [f64], weight: f64, bytes: &[u8]) {
        for (sum, element) in sums.iter_mut().zip(bytes.as_chunks().0) {
            *sum += weight * f64::from(from_bf16(u16::from_le_bytes(*element)));
        }
    }

    #[inline(always)]
    fn round(means: &[f64], out: &mut [u8]) {
        for (mean, element) in means.iter().zip(out.as_chunks_mut().0) {
            *element = to_bf16(round_to_odd(*mean)).to_le_bytes();
        }
    }
}

/// Converts through the `half` crate's slice routines, which use the processor's own instructions.
struct AsF16;

impl Narrow for AsF16 {
    const SIZE: usize = 2;

    #[inline(always)]
    fn accumulate(sums: &mut [f64], weight: f64, bytes: &[u8]) {
        let (mut halves, mut singles) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
        for (half, element) in halves.iter_mut().zip(bytes.as_chunks().0) {
            *half = f16::from_le_bytes(*element);
        }
        halves.convert_to_f32_slice(&mut singles);
        for (sum, single) in sums.iter_mut().zip(&singles) {
            *sum += weight * f64::from(*single);
        }
    }

    #[inline(always)]
    fn round(means: &[f64], out: &mut [u8]) {
        let (mut halves, mut singles) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
        for (single, mean) in singles.iter_mut().zip(means) {
            *single = round_to_odd(*mean);
        }
        halves.convert_from_f32_slice(&singles);
        for (half, element) in halves.iter().zip(out.as_chunks_mut().0) {
            *element = half.to_le_bytes();
        }
    }
}

/// Truncates, and sets the last bit if anything was lost. Rounding this to a 16-bit type gives
/// what rounding `value` directly would, where going through the nearest f32 would round twice.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let back = f64::from(nearest);
    let truncated = nearest
        .to_bits()
        .wrapping_sub(u32::from(back.abs() > value.abs()));
    f32::from_bits(truncated | u32::from(back != value))
}

/// As `mean_is_finite`, for f64. There is no wider type, so this uses compensated summation: each
/// sum is kept with its rounding error.
#[inline(always)]
fn mean_of_doubles(parts: &[&[u8]], weights: &Weights, out: &mut [u8]) -> bool {
    let (total, total_lost) = weights.total;
    let mut finite = true;
    for (index, out) in out.chunks_mut(BLOCK * 8).enumerate() {
        let (mut sums, mut lost) = ([0.0; BLOCK], [0.0; BLOCK]);
        for (part, &weight) in parts.iter().zip(&weights.scaled) {
            let elements = part[index * BLOCK * 8..][..out.len()].as_chunks().0;
            for ((sum, lost), element) in sums.iter_mut().zip(&mut lost).zip(elements) {
                let value = f64::from_le_bytes(*element);
                let product = weight * value;
                let (next, error) = two_sum(*sum, product);
                *sum = next;
                *lost += error + weight.mul_add(value, -product);
            }
        }
        finite &= sums.iter().fold(true, |all, sum| all & sum.is_finite());
        for ((sum, lost), element) in sums.iter().zip(&lost).zip(out.as_chunks_mut().0) {
            let guess = (sum / total).clamp(f64::MIN, f64::MAX);
            let rest = (-guess).mul_add(total, *sum) + lost - guess * total_lost;
            *element = (guess + rest / total)
                .clamp(f64::MIN, f64::MAX)
                .to_le_bytes();
        }
    }
    finite
}

/// The rounded sum, and its exact error.
#[inline(always)]
fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let of_b = sum - a;
    (sum, (a - (sum - of_b)) + (b - of_b))
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use proptest::prelude::*;

    use super::*;

    fn mean(dtype: Dtype, members: &[(f64, Vec<f64>)]) -> Result<Vec<f64>, NotFinite> {
        let parts: Vec<_> = members
            .iter()
            .map(|(_, values)| dtype.bytes_of(values.iter().copied()))
            .collect();
        let parts: Vec<_> = parts.iter().map(Vec::as_slice).collect();
        let weights: Vec<_> = members.iter().map(|(weight, _)| *weight).collect();
        let mut out = vec![0; parts[0].len()];
        weighted_mean(dtype, &parts, &Weights::new(&weights).unwrap(), &mut out)?;
        Ok(dtype.values(&out).collect())
    }

    proptest! {
        /// Small whole numbers make the true mean a ratio of two exact integers.
        #[test]
        fn the_result_is_the_nearest_value_to_the_true_mean(
            members in prop::collection::vec(
                (1..1000i32, prop::collection::vec(-250..250i32, BLOCK + 7)), 1..6),
        ) {
            let floats = |values: &[i32]| values.iter().map(|&x| f64::from(x)).collect();
            let given: Vec<_> = members.iter().map(|(w, x)| (f64::from(*w), floats(x))).collect();
            let total: i32 = members.iter().map(|(weight, _)| weight).sum();
            for (dtype, digits) in Dtype::ALL.into_iter().zip([53, 24, 11, 8]) {
                for (index, got) in mean(dtype, &given).unwrap().into_iter().enumerate() {
                    let sum: i32 = members.iter().map(|(w, x)| w * x[index]).sum();
                    let exact = f64::from(sum) / f64::from(total);
                    let half_ulp = (exact.abs().log2().floor() - f64::from(digits)).exp2();
                    prop_assert!((got - exact).abs() <= half_ulp, "{dtype}: {got} for {exact}");
                }
            }
        }
    }

    #[test]
    fn a_sixteen_bit_result_is_rounded_once() {
        // The mean is a hair above the midpoint of two neighbours: too little for an f32 to hold.
        for (dtype, ulp) in [(Dtype::Bf16, 2f64.powi(-7)), (Dtype::F16, 2f64.powi(-10))] {
            let members = [(1.0, vec![1.0]), (1.0 + 1e-9, vec![1.0 + ulp])];
            assert_eq!(mean(dtype, &members), Ok(vec![1.0 + ulp]));
        }
    }

    #[test]
    fn doubles_survive_cancellation() {
        let members = [1e30, 3.0, -1e30].map(|value| (1.0, vec![value]));
        assert_eq!(mean(Dtype::F64, &members), Ok(vec![1.0]));
    }

    #[test]
    fn extreme_weights_and_values_do_not_overflow() {
        let largest = [f64::MAX, f32::MAX.into(), f16::MAX.into(), bf16::MAX.into()];
        for (dtype, value) in Dtype::ALL.into_iter().zip(largest) {
            for weight in [f64::MAX, 0.1, 5e-324] {
                let members = vec![(weight, vec![value, -value]); 3];
                assert_eq!(
                    mean(dtype, &members),
                    Ok(vec![value, -value]),
                    "{dtype} {weight}"
                );
            }
        }
    }

    #[test]
    fn the_part_that_is_not_finite_is_named() {
        for dtype in Dtype::ALL {
            let mut bad = vec![1.0; 700];
            bad[600] = f64::INFINITY;
            let fault = mean(dtype, &[(1.0, vec![1.0; 700]), (1e-300, bad)]).unwrap_err();
            let offset = 600 * dtype.size();
            assert_eq!(
                fault,
                NotFinite {
                    part: 1,
                    offset,
                    value: f64::INFINITY
                }
            );
        }
    }
}
