//! What a seed decides before the first event: the cluster, the tensors and the weather.

use std::sync::Arc;

use rand::RngExt;
use zwerm_core::averaging::MemberSpec;
use zwerm_core::cluster::Span;
use zwerm_core::tensor::{Dtype, TensorSpec};

/// Named, so that a seed means the same run whatever `rand` makes its default.
pub type Rng = rand::rngs::Xoshiro256PlusPlus;

/// Faults and awkward trainers are confined to the start of a run. After it, all must recover.
pub const STORM: Span = Span::secs(12);

pub fn up_to(rng: &mut Rng, limit: Span) -> Span {
    limit * rng.random::<f64>()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    /// Delays and skewed clocks only.
    Calm,
    /// One node dies in the middle of telling its groupmates something.
    OneCrash,
    /// Loss, crashes, restarts, freezes and partitions together.
    Chaos,
}

#[derive(Clone, Debug)]
pub enum Fault {
    Crash(usize),
    Restart(usize),
    Freeze(usize, Span),
    /// Nothing passes from a node of the first set to one of the second. Sets are bit masks.
    Cut(u32, u32),
    Heal,
}

#[derive(Debug)]
pub struct Scenario {
    pub weather: Weather,
    /// How many trainers each node has.
    pub trainers: Vec<usize>,
    pub spec: MemberSpec,
    pub delay: Span,
    pub loss: f64,
    /// How often a trainer does something awkward: NaN, a cancel, a short deadline.
    pub mischief: f64,
    pub faults: Vec<(Span, Fault)>,
    /// This node dies after sending that many reports.
    pub doomed: Option<(usize, usize)>,
}

impl Scenario {
    pub fn draw(rng: &mut Rng) -> Self {
        let weather = match rng.random_range(0..10) {
            0 => Weather::Calm,
            1..5 => Weather::OneCrash,
            _ => Weather::Chaos,
        };
        let nodes = rng.random_range(2..=6);
        let trainers: Vec<_> = (0..nodes)
            .map(|_| 1 + usize::from(rng.random_bool(0.15)))
            .collect();
        let members = trainers.iter().sum();
        let target = rng.random_bool(0.4).then(|| rng.random_range(2..=members));
        let spec = MemberSpec {
            run: "sim".parse().expect("a valid name"),
            layout: Arc::new(tensors(rng).try_into().expect("a valid layout")),
            target,
            min: rng.random_range(1..=2),
        };
        let chaos = weather == Weather::Chaos;
        Self {
            weather,
            trainers,
            spec,
            delay: Span::millis([1, 20, 150][rng.random_range(0..3)]),
            loss: if chaos {
                [0.0, 0.02, 0.25][rng.random_range(0..3)]
            } else {
                0.0
            },
            mischief: [0.0, 0.03, 0.12][rng.random_range(0..3)],
            faults: if chaos {
                faults(rng, nodes)
            } else {
                Vec::new()
            },
            doomed: (weather == Weather::OneCrash)
                .then(|| (rng.random_range(0..nodes), rng.random_range(0..5 * members))),
        }
    }
}

/// Mostly small, which one member reduces; sometimes large enough to be cut into slices.
fn tensors(rng: &mut Rng) -> Vec<TensorSpec> {
    let doubles = if rng.random_bool(0.2) { 8_300 } else { 3 };
    let tensor = |(dtype, elements): (Dtype, u64)| TensorSpec {
        name: dtype.to_string(),
        dtype,
        shape: vec![elements],
    };
    [(Dtype::F32, rng.random_range(1..40)), (Dtype::F64, doubles)]
        .map(tensor)
        .into()
}

fn faults(rng: &mut Rng, nodes: usize) -> Vec<(Span, Fault)> {
    let mut faults = vec![(STORM, Fault::Heal)];
    for _ in 0..rng.random_range(1..=4) {
        let (at, lasts) = (up_to(rng, STORM), up_to(rng, Span::secs(9)));
        let (node, side) = (rng.random_range(0..nodes), rng.random_range(1..1 << nodes));
        match rng.random_range(0..5) {
            0 => faults.push((at, Fault::Crash(node))),
            1 => faults.extend([(at, Fault::Crash(node)), (at + lasts, Fault::Restart(node))]),
            2 => faults.push((at, Fault::Freeze(node, lasts))),
            3 => faults.extend([(at, Fault::Cut(1 << node, side)), (at + lasts, Fault::Heal)]),
            _ => faults.extend([
                (at, Fault::Cut(side, !side)),
                (at, Fault::Cut(!side, side)),
                (at + lasts, Fault::Heal),
            ]),
        }
    }
    faults
}
