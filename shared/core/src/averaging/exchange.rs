//! The plan of an all-reduce: each member sends every reducer its part of that reducer's slice,
//! chunk by chunk, and gets each chunk's mean back.
//!
//! The driver moves the bytes. This module says which bytes, does the arithmetic, and tells from
//! the byte counts who is holding things up.
//!
//! Start at [`Exchange`]. [`Reducer`] does the arithmetic, and [`Traffic`] holds the byte counts.

use std::ops::Range;
use std::sync::Arc;

use super::partition::SMALL_BYTES;
use super::{Fault, FaultKind, Group, MemberRole, Schema};
use crate::cluster::{MemberId, MemberName, list, sanitize};
use crate::codec::DenseCodec;
use crate::tensor::{Chunk, Weights, weighted_mean};

/// The size of one chunk from every member together, chosen to fit a core's own cache.
const WORKING_SET: usize = 1 << 20;
/// The smallest chunk size in bytes, however large the group.
const MIN_CHUNK: usize = 16 << 10;

/// One member's part in one attempt's all-reduce.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub group: Arc<Group>,
    /// This member's index in `group.participants`.
    pub rank: usize,
    /// A member of weight 0 sends no parts, whatever its tensors hold.
    pub weight: f64,
    pub schema: Schema,
    /// [`super::Averaging::records`] must be on disk before the result is reported.
    pub saves_first: bool,
}

impl Exchange {
    pub fn member(&self) -> &MemberId {
        &self.group.participants[self.rank].ticket.member
    }

    pub fn name(&self, rank: usize) -> &MemberName {
        &self.group.participants[rank].name
    }

    /// The bytes of the flat buffer that the member of `rank` reduces.
    pub fn slice(&self, rank: usize) -> Range<usize> {
        self.group.participants[rank].slice.clone()
    }

    /// Whether the member of `rank` sends parts and receives means. An auxiliary member does not.
    pub fn has_tensors(&self, rank: usize) -> bool {
        self.group.participants[rank].role != MemberRole::Auxiliary
    }

    /// The ranks of the others that this member sends parts to.
    pub fn reducers(&self) -> impl Iterator<Item = usize> {
        let reduces = |rank: &usize| *rank != self.rank && !self.slice(*rank).is_empty();
        (0..self.group.participants.len())
            .filter(reduces)
            .filter(|_| self.has_tensors(self.rank))
    }

    /// The ranks of the others that this member sends means to.
    pub fn mean_receivers(&self) -> impl Iterator<Item = usize> {
        let takes = |rank: &usize| *rank != self.rank && self.has_tensors(*rank);
        (0..self.group.participants.len())
            .filter(takes)
            .filter(|_| !self.slice(self.rank).is_empty())
    }

    /// The bytes that this member sends and receives if no weight is 0.
    pub fn expected(&self) -> u64 {
        let codec = self.schema.codec;
        let size = |rank| match codec {
            DenseCodec::None => self.slice(rank).len(),
            _ => self
                .chunks(rank)
                .map(|chunk| codec.wire_size(chunk.dtype, chunk.range.len()))
                .sum(),
        };
        let own = size(self.rank) * self.mean_receivers().count();
        2 * (own + self.reducers().map(size).sum::<usize>()) as u64
    }

    /// Whether the exchange is too little work to be worth another thread.
    pub fn is_small(&self) -> bool {
        self.schema.layout.bytes() <= SMALL_BYTES
    }

    /// The most bytes in one chunk, so that a chunk from every member fits [`WORKING_SET`].
    pub fn chunk_size(&self) -> usize {
        (WORKING_SET / self.group.participants.len().next_power_of_two()).max(MIN_CHUNK)
    }

    /// The chunks of the slice that `rank` reduces.
    pub fn chunks(&self, rank: usize) -> impl Iterator<Item = Chunk> + Send {
        let Schema { layout, codec } = &self.schema;
        layout.cut(
            self.slice(rank),
            self.chunk_size(),
            *codec != DenseCodec::None,
        )
    }

    /// The byte counts before the exchange has begun.
    pub fn traffic(&self) -> Traffic {
        let mut owed = vec![Owed::default(); self.group.participants.len()];
        for rank in self.mean_receivers() {
            owed[rank].part_bytes = self.slice(self.rank).len();
        }
        for rank in self.reducers() {
            owed[rank].mean_bytes = self.slice(rank).len();
        }
        Traffic {
            owed,
            ..Traffic::default()
        }
    }

