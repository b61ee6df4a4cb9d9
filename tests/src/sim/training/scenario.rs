//! What a seed decides before the first event: the cluster and its faults.
//!
//! Start at [`Scenario::draw`]. The *founders* are the nodes whose trainers start the run.

use rand::RngExt;
use zwerm_core::cluster::Duration;

use crate::sim::random::{Rng, two_of, up_to};

/// The time of the first fault, by which the run has had rounds.
pub const FIRST_FAULT: Duration = Duration::from_secs(8);
/// How long after `FIRST_FAULT` further faults may begin.
const FAULT_PERIOD: Duration = Duration::from_secs(40);
/// How long the partition of `Conditions::Split` lasts, and about the longest of other faults.
pub const LONG_SPLIT: Duration = Duration::from_secs(25);

/// The kind of faults that a scenario has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conditions {
    /// One clean partition of a settled run. Exactly one side must continue.
    Split,
    /// Every trainer and agent dies at once. The run must resume from its newest checkpoint.
    Blackout,
    /// Cuts, joins and agents' restarts, and no trainer dies. No round may be lost.
    Cuts,
    /// As `Cuts`, and trainers and whole machines die too.
    Chaos,
    /// The two founders die, and newcomers that are cut from each other compete to continue.
    Succession,
}

/// One change to a node or to the network. Nodes are given by index.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Nothing passes from a node of the first set to one of the second. Sets are bit masks.
    Cut(u32, u32),
    /// Cuts the nodes of this bit mask from all others, in both directions.
    Split(u32),
    /// Ends all cuts.
    Heal,
    CrashAgent(usize),
    /// An orderly stop, as by SIGTERM.
    StopAgent(usize),
    FreezeAgent(usize, Duration),
    StartAgent(usize),
    KillTrainer(usize),
    StartTrainer(usize, Start),
}

/// What a script loads after making its optimizer.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    Nothing,
    OwnCheckpoint,
    /// A checkpoint of another run, with many more rounds.
    Stray,
}

/// The setup of one simulated run.
#[derive(Debug)]
pub struct Scenario {
    pub conditions: Conditions,
    pub nodes: usize,
    /// The trainers' `min_members`.
    pub min_members: usize,
    pub delay: Duration,
    pub loss: f64,
    /// The timed faults. Those with the same time are injected together.
    pub faults: Vec<(Duration, Fault)>,
    /// A fault that is due waits for this many reports about a result, so that it lands in the
    /// middle of a commit.
    pub aim: Option<usize>,
}

impl Scenario {
    pub fn draw(rng: &mut Rng) -> Self {
        let conditions = match rng.random_range(0..12) {
            0 => Conditions::Split,
            1 => Conditions::Blackout,
            2..6 => Conditions::Cuts,
            6..10 => Conditions::Chaos,
            _ => Conditions::Succession,
        };
        let nodes = rng.random_range(
            if conditions == Conditions::Succession {
                4
            } else {
                2
            }..=6,
        );
        let is_rough = !matches!(conditions, Conditions::Split | Conditions::Blackout);
        let founders = match conditions {
            Conditions::Split | Conditions::Blackout => nodes,
            Conditions::Cuts | Conditions::Chaos => rng.random_range(2..=nodes),
            Conditions::Succession => 2,
        };
        let mut faults = Vec::new();
        for node in 0..nodes {
            faults.push((Duration::ZERO, Fault::StartAgent(node)));
            faults.push(match node < founders {
                true => (
                    Duration::from_secs(2),
                    Fault::StartTrainer(node, Start::Nothing),
                ),
                false => (
                    FIRST_FAULT + up_to(rng, FAULT_PERIOD),
                    Fault::StartTrainer(node, start(rng)),
                ),
            });
        }
        let at = FIRST_FAULT + up_to(rng, Duration::from_secs(2));
        match conditions {
            Conditions::Split => {
                let side = rng.random_range(1..(1 << nodes) - 1);
                faults.extend([(at, Fault::Split(side)), (at + LONG_SPLIT, Fault::Heal)]);
            }
            Conditions::Blackout => (0..nodes).for_each(|node| {
                let back = at + Duration::from_secs(2) + up_to(rng, Duration::from_secs(8));
                faults.extend(reboot(node, at, back, Start::OwnCheckpoint));
            }),
            Conditions::Cuts | Conditions::Chaos => {
                for _ in 0..rng.random_range(1..=8) {
                    faults.extend(pattern(rng, nodes, conditions == Conditions::Chaos));
                }
            }
            Conditions::Succession => {
                faults.extend(succession(rng, nodes));
                for _ in 0..rng.random_range(0..3) {
                    faults.extend(pattern(rng, nodes, true));
                }
            }
        }
        faults.sort_by_key(|(at, _)| *at);
        Self {
            conditions,
            nodes,
            min_members: 2,
            delay: Duration::from_millis([1, 20, 100][rng.random_range(0..3)]),
            loss: [0.0, 0.02, 0.15][rng.random_range(0..3)] * f64::from(is_rough),
            faults,
            aim: rng
                .random_bool(0.7)
                .then(|| rng.random_range(1..3 * nodes * nodes)),
        }
    }

