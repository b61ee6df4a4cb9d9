//! A deterministic simulator for sharing.
//!
//! A seed decides the nodes, the members, the method, the graphs, and every delay and fault. Each
//! node runs the agent's own machine and arithmetic. Its failure detector is stood in for.

mod agent;
mod promises;
mod trainer;
mod troubles;
mod world;

use std::ops::AddAssign;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Rng;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub rounds: u64,
    /// Seeds without a fault, which were compared with the matrix round by round.
    pub exact: u64,
    /// Seeds with faults, in which the mean at the end had to be the mean at the start.
    pub kept: u64,
    pub rewirings: u64,
    pub compensations: u64,
    pub broken_pulls: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.exact += other.exact;
        self.kept += other.kept;
        self.rewirings += other.rewirings;
        self.compensations += other.compensations;
        self.broken_pulls += other.broken_pulls;
    }
}

/// A deliberate mistake in the shell, to show that the promises would catch it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    SkipsPayments,
    KeepsBrokenFlows,
}

/// Runs one seed. The error is the promise that it broke.
pub fn run(seed: u64, sabotage: Option<Sabotage>, trace: bool) -> Result<Tally, String> {
    world::World::new(Rng::seed_from_u64(seed), sabotage, trace).run()
}
