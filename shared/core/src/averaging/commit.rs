//! The commit rule, and each member's memory of how its attempts ended.
//!
//! A member tells all others once it holds the whole result. It commits on hearing that from all,
//! or on hearing that one has committed. If a member is lost before it was heard to hold the
//! result, each survivor *fences* the attempt: it stops listening to the lost member, and says so.
//! The survivors retry only when all of them have fenced, which none does after committing.
//!
//! Across a split, that can let one side commit what the other retries. A run that keeps one history
//! therefore has a [`Ballot`], and one more phase. Where the rule says to commit, a member becomes
//! *prepared*, and it commits only on hearing that a quorum is. Any later quorum then has a member
//! that knows of the round.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Fault, is_quorum};
use crate::cluster::AttemptId;

/// How many attempts a member can still answer for.
const MEMORY: usize = 256;

/// Where a member is in an attempt. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// For its trigger or its tensors.
    Waiting,
    Ready,
    /// It holds the whole result. From here on it cannot call the attempt off.
    Holding,
    Fenced,
    /// It knows that all hold the result, and will help no other attempt at this round to a quorum.
    Prepared,
    Committed,
    Aborted,
    /// It left without learning the outcome, or no longer remembers it.
    Gone,
}

impl Standing {
    pub fn is_final(self) -> bool {
        self >= Self::Committed
    }
}

/// A groupmate as one member sees it. Its standing is at most `Committed`.
#[derive(Clone, Copy, Debug)]
pub struct Mate {
    pub standing: Standing,
    pub lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    Stay,
    Commit,
    Fence,
    Prepare,
    Retry,
    /// Too many are out of reach to tell what they decided.
    GiveUp,
}

/// Decides for a member that is `Holding` or `Fenced`.
pub type Rule = fn(own: Standing, mates: &[Mate]) -> Move;

pub fn rule(own: Standing, mates: &[Mate]) -> Move {
    let reached = |standing| {
        mates
            .iter()
            .all(|mate| mate.lost || mate.standing >= standing)
    };
    let fenced = own == Standing::Fenced;
    if mates
        .iter()
        .any(|mate| mate.standing == Standing::Committed && !(fenced && mate.lost))
    {
        Move::Commit
    } else if fenced {
        let lost = mates.iter().filter(|mate| mate.lost).count();
        let majority_remains = 2 * lost < mates.len() + 1;
        match reached(Standing::Fenced) {
            false => Move::Stay,
            true if lost <= 1 || majority_remains => Move::Retry,
            true => Move::GiveUp,
        }
    } else if mates.iter().all(|mate| mate.standing >= Standing::Holding) {
        Move::Commit
    } else if reached(Standing::Holding) {
        Move::Fence
    } else {
        Move::Stay
    }
}

/// The voters of the round before, by their ranks in this group. The first breaks ties.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ballot(pub Vec<Option<usize>>);

impl Ballot {
    /// Decides for the member of that rank, which holds the result. `all` is by rank.
    pub(super) fn decide(&self, rank: usize, all: &[Mate], plain: Rule) -> Move {
        let mut mates = all.to_vec();
        let own = mates.swap_remove(rank).standing;
        if mates
            .iter()
            .any(|mate| mate.standing == Standing::Committed)
        {
            return Move::Commit;
        }
        if own != Standing::Prepared {
            let knows = |mate: &Mate| !mate.lost && mate.standing == Standing::Prepared;
            return match plain(own, &mates) {
                _ if mates.iter().any(knows) => Move::Prepare,
                Move::Commit => Move::Prepare,
                // Without this member, no quorum that includes it can have committed.
                Move::GiveUp => Move::Retry,
                other => other,
            };
        }
        let is_prepared = |rank: &Option<usize>| {
            let mate = rank.and_then(|rank| all.get(rank));
            mate.is_some_and(|mate| mate.standing == Standing::Prepared)
        };
        let votes = self.0.iter().filter(|rank| is_prepared(rank)).count();
        if is_quorum(votes, self.0.len(), self.0.first().is_some_and(is_prepared)) {
            Move::Commit
        } else if (mates.iter()).all(|mate| mate.lost || mate.standing == Standing::Prepared) {
            Move::GiveUp
        } else {
            Move::Stay
        }
    }
}

