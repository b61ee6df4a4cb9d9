//! TODO

use xxhash_rust::xxh3::xxh3_64;

use crate::averaging::commit::Electorate;
use crate::averaging::messages::ProxyRequest;
use crate::cluster::{AttemptId, MemberName, Position, RunName, Voter};

pub(crate) struct Approval {
    /// Members that may be about to start again, with a newer state. They are worth a short wait.
    pub expected: Vec<MemberName>,
    /// It is void until the agents of those voters have granted that request.
    pub missing_proxies: Option<(Vec<Voter>, ProxyRequest)>,
    /// Who must know of a result before it is committed, the one that breaks ties first. Those that
    /// are not in the group are `None`.
    pub(super) electorate: Option<Vec<Option<MemberName>>>,
    pub(super) starts_branch: bool,
    /// Of the state that the group starts from, with the voters that it will have.
    pub(super) position: Position,
    pub(super) nonces: u64,
}

impl Approval {
    /// `names` are those of the group's participants.
    pub fn electorate_ranks(&self, names: &[&MemberName]) -> Option<Electorate> {
        let rank = |name: &Option<_>| names.iter().position(|own| Some(*own) == name.as_ref());
        Some(Electorate(
            self.electorate.as_ref()?.iter().map(rank).collect(),
        ))
    }

    pub fn next(self, run: &RunName, attempt: &AttemptId) -> Position {
        let mut next = self.position;
        let founds = next.history == 0 || next.run.as_ref() != Some(run);
        // Attempt ids recur in other clusters, and the trainers' random lives do not.
        let id = (xxh3_64(format!("{attempt} {}", self.nonces).as_bytes()) >> 11).max(1);
        if founds || self.starts_branch {
            next.branch_off(id);
        }
        if founds {
            (next.history, next.run) = (id, Some(run.clone()));
        }
        (next.round, next.attempt) = (next.round.saturating_add(1), Some(attempt.clone()));
        next
    }
}