    /// Prepares to reduce this member's slice, given every member's weight by rank.
    pub fn reducer(&self, weights: &[f64]) -> Result<Reducer<'_>, Fault> {
        if let Some(rank) = weights.iter().position(|w| !w.is_finite() || *w < 0.0) {
            let text = format!("{} sent the weight {}", self.name(rank), weights[rank]);
            return Err(Fault::of(FaultKind::Other, self.name(rank), text));
        }
        let weighted_ranks: Vec<_> = (0..weights.len())
            .filter(|&rank| weights[rank] > 0.0)
            .collect();
        let positive: Vec<_> = weighted_ranks.iter().map(|&rank| weights[rank]).collect();
        let weights = Weights::new(&positive).ok_or_else(|| {
            let ranks = (0..self.group.participants.len()).filter(|&rank| self.has_tensors(rank));
            let names = list(ranks.map(|rank| self.name(rank)));
            let text = format!("all weights are 0 (on {names}), so there is no mean");
            Fault::general(FaultKind::ZeroWeights, text)
        })?;
        Ok(Reducer {
            exchange: self,
            weighted_ranks,
            weights,
            total: positive.iter().sum::<f64>().min(f64::MAX),
        })
    }

    /// The fault to report when the lane to or from `rank` fails.
    pub fn lane_fault(&self, rank: usize, cause: &dyn std::fmt::Display) -> Fault {
        let (own, other) = (self.name(self.rank), self.name(rank));
        let text = format!("the lane between {own} and {other} failed: {cause}");
        Fault::of(FaultKind::Transfer, other, text)
    }
}

/// Computes the weighted mean of this member's slice.
pub struct Reducer<'a> {
    exchange: &'a Exchange,
    weighted_ranks: Vec<usize>,
    weights: Weights,
    /// The sum of the weights.
    pub total: f64,
}

impl Reducer<'_> {
    /// The ranks that have a weight, and so send parts, in the order that `reduce` takes them.
    pub fn weighted_ranks(&self) -> &[usize] {
        &self.weighted_ranks
    }

    /// Writes the mean of one chunk's `parts`. The error names the member that sent NaN or
    /// infinity.
    pub fn reduce(&self, chunk: &Chunk, parts: &[&[u8]], mean: &mut [u8]) -> Result<(), Fault> {
        weighted_mean(chunk.dtype, parts, &self.weights, mean).map_err(|found| {
            let name = self.exchange.name(self.weighted_ranks[found.part]);
            let what = if found.value.is_nan() {
                "NaN"
            } else {
                "infinity"
            };
            let (tensor, index) = self
                .exchange
                .schema
                .layout
                .locate(chunk.range.start + found.offset)
                .unwrap_or_default();
            let text = match tensor {
                "" => format!("{name} has {what} among its {} values", chunk.dtype),
                _ => format!(
                    "{name} has {what} in its tensor {}, element {index}",
                    sanitize(tensor)
                ),
            };
            Fault::of(FaultKind::NotFinite, name, text)
        })
    }
}

/// The bytes of values that one peer has yet to deliver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owed {
    /// The bytes of the peer's part of this member's slice.
    pub part_bytes: usize,
    /// The bytes of the mean of the peer's slice.
    pub mean_bytes: usize,
    /// A mean is waiting for room in the lane to this peer.
    pub is_send_blocked: bool,
}

/// How far an exchange has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    /// The bytes sent, counted after compression.
    pub sent: u64,
    pub received: u64,
    /// What each member has yet to deliver, by rank.
    pub owed: Vec<Owed>,
    /// The sum of the weights, which only a reducer learns here.
    pub weight: Option<f64>,
}

impl Traffic {
    pub fn moved(&self) -> u64 {
        self.sent + self.received
    }

    /// The ranks furthest behind. Parts come first: until they arrive, no means can go out.
    pub(super) fn laggards(&self) -> Vec<usize> {
        let behind = self.furthest(|owed| owed.part_bytes);
        behind
            .or_else(|| self.furthest(|owed| owed.mean_bytes))
            .unwrap_or_default()
    }

    /// In a stall, the ranks whose lanes to this member are at fault: blocked lanes, or else
    /// missing parts, or else missing means. A missing mean counts only if its reducer
    /// `has_finished`, since otherwise that reducer may itself be waiting for another member.
    pub(super) fn stuck(&self, has_finished: impl Fn(usize) -> bool) -> Vec<usize> {
        let unsent = |rank: &usize| self.owed[*rank].mean_bytes > 0 && has_finished(*rank);
        (self.furthest(|owed| owed.is_send_blocked.into()))
            .or_else(|| self.furthest(|owed| owed.part_bytes))
            .unwrap_or_else(|| (0..self.owed.len()).filter(unsent).collect())
    }

    /// The ranks for which `of` is largest, unless it is 0 for all.
    fn furthest(&self, of: fn(&Owed) -> usize) -> Option<Vec<usize>> {
        let most = self.owed.iter().map(of).max().filter(|&most| most > 0)?;
        let ranks = 0..self.owed.len();
        Some(ranks.filter(|&rank| of(&self.owed[rank]) == most).collect())
    }
}
