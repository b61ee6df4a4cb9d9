//! The position of a state in the history of a training run.
//!
//! A history is a chain of rounds. It *branches* when the run continues from a state that may not
//! be its newest, as after a restart from a checkpoint. The branches that lead to a state are
//! enough to tell whether another state is one of its ancestors.
//!
//! Start at [`Position`]. [`Position::includes`] tests ancestry, and [`Position::is_later_than`]
//! says which of two states the run prefers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{AttemptId, MemberId, MemberName, RunName};

/// The most branches in a position. Beyond that the oldest is forgotten, and its states are no
/// longer known as ancestors.
pub const MAX_BRANCHES: usize = 32;

/// Identifies one state of a training run. Trainers store it in their checkpoints, and otherwise
/// only hand it back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// The last round that the state includes, or 0.
    pub round: u64,
    /// The attempt that committed that round.
    pub attempt: Option<AttemptId>,
    /// The run's identity. It is 0 before the first round, and in a run that has none.
    pub history: u64,
    /// The name of the run that has this history.
    pub run: Option<RunName>,
    /// Orders the histories that have used the same run name: a later history has a higher era.
    pub era: u32,
    /// Orders the branches of one history: a later branch has a higher generation.
    pub generation: u32,
    /// The branches that lead here, oldest first. The first may belong to a history that this one
    /// started from.
    pub branches: Vec<Branch>,
    /// The members of that round, by name. The first breaks ties.
    pub voters: Arc<[Voter]>,
}

/// A point at which a history branched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub id: u64,
    /// The last round of the previous branch that this one includes.
    pub after: u64,
}

/// A member of a round, which has a vote on the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Voter {
    pub name: MemberName,
    /// The id under which the trainer first attached. Another trainer of the same name has another
    /// id.
    pub id: MemberId,
}

impl Position {
    /// The id of the current branch, or 0 for a state that has no history.
    pub fn branch(&self) -> u64 {
        self.branches.last().map_or(0, |branch| branch.id)
    }

    /// Whether both identify the same committed round.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.round, &self.attempt, self.branch()) == (other.round, &other.attempt, other.branch())
    }

    /// Whether the run would continue from this position rather than from `other`.
    pub fn is_later_than(&self, other: &Self) -> bool {
        match self.history == other.history {
            true => (self.generation, self.round) > (other.generation, other.round),
            false => (self.era, self.history) > (other.era, other.history),
        }
    }

    /// Whether this state includes every round of `other`.
    pub fn includes(&self, other: &Self) -> bool {
        if other.round == 0 {
            return true;
        }
        if self.branch() == other.branch() {
            return other.round <= self.round;
        }
        let is_fork =
            |pair: &[Branch]| pair[0].id == other.branch() && other.round <= pair[1].after;
        self.branches.windows(2).any(is_fork)
    }

    pub fn has_voter(&self, id: &MemberId) -> bool {
        self.voters.iter().any(|voter| voter.id == *id)
    }

    /// A smaller copy, for uses that need no voters.
    pub fn without_voters(&self) -> Self {
        Self {
            voters: Arc::default(),
            ..self.clone()
        }
    }

    /// Starts the branch `id` after the current round.
    pub fn branch_off(&mut self, id: u64) {
        if self.branches.is_empty() && self.round > 0 {
            self.branches.push(Branch { id: 0, after: 0 });
        }
        let after = self.round;
        self.branches.push(Branch { id, after });
        let excess = self.branches.len().saturating_sub(MAX_BRANCHES);
        self.branches.drain(..excess);
        self.generation = self.generation.saturating_add(1);
    }
}

/// The latest of some positions.
pub fn latest<'a>(all: impl IntoIterator<Item = &'a Position>) -> Option<&'a Position> {
    (all.into_iter()).reduce(|best, next| if next.is_later_than(best) { next } else { best })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `from`, taken to `round` on a new branch.
    fn branched(from: &Position, id: u64, round: u64) -> Position {
        let mut position = from.clone();
        position.branch_off(id);
        Position { round, ..position }
    }

    fn at(position: &Position, round: u64) -> Position {
        Position {
            round,
            ..position.clone()
        }
    }

    #[test]
    fn a_branch_includes_the_rounds_before_it_and_not_those_that_it_replaces() {
        let first = branched(&Position::default(), 1, 30);
        let resumed = branched(&at(&first, 10), 2, 15);
        assert!(resumed.includes(&at(&first, 10)));
        assert!(!resumed.includes(&at(&first, 11)));
        assert!(!first.includes(&resumed));
        assert!(resumed.is_later_than(&first));
        assert!(!first.includes(&branched(&Position::default(), 3, 5)));
    }

    #[test]
    fn a_state_without_a_history_is_an_ancestor_only_of_a_run_that_started_from_one() {
        let old = at(&Position::default(), 10);
        assert!(branched(&old, 1, 20).includes(&old));
        assert!(!branched(&old, 1, 20).includes(&at(&old, 11)));
        assert!(!branched(&Position::default(), 1, 20).includes(&old));
    }

    #[test]
    fn the_oldest_branch_is_forgotten_beyond_the_limit() {
        let first = branched(&Position::default(), 1, 1);
        let after = |count| (2..=count).fold(first.clone(), |last, id| branched(&last, id, id));
        assert!(after(MAX_BRANCHES as u64).includes(&first));
        assert!(!after(MAX_BRANCHES as u64 + 1).includes(&first));
    }
}
