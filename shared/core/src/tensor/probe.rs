//! Generated f32 data whose mean any member can work out alone, to check an all-reduce.
//!
//! Values are small multiples of 1/16, so every sum is exact and the check can demand equal bits.
//!
//! [`fill`] makes a member's data, and [`first_error`] checks the mean.

/// A member's value at `index`, in sixteenths: a hash in the range -2048 to 2047.
fn value(seed: u32, index: usize) -> i32 {
    ((index as u32)
        .wrapping_mul(0x9e37_79b9 ^ (seed << 1))
        .wrapping_add(seed)
        >> 20) as i32
        - 2048
}

/// Fills `out` with the data of the member whose seed this is.
pub fn fill(seed: u32, out: &mut [u8]) {
    for (index, element) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *element = (value(seed, index) as f32 / 16.0).to_le_bytes();
    }
}

/// The index of the first element of `mean` that is not the unweighted mean of the data generated
/// from `seeds`.
pub fn first_error(seeds: &[u32], mean: &[u8]) -> Option<usize> {
    mean.as_chunks()
        .0
        .iter()
        .enumerate()
        .position(|(index, element)| {
            let sum: i32 = seeds.iter().map(|&seed| value(seed, index)).sum();
            f32::from_le_bytes(*element) != (f64::from(sum) / (16 * seeds.len()) as f64) as f32
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{Dtype, Weights, weighted_mean};

    #[test]
    fn only_the_whole_mean_passes() {
        let seeds = [7, 1_000_003, 0xdead_beef];
        let parts = seeds.map(|seed| {
            let mut part = vec![0; 4_000];
            fill(seed, &mut part);
            part
        });
        let mut mean = vec![0; 4_000];
        let weights = Weights::new(&[1.0; 3]).unwrap();
        weighted_mean(
            Dtype::F32,
            &parts.each_ref().map(Vec::as_slice),
            &weights,
            &mut mean,
        )
        .unwrap();
        assert_eq!(first_error(&seeds, &mean), None);
        assert!(first_error(&seeds[..2], &mean).is_some());
        mean[3_600] ^= 1;
        assert_eq!(first_error(&seeds, &mean), Some(900));
    }
}
