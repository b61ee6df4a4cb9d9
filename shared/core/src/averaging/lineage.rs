//! Which state the members of a training run go on from.
//!
//! Training members average changes to a state, which only makes sense if all hold the same one.
//! Each declares its [`Lineage`]. One lineage *leads*, and a member that holds another must first
//! load the leading state from a peer.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::MemberRole;
use crate::cluster::{AttemptId, MemberId, MemberName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// The last round that the state includes, or 0.
    pub round: u64,
    /// The attempt that was that round.
    pub attempt: Option<AttemptId>,
    /// Of the parameters. Without one, the member's are taken to be like any others.
    pub digest: Option<u64>,
    /// It is catching up: it takes part at weight 0, and its own state counts for nothing.
    pub follows: bool,
    /// If there are any, a group needs more than half of them.
    pub voters: Vec<MemberName>,
    /// It was in a later attempt, and could not learn how that ended.
    pub unsure: bool,
    /// Lower for those that attached earlier. The agent sets it.
    pub seniority: u64,
}

impl Lineage {
    pub fn is_like(&self, other: &Self) -> bool {
        let digests = self.digest.zip(other.digest);
        (self.round, &self.attempt) == (other.round, &other.attempt)
            && digests.is_none_or(|(ours, theirs)| ours == theirs)
    }
}

/// How a member's state compares with the leading one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Footing {
    #[default]
    Level,
    /// It has the same number of rounds, and other parameters.
    Differs,
    #[serde(other)]
    Behind,
}

#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub id: &'a MemberId,
    pub name: &'a MemberName,
    pub role: MemberRole,
    pub lineage: &'a Lineage,
}

impl Claim<'_> {
    /// A client comes last, since nobody could load its state.
    pub fn precedence(&self) -> impl Ord + use<> {
        let is_client = self.role == MemberRole::Client;
        (is_client, self.lineage.seniority, self.name.clone())
    }

    pub fn footing(&self, leader: &Claim) -> Footing {
        match self.lineage {
            own if own.round < leader.lineage.round => Footing::Behind,
            own if own.is_like(leader.lineage) => Footing::Level,
            _ => Footing::Differs,
        }
    }
}

/// A holder of the leading state: of the highest round, then of the most holders, then of the
/// senior member. Before the first round, numbers do not count, so that the rule cannot flip
/// while members are still attaching.
pub(super) fn leader<'a>(claims: &[Claim<'a>]) -> Option<Claim<'a>> {
    let round = claims.iter().map(|claim| claim.lineage.round).max()?;
    let newest = claims.iter().filter(|claim| claim.lineage.round == round);
    let first = strongest(newest.clone(), |lineage| &lineage.attempt)?;
    let checked = newest.filter(|claim| {
        claim.lineage.attempt == first.lineage.attempt && claim.lineage.digest.is_some()
    });
    strongest(checked, |lineage| lineage.digest).or(Some(first))
}

fn strongest<'a: 'b, 'b, K: Ord>(
    claims: impl Iterator<Item = &'b Claim<'a>> + Clone,
    key: impl Fn(&'a Lineage) -> K,
) -> Option<Claim<'a>> {
    let mut holders = BTreeMap::<_, usize>::new();
    for claim in claims.clone() {
        *holders.entry(key(claim.lineage)).or_default() += usize::from(claim.lineage.round > 0);
    }
    let strength = |claim: &&Claim<'a>| (holders[&key(claim.lineage)], Reverse(claim.precedence()));
    claims.max_by_key(strength).copied()
}

/// The voters that are absent, if those present are too few. A member that is unsure may have
/// helped another group to its majority, so it counts only when nobody is absent.
pub(super) fn lacking_quorum(present: &[Claim]) -> Option<Vec<MemberName>> {
    let voters = present
        .iter()
        .map(|claim| &claim.lineage.voters)
        .max_by_key(|voters| voters.len())?;
    let find = |voter: &MemberName| present.iter().find(|claim| claim.name == voter);
    let votes = voters
        .iter()
        .filter_map(find)
        .filter(|claim| !claim.lineage.unsure);
    let absent = voters.iter().filter(|voter| find(voter).is_none());
    let absent: Vec<_> = absent.cloned().collect();
    (2 * votes.count() <= voters.len() && !absent.is_empty()).then_some(absent)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members n0, n1, ..., in order of seniority.
    fn with_claims<T>(lineages: Vec<Lineage>, check: impl FnOnce(&[Claim]) -> T) -> T {
        let members: Vec<(MemberId, MemberName, _)> = (lineages.into_iter().zip(0..))
            .map(|(lineage, seniority)| {
                let id = format!("n{seniority}:1:1").parse().unwrap();
                let name = format!("n{seniority}").parse().unwrap();
                (
                    id,
                    name,
                    Lineage {
                        seniority,
                        ..lineage
                    },
                )
            })
            .collect();
        let claims = members.iter().map(|(id, name, lineage)| Claim {
            id,
            name,
            role: MemberRole::Full,
            lineage,
        });
        check(&claims.collect::<Vec<_>>())
    }

    /// Each state is a round, an attempt and a digest, of which 0 stands for none.
    fn footings(states: &[(u64, u64, u64)]) -> Vec<Footing> {
        let lineage = |&(round, attempt, digest): &(u64, u64, u64)| Lineage {
            round,
            attempt: (attempt > 0).then(|| format!("n0:1:{attempt}").parse().unwrap()),
            digest: (digest > 0).then_some(digest),
            ..Lineage::default()
        };
        with_claims(states.iter().map(lineage).collect(), |claims| {
            let leader = leader(claims).unwrap();
            claims.iter().map(|claim| claim.footing(&leader)).collect()
        })
    }

    #[test]
    fn the_highest_round_leads_then_the_most_holders_then_the_senior() {
        use Footing::{Behind, Differs, Level};
        assert_eq!(
            footings(&[(4, 1, 1), (4, 1, 1), (5, 2, 2)]),
            [Behind, Behind, Level]
        );
        assert_eq!(
            footings(&[(4, 1, 1), (4, 2, 2), (4, 2, 2)]),
            [Differs, Level, Level]
        );
        assert_eq!(
            footings(&[(4, 1, 1), (4, 1, 2), (4, 1, 2)]),
            [Differs, Level, Level]
        );
        assert_eq!(footings(&[(4, 2, 2), (4, 1, 1)]), [Level, Differs]);
        assert_eq!(
            footings(&[(0, 0, 1), (0, 0, 2), (0, 0, 2)]),
            [Level, Differs, Differs]
        );
        assert_eq!(
            footings(&[(4, 1, 0), (4, 1, 1), (4, 1, 2)]),
            [Level, Level, Differs]
        );
    }

    #[test]
    fn a_quorum_is_more_than_half_of_the_voters_who_are_sure() {
        let absent = |unsure: &[bool]| {
            let lineage = |&unsure| Lineage {
                voters: (0..4).map(|k| format!("n{k}").parse().unwrap()).collect(),
                unsure,
                ..Lineage::default()
            };
            with_claims(unsure.iter().map(lineage).collect(), lacking_quorum).map(|all| all.len())
        };
        assert_eq!(absent(&[false, false]), Some(2));
        assert_eq!(absent(&[false, false, false]), None);
        assert_eq!(absent(&[false, false, true]), Some(1));
        assert_eq!(absent(&[true; 4]), None);
    }
}
