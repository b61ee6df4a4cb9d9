//! What an agent remembers of the cluster's training runs.
//!
//! It outlasts the trainers and, on disk, the agent. So a run that has lost members knows how far it
//! had come, and which of them can no longer be going on elsewhere.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::MAX_GROUP;
use crate::cluster::{Duration, MemberId, MemberName, Moment, NodeName, Position, RunName, Voter};

/// Beyond this many runs, one without members here is forgotten: one that has ended if there is any,
/// and the oldest.
pub const MAX_RECORDS: usize = 32;
/// How long an agent that starts waits for the trainers that may have outlived the last one.
const REATTACH: Duration = Duration::from_secs(3);
/// A seat is given up only after this long, so that members which all end at once keep theirs.
const HOLD: Duration = Duration::from_secs(1);
/// A run waits this long for a slow disk. One that fails is a finding, and does not stop the run.
pub const SAVE_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub run: RunName,
    /// The latest position that this agent has heard of.
    pub tip: Position,
    /// All members closed there.
    pub ended: bool,
    /// This node has had a member in it. Other records are not announced.
    pub is_own: bool,
    /// Those of this node's members, past and present.
    pub seats: Vec<SeatRecord>,
    /// Voters that will never be in a round after `tip`, and whose vote nobody inherits.
    pub released: Vec<MemberId>,
    /// Voters of `tip`, and holders of proxies, that an operator has said are gone.
    pub dismissed: Vec<MemberId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
}

/// An agent has given the votes of its node's members, for one round, to one member. Any group can
/// see that a seat is empty, but only one can have its proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proxy {
    pub of: NodeName,
    /// It is for the round after this.
    pub after: Position,
    /// With the id that it is attached under.
    pub holder: Voter,
    /// It waits to be saved. Meanwhile it binds the agent, and gives no vote.
    pub is_pending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeatRecord {
    pub voter: Voter,
    /// See [`super::Lineage::life`].
    pub life: u64,
    pub occupancy: Occupancy,
    /// What the exchange that it is in would lead to, if that has other voters than the tip.
    pub entered: Option<Position>,
    /// A round that the others may have committed on its word.
    pub doubt: Option<Position>,
    /// It may have been in rounds that this record does not know of.
    pub has_gaps: bool,
    /// The released voter that its trainer was before it came back, and whose rounds it still holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former: Option<MemberId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occupancy {
    Attached,
    /// Its agent has stopped or is drained, and its trainer waits to attach again.
    Suspended,
    /// Its agent has just started, and its trainer may be about to attach again.
    Awaited,
    Vacant,
}

/// The newest checkpoint of a run that a node keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    pub run: RunName,
    pub position: Position,
    /// The run ended with it.
    pub ended: bool,
}

impl SeatRecord {
    fn has_left(&self) -> bool {
        matches!(self.occupancy, Occupancy::Vacant | Occupancy::Suspended)
    }

    /// Whether it cannot have helped to commit a round after `position`.
    pub(super) fn is_sure_of(&self, position: &Position) -> bool {
        !self.has_gaps && self.doubt_after(position).is_none()
    }

    pub(super) fn doubt_after(&self, position: &Position) -> Option<&Position> {
        (self.doubt.as_ref()).filter(|doubt| doubt.is_later_than(position))
    }
}

impl RunRecord {
    fn new(run: RunName) -> Self {
        Self {
            run,
            tip: Position::default(),
            ended: false,
            is_own: false,
            seats: Vec::new(),
            released: Vec::new(),
            dismissed: Vec::new(),
            proxy: None,
        }
    }

    fn has_members(&self) -> bool {
        (self.seats.iter()).any(|seat| seat.occupancy == Occupancy::Attached)
    }

    /// Says whether more than the round has changed.
    fn advance(&mut self, position: &Position) -> bool {
        if position.history == 0 || !position.is_later_than(&self.tip) {
            return false;
        }
        let is_news = self.proxy.take().is_some() || self.ended || !self.is_like_tip(position);
        (self.tip, self.ended) = (position.clone(), false);
        self.dismissed.clear();
        self.prune();
        is_news
    }

