//! A counter-based random number generator that gives the same numbers on every agent, whatever its
//! platform and libraries.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A generator whose numbers follow from a seed and a stream alone.
pub struct StableRng {
    seed: u64,
    counter: u64,
}

impl StableRng {
    #[inline(always)]
    pub fn new(seed: u64, stream: u64) -> Self {
        Self {
            seed: xxh3_64_with_seed(&stream.to_le_bytes(), seed),
            counter: 0,
        }
    }

    /// The next 64 random bits.
    #[inline(always)]
    pub fn bits(&mut self) -> u64 {
        self.counter += 1;
        xxh3_64_with_seed(&self.counter.to_le_bytes(), self.seed)
    }

    /// A random number in `0..limit`.
    #[inline(always)]
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.bits()) * limit as u128) >> 64) as usize
    }
}
