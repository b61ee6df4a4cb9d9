//! TODO

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GridLine {
    pub number: u32,
    /// How many there are.
    pub of: u32,
}

impl GridLine {
    /// Where its member of that rank goes next.
    pub(super) fn next(self, size: usize, rank: usize) -> Option<Self> {
        let number = (self.number as usize * size + rank).checked_rem(self.of as usize)?;
        Some(Self {
            number: number as u32,
            ..self
        })
    }
}
