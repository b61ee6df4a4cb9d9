//! A deterministic simulator of one training run, which checks that the run keeps one history.
//!
//! Trainers chain each round's mean into their state, keep checkpoints, die, and start again from
//! what they find. The agents are the averaging simulator's, with a disk.
//!
//! Start at [`run`]. [`World`] holds all the state, and the submodules add its methods.

mod agents;
mod history;
mod scenario;
mod trainer;
mod world;

use std::collections::{BTreeMap, VecDeque};

use rand::SeedableRng;
use zwerm_core::averaging::{Quorum, RunRecord};
use zwerm_core::cluster::{Duration, MemberId, NodeId};

pub use self::history::Coverage;
use self::history::{History, State};
use self::scenario::{Fault, Scenario};
use self::trainer::Trainer;
use super::Violation;
use super::random::Rng;
use crate::sim::averaging::environment::Input;
use crate::sim::averaging::node::Node;
use crate::sim::network::Network;

/// Runs one seed. Only [`Quorum::Majority`] keeps the invariants. With `trace`, events are printed.
pub fn run(seed: u64, quorum: Quorum, trace: bool) -> Result<Coverage, Violation> {
    let mut rng = Rng::seed_from_u64(seed);
    let scenario = Scenario::draw(&mut rng);
    World::new(rng, scenario, quorum, trace).run()
}

/// Runs one seed of two newcomers that compete for the votes of a run's dead members.
pub fn run_rivals(seed: u64) -> Result<Coverage, Violation> {
    let rng = Rng::seed_from_u64(seed);
    World::new(rng, Scenario::rivals(), Quorum::Majority, false).run()
}

/// An entry of the event queue. The first field is usually a node's index.
enum Event {
    /// The next faults are due. The number is how many faults were left when this was queued.
    Faults(usize),
    /// An input for an agent. If an incarnation is given, the input is dropped when the agent has
    /// restarted since.
    Input(usize, Option<NodeId>, Input),
    /// Wakes the trainer that has this nonce.
    Trainer(usize, u64),
    /// The run records of that incarnation of the agent reach its disk.
    Save(usize, NodeId),
    /// A node's checkpoint reaches the next node.
    Copy(usize, State),
}

/// One machine, with its agent, its trainer and its disk.
#[derive(Default)]
struct Host {
    agent: Option<Node>,
    trainer: Option<Trainer>,
    /// The run records that the agent has saved.
    records: Vec<RunRecord>,
    /// The checkpoint that the agent keeps.
    kept: Option<State>,
    /// The checkpoint that the training script has written itself.
    file: Option<State>,
}

/// One simulated cluster.
struct World {
    rng: Rng,
    now: Duration,
    quorum: Quorum,
    hosts: Vec<Host>,
    network: Network,
    history: History,
    /// The nonce of the trainer behind each voter.
    nonces: BTreeMap<MemberId, u64>,
    /// The faults that have yet to be injected, the earliest first.
    faults: VecDeque<(Duration, Fault)>,
    /// How many reports the next faults still wait for.
    countdown: Option<usize>,
    scenario: Scenario,
    queue: BTreeMap<(Duration, u64), Event>,
    /// A counter that orders events of the same time, and numbers incarnations.
    serial: u64,
    last_fault: Duration,
    trace: bool,
}
