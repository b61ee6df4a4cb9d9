//! The registry: one agent's durable records of the cluster's training runs.
//!
//! The records outlast the trainers and, on disk, the agent. So a run that has lost members knows
//! how far it had come, and which of those members cannot be continuing it elsewhere.
//!
//! Start at [`RunRegistry`]. A *slot* is one voter's entry in a record: see [`VoterSlot`].

use std::collections::BTreeMap;

use super::run_record::{Occupancy, Proxy, RunRecord, StoredCheckpoint, VoterSlot, add_voters};
use crate::cluster::{Duration, MemberId, MemberName, Moment, Position, RunName, Voter};

/// The most records that are kept. Beyond that, the oldest run without members here is forgotten,
/// preferably a run that has ended.
pub const MAX_RECORDS: usize = 32;
/// How long a restarted agent waits for the trainers of its last incarnation to attach again.
const REATTACH_WAIT: Duration = Duration::from_secs(3);
/// How long a departed member's slot is held, so that members which all die at once keep their
/// votes.
const SLOT_HOLD: Duration = Duration::from_secs(1);
/// How long a run waits for a record to be saved. A disk that fails is a finding, and does not stop
/// the run.
pub const SAVE_LIMIT: Duration = Duration::from_secs(2);

/// This agent's run records, and their timers.
#[derive(Default)]
pub(super) struct RunRegistry {
    /// The records, ordered by when a member last attached, the latest last.
    records: Vec<RunRecord>,
    /// The newest checkpoint of each run that this node keeps.
    pub stored: Vec<StoredCheckpoint>,
    /// Until when each slot is held for its trainer, or for a successor.
    held: BTreeMap<MemberId, Moment>,
    /// Until when each run's proxy waits to be saved.
    pending: BTreeMap<RunName, Moment>,
    /// The records have changed, and must be announced and saved.
    pub is_dirty: bool,
}

impl RunRegistry {
    pub fn records(&self) -> &[RunRecord] {
        &self.records
    }

    pub fn get(&self, run: &RunName) -> Option<&RunRecord> {
        self.records.iter().find(|record| record.run == *run)
    }

    /// Loads the records that an earlier incarnation of this agent saved.
    pub fn restore(&mut self, now: Moment, records: Vec<RunRecord>) {
        self.records = records;
        let proxies = self.records.iter_mut().flat_map(|record| &mut record.proxy);
        for proxy in proxies {
            proxy.is_pending = false;
        }
        let slots = self.records.iter_mut().flat_map(|record| &mut record.slots);
        for slot in slots.filter(|slot| slot.occupancy != Occupancy::Vacant) {
            slot.has_gaps |= slot.occupancy == Occupancy::Attached;
            slot.occupancy = Occupancy::Awaited;
            slot.doubt = slot.entered.take().or(slot.doubt.take());
            self.held.insert(slot.voter.id.clone(), now + REATTACH_WAIT);
        }
    }

    /// Gives a member a slot, and returns the id that it votes under. A trainer that still has a
    /// slot keeps its former id.
    pub fn attach(&mut self, run: &RunName, voter: Voter, trainer_nonce: u64) -> MemberId {
        let index = self.records.iter().position(|record| record.run == *run);
        let mut record =
            index.map_or_else(|| RunRecord::new(run.clone()), |i| self.records.remove(i));
        let is_own = |slot: &VoterSlot| {
            slot.trainer_nonce == trainer_nonce && slot.occupancy != Occupancy::Attached
        };
        let is_former =
            |slot: &mut VoterSlot| is_own(slot) && record.released.contains(&slot.voter.id);
        let former = record.slots.extract_if(.., is_former).last();
        let mut slots = record.slots.iter_mut();
        let id = match slots.find(|slot| is_own(slot) && slot.voter.name == voter.name) {
            Some(slot) => {
                // The returning trainer declares the rounds that it has been in, which fills any
                // gaps.
                slot.occupancy = Occupancy::Attached;
                slot.has_gaps = false;
                slot.voter.id.clone()
            }
            None => {
                record.slots.push(VoterSlot {
                    voter: voter.clone(),
                    trainer_nonce,
                    occupancy: Occupancy::Attached,
                    entered: None,
                    doubt: None,
                    has_gaps: false,
                    former: former.map(|slot| slot.voter.id),
                });
                voter.id
            }
        };
        record.is_own = true;
        self.insert(record);
        id
    }

    /// Records a run that is under way on other nodes, so that this node does not start it anew if
    /// it is cut off from them.
    pub fn ensure_record(&mut self, run: &RunName) {
        let is_spare = |record: &RunRecord| record.ended || !record.is_own;
        let has_room = self.records.len() < MAX_RECORDS || self.records.iter().any(is_spare);
        if self.get(run).is_none() && has_room {
            self.insert(RunRecord::new(run.clone()));
        }
    }

