//! A simulated trainer: it steps again and again, and now and then misbehaves.
//!
//! [`Trainer`] is its state, and the `draw_` functions make its random choices. `shell` carries out
//! each [`TrainerAction`].

use rand::RngExt;
use zwerm_core::averaging::{CancelScope, MemberRole, StepOptions};
use zwerm_core::cluster::{Duration, MemberId, Moment, StepId};
use zwerm_core::tensor::Layout;

use crate::sim::lanes::{Packet, Transfer};
use crate::sim::random::{Rng, up_to};

/// One thing that a trainer does, or that is done to it.
#[derive(Clone, Debug)]
pub enum TrainerAction {
    Attach,
    Step,
    /// An operator's trigger, which does not bring the tensors with it.
    Permit(StepId),
    /// The trainer's own trigger, which hands over the tensors.
    Trigger(StepId),
    /// Changes the step's weight.
    Reweigh(StepId, f64),
    Cancel(StepId, CancelScope),
    Detach,
    /// The agent notices that the trainer is frozen, or no longer is.
    SeenFrozen(bool),
}

/// The state of one simulated trainer.
#[derive(Default)]
pub struct Trainer {
    pub role: MemberRole,
    pub member: Option<MemberId>,
    /// The world time until which the trainer does nothing.
    pub frozen_until: Duration,
    pub step: Option<TrainerStep>,
    pub transfer: Option<Transfer>,
    /// Packets for an exchange that has not started here yet.
    pub parked: Vec<Packet>,
    /// The trainer has committed a round that it began after the last fault.
    pub recovered: bool,
    pub rounds: u64,
    /// The tensors and the weight of the first step.
    pub first: Option<(Vec<u8>, f64)>,
    /// In a mixing run, the last mean and its summed weight, which the next step contributes.
    pub carried: Option<(Vec<u8>, f64)>,
}

/// What the trainer itself knows of its step, to check the machine against.
pub struct TrainerStep {
    pub id: StepId,
    pub tensors: Vec<u8>,
    pub weight: f64,
    pub gather: Vec<u8>,
    /// The trainer has handed over the tensors.
    pub loaded: bool,
    /// An exchange has begun.
    pub began: bool,
    /// The machine has said that a cancel came in time.
    pub cancelled: bool,
    /// The deadline, on the node's own clock.
    pub deadline: Option<Moment>,
    /// The step started after the last fault was over.
    pub after_faults: bool,
    /// When the step started, in world time.
    pub started: Duration,
}

/// Draws a step's options. `misbehaviour` is the probability of an awkward one, such as a short
/// timeout.
pub fn draw_options(rng: &mut Rng, misbehaviour: f64) -> StepOptions {
    StepOptions {
        trainer_timeout: None,
        weight: if rng.random_bool(2.0 * misbehaviour) {
            0.0
        } else {
            rng.random_range(1..9).into()
        },
        timeout: rng
            .random_bool(2.0 * misbehaviour)
            .then(|| up_to(rng, Duration::from_secs(2))),
        scheduled_in: rng
            .random_bool(misbehaviour)
            .then(|| up_to(rng, Duration::from_secs(2))),
        allow_retries: !rng.random_bool(misbehaviour),
        require_trigger: rng.random_bool(0.25),
        gather: rng.random::<[u8; 3]>().to_vec().into(),
    }
}

/// Draws small whole numbers, whose weighted sums are exact, and now and then a NaN.
pub fn draw_tensors(rng: &mut Rng, layout: &Layout, misbehaviour: f64) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(layout.bytes());
    for chunk in layout.chunks(0..layout.bytes(), layout.bytes().next_multiple_of(8)) {
        let values = (0..chunk.range.len() / chunk.dtype.size()).map(|_| rng.random::<i8>().into());
        bytes.extend(chunk.dtype.bytes_of(values));
    }
    if rng.random_bool(misbehaviour) {
        let word = rng.random_range(0..bytes.len() / 8) * 8;
        bytes[word..word + 8].fill(0xff);
    }
    bytes
}

/// Draws what the trainer will do to its step, and after how long.
pub fn draw_actions(
    rng: &mut Rng,
    step: &TrainerStep,
    delay: Duration,
    misbehaviour: f64,
) -> Vec<(Duration, TrainerAction)> {
    let id = || step.id.clone();
    let weight = rng.random_range(1..9).into();
    let candidates = [
        (f64::from(!step.loaded), TrainerAction::Trigger(id())),
        (0.3, TrainerAction::Permit(id())),
        (0.3, TrainerAction::Reweigh(id(), weight)),
        (misbehaviour, TrainerAction::Cancel(id(), CancelScope::Step)),
        (
            misbehaviour / 4.0,
            TrainerAction::Cancel(id(), CancelScope::Group),
        ),
        (misbehaviour / 4.0, TrainerAction::Detach),
    ];
    let mut actions = Vec::new();
    for (chance, act) in candidates {
        if rng.random_bool(chance) {
            actions.push((up_to(rng, delay * 6.0 + Duration::from_millis(50)), act));
        }
    }
    actions
}

/// Decodes a flat buffer into numbers.
pub fn values(layout: &Layout, bytes: &[u8]) -> Vec<f64> {
    let chunks = layout.chunks(0..layout.bytes(), layout.bytes().next_multiple_of(8));
    chunks
        .flat_map(|chunk| chunk.dtype.values(&bytes[chunk.range]))
        .collect()
}
