//! A deterministic simulator for the machines in `zwerm-core`.
//!
//! A seed decides a cluster, what its trainers do, and every delay and fault. The agent's own
//! averaging machine, failure detector and announcement board run on each simulated node, and
//! `promises` is consulted after every event.

mod lanes;
mod network;
mod node;
mod promises;
mod scenario;
mod shell;
mod surroundings;
mod trainer;
mod world;

use zwerm_core::averaging::commit;

pub use promises::{Tally, Violation};

/// Runs one seed. With `trace`, every event is printed.
pub fn run(seed: u64, rule: commit::Rule, trace: bool) -> Result<Tally, Violation> {
    world::World::new(seed, rule, trace).run()
}