    fn is_like_tip(&self, position: &Position) -> bool {
        (position.branch(), &position.voters) == (self.tip.branch(), &self.tip.voters)
    }

    fn prune(&mut self) {
        let (tip, ended) = (&self.tip, self.ended);
        let votes = |id: &MemberId| !ended && tip.has_voter(id);
        self.released.retain(votes);
        for seat in &mut self.seats {
            seat.doubt.take_if(|doubt| !doubt.is_later_than(tip));
        }
        self.seats.retain(|seat| {
            let has_voted = votes(&seat.voter.id) || seat.former.as_ref().is_some_and(votes);
            seat.occupancy == Occupancy::Attached || seat.doubt.is_some() || has_voted
        });
        let mut excess = self.seats.len().saturating_sub(2 * MAX_GROUP);
        self.seats.retain(|seat| {
            let goes = excess > 0 && seat.occupancy == Occupancy::Vacant;
            excess -= usize::from(goes);
            !goes
        });
    }

    /// Gives up those of the empty seats that are `due`, and of which all is known.
    fn release(&mut self, due: impl Fn(&MemberId) -> bool) -> bool {
        let is_free = |seat: &&SeatRecord| {
            seat.has_left() && seat.is_sure_of(&self.tip) && due(&seat.voter.id)
        };
        let (freed, before) = (self.seats.iter().filter(is_free), self.released.len());
        add_voters(
            &mut self.released,
            freed.map(|seat| &seat.voter.id),
            &self.tip,
        );
        self.released.len() > before
    }
}

#[derive(Default)]
pub(super) struct Register {
    /// The one that last had a member attach comes last.
    records: Vec<RunRecord>,
    pub stored: Vec<Stored>,
    /// Until when each seat is held for its trainer, or for an heir.
    held: BTreeMap<MemberId, Moment>,
    /// Until when each run's proxy waits to be saved.
    pending: BTreeMap<RunName, Moment>,
    /// The records have changed in what must be announced and saved.
    pub has_news: bool,
}

impl Register {
    pub fn records(&self) -> &[RunRecord] {
        &self.records
    }

    pub fn get(&self, run: &RunName) -> Option<&RunRecord> {
        self.records.iter().find(|record| record.run == *run)
    }

    /// Takes on what an earlier life of this agent had saved.
    pub fn restore(&mut self, now: Moment, records: Vec<RunRecord>) {
        self.records = records;
        let proxies = self.records.iter_mut().flat_map(|record| &mut record.proxy);
        proxies.for_each(|proxy| proxy.is_pending = false);
        let seats = self.records.iter_mut().flat_map(|record| &mut record.seats);
        for seat in seats.filter(|seat| seat.occupancy != Occupancy::Vacant) {
            seat.has_gaps |= seat.occupancy == Occupancy::Attached;
            seat.occupancy = Occupancy::Awaited;
            seat.doubt = seat.entered.take().or(seat.doubt.take());
            self.held.insert(seat.voter.id.clone(), now + REATTACH);
        }
    }

    /// Returns the id that the member votes under: its former one, if its seat is still there.
    pub fn attach(&mut self, run: &RunName, voter: Voter, life: u64) -> MemberId {
        let index = self.records.iter().position(|record| record.run == *run);
        let mut record =
            index.map_or_else(|| RunRecord::new(run.clone()), |i| self.records.remove(i));
        let is_own = |seat: &SeatRecord| seat.life == life && seat.occupancy != Occupancy::Attached;
        let is_former =
            |seat: &mut SeatRecord| is_own(seat) && record.released.contains(&seat.voter.id);
        let former = record.seats.extract_if(.., is_former).last();
        let mut seats = record.seats.iter_mut();
        let id = match seats.find(|seat| is_own(seat) && seat.voter.name == voter.name) {
            Some(seat) => {
                // The trainer knows what it has been in, and declares it.
                (seat.occupancy, seat.has_gaps) = (Occupancy::Attached, false);
                seat.voter.id.clone()
            }
            None => {
                record.seats.push(SeatRecord {
                    voter: voter.clone(),
                    life,
                    occupancy: Occupancy::Attached,
                    entered: None,
                    doubt: None,
                    has_gaps: false,
                    former: former.map(|seat| seat.voter.id),
                });
                voter.id
            }
        };
        record.is_own = true;
        self.insert(record);
        id
    }

