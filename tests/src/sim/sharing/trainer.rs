//! A simulated trainer: it follows its instructions, as the Python package does.
//!
//! Start at [`World::advance_trainer`].

use std::collections::BTreeMap;

use rand::RngExt;
use zwerm_core::cluster::{Duration, MemberId, StepId};
use zwerm_core::sharing::{
    Begin, Ending, Instruction, MemberSpec, Resume, SLOTS, SavedState, TrainerToken, Vertex,
};
use zwerm_core::tensor::Dtype;

use super::agent::Attachment;
use super::{Event, VALUES, World};
use crate::sim::random::Rng;

/// How often a trainer asks for its next instruction.
const POLL: Duration = Duration::from_millis(15);

/// One round, as a trainer saw it.
pub struct RoundRecord {
    pub vertex: Vertex,
    pub neighbours: Vec<Vertex>,
    pub before: Vec<f64>,
    pub after: Vec<f64>,
}

/// The state of one simulated trainer.
pub struct Trainer {
    pub node: usize,
    /// The vertex that the trainer asks for, if any.
    rank: Option<Vertex>,
    pub values: Vec<f64>,
    /// The shared memory that the trainer copies its values into.
    pub slots: [Vec<u8>; SLOTS],
    /// The shared memory in which the agent sums the neighbours' flows.
    pub sum: Vec<u8>,
    pub member: Option<MemberId>,
    pub step: Option<StepId>,
    saved_state: Option<SavedState>,
    /// The last attempt for which the trainer has filled a slot.
    pub loaded: u64,
    /// The trainer's vertex and its neighbours in that attempt.
    offered: (Vertex, Vec<Vertex>),
    /// The last attempt whose sum the trainer has added to its values.
    taken: u64,
    pub round: u64,
    pub steps: u64,
    /// The trainer's committed rounds, by number.
    pub history: BTreeMap<u64, RoundRecord>,
    /// The longest that the trainer computes between two steps.
    compute: Duration,
    /// The agent is still reading a slot, so the trainer must not fill one.
    pub is_packing: bool,
    pub is_frozen: bool,
    pub is_dead: bool,
    /// The trainer takes no step beyond this round.
    pub last_round: u64,
}

impl Trainer {
    pub fn new(rng: &mut Rng, index: usize, node: usize, is_ranked: bool) -> Self {
        Self {
            node,
            rank: is_ranked.then_some(index as Vertex),
            values: (0..VALUES)
                .map(|_| rng.random_range(-100.0..100.0))
                .collect(),
            slots: Default::default(),
            sum: vec![0; 8 * VALUES],
            member: None,
            step: None,
            saved_state: None,
            loaded: 0,
            offered: Default::default(),
            taken: 0,
            round: 0,
            steps: 0,
            history: BTreeMap::new(),
            compute: Duration::from_millis(rng.random_range(1..300)),
            is_packing: false,
            is_frozen: false,
            is_dead: false,
            last_round: u64::MAX,
        }
    }
}

impl World {
    /// Lets a trainer act, and queues its next action.
    pub fn train(&mut self, index: usize) -> Result<(), String> {
        let Trainer {
            node,
            is_dead,
            is_frozen,
            ..
        } = self.trainers[index];
        let pause = match is_frozen || !self.agents[node].runs() {
            _ if is_dead => return Ok(()),
            true => POLL * 10.0,
            false => self.advance_trainer(index, node)?,
        };
        self.post(pause, node, Event::Trainer(index));
        Ok(())
    }

    /// Attaches, begins a step or follows an instruction. Returns how long until the trainer acts
    /// again.
    fn advance_trainer(&mut self, index: usize, node: usize) -> Result<Duration, String> {
        let now = self.now;
        let [gives_up, hurries] =
            [0.002, 0.02].map(|p| self.is_unreliable && self.rng.random_bool(p));
        let timeout = self.up_to(Duration::from_millis(300));
        let picky = self.is_unreliable && self.rng.random_bool(0.03);
        let compute = self.up_to(self.trainers[index].compute);
        let agent = &mut self.agents[node];
        let trainer = &mut self.trainers[index];
        agent.serial += 1;
        let serial = agent.serial;
        let machine = &mut agent.machine;
        let fail = |error| format!("trainer {index} was refused: {error}");
        let Some(member) = trainer.member.clone().filter(|id| id.node == agent.id) else {
            let id = MemberId {
                node: agent.id.clone(),
                serial,
            };
            let spec = MemberSpec {
                run: self.run.clone(),
                token: TrainerToken(index as u64),
                rank: trainer.rank,
                layout: self.layout.clone(),
                method: self.method,
                min_members: None,
                trains: false,
                resume: trainer.saved_state.clone().map(|saved_state| Resume {
                    saved_state,
                    taken: trainer.taken,
                    round: trainer.round,
                }),
            };
            machine.attach(now, id.clone(), spec).map_err(fail)?;
            let mut attachment = Attachment::default();
            attachment.trainer = index;
            agent.attachments.insert(id.clone(), attachment);
            trainer.member = Some(id);
            trainer.step = None;
            trainer.is_packing = false;
            return Ok(POLL);
        };
        let Some(step) = &trainer.step else {
            if trainer.round < trainer.last_round {
                let step = StepId {
                    node: agent.id.clone(),
                    serial,
                };
                let begin = Begin {
                    timeout: hurries.then_some(timeout),
                    taken: trainer.taken,
                    round: trainer.round,
                };
                machine
                    .begin(now, &member, step.clone(), begin)
                    .map_err(fail)?;
                trainer.step = Some(step);
            }
            return Ok(POLL);
        };
        let instruction = machine.instruction(now, &member, step).map_err(fail)?;
        if self.trace && !matches!(instruction, Instruction::Wait { .. }) {
            println!("{member}: {instruction:?}, gives up: {gives_up}");
        }
        match instruction {
            _ if gives_up => {}
            Instruction::Wait { .. } => return Ok(POLL),
            Instruction::Load { .. } if trainer.is_packing => return Ok(POLL),
            Instruction::Load {
                attempt,
                vertex,
                neighbours,
                slot,
                saved_state,
                ..
            } => {
                trainer.slots[slot] = Dtype::F64.bytes_of(trainer.values.iter().copied());
                let chosen = picky.then(|| &neighbours[..neighbours.len() / 2]);
                machine.load(now, &member, attempt, chosen).map_err(fail)?;
                trainer.loaded = attempt;
                trainer.saved_state = Some(saved_state);
                trainer.offered = (vertex, neighbours);
                return Ok(POLL);
            }
            Instruction::Take {
                attempt,
                round,
                has_sum,
                saved_state,
                ..
            } => {
                let before = trainer.values.clone();
                let flows = Dtype::F64.values(&trainer.sum).filter(|_| has_sum);
                for (value, flow) in trainer.values.iter_mut().zip(flows) {
                    *value += flow;
                }
                let (vertex, neighbours) = trainer.offered.clone();
                let after = trainer.values.clone();
                trainer.history.insert(
                    round,
                    RoundRecord {
                        vertex,
                        neighbours,
                        before,
                        after,
                    },
                );
                trainer.taken = attempt;
                trainer.round = round;
                trainer.saved_state = Some(saved_state);
                trainer.steps += 1;
                self.coverage.rounds += 1;
            }
            Instruction::Ended {
                ending: Ending::Mismatch { text },
            } => return Err(text),
            Instruction::Ended { .. } => {}
        }
        // A trainer in a hurry leaves the end of this step to the start of the next.
        if !hurries {
            machine.end(now, &member, trainer.taken).map_err(fail)?;
        }
        trainer.step = None;
        Ok(compute)
    }
}
