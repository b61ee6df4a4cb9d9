//! The atomic commit protocol that ends an attempt, and each member's log of past outcomes.
//!
//! The protocol has no coordinator. A member tells all others once it holds the whole result. It
//! commits on hearing that from all, or on hearing that one has committed. If a member is lost
//! before it was heard to hold the result, each survivor *fences* the attempt: it stops listening
//! to the lost member, and says so. The survivors retry only when all of them have fenced, which
//! none does after committing.
//!
//! Across a network partition, that can let one side commit what the other retries. A run that
//! keeps one history therefore has an [`Electorate`], and a third phase, as in quorum-based
//! three-phase commit. Where the rule says to commit, a member becomes *prepared*, and it commits
//! only on hearing that a quorum is prepared. Any later quorum then has a member that knows of the
//! round.
//!
//! Start at [`rule`], and then [`Electorate::decide`].

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Fault, is_quorum};
use crate::cluster::AttemptId;

/// How many past attempts a member remembers the outcome of.
const MAX_LOGGED_ATTEMPTS: usize = 256;

/// A member's state in the commit protocol. A member only ever moves to a later variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommitState {
    /// The member waits for its trigger or its tensors.
    Waiting,
    /// The member has its tensors, and exchanges once all are ready.
    Ready,
    /// The member holds the whole result, and can no longer abort the attempt by itself.
    Holding,
    /// The member has stopped listening to the peers that it lost.
    Fenced,
    /// The member knows that all hold the result, and will not vote in another attempt at this
    /// round.
    Prepared,
    Committed,
    Aborted,
    /// The member left without learning the outcome, or no longer remembers it.
    Gone,
}

impl CommitState {
    pub fn is_final(self) -> bool {
        self >= Self::Committed
    }
}

/// Another member of the group, as this member sees it. Its commit state is at most `Committed`.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub commit_state: CommitState,
    /// This member has given up on the peer.
    pub lost: bool,
}

/// What the commit rule tells a member to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Wait for more reports.
    Stay,
    Commit,
    /// Stop listening to the lost peers, and report [`CommitState::Fenced`].
    Fence,
    /// Report [`CommitState::Prepared`]. Only the three-phase rule decides this.
    Prepare,
    /// Abort the attempt, which nobody can have committed.
    Retry,
    /// Too many peers are unreachable to tell what they decided.
    GiveUp,
}

/// A commit rule: decides for a member that is `Holding` or `Fenced`.
pub type Rule = fn(own: CommitState, peers: &[Peer]) -> Decision;

/// The two-phase rule that the module's comment describes.
pub fn rule(own: CommitState, peers: &[Peer]) -> Decision {
    let reached = |commit_state| {
        peers
            .iter()
            .all(|peer| peer.lost || peer.commit_state >= commit_state)
    };
    let fenced = own == CommitState::Fenced;
    if peers
        .iter()
        .any(|peer| peer.commit_state == CommitState::Committed && !(fenced && peer.lost))
    {
        Decision::Commit
    } else if fenced {
        let lost = peers.iter().filter(|peer| peer.lost).count();
        let majority_remains = 2 * lost < peers.len() + 1;
        match reached(CommitState::Fenced) {
            false => Decision::Stay,
            true if lost <= 1 || majority_remains => Decision::Retry,
            true => Decision::GiveUp,
        }
    } else if peers
        .iter()
        .all(|peer| peer.commit_state >= CommitState::Holding)
    {
        Decision::Commit
    } else if reached(CommitState::Holding) {
        Decision::Fence
    } else {
        Decision::Stay
    }
}

/// The voters of the previous round, each as its rank in this group, or `None` if it is not in the
/// group. The first voter breaks ties.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Electorate(pub Vec<Option<usize>>);

impl Electorate {
    /// The three-phase rule, for the member of `rank`, which holds the result. `all` lists every
    /// member by rank, and `plain` is the two-phase rule.
    pub(super) fn decide(&self, rank: usize, all: &[Peer], plain: Rule) -> Decision {
        let mut peers = all.to_vec();
        let own = peers.swap_remove(rank).commit_state;
        if peers
            .iter()
            .any(|peer| peer.commit_state == CommitState::Committed)
        {
            return Decision::Commit;
        }
        if own != CommitState::Prepared {
            let knows = |peer: &Peer| !peer.lost && peer.commit_state == CommitState::Prepared;
            return match plain(own, &peers) {
                _ if peers.iter().any(knows) => Decision::Prepare,
                Decision::Commit => Decision::Prepare,
                // Without this member, no quorum that includes it can have committed.
                Decision::GiveUp => Decision::Retry,
                other => other,
            };
        }
        let is_prepared = |rank: &Option<usize>| {
            let peer = rank.and_then(|rank| all.get(rank));
            peer.is_some_and(|peer| peer.commit_state == CommitState::Prepared)
        };
        let votes = self.0.iter().filter(|rank| is_prepared(rank)).count();
        if is_quorum(votes, self.0.len(), self.0.first().is_some_and(is_prepared)) {
            Decision::Commit
        } else if (peers.iter()).all(|peer| peer.lost || peer.commit_state == CommitState::Prepared)
        {
            Decision::GiveUp
        } else {
            Decision::Stay
        }
    }
}

