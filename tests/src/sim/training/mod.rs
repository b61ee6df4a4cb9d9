//! A simulator of one training run, which holds it to having one history.
//!
//! Trainers chain each round's mean into their state, keep checkpoints, die, and start again from
//! what they find. The agents are the averaging simulator's, with a disk.

mod agents;
mod chronicle;
mod scenario;
mod trainer;
mod world;

use rand::SeedableRng;
use zwerm_core::averaging::Quorum;

pub use self::chronicle::Tally;
use self::scenario::Scenario;
use super::Violation;
use super::scenario::Rng;

/// Runs one seed. Only [`Quorum::Majority`] keeps the promises. With `trace`, events are printed.
pub fn run(seed: u64, quorum: Quorum, trace: bool) -> Result<Tally, Violation> {
    let mut rng = Rng::seed_from_u64(seed);
    let scenario = Scenario::draw(&mut rng);
    world::World::new(rng, scenario, quorum, trace).run()
}
