//! TODO

use crate::averaging::quorum::is_quorum;
use crate::cluster::Voter;

/// What has become of a voter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attendance {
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
pub(super) struct Count<'a>(pub Vec<(&'a Voter, Attendance)>);

impl Count<'_> {
    pub fn any(&self, wanted: impl Fn(Attendance) -> bool) -> bool {
        self.0.iter().any(|(_, attendance)| wanted(*attendance))
    }

    pub fn without(&self, left: Attendance) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(_, own)| *own != left)
                .copied()
                .collect(),
        )
    }

    pub fn has_quorum(&self, votes: impl Fn(Attendance) -> bool) -> bool {
        let number = self.0.iter().filter(|(_, own)| votes(*own)).count();
        let has_first = self.0.first().is_some_and(|(_, own)| votes(*own));
        is_quorum(number, self.0.len(), has_first)
    }
}