    /// A run is under way on other nodes. Should this one be cut off from them, it must not start
    /// that run anew.
    pub fn witness(&mut self, run: &RunName) {
        let is_spare = |record: &RunRecord| record.ended || !record.is_own;
        let has_room = self.records.len() < MAX_RECORDS || self.records.iter().any(is_spare);
        if self.get(run).is_none() && has_room {
            self.insert(RunRecord::new(run.clone()));
        }
    }

    fn insert(&mut self, record: RunRecord) {
        let idle = self
            .records
            .iter()
            .zip(0..)
            .filter(|(own, _)| !own.has_members());
        let least = idle.min_by_key(|(own, age)| (!own.ended, own.is_own, *age));
        if let Some((_, index)) = least.filter(|_| self.records.len() >= MAX_RECORDS) {
            self.records.remove(index);
        }
        self.records.push(record);
        self.has_news = true;
    }

    /// The member is about to be detached, and not because its trainer has ended.
    pub fn suspend(&mut self, run: &RunName, id: &MemberId) {
        if let Some(seat) = self.seat(run, id) {
            seat.occupancy = Occupancy::Suspended;
        }
    }

    /// `is_unsure` is what its trainer had declared.
    pub fn detach(&mut self, now: Moment, run: &RunName, id: &MemberId, is_unsure: bool) {
        if let Some(seat) = self.seat(run, id) {
            seat.has_gaps = is_unsure;
            if seat.occupancy == Occupancy::Attached {
                seat.occupancy = Occupancy::Vacant;
                self.held.insert(id.clone(), now + HOLD);
            }
        }
        self.change(run, |record| {
            record.prune();
            true
        });
    }

    /// Says whether the record must be on disk before the member reports that it holds the result.
    pub fn enter(&mut self, run: &RunName, id: &MemberId, next: &Position) -> bool {
        let is_new = self.get(run).is_some_and(|own| !own.is_like_tip(next));
        if let Some(seat) = self.seat(run, id) {
            seat.entered = is_new.then(|| next.clone());
        }
        is_new
    }

    /// The member's attempt is over. With `doubt`, it may have been committed.
    pub fn leave(&mut self, run: &RunName, id: &MemberId, doubt: Option<&Position>) {
        if let Some(seat) = self.seat(run, id) {
            seat.doubt = doubt.cloned().or(seat.doubt.take());
            let was_saved = seat.entered.take().is_some();
            self.has_news |= was_saved || doubt.is_some();
        }
    }

    /// The run has committed a round at that position.
    pub fn advance(&mut self, run: &RunName, position: &Position) {
        self.change(run, |record| record.advance(position));
    }

    pub fn end(&mut self, run: &RunName, position: &Position) {
        self.change(run, |record| {
            let is_news = !record.ended && record.tip.is_same(position);
            record.ended |= is_news;
            record.prune();
            is_news
        });
    }

    /// Learns from another agent's record.
    pub fn merge(&mut self, other: &RunRecord) {
        self.advance(&other.run, &other.tip);
        if other.ended {
            self.end(&other.run, &other.tip);
        }
        self.change(&other.run, |record| {
            let before = record.released.len() + record.dismissed.len();
            let dismissed = other.dismissed.iter();
            let dismissed = dismissed.filter(|_| other.tip.is_same(&record.tip));
            add_voters(&mut record.dismissed, dismissed, &record.tip);
            let released = other.released.iter().filter(|_| !record.ended);
            add_voters(&mut record.released, released, &record.tip);
            record.released.len() + record.dismissed.len() > before
        });
    }

