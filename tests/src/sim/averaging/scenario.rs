//! What a seed decides before the first event: the cluster, the tensors and the faults.
//!
//! Start at [`Scenario::draw`].

use std::sync::Arc;

use rand::RngExt;
use zwerm_core::averaging::{MemberRole, MemberSpec};
use zwerm_core::cluster::Duration;
use zwerm_core::codec::DenseCodec;
use zwerm_core::tensor::{Dtype, Layout, TensorSpec};

use super::MixingRun;
use super::faults::{FAULT_PATTERNS, Fault, FaultPattern, chaos};
use crate::sim::random::{Rng, two_of, up_to};

/// The longest that a trainer takes between two steps.
pub const COMPUTE: Duration = Duration::from_millis(900);
/// How long a persistent fault lasts.
pub const PERSISTENT_FAULT: Duration = Duration::from_secs(55);

/// The kind of faults that a scenario has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conditions {
    /// Delays and skewed clocks only.
    Calm,
    /// One node crashes in the middle of sending its reports.
    OneCrash,
    /// Message loss, and several faults together.
    Chaos,
    /// One fault, on the nodes of these indices, that lasts for `PERSISTENT_FAULT`. The others must
    /// work through it.
    Persistent(FaultPattern, (usize, usize)),
    /// As `Calm`, with trainers that carry each result into their next step, for that many rounds.
    Mixing(u64),
}

/// The setup of one simulated run.
#[derive(Debug)]
pub struct Scenario {
    pub conditions: Conditions,
    /// The roles of each node's trainers.
    pub trainers: Vec<Vec<MemberRole>>,
    /// What every trainer attaches with, apart from its role and its bandwidth.
    pub spec: MemberSpec,
    /// The longest that a message usually takes.
    pub delay: Duration,
    /// The probability that a message is lost.
    pub loss: f64,
    /// How often a trainer misbehaves: NaN, a cancel, or a short deadline.
    pub misbehaviour: f64,
    /// The faults, each with its world time.
    pub faults: Vec<(Duration, Fault)>,
    /// The index of a node that crashes, and how many reports about a result it sends first.
    pub crash_after: Option<(usize, usize)>,
}

impl Scenario {
    pub fn draw(rng: &mut Rng) -> Self {
        let conditions = match rng.random_range(0..12) {
            0 => Conditions::Calm,
            1..5 => Conditions::OneCrash,
            5..7 => return Self::persistent(rng),
            _ => Conditions::Chaos,
        };
        let nodes = rng.random_range(2..=6);
        let mut trainers = vec![vec![MemberRole::Full]; nodes];
        for (index, roles) in trainers.iter_mut().enumerate() {
            match rng.random_range(0..20) {
                0..3 => roles.push(MemberRole::Full),
                3..5 => roles.push(MemberRole::Auxiliary),
                5..9 if index >= 2 => roles[0] = MemberRole::Client,
                9 if index >= 2 => roles[0] = MemberRole::Auxiliary,
                _ => {}
            }
        }
        let members = trainers
            .iter()
            .flatten()
            .filter(|role| **role != MemberRole::Auxiliary)
            .count();
        let mut scenario = Self::calm(trainers, tensors(rng));
        scenario.spec.target = rng.random_bool(0.4).then(|| rng.random_range(2..=members));
        scenario.spec.min = rng.random_range(1..=2);
        if rng.random_bool(0.3) {
            let index = rng.random_range(1..DenseCodec::all().count());
            scenario.spec.schema.codec = DenseCodec::all().nth(index).unwrap_or_default();
        }
        if conditions == Conditions::Chaos {
            scenario.loss = [0.0, 0.02, 0.25][rng.random_range(0..3)];
            scenario.faults = chaos(rng, nodes);
        }
        Self {
            conditions,
            delay: Duration::from_millis([1, 20, 150][rng.random_range(0..3)]),
            misbehaviour: [0.0, 0.03, 0.12][rng.random_range(0..3)],
            crash_after: (conditions == Conditions::OneCrash)
                .then(|| (rng.random_range(0..nodes), rng.random_range(0..5 * members))),
            ..scenario
        }
    }

    pub fn mixing_run(mixing_run: MixingRun) -> Self {
        let trainers = vec![vec![MemberRole::Full; mixing_run.members_per_node]; mixing_run.nodes];
        let layout = Layout::vector(Dtype::F32, 16).expect("a valid layout");
        let mut scenario = Self::calm(trainers, layout);
        scenario.spec.target = Some(mixing_run.group_size);
        Self {
            conditions: Conditions::Mixing(mixing_run.rounds),
            ..scenario
        }
    }

    fn persistent(rng: &mut Rng) -> Self {
        let nodes = rng.random_range(4..=6);
        let pattern = FAULT_PATTERNS[rng.random_range(0..FAULT_PATTERNS.len())];
        let pair = two_of(rng, nodes);
        let at = Duration::from_secs(3) + up_to(rng, Duration::from_secs(2));
        Self {
            conditions: Conditions::Persistent(pattern, pair),
            faults: pattern.faults(pair, at, PERSISTENT_FAULT),
            ..Self::calm(vec![vec![MemberRole::Full]; nodes], tensors(rng))
        }
    }

    fn calm(trainers: Vec<Vec<MemberRole>>, layout: Layout) -> Self {
        Self {
            conditions: Conditions::Calm,
            trainers,
            spec: MemberSpec::new("sim".parse().expect("a valid name"), Arc::new(layout)),
            delay: Duration::from_millis(20),
            loss: 0.0,
            misbehaviour: 0.0,
            faults: Vec::new(),
            crash_after: None,
        }
    }
}

/// Draws a layout. Most are small, so that one member reduces. Some are large enough to be cut into
/// slices.
fn tensors(rng: &mut Rng) -> Layout {
    let doubles = if rng.random_bool(0.2) { 8_300 } else { 3 };
    let tensor = |(dtype, elements): (Dtype, u64)| TensorSpec {
        name: dtype.to_string(),
        dtype,
        shape: vec![elements],
    };
    let tensors = [(Dtype::F32, rng.random_range(1..40)), (Dtype::F64, doubles)].map(tensor);
    Vec::from(tensors).try_into().expect("a valid layout")
}
