//! The faults that are injected into a simulated cluster, and the patterns that they form.
//!
//! [`FaultPattern::faults`] turns a pattern into timed [`Fault`]s, and [`chaos`] draws several.

use rand::RngExt;
use zwerm_core::cluster::Duration;

use crate::sim::random::{Rng, two_of, up_to};

/// Faults and misbehaving trainers are confined to this first part of a run. After it, all must
/// recover.
pub const FAULT_PERIOD: Duration = Duration::from_secs(12);

/// One change to a node or to the network. Nodes are given by index.
#[derive(Clone, Debug)]
pub enum Fault {
    Crash(usize),
    /// An orderly stop, as by SIGTERM.
    Stop(usize),
    /// Starts the node's agent, unless it is running. The first boot is one too.
    Restart(usize),
    /// Stops the node for that long, as by SIGSTOP.
    Freeze(usize, Duration),
    /// Detaches the node's first trainer, which attaches anew a little later.
    KillTrainer(usize),
    /// Stops the node's first trainer for that long, while its agent runs on.
    FreezeTrainer(usize, Duration),
    /// Nothing passes from a node of the first set to one of the second. Sets are bit masks.
    Cut(u32, u32),
    /// As `Cut`, but only for tensors.
    Stall(u32, u32),
    /// Ends all cuts and stalls.
    Heal,
}

/// A kind of failure, made of a fault and its repair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultPattern {
    Crash,
    Stop,
    Freeze,
    KilledTrainer,
    FrozenTrainer,
    /// One node hears the others, and they do not hear it.
    Mute,
    /// Two nodes on one side, and the rest on the other.
    Split,
    /// Two nodes are cut from each other, and both reach the rest.
    PairCut,
    /// The lanes between two nodes stall, and their messages still pass.
    PairStall,
    /// All of one node's lanes stall.
    NodeStall,
    /// One node freezes again and again, each time for long enough to be counted as down.
    Flapping,
}

pub const FAULT_PATTERNS: [FaultPattern; 11] = [
    FaultPattern::Crash,
    FaultPattern::Stop,
    FaultPattern::Freeze,
    FaultPattern::KilledTrainer,
    FaultPattern::FrozenTrainer,
    FaultPattern::Mute,
    FaultPattern::Split,
    FaultPattern::PairCut,
    FaultPattern::PairStall,
    FaultPattern::NodeStall,
    FaultPattern::Flapping,
];

impl FaultPattern {
    /// The timed faults of this pattern on the node `one`, and on `other` too if it takes two.
    pub fn faults(
        self,
        (one, other): (usize, usize),
        at: Duration,
        lasts: Duration,
    ) -> Vec<(Duration, Fault)> {
        let a = 1 << one;
        let b = 1 << other;
        let end = at + lasts;
        let both_ways = |fault: fn(u32, u32) -> Fault, a, b| {
            vec![(at, fault(a, b)), (at, fault(b, a)), (end, Fault::Heal)]
        };
        match self {
            Self::Crash => vec![(at, Fault::Crash(one)), (end, Fault::Restart(one))],
            Self::Stop => vec![(at, Fault::Stop(one)), (end, Fault::Restart(one))],
            Self::Freeze => vec![(at, Fault::Freeze(one, lasts))],
            Self::KilledTrainer => vec![(at, Fault::KillTrainer(one))],
            Self::FrozenTrainer => vec![(at, Fault::FreezeTrainer(one, lasts))],
            Self::Mute => vec![(at, Fault::Cut(a, !a)), (end, Fault::Heal)],
            Self::Split => both_ways(Fault::Cut, a | b, !(a | b)),
            Self::PairCut => both_ways(Fault::Cut, a, b),
            Self::PairStall => both_ways(Fault::Stall, a, b),
            Self::NodeStall => both_ways(Fault::Stall, a, !a),
            Self::Flapping => {
                let starts = (0..).map(|turn| at + Duration::from_secs(10 * turn));
                let freeze = |at| (at, Fault::Freeze(one, Duration::from_secs(7)));
                starts
                    .take_while(|start| *start <= end)
                    .map(freeze)
                    .collect()
            }
        }
    }

    /// The longest that this pattern may hold up a step on a node that it does not affect.
    pub fn cost(self) -> Duration {
        match self {
            Self::Stop | Self::KilledTrainer => Duration::from_secs(2),
            Self::PairStall => Duration::from_secs(8),
            Self::NodeStall => Duration::from_secs(14),
            _ => Duration::from_secs(6),
        }
    }
}

/// Draws up to five overlapping failures, among them irregular cuts and permanent crashes.
pub fn chaos(rng: &mut Rng, nodes: usize) -> Vec<(Duration, Fault)> {
    let mut faults = vec![(FAULT_PERIOD, Fault::Heal)];
    for _ in 0..rng.random_range(1..=5) {
        let at = up_to(rng, FAULT_PERIOD);
        let lasts = up_to(rng, Duration::from_secs(9));
        let pair = two_of(rng, nodes);
        let side = rng.random_range(1..1 << nodes);
        match rng.random_range(0..FAULT_PATTERNS.len() + 4) {
            0 => faults.push((at, Fault::Crash(pair.0))),
            1 | 2 => faults.extend([
                (at, Fault::Cut(1 << pair.0, side)),
                (at + lasts, Fault::Heal),
            ]),
            3 => faults.extend([
                (at, Fault::Cut(side, !side)),
                (at, Fault::Cut(!side, side)),
                (at + lasts, Fault::Heal),
            ]),
            index => {
                let pattern = FAULT_PATTERNS[index - 4];
                let lasts = if pattern == FaultPattern::Flapping {
                    lasts * 4.0
                } else {
                    lasts
                };
                faults.extend(pattern.faults(pair, at, lasts));
            }
        }
    }
    faults
}
