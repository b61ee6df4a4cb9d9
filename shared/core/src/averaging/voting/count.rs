//! Counts the votes of one round's voters.

use crate::averaging::quorum::is_quorum;
use crate::cluster::{MemberName, Voter};

/// What has become of a voter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attendance {
    /// The voter is in the group, and has been in no later round.
    Present,
    /// The voter is in the group, but may have helped to commit a later round.
    Unsure,
    /// Another trainer has taken the voter's name, and is in the group.
    Succeeded,
    /// The voter is in no other group: it has ended, is frozen or is catching up. With `is_sure`,
    /// it cannot have helped to commit a later round either.
    Away { is_sure: bool },
    /// The voter's agent has given up its slot, so it no longer counts.
    Released,
    /// An operator has said that the voter is gone.
    Dismissed,
    /// The voter is unreachable, and may be continuing the run elsewhere.
    Absent,
}

/// The voters of one round that still count, each with its attendance. The first breaks ties.
pub(super) struct Count<'a>(pub Vec<(&'a Voter, Attendance)>);

impl Count<'_> {
    pub fn any(&self, wanted: impl Fn(Attendance) -> bool) -> bool {
        self.0.iter().any(|(_, attendance)| wanted(*attendance))
    }

    /// The count without the voters whose attendance is `left`.
    pub fn without(&self, left: Attendance) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(_, own)| *own != left)
                .copied()
                .collect(),
        )
    }

    /// Whether the voters whose attendance satisfies `votes` are a quorum.
    pub fn has_quorum(&self, votes: impl Fn(Attendance) -> bool) -> bool {
        let number = self.0.iter().filter(|(_, own)| votes(*own)).count();
        let has_first = self.0.first().is_some_and(|(_, own)| votes(*own));
        is_quorum(number, self.0.len(), has_first)
    }

    /// Whether the group may take over from this round. It may if no voter can be continuing the
    /// run elsewhere, or if the voters that are gone for good give it a quorum.
    pub fn allows_takeover(&self) -> bool {
        use Attendance::{Absent, Dismissed, Present, Succeeded};
        if !self.any(|voter| voter == Absent) {
            return true;
        }
        let has_gone_for_good = self.any(|voter| matches!(voter, Succeeded | Dismissed));
        let remaining = self.without(Dismissed);
        has_gone_for_good && remaining.has_quorum(|voter| matches!(voter, Present | Succeeded))
    }

    /// The voters' names in order, with `None` for each that is not present.
    pub fn electorate(&self) -> Vec<Option<MemberName>> {
        let name = |(voter, attendance): &(&Voter, Attendance)| {
            (*attendance == Attendance::Present).then(|| voter.name.clone())
        };
        self.0.iter().map(name).collect()
    }
}