    pub fn give_proxy(&mut self, now: Moment, run: &RunName, proxy: Proxy) {
        self.pending.insert(run.clone(), now + SAVE_LIMIT);
        self.change(run, |record| {
            (record.is_own, record.proxy) = (true, Some(proxy));
            true
        });
    }

    pub fn drop_proxy(&mut self, run: &RunName) {
        self.change(run, |record| record.proxy.take().is_some());
    }

    /// Those records are now on disk.
    pub fn note_saved(&mut self, saved: &[RunRecord]) {
        for on_disk in saved {
            if self
                .get(&on_disk.run)
                .is_some_and(|own| own.proxy == on_disk.proxy)
            {
                self.confirm_proxy(&on_disk.run);
            }
        }
    }

    fn confirm_proxy(&mut self, run: &RunName) {
        self.pending.remove(run);
        self.change(run, |record| {
            (record.proxy.as_mut()).is_some_and(|proxy| std::mem::take(&mut proxy.is_pending))
        });
    }

    /// Says whether that run has such voters, or `holders` of proxies.
    pub fn dismiss(
        &mut self,
        run: &RunName,
        holders: &[Voter],
        is_gone: impl Fn(&MemberName) -> bool,
    ) -> bool {
        self.change(run, |record| {
            let doubts = record.seats.iter().filter_map(|seat| seat.doubt.as_ref());
            let voters = doubts.chain([&record.tip]).flat_map(|of| of.voters.iter());
            let voters = voters.chain(holders);
            let gone: Vec<_> = voters.filter(|voter| is_gone(&voter.name)).collect();
            for voter in &gone {
                if !record.dismissed.contains(&voter.id) {
                    record.dismissed.push(voter.id.clone());
                }
            }
            !gone.is_empty() && !record.ended
        })
    }

    /// Says whether there was a record.
    pub fn forget(&mut self, run: &RunName) -> bool {
        let before = self.records.len();
        (self.records).retain(|record| record.run != *run || record.has_members());
        self.has_news |= self.records.len() < before;
        self.records.len() < before
    }

    /// Ends the holds that are over. A run that `goes_on` then has its empty seats given up, so
    /// that its quorum no longer counts them. One that has stopped keeps them for heirs.
    pub fn review(&mut self, now: Moment, goes_on: impl Fn(&RunRecord) -> bool) {
        let overdue = self.pending.extract_if(.., |_, until| *until <= now);
        for (run, _) in overdue.collect::<Vec<_>>() {
            self.confirm_proxy(&run);
        }
        self.held.retain(|_, until| now < *until);
        let is_due = |id: &MemberId| !self.held.contains_key(id);
        for record in &mut self.records {
            for seat in &mut record.seats {
                if seat.occupancy == Occupancy::Awaited && is_due(&seat.voter.id) {
                    seat.occupancy = Occupancy::Vacant;
                    self.has_news = true;
                }
            }
            let has_vacancy = record.seats.iter().any(SeatRecord::has_left);
            self.has_news |= has_vacancy && goes_on(record) && record.release(is_due);
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        (self.held.values().chain(self.pending.values()))
            .min()
            .copied()
    }

    fn seat(&mut self, run: &RunName, id: &MemberId) -> Option<&mut SeatRecord> {
        let record = self.records.iter_mut().find(|record| record.run == *run)?;
        record.seats.iter_mut().find(|seat| seat.voter.id == *id)
    }

    /// `change` says whether it has made news, and so does this.
    fn change(&mut self, run: &RunName, change: impl FnOnce(&mut RunRecord) -> bool) -> bool {
        let record = self.records.iter_mut().find(|record| record.run == *run);
        let is_news = record.is_some_and(change);
        self.has_news |= is_news;
        is_news
    }
}

fn add_voters<'a>(to: &mut Vec<MemberId>, ids: impl Iterator<Item = &'a MemberId>, of: &Position) {
    for id in ids.filter(|id| of.has_voter(id)) {
        if !to.contains(id) {
            to.push(id.clone());
        }
    }
}
