//! Seeded permutations. Python's `zwerm.data` computes the same ones, and saved states depend on
//! them, so they must not change.

/// A smaller Feistel network would favour some orders.
const MIN_HALF_BITS: u32 = 4;
const ROUNDS: u64 = 8;

/// One step of SplitMix64, which is a bijection.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Maps each number to a distinct pseudo-random key. Sorting numbers by their keys shuffles them.
#[derive(Clone, Copy)]
pub struct ShuffleKeys(u64, u64);

impl ShuffleKeys {
    pub fn new(seeds: &[u64]) -> Self {
        let first = seeds.iter().fold(0, |state, seed| mix(state ^ seed));
        Self(first, mix(first))
    }

    pub fn of(self, number: u64) -> u64 {
        mix(mix(number ^ self.0) ^ self.1)
    }
}

/// An arithmetic sequence, like Python's `range`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    start: i128,
    stop: i128,
    step: i128,
}

impl Range {
    /// Returns `None` if `step` is 0.
    pub fn new(start: i64, stop: i64, step: i64) -> Option<Self> {
        let [start, stop, step] = [start, stop, step].map(i128::from);
        (step != 0).then_some(Self { start, stop, step })
    }

    pub fn len(self) -> u64 {
        let distance = (self.stop - self.start) * self.step.signum();
        (distance.max(0).unsigned_abs()).div_ceil(self.step.unsigned_abs()) as u64
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Returns every `count`th element, starting at `index`, or `None` unless `index < count`.
    pub fn part(self, index: u32, count: u32) -> Option<Self> {
        let step = self.step.checked_mul(count.into())?;
        let start = self
            .start
            .checked_add(self.step.checked_mul(index.into())?)?;
        (index < count).then_some(Self {
            start,
            step,
            ..self
        })
    }

    pub fn iter(self) -> impl Iterator<Item = i64> {
        (0..self.len()).map(move |index| self.at(index))
    }

    fn at(self, index: u64) -> i64 {
        (self.start + i128::from(index) * self.step) as i64
    }
}

/// Yields each element of `range` once, in a seeded order and in constant memory. A Feistel network
/// permutes the indices, and those beyond the end are dropped.
pub fn random_range(range: Range, seed: u64) -> impl Iterator<Item = i64> {
    let length = range.len();
    let bits = u64::BITS - length.saturating_sub(1).leading_zeros();
    let half_bits = bits.div_ceil(2).max(MIN_HALF_BITS);
    let keys = ShuffleKeys::new(&[seed, length]);
    let mask = (1 << half_bits) - 1;
    let permute = move |x: u64| {
        let round = |(left, right): (u64, u64), round: u64| {
            (right, (left ^ keys.of((round << 32) | right)) & mask)
        };
        let (left, right) = (0..ROUNDS).fold((x >> half_bits, x & mask), round);
        (left << half_bits) | right
    };
    let all = (0..=u64::MAX >> (64 - 2 * half_bits)).map(permute);
    all.filter(move |&index| index < length)
        .map(move |index| range.at(index))
}
