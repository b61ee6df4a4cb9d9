//! Records every round that any trainer has committed, and checks that they form one history. It
//! goes by the trainers' values, which no agent sees, and not by what the positions claim.
//!
//! Start at [`History::committed`]. A *value* is a hash that stands for a model, and a *nonce*
//! identifies one trainer's process.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use zwerm_core::cluster::Position;

use crate::sim::Violation;
use crate::sim::violation::require;

/// The value of a model that has had no round.
pub const UNTRAINED: u64 = 0;

/// Counts what a run went through, so that a test can tell a clean run from an empty one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    pub rounds: u64,
    pub rounds_in_splits: u64,
    pub rounds_alone: u64,
    /// Steps that ended without knowing whether their round was committed.
    pub doubts: u64,
    pub loads_from_peers: u64,
    pub loads_from_agents: u64,
    /// How often the run continued from an older state, after members had died.
    pub rollbacks: u64,
    /// States that turned up after the run had gone on without them, and were reported.
    pub set_aside: u64,
    /// Checkpoints of another run that a script brought, and that the run did not adopt.
    pub strays_refused: u64,
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.rounds_in_splits += other.rounds_in_splits;
        self.rounds_alone += other.rounds_alone;
        self.doubts += other.doubts;
        self.loads_from_peers += other.loads_from_peers;
        self.loads_from_agents += other.loads_from_agents;
        self.rollbacks += other.rollbacks;
        self.set_aside += other.set_aside;
        self.strays_refused += other.strays_refused;
    }
}

/// A model, as a hash of all its rounds, and the position that its run gives it.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub position: Position,
    pub value: u64,
}

/// The tree of all committed states.
#[derive(Default)]
pub struct History {
    /// For each committed value, the value that its round started from.
    parents: BTreeMap<u64, u64>,
    /// The value of each round, by branch and round.
    results: BTreeMap<(u64, u64), u64>,
    /// The value of the latest round, and the nonces of its trainers.
    tip: Option<(u64, Vec<u64>)>,
    /// The nonces of the trainers that have died.
    dead: BTreeSet<u64>,
    /// A value that the next new round must descend from: the newest checkpoint's, after a
    /// blackout.
    floor: Option<u64>,
    pub coverage: Coverage,
}

impl History {
    pub fn died(&mut self, nonce: u64) {
        self.dead.insert(nonce);
    }

    pub fn must_resume_from(&mut self, value: u64) {
        self.floor = Some(value);
    }

    /// Whether `value` descends from `ancestor`.
    pub fn includes(&self, value: u64, ancestor: u64) -> bool {
        let mut line = std::iter::successors(Some(value), |value| self.parents.get(value).copied());
        ancestor == UNTRAINED || line.any(|value| value == ancestor)
    }

    /// Checks a commit from `base` to `new`, and returns whether it is the first of that round.
    /// `holds(nonce, value)` says whether that trainer is alive and has that value.
    pub fn committed(
        &mut self,
        (base, new): (u64, &State),
        nonces: Vec<u64>,
        holds: impl Fn(u64, u64) -> bool,
    ) -> Result<bool, Violation> {
        let round = new.position.round;
        if let Some(first) = self
            .results
            .insert((new.position.branch(), round), new.value)
        {
            require!(
                first == new.value,
                "round {round} was committed with two results"
            );
            return Ok(false);
        }
        self.parents.insert(new.value, base);
        self.coverage.rounds += 1;
        self.coverage.rounds_alone += u64::from(nonces.len() == 1);
        if let Some(floor) = self.floor.take() {
            require!(
                self.includes(new.value, floor),
                "round {round} does not go on from the newest checkpoint"
            );
        }
        if let Some((tip, members)) = self.tip.replace((new.value, nonces))
            && tip != base
        {
            require!(
                members.iter().any(|nonce| self.dead.contains(nonce)),
                "round {round} drops committed rounds, though none of their members has died"
            );
            require!(
                2 * members.iter().filter(|nonce| holds(**nonce, tip)).count() <= members.len(),
                "round {round} drops committed rounds that most of their members still hold"
            );
            self.coverage.rollbacks += 1;
        }
        Ok(true)
    }
}
