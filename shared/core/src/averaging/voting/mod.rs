//! Whether a group of training members may have the next round, and where that round leads.
//!
//! The rule is dynamic-linear voting (Jajodia and Mutchler). A group goes on if it has more than
//! half of the last round's members, or exactly half with the first of them. Those that are known
//! to be gone leave the count. A group without that quorum goes on only if no other can, or if it
//! has taken over from members that died. It then starts a branch, so that a newer state which
//! turns up later is recognised as such. Either way it must hold a quorum of votes that no other
//! group can have: its voters' own, those of the dead that it succeeds, and any by [`Proxy`].

mod attendance;
mod count;
mod mandate;
mod proxies;

use crate::averaging::context::Context;
use crate::averaging::lineage::Quorum;
use crate::averaging::messages::Seek;
use crate::cluster::{MemberName, Position, RunName, Voter, latest};
use self::count::{Attendance, Count};
use super::run_record::{Proxy, RunRecord};
pub(super) use self::mandate::Mandate;

pub(super) enum Verdict {
    Go(Box<Mandate>),
    /// For those voters.
    Wait(Vec<MemberName>),
}



/// `None` for a group whose run has no identity. All that have a state in `group` hold the same.
pub(super) fn decide(cx: &Context, run: &RunName, group: &[&Seek]) -> Option<Verdict> {
    let holders: Vec<_> = (group.iter().filter_map(|seek| seek.claim()))
        .filter_map(|claim| Some((claim.name, claim.lineage, claim.lineage.voter.as_ref()?)))
        .collect();
    let base = &holders.first()?.1.position;
    let own = group.iter().filter_map(|seek| seek.record.as_deref());
    let mut poll = Poll {
        cx,
        run,
        group,
        base,
        records: own.chain(cx.records(run)).collect(),
        proxies: Vec::new(),
    };
    let is_under_way = holders.iter().any(|(_, lineage, _)| lineage.is_voter());
    let tip = poll.tip(is_under_way);
    poll.proxies = poll.proxies_at(tip);
    let voters = holders.iter().map(|&(name, _, id)| Voter {
        name: name.clone(),
        id: id.clone(),
    });
    let mut mandate = Mandate {
        expected: Vec::new(),
        lacks: None,
        electorate: None,
        starts_branch: !is_under_way,
        position: Position {
            voters: voters.collect(),
            ..poll.start()
        },
        lives: (holders.iter()).fold(0, |all, (_, lineage, _)| all ^ lineage.life),
    };
    if !is_under_way && !tip.is_some_and(|tip| tip.is_same(base) && poll.has_ended(tip)) {
        mandate.expected = poll
            .not_back(base)
            .filter(|_| holders.len() < base.voters.len())
            .collect();
    }
    if (holders.iter()).all(|(_, lineage, _)| lineage.quorum != Some(Quorum::Majority)) {
        return Some(Verdict::Go(Box::new(mandate)));
    }
    mandate.electorate = Some(holders.iter().map(|own| Some(own.0.clone())).collect());
    Some(poll.vote(tip.filter(|tip| !poll.has_ended(tip)), mandate))
}

/// What is known of a run's voters, as one group seeks to go on from `base`.
struct Poll<'a> {
    cx: &'a Context,
    run: &'a RunName,
    group: &'a [&'a Seek],
    base: &'a Position,
    /// Those that came with the group first, as they are the freshest.
    records: Vec<&'a RunRecord>,
    /// Those for the round after the tip.
    proxies: Vec<&'a Proxy>,
}

impl<'a> Poll<'a> {
    fn vote(&self, tip: Option<&'a Position>, mut mandate: Mandate) -> Verdict {
        use Attendance::{Absent, Away, Dismissed, Present, Released, Succeeded, Unsure};
        let last = self.count(tip.map_or(&[], |tip| &tip.voters));
        let is_at_tip = tip.is_some_and(|tip| tip.is_same(self.base));
        if is_at_tip && last.has_quorum(|own| own == Present) {
            let name = |(voter, own): &(&Voter, _)| (*own == Present).then(|| voter.name.clone());
            mandate.electorate = Some(last.0.iter().map(name).collect());
            return Verdict::Go(Box::new(mandate));
        }
        let is_resuming = !last.any(|own| matches!(own, Present | Unsure));
        mandate.starts_branch |=
            !is_at_tip || last.any(|own| !matches!(own, Present | Away { is_sure: true }));
        mandate.lacks = tip.and_then(|tip| self.lack(tip, &last));
        let seats = self.records.iter().flat_map(|record| &record.seats);
        let doubts = seats.filter_map(|seat| seat.doubt_after(tip.unwrap_or(self.base)));
        let doubts = doubts.map(|doubt| self.count(&doubt.voters));
        let counts: Vec<_> = doubts.chain([last]).collect();
        let all = counts.iter().flat_map(|count| &count.0);
        let absent = all.filter(|(_, own)| *own == Absent);
        let absent = absent.map(|(voter, _)| self.proxy_elsewhere(voter).unwrap_or(voter));
        let mut absent: Vec<_> = absent.map(|voter| voter.name.clone()).collect();
        absent.sort();
        absent.dedup();
        let takes_over = |count: &Count| {
            !count.any(|own| own == Absent)
                || count.any(|own| matches!(own, Succeeded | Dismissed))
                    && (count.without(Dismissed))
                        .has_quorum(|own| matches!(own, Present | Succeeded))
        };
        if !counts.iter().all(takes_over) {
            return Verdict::Wait(absent);
        }
        if let Some(tip) = tip.filter(|_| is_resuming || !absent.is_empty()) {
            let may_be_ahead = |name: &MemberName| {
                let voter = tip.voters.iter().find(|voter| voter.name == *name);
                let is_known = |own| matches!(own, Released | Away { is_sure: true });
                !is_at_tip || voter.is_some_and(|voter| !is_known(self.attendance(voter)))
            };
            mandate.expected = self.not_back(tip).filter(may_be_ahead).collect();
        }
        absent.retain(|name| !mandate.expected.contains(name));
        mandate.expected.extend(absent);
        Verdict::Go(Box::new(mandate))
    }







    fn known(&self) -> impl Iterator<Item = &'a Position> {
        let cards = self.cx.directory.all(self.run);
        let lineages = cards.filter_map(|card| card.lineage.as_ref());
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

    /// The base, ranked so that what follows it is later than all that is known.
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

    /// Those of that round that have no member of their name in the group.
    fn not_back(&self, of: &'a Position) -> impl Iterator<Item = MemberName> {
        let is_missed = |voter: &&Voter| {
            self.group.iter().all(|seek| seek.name != voter.name) && !self.is_dismissed(voter)
        };
        (of.voters.iter().filter(is_missed)).map(|voter| voter.name.clone())
    }





}
