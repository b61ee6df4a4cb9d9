//! Works out what has become of each voter of an earlier round: whether it is in the group, known
//! to be gone, or perhaps continuing the run elsewhere.
//!
//! Start at [`Election::attendance`].

use super::Election;
use super::count::{Attendance, Count};
use crate::averaging::Lineage;
use crate::averaging::run_record::{Occupancy, VoterSlot};
use crate::cluster::Voter;

impl<'a> Election<'a> {
    /// The attendance of `voters`, without those that were released.
    pub(super) fn count(&self, voters: &'a [Voter]) -> Count<'a> {
        let all = voters.iter().map(|voter| (voter, self.attendance(voter)));
        Count(all.collect()).without(Attendance::Released)
    }

    /// Classifies one voter, from the group's requests, the run's records and the directory.
    pub(super) fn attendance(&self, voter: &Voter) -> Attendance {
        if self.proxy_elsewhere(voter).is_some() {
            return Attendance::Absent;
        }
        let slot = self.slot(voter);
        let is_sure = slot.is_some_and(|slot| slot.is_sure_of(self.base));
        let is_own = |lineage: &&Lineage| lineage.voter.as_ref() == Some(&voter.id);
        let same_name = self.group.iter().find(|request| request.name == voter.name);
        if let Some(lineage) = same_name.and_then(|request| request.lineage.as_ref().filter(is_own))
        {
            return match is_sure && !lineage.unsure {
                is_sure if lineage.follows => Attendance::Away { is_sure },
                true => Attendance::Present,
                false => Attendance::Unsure,
            };
        }
        if self.is_dismissed(voter) {
            return Attendance::Dismissed;
        }
        let occupancy = slot.map(|slot| slot.occupancy);
        let is_released = (self.records.iter()).any(|record| record.released.contains(&voter.id));
        let may_return = match occupancy {
            Some(Occupancy::Vacant) => false,
            Some(Occupancy::Suspended | Occupancy::Awaited) => true,
            // A released voter that still shows as attached means that its agent's record is out of
            // date.
            Some(Occupancy::Attached) => is_released,
            None => is_released && (!self.cx.has_seen_leave(&voter.id) || self.is_back(voter)),
        };
        let mut tips = self.records.iter().map(|record| &record.tip);
        // The voter would return with rounds that this group lacks.
        if may_return && tips.any(|tip| tip.has_voter(&voter.id) && tip.is_later_than(self.base)) {
            return Attendance::Absent;
        }
        if is_released {
            return Attendance::Released;
        }
        let mut infos = self.cx.directory.live(self.run);
        let info = infos.find_map(|info| Some((info, info.lineage.as_ref().filter(is_own)?)));
        match (info, occupancy) {
            (Some((info, lineage)), _) => {
                let is_stopped = info.frozen && !lineage.position.is_later_than(self.base);
                match lineage.follows || is_stopped {
                    true => Attendance::Away {
                        is_sure: is_sure && !lineage.unsure,
                    },
                    false => Attendance::Absent,
                }
            }
            (None, Some(Occupancy::Attached | Occupancy::Awaited)) if same_name.is_some() => {
                Attendance::Absent
            }
            (None, _) if same_name.is_some_and(|request| !request.follows()) => {
                Attendance::Succeeded
            }
            (None, Some(Occupancy::Vacant | Occupancy::Suspended) | None)
                if self.cx.has_seen_leave(&voter.id) =>
            {
                Attendance::Away { is_sure }
            }
            (None, _) => Attendance::Absent,
        }
    }

    /// The voter's slot, from the freshest record that has it.
    fn slot(&self, voter: &Voter) -> Option<&'a VoterSlot> {
        let mut slots = self.records.iter().flat_map(|record| &record.slots);
        slots.find(|slot| slot.voter.id == voter.id)
    }

    /// Whether a released voter's trainer has attached again, and is not in this group.
    fn is_back(&self, voter: &Voter) -> bool {
        let mut slots = self.records.iter().flat_map(|record| &record.slots);
        let slot = slots.find(|slot| slot.former.as_ref() == Some(&voter.id));
        slot.is_some_and(|slot| {
            let mut lineages = self
                .group
                .iter()
                .filter_map(|request| request.lineage.as_ref());
            slot.occupancy != Occupancy::Vacant
                && lineages.all(|own| own.trainer_nonce != slot.trainer_nonce)
        })
    }

    pub(super) fn is_dismissed(&self, voter: &Voter) -> bool {
        (self.records.iter()).any(|record| record.dismissed.contains(&voter.id))
    }
}