    /// The two founders die, and two newcomers that are cut only from each other start at the same
    /// moment. As in any clean split, one of them must continue.
    pub fn rivals() -> Self {
        let second = Duration::from_secs(1);
        let newcomers = 0b1100;
        let rivals_start = FIRST_FAULT + second * 10.0;
        let start = |node| Fault::StartTrainer(node, Start::Nothing);
        let mut faults = Vec::new();
        faults.extend((0..4).map(|node| (Duration::ZERO, Fault::StartAgent(node))));
        faults.extend((0..2).map(|node| (second * 2.0, start(node))));
        faults.extend((0..2).map(|node| (FIRST_FAULT, Fault::KillTrainer(node))));
        faults.push((FIRST_FAULT, Fault::Cut(newcomers, newcomers)));
        faults.extend((2..4).map(|node| (rivals_start, start(node))));
        faults.push((rivals_start + LONG_SPLIT * 2.0, Fault::Heal));
        Self {
            conditions: Conditions::Split,
            nodes: 4,
            min_members: 1,
            delay: Duration::from_millis(100),
            loss: 0.0,
            faults,
            aim: None,
        }
    }
}

/// Draws what a restarted script loads.
fn start(rng: &mut Rng) -> Start {
    [Start::Nothing, Start::OwnCheckpoint, Start::Stray][rng.random_range(0..3)]
}

/// The faults of a machine that dies at `at`, and whose agent starts again at `back`.
fn reboot(node: usize, at: Duration, back: Duration, start: Start) -> [(Duration, Fault); 4] {
    [
        (at, Fault::CrashAgent(node)),
        (at, Fault::KillTrainer(node)),
        (back, Fault::StartAgent(node)),
        (
            back + Duration::from_secs(1),
            Fault::StartTrainer(node, start),
        ),
    ]
}

/// Draws the faults of [`Conditions::Succession`].
fn succession(rng: &mut Rng, nodes: usize) -> Vec<(Duration, Fault)> {
    let newcomers = (1 << nodes) - 4;
    let cut = match rng.random_bool(0.5) {
        true => Fault::Cut(newcomers, newcomers),
        false => Fault::Cut(1 << rng.random_range(2..nodes), (1 << nodes) - 1),
    };
    let end = FIRST_FAULT + FAULT_PERIOD + LONG_SPLIT;
    let cut_at = FIRST_FAULT + up_to(rng, Duration::from_secs(10));
    let mut faults = vec![(cut_at, cut), (end, Fault::Heal)];
    for node in 0..2 {
        let at = FIRST_FAULT + Duration::from_secs(4) + up_to(rng, Duration::from_secs(4));
        faults.push((at, Fault::KillTrainer(node)));
        faults.push((at + up_to(rng, end), Fault::StartTrainer(node, start(rng))));
    }
    faults
}

/// Draws one fault and its repair. Trainers die only with `kills`.
fn pattern(rng: &mut Rng, nodes: usize, kills: bool) -> Vec<(Duration, Fault)> {
    let at = FIRST_FAULT + up_to(rng, FAULT_PERIOD);
    let lasts = Duration::from_millis(200) + up_to(rng, LONG_SPLIT);
    let (one, other) = two_of(rng, nodes);
    let side = rng.random_range(1..(1 << nodes) - 1);
    let (first, then) = match rng.random_range(0..if kills { 13 } else { 8 }) {
        0..3 => (Fault::Split(side), Fault::Heal),
        3 => (Fault::Cut(1 << one, side), Fault::Heal),
        4 => (
            Fault::Cut(1 << one | 1 << other, 1 << one | 1 << other),
            Fault::Heal,
        ),
        5 => (Fault::CrashAgent(one), Fault::StartAgent(one)),
        6 => (Fault::StopAgent(one), Fault::StartAgent(one)),
        7 => return vec![(at, Fault::FreezeAgent(one, lasts * 0.4))],
        8 | 9 => (
            Fault::KillTrainer(one),
            Fault::StartTrainer(one, start(rng)),
        ),
        10 | 11 => return reboot(one, at, at + lasts, start(rng)).into(),
        _ => {
            let each = |node| {
                reboot(
                    node,
                    at,
                    at + Duration::from_secs(1) + up_to(rng, lasts),
                    start(rng),
                )
            };
            return (0..nodes).flat_map(each).collect();
        }
    };
    vec![(at, first), (at + lasts, then)]
}