/// How one attempt ended for one member.
#[derive(Clone, Debug)]
pub(super) struct Verdict {
    pub attempt: AttemptId,
    pub ticket: u64,
    pub standing: Standing,
    pub fault: Option<Fault>,
    /// The sum of the weights.
    pub weight: Option<f64>,
}

#[derive(Default)]
pub(super) struct Verdicts {
    recent: VecDeque<Verdict>,
    /// Tickets up to this one may have been forgotten.
    forgotten: u64,
}

impl Verdicts {
    pub fn record(&mut self, verdict: Verdict) {
        if self.recent.len() == MEMORY
            && let Some(oldest) = self.recent.pop_front()
        {
            self.forgotten = oldest.ticket;
        }
        self.recent.push_back(verdict);
    }

    /// What to tell a groupmate about an attempt on a ticket that is no longer open.
    pub fn recall(&self, attempt: &AttemptId, ticket: u64) -> Verdict {
        let remembered = self
            .recent
            .iter()
            .rfind(|verdict| verdict.attempt == *attempt);
        remembered.cloned().unwrap_or_else(|| Verdict {
            attempt: attempt.clone(),
            ticket,
            standing: match ticket <= self.forgotten {
                true => Standing::Gone,
                // It never joined and now never will, so nobody can commit.
                false => Standing::Aborted,
            },
            fault: None,
            weight: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use Standing::{Committed, Fenced, Holding, Ready};

    use super::*;

    fn live(standing: Standing) -> Mate {
        Mate {
            standing,
            lost: false,
        }
    }

    fn lost(standing: Standing) -> Mate {
        Mate {
            standing,
            lost: true,
        }
    }

    #[test]
    fn a_member_commits_on_hearing_from_all_or_of_one_commit() {
        assert_eq!(rule(Holding, &[live(Holding), live(Ready)]), Move::Stay);
        assert_eq!(rule(Holding, &[live(Holding), lost(Holding)]), Move::Commit);
        assert_eq!(rule(Fenced, &[live(Committed), lost(Ready)]), Move::Commit);
    }

    #[test]
    fn survivors_retry_only_when_all_have_fenced() {
        assert_eq!(rule(Holding, &[live(Holding), lost(Ready)]), Move::Fence);
        assert_eq!(rule(Fenced, &[live(Holding), lost(Ready)]), Move::Stay);
        assert_eq!(rule(Fenced, &[live(Fenced), lost(Ready)]), Move::Retry);
    }

    #[test]
    fn a_fence_shuts_out_a_late_word_from_the_lost() {
        assert_eq!(rule(Fenced, &[live(Holding), lost(Committed)]), Move::Stay);
    }

    #[test]
    fn a_member_cut_off_from_most_does_not_guess() {
        assert_eq!(rule(Fenced, &[lost(Ready)]), Move::Retry);
        assert_eq!(
            rule(Fenced, &[live(Fenced), lost(Ready), lost(Ready)]),
            Move::GiveUp
        );
    }

    #[test]
    fn a_forgotten_attempt_is_never_called_aborted() {
        let attempt = |serial| format!("n0:1:{serial}").parse().unwrap();
        let mut verdicts = Verdicts::default();
        for ticket in 1..=300 {
            let attempt = attempt(ticket);
            verdicts.record(Verdict {
                attempt,
                ticket,
                standing: Committed,
                fault: None,
                weight: None,
            });
        }
        assert_eq!(verdicts.recall(&attempt(1), 1).standing, Standing::Gone);
        assert_eq!(verdicts.recall(&attempt(300), 300).standing, Committed);
        assert_eq!(
            verdicts.recall(&attempt(999), 299).standing,
            Standing::Aborted
        );
    }
}
