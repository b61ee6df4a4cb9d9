//! The result of a successful vote, and the position that the approved round leads to.

use xxhash_rust::xxh3::xxh3_64;

use crate::averaging::commit::Electorate;
use crate::averaging::messages::ProxyRequest;
use crate::cluster::{AttemptId, MemberName, Position, RunName, Voter};

/// A group's permission to have the next round.
pub(crate) struct Approval {
    /// Members that may be about to start again, with a newer state. They are worth a short wait.
    pub expected: Vec<MemberName>,
    /// The approval is void until the agents of these voters have granted this request.
    pub missing_proxies: Option<(Vec<Voter>, ProxyRequest)>,
    /// The voters of the commit. The first breaks ties. A voter that is not in the group is `None`.
    pub(super) electorate: Option<Vec<Option<MemberName>>>,
    /// The round starts a new branch, because a newer state may exist elsewhere.
    pub(super) starts_branch: bool,
    /// The position that the group starts from, with the voters that it will have.
    pub(super) position: Position,
    /// The trainers' nonces, combined, which make the id of a new branch unique.
    pub(super) nonces: u64,
}

impl Approval {
    /// The electorate as ranks, given the names of the group's members in rank order.
    pub fn electorate_ranks(&self, names: &[&MemberName]) -> Option<Electorate> {
        let rank = |name: &Option<_>| names.iter().position(|own| Some(*own) == name.as_ref());
        Some(Electorate(
            self.electorate.as_ref()?.iter().map(rank).collect(),
        ))
    }

    /// The run's position once `attempt` is committed.
    pub fn next(self, run: &RunName, attempt: &AttemptId) -> Position {
        let mut next = self.position;
        let founds = next.history == 0 || next.run.as_ref() != Some(run);
        // Attempt ids recur in other clusters, but the trainers' random nonces do not.
        let id = (xxh3_64(format!("{attempt} {}", self.nonces).as_bytes()) >> 11).max(1);
        if founds || self.starts_branch {
            next.branch_off(id);
        }
        if founds {
            next.history = id;
            next.run = Some(run.clone());
        }
        next.round = next.round.saturating_add(1);
        next.attempt = Some(attempt.clone());
        next
    }
}