/// How one attempt ended for one member.
#[derive(Clone, Debug)]
pub(super) struct AttemptRecord {
    pub attempt: AttemptId,
    /// The number of the ticket on which the member joined the attempt.
    pub ticket: u64,
    pub commit_state: CommitState,
    pub fault: Option<Fault>,
    /// The sum of all members' weights.
    pub weight: Option<f64>,
}

/// The outcomes of a member's latest attempts, for peers that ask late.
#[derive(Default)]
pub(super) struct AttemptLog {
    recent: VecDeque<AttemptRecord>,
    /// The attempts of tickets up to this number may have been forgotten.
    forgotten: u64,
}

impl AttemptLog {
    pub fn record(&mut self, record: AttemptRecord) {
        self.forget_beyond(MAX_LOGGED_ATTEMPTS - 1);
        self.recent.push_back(record);
    }

    /// Forgets all but the `most` latest attempts, and frees their memory.
    pub fn shrink_to(&mut self, most: usize) {
        self.forget_beyond(most);
        self.recent.shrink_to_fit();
    }

    fn forget_beyond(&mut self, most: usize) {
        while self.recent.len() > most
            && let Some(oldest) = self.recent.pop_front()
        {
            self.forgotten = oldest.ticket;
        }
    }

    /// The outcome to tell a peer that asks about an attempt on a ticket that is no longer open.
    pub fn recall(&self, attempt: &AttemptId, ticket: u64) -> AttemptRecord {
        let remembered = self
            .recent
            .iter()
            .rfind(|record| record.attempt == *attempt);
        remembered.cloned().unwrap_or_else(|| AttemptRecord {
            attempt: attempt.clone(),
            ticket,
            commit_state: match ticket <= self.forgotten {
                true => CommitState::Gone,
                // The member never joined that attempt and now never will, so nobody can commit it.
                false => CommitState::Aborted,
            },
            fault: None,
            weight: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use CommitState::{Committed, Fenced, Holding, Ready};

    use super::*;

    fn live(commit_state: CommitState) -> Peer {
        Peer {
            commit_state,
            lost: false,
        }
    }

    fn lost(commit_state: CommitState) -> Peer {
        Peer {
            commit_state,
            lost: true,
        }
    }

    #[test]
    fn a_member_commits_on_hearing_from_all_or_of_one_commit() {
        assert_eq!(rule(Holding, &[live(Holding), live(Ready)]), Decision::Stay);
        assert_eq!(
            rule(Holding, &[live(Holding), lost(Holding)]),
            Decision::Commit
        );
        assert_eq!(
            rule(Fenced, &[live(Committed), lost(Ready)]),
            Decision::Commit
        );
    }

    #[test]
    fn survivors_retry_only_when_all_have_fenced() {
        assert_eq!(
            rule(Holding, &[live(Holding), lost(Ready)]),
            Decision::Fence
        );
        assert_eq!(rule(Fenced, &[live(Holding), lost(Ready)]), Decision::Stay);
        assert_eq!(rule(Fenced, &[live(Fenced), lost(Ready)]), Decision::Retry);
    }

    #[test]
    fn a_fence_ignores_a_late_commit_from_a_lost_peer() {
        assert_eq!(
            rule(Fenced, &[live(Holding), lost(Committed)]),
            Decision::Stay
        );
    }

    #[test]
    fn a_member_cut_off_from_most_does_not_guess() {
        assert_eq!(rule(Fenced, &[lost(Ready)]), Decision::Retry);
        assert_eq!(
            rule(Fenced, &[live(Fenced), lost(Ready), lost(Ready)]),
            Decision::GiveUp
        );
    }

    #[test]
    fn a_forgotten_attempt_is_never_called_aborted() {
        let attempt = |serial| format!("n0:1:{serial}").parse().unwrap();
        let mut attempt_log = AttemptLog::default();
        for ticket in 1..=300 {
            let attempt = attempt(ticket);
            attempt_log.record(AttemptRecord {
                attempt,
                ticket,
                commit_state: Committed,
                fault: None,
                weight: None,
            });
        }
        assert_eq!(
            attempt_log.recall(&attempt(1), 1).commit_state,
            CommitState::Gone
        );
        assert_eq!(
            attempt_log.recall(&attempt(300), 300).commit_state,
            Committed
        );
        assert_eq!(
            attempt_log.recall(&attempt(999), 299).commit_state,
            CommitState::Aborted
        );
    }
}
