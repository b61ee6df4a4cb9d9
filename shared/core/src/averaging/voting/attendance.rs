//! Works out what has become of each voter of an earlier round: whether it is in the group, known
//! to be gone, or perhaps continuing the run elsewhere.
//!
//! Start at [`Election::attendance`].

use super::Election;
use super::count::{Attendance, Count};
use crate::averaging::Lineage;
use crate::averaging::messages::GroupRequest;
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
        if let Some(lineage) = self.lineage_in_group(voter) {
            let is_sure = self.has_no_later_round(voter) && !lineage.unsure;
            return match (lineage.follows, is_sure) {
                (true, _) => Attendance::Away { is_sure },
                (false, true) => Attendance::Present,
                (false, false) => Attendance::Unsure,
            };
        }
        if self.is_dismissed(voter) {
            return Attendance::Dismissed;
        }
        // Even a released voter counts if it would return with rounds that this group lacks.
        if self.may_return(voter) && self.has_voted_after_base(voter) {
            return Attendance::Absent;
        }
        if self.is_released(voter) {
            return Attendance::Released;
        }
        (self.attendance_if_announced(voter))
            .unwrap_or_else(|| self.attendance_if_unannounced(voter))
    }

    /// Classifies a voter outside the group, if the directory lists it. It can be in no other group
    /// while it is catching up or frozen.
    fn attendance_if_announced(&self, voter: &Voter) -> Option<Attendance> {
        let mut infos = self.cx.directory.live(self.run);
        let (info, lineage) =
            infos.find_map(|info| Some((info, lineage_of(voter, &info.lineage)?)))?;
        let is_stopped = info.frozen && !lineage.position.is_later_than(self.base);
        Some(match lineage.follows || is_stopped {
            true => Attendance::Away {
                is_sure: self.has_no_later_round(voter) && !lineage.unsure,
            },
            false => Attendance::Absent,
        })
    }

    /// Classifies a voter that is neither in the group nor in the directory.
    fn attendance_if_unannounced(&self, voter: &Voter) -> Attendance {
        let occupancy = self.slot(voter).map(|slot| slot.occupancy);
        if matches!(occupancy, Some(Occupancy::Attached | Occupancy::Awaited)) {
            // Its agent still expects the trainer, so even a namesake does not succeed it.
            Attendance::Absent
        } else if self
            .namesake(voter)
            .is_some_and(|request| !request.follows())
        {
            Attendance::Succeeded
        } else if self.cx.has_seen_leave(&voter.id) {
            Attendance::Away {
                is_sure: self.has_no_later_round(voter),
            }
        } else {
            Attendance::Absent
        }
    }

    /// The request of the group's member with the voter's name. It may be from another trainer.
    fn namesake(&self, voter: &Voter) -> Option<&'a GroupRequest> {
        (self.group.iter().copied()).find(|request| request.name == voter.name)
    }

    /// The voter's lineage, if the voter itself is in the group.
    fn lineage_in_group(&self, voter: &Voter) -> Option<&'a Lineage> {
        lineage_of(voter, &self.namesake(voter)?.lineage)
    }

    /// Whether the voter's agent is sure that it helped to commit no round after the base.
    fn has_no_later_round(&self, voter: &Voter) -> bool {
        self.slot(voter)
            .is_some_and(|slot| slot.is_sure_of(self.base))
    }

    /// Whether a record shows the voter in a round after the base.
    fn has_voted_after_base(&self, voter: &Voter) -> bool {
        let mut tips = self.records.iter().map(|record| &record.tip);
        tips.any(|tip| tip.has_voter(&voter.id) && tip.is_later_than(self.base))
    }

    /// Whether a voter that seems to be gone may come back with its state.
    fn may_return(&self, voter: &Voter) -> bool {
        match self.slot(voter).map(|slot| slot.occupancy) {
            Some(Occupancy::Vacant) => false,
            Some(Occupancy::Suspended | Occupancy::Awaited) => true,
            // A released voter that still shows as attached means that its agent's record is out of
            // date.
            Some(Occupancy::Attached) => self.is_released(voter),
            None => {
                let may_be_running = !self.cx.has_seen_leave(&voter.id) || self.is_back(voter);
                self.is_released(voter) && may_be_running
            }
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

    fn is_released(&self, voter: &Voter) -> bool {
        (self.records.iter()).any(|record| record.released.contains(&voter.id))
    }

    pub(super) fn is_dismissed(&self, voter: &Voter) -> bool {
        (self.records.iter()).any(|record| record.dismissed.contains(&voter.id))
    }
}

/// A member's lineage, if that member votes as `voter`.
fn lineage_of<'a>(voter: &Voter, lineage: &'a Option<Lineage>) -> Option<&'a Lineage> {
    (lineage.as_ref()).filter(|lineage| lineage.voter.as_ref() == Some(&voter.id))
}
