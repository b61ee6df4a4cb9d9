//! A deterministic simulator for sharing.
//!
//! A seed decides the nodes, the members, the codec, the graphs, and every delay and fault. Each
//! node runs the agent's own state machine and arithmetic. A simple model replaces its failure
//! detector.
//!
//! Start at [`run`]. [`World`] holds all the state, and the submodules add its methods.

mod agent;
mod faults;
mod invariants;
mod trainer;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Rng;
use zwerm_core::cluster::{Duration, MemberId, Moment, NodeId, RunName};
use zwerm_core::codec::Codec;
use zwerm_core::sharing::mixing::Mixer;
use zwerm_core::sharing::{Message, Pull, RunInfo, Topology};
use zwerm_core::tensor::Layout;

use self::agent::Agent;
use self::trainer::Trainer;

/// Counts what the runs went through, so that a test can tell a clean run from an empty one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub rounds: u64,
    /// Seeds without a fault, which were compared with the matrix round by round.
    pub exact: u64,
    /// Seeds with faults, in which the mean at the end had to be the mean at the start.
    pub kept: u64,
    pub graph_changes: u64,
    /// How often a member made up for a flow that only its neighbour had added.
    pub compensations: u64,
    pub broken_pulls: u64,
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.exact += other.exact;
        self.kept += other.kept;
        self.graph_changes += other.graph_changes;
        self.compensations += other.compensations;
        self.broken_pulls += other.broken_pulls;
    }
}

/// A deliberate bug in the driver, to show that the invariants would catch it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InjectedBug {
    /// A pull that makes up for an earlier round adds nothing to the sum.
    SkipsPayments,
    /// A pull that breaks off halfway is reported as having left the sum intact.
    KeepsBrokenFlows,
}

/// Runs one seed. The error is the invariant that it broke.
pub fn run(seed: u64, bug: Option<InjectedBug>, trace: bool) -> Result<Coverage, String> {
    World::new(Rng::seed_from_u64(seed), bug, trace).run()
}

/// The number of values in each member's tensor.
const VALUES: usize = 12;

/// Something that happens on one node.
#[derive(Debug)]
enum Event {
    Message(NodeId, Box<Message>),
    /// A node's announcements, with a number that orders them.
    Infos(NodeId, u64, Vec<RunInfo>),
    /// The node learns of the graph with that version.
    Graph(u64),
    /// Packing is done for that member, attempt and slot. The flag is `Output::Pack`'s `publish`.
    Packed(MemberId, u64, usize, bool),
    /// A pull completes. The number is the generation of the sum that it was begun for.
    Pulled(u64, Box<Pull>),
    /// A deadline of the node's sharing machine has come.
    Tick,
    /// The periodic timer that stands in for the node's heartbeats.
    Beat,
    /// The trainer of that index in `World::trainers` acts.
    Trainer(usize),
}

/// One simulated cluster.
struct World {
    rng: Rng,
    now: Moment,
    run: RunName,
    /// The run's codec.
    method: Codec,
    layout: Arc<Layout>,
    mixer: Mixer,
    agents: Vec<Agent>,
    trainers: Vec<Trainer>,
    /// Every graph that has been set. The first is version 1.
    graphs: Vec<Topology>,
    /// The longest that a message usually takes.
    delay: Duration,
    /// The probability that a message is lost.
    loss: f64,
    /// How likely a pull is to break off.
    breakage: f64,
    /// The pairs of nodes that cannot reach each other, the lower index first.
    cuts: BTreeSet<(usize, usize)>,
    /// Trainers time out, give up and leave edges out.
    is_unreliable: bool,
    bug: Option<InjectedBug>,
    trace: bool,
    coverage: Coverage,
    /// A member has given up settling an edge, so the mean may have moved.
    written_off: bool,
    /// The events to come, each with the index of its node.
    queue: BTreeMap<(Moment, u64), (usize, Event)>,
    /// How many events have ever been queued. It keeps events of the same time in order.
    sequence: u64,
}
