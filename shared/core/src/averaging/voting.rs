//! Whether a group of training members may have the next round, and where that round leads.
//!
//! The rule is dynamic-linear voting (Jajodia and Mutchler). A group goes on if it has more than
//! half of the last round's members, or exactly half with the first of them. Those that are known
//! to be gone leave the count. A group without that quorum goes on only if no other can, or if it
//! has taken over from members that died. It then starts a branch, so that a newer state which
//! turns up later is recognised as such. Either way it must hold a quorum of votes that no other
//! group can have: its voters' own, those of the dead that it succeeds, and any by [`Proxy`].

use xxhash_rust::xxh3::xxh3_64;

use super::Lineage;
use super::commit::Ballot;
use super::context::Context;
use super::lineage::Quorum;
use super::messages::{ProxyRequest, Seek};
use super::register::{Occupancy, Proxy, RunRecord, SeatRecord};
use crate::cluster::{AttemptId, MemberName, Position, RunName, Voter, latest};

/// What has become of a voter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Attendance {
    Present,
    /// It is in the group, and may have helped to commit a later round.
    Unsure,
    /// Another trainer has its name in the group.
    Succeeded,
    /// It is in no other group: it has ended, is frozen or is catching up.
    Away {
        is_sure: bool,
    },
    Released,
    Dismissed,
    /// It may be going on elsewhere.
    Absent,
}

/// The voters of one round, less those that have left the count.
struct Count<'a>(Vec<(&'a Voter, Attendance)>);

impl Count<'_> {
    fn any(&self, wanted: impl Fn(Attendance) -> bool) -> bool {
        self.0.iter().any(|(_, attendance)| wanted(*attendance))
    }

    fn without(&self, left: Attendance) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(_, own)| *own != left)
                .copied()
                .collect(),
        )
    }

    fn has_quorum(&self, votes: impl Fn(Attendance) -> bool) -> bool {
        let number = self.0.iter().filter(|(_, own)| votes(*own)).count();
        let has_first = self.0.first().is_some_and(|(_, own)| votes(*own));
        is_quorum(number, self.0.len(), has_first)
    }
}

pub fn is_quorum(votes: usize, voters: usize, has_first: bool) -> bool {
    2 * votes > voters || (2 * votes == voters && has_first)
}

pub(super) enum Verdict {
    Go(Box<Mandate>),
    /// For those voters.
    Wait(Vec<MemberName>),
}

pub(super) struct Mandate {
    /// Members that may be about to start again, with a newer state. They are worth a short wait.
    pub expected: Vec<MemberName>,
    /// It is void until the agents of those voters have granted that request.
    pub lacks: Option<(Vec<Voter>, ProxyRequest)>,
    /// Who must know of a result before it is committed, the one that breaks ties first. Those that
    /// are not in the group are `None`.
    electorate: Option<Vec<Option<MemberName>>>,
    starts_branch: bool,
    /// Of the state that the group starts from, with the voters that it will have.
    position: Position,
    lives: u64,
}

impl Mandate {
    /// `names` are those of the group's seats.
    pub fn ballot(&self, names: &[&MemberName]) -> Option<Ballot> {
        let rank = |name: &Option<_>| names.iter().position(|own| Some(*own) == name.as_ref());
        Some(Ballot(self.electorate.as_ref()?.iter().map(rank).collect()))
    }

    pub fn next(self, run: &RunName, attempt: &AttemptId) -> Position {
        let mut next = self.position;
        let founds = next.history == 0 || next.run.as_ref() != Some(run);
        // Attempt ids recur in other clusters, and the trainers' random lives do not.
        let id = (xxh3_64(format!("{attempt} {}", self.lives).as_bytes()) >> 11).max(1);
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

    /// The proxies that the group must still ask for.
    fn lack(&self, tip: &Position, last: &Count) -> Option<(Vec<Voter>, ProxyRequest)> {
        use Attendance::{Dismissed, Present, Released, Succeeded, Unsure};
        // If all have left the count, their agents are still the ones to choose between two groups.
        let count = match last.0.is_empty() {
            true => Count(tip.voters.iter().map(|voter| (voter, Released)).collect()),
            false => last.without(Dismissed),
        };
        let held = |(voter, own)| match matches!(own, Unsure | Succeeded) || self.has_proxy(voter) {
            true => (voter, Present),
            false => (voter, own),
        };
        let count = Count(count.0.into_iter().map(held).collect());
        if count.0.is_empty() || count.has_quorum(|own| own == Present) {
            return None;
        }
        let first = self.group.iter().find_map(|seek| seek.claim())?;
        let members = self.group.iter().map(|seek| seek.ticket.member.clone());
        let request = ProxyRequest {
            run: self.run.clone(),
            tip: tip.clone(),
            holder: Voter {
                name: first.name.clone(),
                id: first.id.clone(),
            },
            group: members.collect(),
        };
        let lacking = count.without(Present).0.into_iter();
        Some((lacking.map(|(voter, _)| voter.clone()).collect(), request))
    }

    fn proxies_at(&self, tip: Option<&Position>) -> Vec<&'a Proxy> {
        let proxies = self.records.iter().flat_map(|record| &record.proxy);
        let proxies = proxies.filter(|own| tip.is_some_and(|tip| tip.is_same(&own.after)));
        let counts =
            |own: &&Proxy| self.is_in_group(&own.holder) || self.cx.is_in_force(self.run, own);
        proxies.filter(counts).collect()
    }

