//! The simulators' random number generator, and the draws that they share.

use rand::RngExt;
use rand::seq::SliceRandom;
use zwerm_core::cluster::Duration;

/// A named generator, so that a seed means the same run whatever `rand` makes its default.
pub type Rng = rand::rngs::Xoshiro256PlusPlus;

/// A random duration below `limit`.
pub fn up_to(rng: &mut Rng, limit: Duration) -> Duration {
    limit * rng.random::<f64>()
}

/// Two different nodes.
pub fn two_of(rng: &mut Rng, nodes: usize) -> (usize, usize) {
    let mut all: Vec<_> = (0..nodes).collect();
    all.shuffle(rng);
    (all[0], all[1])
}
