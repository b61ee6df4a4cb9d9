//! A group's place in the Moshpit grid, which `matchmaking::moshpit` explains.

use serde::{Deserialize, Serialize};

/// One line of the grid: the members on it form a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GridLine {
    pub number: u32,
    /// The number of lines in the grid.
    pub of: u32,
}

impl GridLine {
    /// The line that this group's member of `rank` joins in the next round.
    pub(super) fn next(self, size: usize, rank: usize) -> Option<Self> {
        let number = (self.number as usize * size + rank).checked_rem(self.of as usize)?;
        Some(Self {
            number: number as u32,
            ..self
        })
    }
}
