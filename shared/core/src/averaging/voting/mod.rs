//! Decides whether a group of training members may have the next round, so that a partitioned run
//! keeps one history.
//!
//! The rule is dynamic-linear voting (Jajodia and Mutchler). The voters are the members of the last
//! round, without those known to be gone. A group continues if it has more than half of them, or
//! exactly half including the first.
//!
//! A group without that quorum continues only if no other group can, or if it has taken over from
//! members that died. It then starts a branch of the history, so that a newer state which turns up
//! later is recognised as such. It must still hold a quorum of votes that no other group can have:
//! those of its own voters, those of the dead that it succeeds, and any granted by [`Proxy`].
//!
//! Start at [`decide`], which gathers what is known, and then [`Election::vote`], which applies the
//! rule. The *tip* is the run's latest known round.

mod approval;
mod attendance;
mod count;
mod proxies;

pub(super) use self::approval::Approval;
use self::count::{Attendance, Count};
use super::context::Context;
use super::lineage::Quorum;
use super::messages::GroupRequest;
use super::run_record::{Proxy, RunRecord};
use crate::cluster::{MemberName, Position, RunName, Voter, latest};

/// Whether a group may have the next round.
pub(super) enum VoteResult {
    Approved(Box<Approval>),
    /// The group must wait for these voters.
    Wait(Vec<MemberName>),
}

/// Holds the vote for `group`, whose members all hold the same state or are catching up. Returns
/// `None` if the run keeps no history.
pub(super) fn decide(cx: &Context, run: &RunName, group: &[&GroupRequest]) -> Option<VoteResult> {
    let holders: Vec<_> = (group.iter().filter_map(|request| request.claim()))
        .filter_map(|claim| Some((claim.name, claim.lineage, claim.lineage.voter.as_ref()?)))
        .collect();
    let base = &holders.first()?.1.position;
    // A run is under way if a holder took part in the round that it holds. If not, it resumes.
    let is_under_way = holders.iter().any(|(_, lineage, _)| lineage.is_voter());
    let mut election = Election::new(cx, run, group, base);
    let tip = election.tip(is_under_way);
    election.proxies = election.proxies_at(tip);
    if let Some(tip) = tip {
        election.forget_outvoted_proxies(tip);
    }
    let voters = holders.iter().map(|&(name, _, id)| Voter {
        name: name.clone(),
        id: id.clone(),
    });
    let mut approval = Approval {
        expected: Vec::new(),
        missing_proxies: None,
        electorate: None,
        starts_branch: !is_under_way,
        position: Position {
            voters: voters.collect(),
            ..election.start()
        },
        nonces: (holders.iter()).fold(0, |all, (_, lineage, _)| all ^ lineage.trainer_nonce),
    };
    // A run that resumes gives the other voters of its last round a moment to start too, unless
    // that round ended the run.
    let resumes_ended_run = tip.is_some_and(|tip| tip.is_same(base) && election.has_ended(tip));
    let is_smaller = holders.len() < base.voters.len();
    if !is_under_way && !resumes_ended_run && is_smaller {
        approval.expected = election.missing_voters(base).collect();
    }
    let needs_quorum =
        (holders.iter()).any(|(_, lineage, _)| lineage.quorum == Some(Quorum::Majority));
    if !needs_quorum {
        return Some(VoteResult::Approved(Box::new(approval)));
    }
    let names = holders.iter().map(|&(name, ..)| Some(name.clone()));
    approval.electorate = Some(names.collect());
    Some(election.vote(tip.filter(|tip| !election.has_ended(tip)), approval))
}

/// What is known of a run's voters, for one group that asks to continue from `base`.
struct Election<'a> {
    cx: &'a Context,
    run: &'a RunName,
    group: &'a [&'a GroupRequest],
    /// The position of the state that the group's members hold. It may be older than the tip.
    base: &'a Position,
    /// The run's records. Those that came with the group's requests are first, as they are the
    /// freshest.
    records: Vec<&'a RunRecord>,
    /// The proxies for the round after the tip.
    proxies: Vec<&'a Proxy>,
}

