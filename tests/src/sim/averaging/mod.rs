//! A deterministic simulator for averaging.
//!
//! A seed decides a cluster, what its trainers do, and every delay and fault. The agent's own
//! averaging machine, failure detector and announcement table run on each simulated node, and
//! `invariants` are checked after every event.
//!
//! Start at [`run`]. `world` is the event loop, and `shell` drives one `node`.

pub(super) mod environment;
mod faults;
mod invariants;
pub(super) mod node;
mod persistent;
pub(super) mod scenario;
mod shell;
mod trainer;
mod world;

use rand::SeedableRng;
use zwerm_core::averaging::commit;

use self::scenario::Scenario;
use super::random::Rng;
use super::violation::Violation;
pub use faults::FAULT_PATTERNS;
pub use invariants::Coverage;

/// Runs one seed. With `trace`, every event is printed.
pub fn run(seed: u64, rule: commit::Rule, trace: bool) -> Result<Coverage, Violation> {
    let mut rng = Rng::seed_from_u64(seed);
    let scenario = Scenario::draw(&mut rng);
    world::World::new(rng, scenario, rule, trace).run()
}

/// A run with no faults, whose members average in groups and carry on with each group's mean and
/// summed weight.
#[derive(Clone, Copy, Debug)]
pub struct MixingRun {
    pub nodes: usize,
    pub members_per_node: usize,
    pub group_size: usize,
    pub rounds: u64,
}

/// Simulates a mixing run, and returns how far any value on any member ends from the weighted mean
/// of all. Values start within ±128.
pub fn mix(seed: u64, mixing_run: MixingRun) -> Result<f64, Violation> {
    let mut world = world::World::new(
        Rng::seed_from_u64(seed),
        Scenario::mixing_run(mixing_run),
        commit::rule,
        false,
    );
    world.run()?;
    Ok(world.distance_from_the_mean())
}