    /// Adds a record, and evicts another if there are too many.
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
        self.is_dirty = true;
    }

    /// Notes that a member is about to be detached although its trainer lives on.
    pub fn suspend(&mut self, run: &RunName, id: &MemberId) {
        if let Some(slot) = self.slot(run, id) {
            slot.occupancy = Occupancy::Suspended;
        }
    }

    /// Notes that a member was detached. `is_unsure` is [`super::Lineage::unsure`] as last
    /// declared.
    pub fn detach(&mut self, now: Moment, run: &RunName, id: &MemberId, is_unsure: bool) {
        if let Some(slot) = self.slot(run, id) {
            slot.has_gaps = is_unsure;
            if slot.occupancy == Occupancy::Attached {
                slot.occupancy = Occupancy::Vacant;
                self.held.insert(id.clone(), now + SLOT_HOLD);
            }
        }
        self.change(run, |record| {
            record.prune();
            true
        });
    }

    /// Notes that a member enters an exchange that leads to `next`. Returns whether the record must
    /// be on disk before the member reports that it holds the result.
    pub fn enter(&mut self, run: &RunName, id: &MemberId, next: &Position) -> bool {
        let is_new = self.get(run).is_some_and(|own| !own.is_like_tip(next));
        if let Some(slot) = self.slot(run, id) {
            slot.entered = is_new.then(|| next.clone());
        }
        is_new
    }

    /// Notes that a member's attempt is over. `doubt` is its position, if others may have committed
    /// it.
    pub fn leave(&mut self, run: &RunName, id: &MemberId, doubt: Option<&Position>) {
        if let Some(slot) = self.slot(run, id) {
            slot.doubt = doubt.cloned().or(slot.doubt.take());
            let was_saved = slot.entered.take().is_some();
            self.is_dirty |= was_saved || doubt.is_some();
        }
    }

    /// Notes that the run has committed a round at `position`.
    pub fn advance(&mut self, run: &RunName, position: &Position) {
        self.change(run, |record| record.advance(position));
    }

    /// Notes that the run has ended at `position`.
    pub fn end(&mut self, run: &RunName, position: &Position) {
        self.change(run, |record| {
            let has_changed = !record.ended && record.tip.is_same(position);
            record.ended |= has_changed;
            record.prune();
            has_changed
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

    /// Grants a proxy, which counts once it is saved.
    pub fn give_proxy(&mut self, now: Moment, run: &RunName, proxy: Proxy) {
        self.pending.insert(run.clone(), now + SAVE_LIMIT);
        self.change(run, |record| {
            record.is_own = true;
            record.proxy = Some(proxy);
            true
        });
    }

    pub fn drop_proxy(&mut self, run: &RunName) {
        self.change(run, |record| record.proxy.take().is_some());
    }

    /// Notes that `saved` are on disk, which confirms their proxies.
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

    /// Dismisses the voters and the proxy `holders` that an operator says are gone. Returns whether
    /// there were any in a run that has not ended.
    pub fn dismiss(
        &mut self,
        run: &RunName,
        holders: &[Voter],
        is_gone: impl Fn(&MemberName) -> bool,
    ) -> bool {
        self.change(run, |record| {
            let doubts = record.slots.iter().filter_map(|slot| slot.doubt.as_ref());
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

    /// Deletes the record of a run that has no members here, and returns whether there was one.
    pub fn forget(&mut self, run: &RunName) -> bool {
        let before = self.records.len();
        (self.records).retain(|record| record.run != *run || record.has_members());
        self.is_dirty |= self.records.len() < before;
        self.records.len() < before
    }

    /// Handles the timers. A run that `goes_on` has its empty slots released, so that its quorum no
    /// longer counts them. A run that has stopped keeps them for successors.
    pub fn review(&mut self, now: Moment, goes_on: impl Fn(&RunRecord) -> bool) {
        let overdue = self.pending.extract_if(.., |_, until| *until <= now);
        for (run, _) in overdue.collect::<Vec<_>>() {
            self.confirm_proxy(&run);
        }
        self.held.retain(|_, until| now < *until);
        let is_due = |id: &MemberId| !self.held.contains_key(id);
        for record in &mut self.records {
            for slot in &mut record.slots {
                if slot.occupancy == Occupancy::Awaited && is_due(&slot.voter.id) {
                    slot.occupancy = Occupancy::Vacant;
                    self.is_dirty = true;
                }
            }
            let has_vacancy = record.slots.iter().any(VoterSlot::has_left);
            self.is_dirty |= has_vacancy && goes_on(record) && record.release(is_due);
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        (self.held.values().chain(self.pending.values()))
            .min()
            .copied()
    }

    fn slot(&mut self, run: &RunName, id: &MemberId) -> Option<&mut VoterSlot> {
        let record = self.records.iter_mut().find(|record| record.run == *run)?;
        record.slots.iter_mut().find(|slot| slot.voter.id == *id)
    }

    /// Applies `change` to a run's record. Both return whether the change must be announced and
    /// saved.
    fn change(&mut self, run: &RunName, change: impl FnOnce(&mut RunRecord) -> bool) -> bool {
        let record = self.records.iter_mut().find(|record| record.run == *run);
        let has_changed = record.is_some_and(change);
        self.is_dirty |= has_changed;
        has_changed
    }
}
