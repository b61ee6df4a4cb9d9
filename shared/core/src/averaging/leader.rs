//! Chooses the *leading state* of a training run, which the run continues from. The candidates are
//! the states of its members and the checkpoints of its agents.
//!
//! Start at [`LeadingState::among`].

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::context::Context;
use super::lineage::{Lineage, Relation, Resumes, StateClaim};
use crate::cluster::{NodeName, Position, RunName, latest};

/// The state that a run continues from.
pub(super) struct LeadingState<'a> {
    pub position: &'a Position,
    /// A member that holds the state. If none does, the state is a checkpoint on the nodes
    /// `replicas`.
    pub holder: Option<StateClaim<'a>>,
    pub replicas: Vec<&'a NodeName>,
}

impl<'a> LeadingState<'a> {
    /// Chooses among `claims` and the run's checkpoints. Returns `None` if there are no claims.
    ///
    /// It finds the best member's state and the newest checkpoint. If the members may resume at
    /// all, a checkpoint of the same history wins by being later. A checkpoint of another history
    /// wins only if no member's run is under way, and [`Resumes`] allows it.
    pub fn among(cx: &'a Context, run: &'a RunName, claims: &[StateClaim<'a>]) -> Option<Self> {
        let tip = latest(cx.records(run).map(|record| &record.tip)).filter(|tip| tip.history != 0);
        let holder = leader(claims, run, tip.map(|tip| tip.history))?;
        let held = &holder.lineage.position;
        let checkpoint = candidate_checkpoint(cx, run, tip, held);
        let Some(stored) =
            checkpoint.filter(|stored| checkpoint_wins(cx, run, claims, stored, held))
        else {
            return Some(Self {
                position: held,
                holder: Some(holder),
                replicas: Vec::new(),
            });
        };
        let copies = cx
            .stored(run)
            .filter(|(_, copy)| copy.position.is_same(stored));
        Some(Self {
            position: stored,
            holder: None,
            replicas: copies.map(|(node, _)| node).collect(),
        })
    }

    /// How a member's state compares with the leading state.
    pub fn relation(&self, own: &Lineage) -> Relation {
        let ours = &own.position;
        let leading = self.position;
        match self.holder {
            Some(holder) if own.is_like(holder.lineage) => Relation::UpToDate,
            _ if (ours.round, ours.branch()) == (leading.round, leading.branch()) => {
                Relation::Differs
            }
            _ if leading.includes(ours) => Relation::Behind,
            _ if ours.history == leading.history => Relation::Diverged,
            _ => Relation::Foreign,
        }
    }

    /// Who has the state, worded for a message.
    pub fn source(&self) -> String {
        (self.holder).map_or_else(|| "a checkpoint".to_owned(), |own| own.name.to_string())
    }
}

/// The checkpoint that competes with the members' state `held`. It is the run's newest, unless that
/// is of another history than `tip`. Then it is the newest of `held`'s history.
fn candidate_checkpoint<'a>(
    cx: &'a Context,
    run: &'a RunName,
    tip: Option<&Position>,
    held: &Position,
) -> Option<&'a Position> {
    let positions = || cx.stored(run).map(|(_, stored)| &stored.position);
    let is_current = |stored: &&Position| tip.is_none_or(|tip| tip.history == stored.history);
    let newest = latest(positions()).filter(is_current);
    newest.or_else(|| latest(positions().filter(|stored| stored.history == held.history)))
}

/// Whether the run continues from the checkpoint `stored`, and not from the members' state `held`.
fn checkpoint_wins(
    cx: &Context,
    run: &RunName,
    claims: &[StateClaim],
    stored: &Position,
    held: &Position,
) -> bool {
    let is_final = (cx.stored(run)).any(|(_, copy)| copy.ended && copy.position.is_same(stored));
    let has_run_ended =
        is_final || (cx.records(run)).any(|record| record.ended && record.tip.includes(stored));
    let is_under_way = claims.iter().any(|claim| claim.lineage.is_voter());
    match claims.iter().map(|claim| claim.lineage.resumes).max() {
        None | Some(Resumes::Never) => false,
        _ if stored.history == held.history => stored.is_later_than(held),
        _ if is_under_way || held.includes(stored) => false,
        Some(Resumes::Unfinished) => !has_run_ended,
        // A member that brings a state of another run to a run that has ended means to start from
        // its own state.
        Some(Resumes::Always) => !has_run_ended || stored.includes(held),
    }
}

