//! TODO

use crate::averaging::Lineage;
use crate::averaging::run_record::{Occupancy, SeatRecord};
use crate::cluster::Voter;
use super::Poll;
use super::count::{Attendance, Count};

impl<'a> Poll<'a> {
    pub(super) fn count(&self, voters: &'a [Voter]) -> Count<'a> {
        let all = voters.iter().map(|voter| (voter, self.attendance(voter)));
        Count(all.collect()).without(Attendance::Released)
    }

    pub(super) fn attendance(&self, voter: &Voter) -> Attendance {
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

    pub(super) fn is_dismissed(&self, voter: &Voter) -> bool {
        (self.records.iter()).any(|record| record.dismissed.contains(&voter.id))
    }

}