impl<'a> Election<'a> {
    /// Gathers the run's records. The proxies depend on the tip, so they are filled in later.
    fn new(
        cx: &'a Context,
        run: &'a RunName,
        group: &'a [&'a GroupRequest],
        base: &'a Position,
    ) -> Self {
        let sent = group.iter().filter_map(|request| request.record.as_deref());
        Self {
            cx,
            run,
            group,
            base,
            records: sent.chain(cx.records(run)).collect(),
            proxies: Vec::new(),
        }
    }

    /// Applies the voting rule. `tip` is the run's latest round, unless it has none or has ended.
    ///
    /// A group at the tip with a quorum of the tip's voters is approved at once. Any other group
    /// must be able to take over, both from the tip and from every later round that may have been
    /// committed. If it can, the approval lists the proxies that it still needs, and the members
    /// worth a short wait. If not, it waits for the absent voters.
    fn vote(&self, tip: Option<&'a Position>, mut approval: Approval) -> VoteResult {
        use Attendance::{Away, Present, Unsure};
        let at_tip = self.count(tip.map_or(&[], |tip| &tip.voters));
        let is_at_tip = tip.is_some_and(|tip| tip.is_same(self.base));
        if is_at_tip && at_tip.has_quorum(|voter| voter == Present) {
            approval.electorate = Some(at_tip.electorate());
            return VoteResult::Approved(Box::new(approval));
        }

        let is_resuming = !at_tip.any(|voter| matches!(voter, Present | Unsure));
        let may_have_later_round =
            at_tip.any(|voter| !matches!(voter, Present | Away { is_sure: true }));
        approval.starts_branch |= !is_at_tip || may_have_later_round;
        approval.missing_proxies = tip.and_then(|tip| self.missing_proxies(tip, &at_tip));

        let mut counts = self.count_doubtful_rounds(tip.unwrap_or(self.base));
        counts.push(at_tip);
        let mut absent = self.absent_voters(&counts);
        if !counts.iter().all(Count::allows_takeover) {
            return VoteResult::Wait(absent);
        }

        if let Some(tip) = tip.filter(|_| is_resuming || !absent.is_empty()) {
            approval.expected = self.voters_that_may_be_ahead(tip);
        }
        absent.retain(|name| !approval.expected.contains(name));
        approval.expected.extend(absent);
        VoteResult::Approved(Box::new(approval))
    }

    /// Counts the voters of each round after `position` that may have been committed.
    fn count_doubtful_rounds(&self, position: &Position) -> Vec<Count<'a>> {
        let slots = self.records.iter().flat_map(|&record| &record.slots);
        let rounds = slots.filter_map(|slot| slot.doubt_after(position));
        rounds.map(|round| self.count(&round.voters)).collect()
    }

    /// The sorted names of the absent voters. One whose vote went to another group is named by the
    /// holder of that proxy.
    fn absent_voters(&self, counts: &[Count<'a>]) -> Vec<MemberName> {
        let all = counts.iter().flat_map(|count| &count.0);
        let absent = all.filter(|(_, attendance)| *attendance == Attendance::Absent);
        let awaited = absent.map(|(voter, _)| self.proxy_elsewhere(voter).unwrap_or(voter));
        let mut names: Vec<_> = awaited.map(|voter| voter.name.clone()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// The tip's missing voters that may hold a newer state than the group's. If the group is not
    /// at the tip, that is all of them.
    fn voters_that_may_be_ahead(&self, tip: &'a Position) -> Vec<MemberName> {
        use Attendance::{Away, Released};
        let missing = self.missing_voters(tip);
        if !tip.is_same(self.base) {
            return missing.collect();
        }
        let may_be_ahead = |name: &MemberName| {
            let voter = tip.voters.iter().find(|voter| voter.name == *name);
            voter.is_some_and(|voter| {
                !matches!(self.attendance(voter), Released | Away { is_sure: true })
            })
        };
        missing.filter(may_be_ahead).collect()
    }

    /// Every position that the run is known to have reached.
    fn known(&self) -> impl Iterator<Item = &'a Position> {
        let infos = self.cx.directory.all(self.run);
        let lineages = infos.filter_map(|info| info.lineage.as_ref());
        let under_way = lineages.filter(|lineage| lineage.is_voter());
        let tips = self.records.iter().map(|record| &record.tip);
        (under_way.map(|lineage| &lineage.position))
            .chain(tips)
            .filter(|position| position.history != 0)
    }

    /// The latest round of the run. A run that is under way is not held up by another history.
    fn tip(&self, is_under_way: bool) -> Option<&'a Position> {
        let is_own = |position: &&Position| position.history == self.base.history;
        let tip = latest(self.known().filter(|known| !is_under_way || is_own(known)));
        match tip.filter(is_own) {
            Some(tip) if !tip.is_later_than(self.base) => Some(self.base),
            _ => tip.or(is_under_way.then_some(self.base)),
        }
    }

    fn has_ended(&self, tip: &Position) -> bool {
        (self.records.iter()).any(|record| record.ended && record.tip.is_same(tip))
    }

    /// The base position, with its era and generation raised so that the next round is later than
    /// every known position.
    fn start(&self) -> Position {
        let mut start = self.base.clone();
        start.era = start.era.max(1);
        for known in self.known() {
            let is_own = known.history == start.history && start.run.as_ref() == Some(self.run);
            start.era = start.era.max(known.era.saturating_add(u32::from(!is_own)));
            if is_own && known.generation > start.generation {
                start.generation = known.generation;
            }
        }
        start
    }

    /// The voters of the round `of` that are not dismissed, and whose names are not in the group.
    fn missing_voters(&self, of: &'a Position) -> impl Iterator<Item = MemberName> {
        let is_missed = |voter: &&Voter| {
            self.group.iter().all(|request| request.name != voter.name) && !self.is_dismissed(voter)
        };
        (of.voters.iter().filter(is_missed)).map(|voter| voter.name.clone())
    }
}