/// Finds a member that holds the leading state.
///
/// The leading history is the one that is under way, or else the one `known` to the agents. Within
/// it, the latest round wins, then the state with the most holders, then the senior member's.
/// Before the first round the number of holders does not count, so that the choice cannot flip
/// while members are still attaching.
fn leader<'a>(
    claims: &[StateClaim<'a>],
    run: &RunName,
    known: Option<u64>,
) -> Option<StateClaim<'a>> {
    let mut holders = BTreeMap::<_, usize>::new();
    for claim in claims {
        *holders.entry(claim.lineage.position.history).or_default() += 1;
    }
    let merit = |claim: &&StateClaim<'a>| {
        let position = &claim.lineage.position;
        let has_rounds = position.round > 0;
        let is_under_way = claim.lineage.is_voter();
        let is_known = Some(position.history) == known;
        let is_of_this_run = position.run.as_ref() == Some(run);
        let tie_break = (holders[&position.history], position.round, position.history);
        (
            has_rounds,
            is_under_way,
            is_known,
            is_of_this_run,
            tie_break,
        )
    };
    let history = claims.iter().max_by_key(merit)?.lineage.position.history;
    let positions = claims.iter().map(|claim| &claim.lineage.position);
    let tip = latest(positions.filter(|position| position.history == history))?;
    let newest = claims.iter().filter(|claim| {
        let own = &claim.lineage.position;
        own.history == history && !tip.is_later_than(own)
    });
    let first = strongest(newest.clone(), |lineage| &lineage.position.attempt)?;
    // Members that had the same round may still differ in their parameters, as digests show.
    let with_digest = newest.filter(|claim| {
        claim.lineage.position.is_same(&first.lineage.position) && claim.lineage.digest.is_some()
    });
    strongest(with_digest, |lineage| lineage.digest).or(Some(first))
}

/// Groups the claims by `key`, and returns the most senior claim of the largest group.
fn strongest<'a: 'b, 'b, K: Ord>(
    claims: impl Iterator<Item = &'b StateClaim<'a>> + Clone,
    key: impl Fn(&'a Lineage) -> K,
) -> Option<StateClaim<'a>> {
    let mut holders = BTreeMap::<_, usize>::new();
    for claim in claims.clone() {
        let has_rounds = claim.lineage.position.round > 0;
        *holders.entry(key(claim.lineage)).or_default() += usize::from(has_rounds);
    }
    let strength =
        |claim: &&StateClaim<'a>| (holders[&key(claim.lineage)], Reverse(claim.precedence()));
    claims.max_by_key(strength).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::averaging::MemberRole;
    use crate::cluster::{MemberId, MemberName};

    /// Members n0, n1, ..., in order of seniority.
    fn with_claims<T>(lineages: Vec<Lineage>, check: impl FnOnce(&[StateClaim]) -> T) -> T {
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
        let claims = members.iter().map(|(id, name, lineage)| StateClaim {
            id,
            name,
            role: MemberRole::Full,
            lineage,
        });
        check(&claims.collect::<Vec<_>>())
    }

    /// Each state is a round, an attempt and a digest, of which 0 stands for none.
    fn relations(states: &[(u64, u64, u64)]) -> Vec<Relation> {
        let lineage = |&(round, attempt, digest): &(u64, u64, u64)| Lineage {
            position: Position {
                round,
                attempt: (attempt > 0).then(|| format!("n0:1:{attempt}").parse().unwrap()),
                ..Position::default()
            },
            digest: (digest > 0).then_some(digest),
            ..Lineage::default()
        };
        with_claims(states.iter().map(lineage).collect(), |claims| {
            let node = claims[0].id.node.clone();
            let cx = Context::new(Default::default(), node, Default::default());
            let run = "r".parse().unwrap();
            let leading = LeadingState::among(&cx, &run, claims).unwrap();
            let relation = |claim: &StateClaim| leading.relation(claim.lineage);
            claims.iter().map(relation).collect()
        })
    }

    #[test]
    fn the_highest_round_leads_then_the_most_holders_then_the_senior() {
        use Relation::{Behind, Differs, UpToDate};
        assert_eq!(
            relations(&[(4, 1, 1), (4, 1, 1), (5, 2, 2)]),
            [Behind, Behind, UpToDate]
        );
        assert_eq!(
            relations(&[(4, 1, 1), (4, 2, 2), (4, 2, 2)]),
            [Differs, UpToDate, UpToDate]
        );
        assert_eq!(
            relations(&[(4, 1, 1), (4, 1, 2), (4, 1, 2)]),
            [Differs, UpToDate, UpToDate]
        );
        assert_eq!(relations(&[(4, 2, 2), (4, 1, 1)]), [UpToDate, Differs]);
        assert_eq!(
            relations(&[(0, 0, 1), (0, 0, 2), (0, 0, 2)]),
            [UpToDate, Differs, Differs]
        );
        assert_eq!(
            relations(&[(4, 1, 0), (4, 1, 1), (4, 1, 2)]),
            [UpToDate, UpToDate, Differs]
        );
    }
}