    fn has_proxy(&self, voter: &Voter) -> bool {
        (self.proxies_of(voter)).any(|proxy| !proxy.is_pending && self.is_in_group(&proxy.holder))
    }

    /// The member of another group that has this one's vote.
    fn proxy_elsewhere(&self, voter: &Voter) -> Option<&'a Voter> {
        let mut holders = self.proxies_of(voter).map(|proxy| &proxy.holder);
        holders.find(|holder| !self.is_in_group(holder))
    }

    fn proxies_of(&self, voter: &Voter) -> impl Iterator<Item = &'a Proxy> {
        (self.proxies.iter().copied()).filter(|proxy| proxy.of == voter.id.node.name)
    }

    fn is_in_group(&self, holder: &Voter) -> bool {
        (self.group.iter()).any(|seek| seek.ticket.member == holder.id)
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

    fn count(&self, voters: &'a [Voter]) -> Count<'a> {
        let all = voters.iter().map(|voter| (voter, self.attendance(voter)));
        Count(all.collect()).without(Attendance::Released)
    }

    fn attendance(&self, voter: &Voter) -> Attendance {
        if self.proxy_elsewhere(voter).is_some() {
            return Attendance::Absent;
        }
        let seat = self.seat(voter);
        let is_sure = seat.is_some_and(|seat| seat.is_sure_of(self.base));
        let is_own = |lineage: &&Lineage| lineage.voter.as_ref() == Some(&voter.id);
        let namesake = self.group.iter().find(|seek| seek.name == voter.name);
        if let Some(lineage) = namesake.and_then(|seek| seek.lineage.as_ref().filter(is_own)) {
            return match is_sure && !lineage.unsure {
                is_sure if lineage.follows => Attendance::Away { is_sure },
                true => Attendance::Present,
                false => Attendance::Unsure,
            };
        }
        if self.is_dismissed(voter) {
            return Attendance::Dismissed;
        }
        let occupancy = seat.map(|seat| seat.occupancy);
        let is_released = (self.records.iter()).any(|record| record.released.contains(&voter.id));
        let may_return = match occupancy {
            Some(Occupancy::Vacant) => false,
            Some(Occupancy::Suspended | Occupancy::Awaited) => true,
            // If it is released, its own agent's record is out of date.
            Some(Occupancy::Attached) => is_released,
            None => is_released && (!self.cx.has_seen_leave(&voter.id) || self.is_back(voter)),
        };
        let mut tips = self.records.iter().map(|record| &record.tip);
        // It would return with rounds that this group lacks.
        if may_return && tips.any(|tip| tip.has_voter(&voter.id) && tip.is_later_than(self.base)) {
            return Attendance::Absent;
        }
        if is_released {
            return Attendance::Released;
        }
        let mut cards = self.cx.directory.live(self.run);
        let card = cards.find_map(|card| Some((card, card.lineage.as_ref().filter(is_own)?)));
        match (card, occupancy) {
            (Some((card, lineage)), _) => {
                let is_stopped = card.frozen && !lineage.position.is_later_than(self.base);
                match lineage.follows || is_stopped {
                    true => Attendance::Away {
                        is_sure: is_sure && !lineage.unsure,
                    },
                    false => Attendance::Absent,
                }
            }
            (None, Some(Occupancy::Attached | Occupancy::Awaited)) if namesake.is_some() => {
                Attendance::Absent
            }
            (None, _) if namesake.is_some_and(|seek| !seek.follows()) => Attendance::Succeeded,
            (None, Some(Occupancy::Vacant | Occupancy::Suspended) | None)
                if self.cx.has_seen_leave(&voter.id) =>
            {
                Attendance::Away { is_sure }
            }
            (None, _) => Attendance::Absent,
        }
    }

    fn seat(&self, voter: &Voter) -> Option<&'a SeatRecord> {
        let mut seats = self.records.iter().flat_map(|record| &record.seats);
        seats.find(|seat| seat.voter.id == voter.id)
    }

    /// Whether a released voter's trainer has attached again, and is not in this group.
    fn is_back(&self, voter: &Voter) -> bool {
        let mut seats = self.records.iter().flat_map(|record| &record.seats);
        let seat = seats.find(|seat| seat.former.as_ref() == Some(&voter.id));
        seat.is_some_and(|seat| {
            let mut lineages = self.group.iter().filter_map(|seek| seek.lineage.as_ref());
            seat.occupancy != Occupancy::Vacant && lineages.all(|own| own.life != seat.life)
        })
    }

    fn is_dismissed(&self, voter: &Voter) -> bool {
        (self.records.iter()).any(|record| record.dismissed.contains(&voter.id))
    }
}
