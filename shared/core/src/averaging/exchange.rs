//! The exchange: each member sends every reducer its part of that reducer's slice, chunk by chunk,
//! and gets each chunk's mean back. The driver moves the bytes; this says which, does the
//! arithmetic, and tells from the byte counts who is holding things up.

use std::ops::Range;
use std::sync::Arc;

use super::partition::SMALL;
use super::{Fault, FaultKind, Group};
use crate::cluster::{MemberId, MemberName, clean, list};
use crate::tensor::{Chunk, Layout, Weights, weighted_mean};

/// One chunk from every member together, sized to stay in a core's own cache.
const WORKING_SET: usize = 1 << 20;
const MIN_CHUNK: usize = 16 << 10;

/// One member's share of one attempt's exchange.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub group: Arc<Group>,
    pub rank: usize,
    /// A member of weight 0 sends no parts, whatever its tensors hold.
    pub weight: f64,
    pub layout: Arc<Layout>,
}

impl Exchange {
    pub fn member(&self) -> &MemberId {
        &self.group.seats[self.rank].ticket.member
    }

    pub fn name(&self, rank: usize) -> &MemberName {
        &self.group.seats[rank].name
    }

    pub fn slice(&self, rank: usize) -> Range<usize> {
        self.group.seats[rank].slice.clone()
    }

    /// The ranks of the other members.
    pub fn mates(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank;
        (0..self.group.seats.len()).filter(move |&rank| rank != own)
    }

    /// Whether moving it is too little work to be worth another thread.
    pub fn is_small(&self) -> bool {
        self.layout.bytes() <= SMALL
    }

    pub fn chunk_size(&self) -> usize {
        (WORKING_SET / self.group.seats.len().next_power_of_two()).max(MIN_CHUNK)
    }

    /// The chunks of the slice that `rank` reduces.
    pub fn chunks(&self, rank: usize) -> impl Iterator<Item = Chunk> + Send {
        self.layout.chunks(self.slice(rank), self.chunk_size())
    }

    /// What this member has yet to receive, before any byte has moved.
    pub fn owed(&self) -> Vec<Owed> {
        let owed = |rank| match rank == self.rank {
            true => Owed::default(),
            false => Owed {
                parts: self.slice(self.rank).len(),
                means: self.slice(rank).len(),
            },
        };
        (0..self.group.seats.len()).map(owed).collect()
    }

    /// Prepares to reduce this member's slice, given every member's weight by rank.
    pub fn reducer(&self, weights: &[f64]) -> Result<Reducer<'_>, Fault> {
        if let Some(rank) = weights.iter().position(|w| !w.is_finite() || *w < 0.0) {
            let text = format!("{} sent the weight {}", self.name(rank), weights[rank]);
            return Err(Fault::of(FaultKind::Other, self.name(rank), text));
        }
        let contributors: Vec<_> = (0..weights.len())
            .filter(|&rank| weights[rank] > 0.0)
            .collect();
        let positive: Vec<_> = contributors.iter().map(|&rank| weights[rank]).collect();
        let weights = Weights::new(&positive).ok_or_else(|| {
            let names = list(self.group.seats.iter().map(|seat| &seat.name));
            let text = format!("all weights are 0 (on {names}), so there is no mean");
            Fault::general(FaultKind::ZeroWeights, text)
        })?;
        Ok(Reducer {
            exchange: self,
            contributors,
            weights,
        })
    }

    /// The fault to report when the lane to or from `rank` fails.
    pub fn lane_fault(&self, rank: usize, cause: &dyn std::fmt::Display) -> Fault {
        let (own, other) = (self.name(self.rank), self.name(rank));
        let text = format!("the lane between {own} and {other} failed: {cause}");
        Fault::of(FaultKind::Transfer, other, text)
    }
}

pub struct Reducer<'a> {
    exchange: &'a Exchange,
    contributors: Vec<usize>,
    weights: Weights,
}

impl Reducer<'_> {
    /// The ranks that send parts, in the order that `reduce` takes them.
    pub fn contributors(&self) -> &[usize] {
        &self.contributors
    }

    pub fn reduce(&self, chunk: &Chunk, parts: &[&[u8]], mean: &mut [u8]) -> Result<(), Fault> {
        weighted_mean(chunk.dtype, parts, &self.weights, mean).map_err(|found| {
            let name = self.exchange.name(self.contributors[found.part]);
            let what = if found.value.is_nan() {
                "NaN"
            } else {
                "infinity"
            };
            let (tensor, index) = self
                .exchange
                .layout
                .locate(chunk.range.start + found.offset)
                .unwrap_or_default();
            let text = format!(
                "{name} has {what} in its tensor {}, element {index}",
                clean(tensor)
            );
            Fault::of(FaultKind::NotFinite, name, text)
        })
    }
}

/// The bytes that one groupmate has yet to deliver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owed {
    pub parts: usize,
    pub means: usize,
}

/// How far an exchange has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
    /// By rank.
    pub owed: Vec<Owed>,
}

impl Traffic {
    pub fn moved(&self) -> u64 {
        self.sent + self.received
    }

    /// The ranks furthest behind. Parts come first: until they arrive, no means can go out.
    pub(super) fn laggards(&self) -> Vec<usize> {
        let furthest = |of: fn(&Owed) -> usize| {
            let most = self.owed.iter().map(of).max().filter(|&most| most > 0)?;
            Some(
                (0..self.owed.len())
                    .filter(|&rank| of(&self.owed[rank]) == most)
                    .collect(),
            )
        };
        furthest(|owed| owed.parts)
            .or_else(|| furthest(|owed| owed.means))
            .unwrap_or_default()
    }
}
