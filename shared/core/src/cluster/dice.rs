//! Random numbers that every agent, of every version, draws alike.

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub struct Dice {
    seed: u64,
    thrown: u64,
}

impl Dice {
    #[inline(always)]
    pub fn new(seed: u64, stream: u64) -> Self {
        Self {
            seed: xxh3_64_with_seed(&stream.to_le_bytes(), seed),
            thrown: 0,
        }
    }

    #[inline(always)]
    pub fn bits(&mut self) -> u64 {
        self.thrown += 1;
        xxh3_64_with_seed(&self.thrown.to_le_bytes(), self.seed)
    }

    #[inline(always)]
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.bits()) * limit as u128) >> 64) as usize
    }
}
