//! Divides an epoch's records among the ranks. Python's `zwerm.data` computes the same division.
//!
//! The epoch's blocks are put in a seeded order, and that sequence is cut into equal *streams*. A
//! reader takes one record from each stream in turn, so a batch mixes blocks from all over the
//! dataset. Each rank gets one contiguous part of every stream, so it reads few blocks that other
//! ranks read too.

use std::collections::VecDeque;
use std::ops::Range;

/// A block's number, and the start and end of a range in that block's shuffled order.
pub type Slice = (u64, u64, u64);
pub type Stream = VecDeque<Slice>;

/// A reader keeps one block of each stream in memory. Together they take about this much.
const BLOCK_MEMORY: u64 = 128 << 20;
const MIN_STREAMS: u64 = 2;
const MAX_STREAMS: u64 = 32;

/// The number of streams, a power of two, for blocks that hold up to `block_bytes`.
pub fn stream_count(block_bytes: u64) -> u64 {
    1 << (BLOCK_MEMORY / block_bytes.max(1))
        .clamp(MIN_STREAMS, MAX_STREAMS)
        .ilog2()
}

pub fn length(stream: &Stream) -> u64 {
    stream.iter().map(|(_, start, end)| end - start).sum()
}

/// Returns the records of `stream` at the positions in `wanted`.
fn substream(stream: &Stream, wanted: Range<u64>) -> Stream {
    let mut offset = 0;
    let overlap = |&(block, start, end): &Slice| {
        let within = |position: u64| (start + position.saturating_sub(offset)).min(end);
        let from = within(wanted.start);
        let to = within(wanted.end);
        offset += end - start;
        (from < to).then_some((block, from, to))
    };
    stream.iter().filter_map(overlap).collect()
}

/// Returns how far each stream has advanced once `records` records are read. The next record always
/// comes from the stream with the most left, and from the first of those on a tie.
fn stream_positions(lengths: &[u64], records: u64) -> Vec<u64> {
    // Reading drains the streams down to a common level, which a binary search finds. The
    // `extra` records then come from the first streams that reach that level.
    let above = |level: u64| -> u64 { lengths.iter().map(|n| n.saturating_sub(level)).sum() };
    let mut low = 0;
    let mut level = lengths.iter().copied().max().unwrap_or(0);
    while low < level {
        let middle = low.midpoint(level);
        match above(middle) <= records {
            true => level = middle,
            false => low = middle + 1,
        }
    }
    let mut extra = records - above(level);
    let position = |&length: &u64| {
        let one_more = u64::from(extra > 0 && length >= level);
        extra -= one_more;
        length.saturating_sub(level) + one_more
    };
    lengths.iter().map(position).collect()
}

/// Cuts `sequence` into `count` streams, and returns one rank's part of each. Ranks' totals differ
/// by at most one record, and the ranks with one more rotate from epoch to epoch.
pub fn assign(
    sequence: &Stream,
    count: u64,
    epoch: u64,
    rank: u64,
    world_size: u64,
) -> Vec<Stream> {
    let total = length(sequence);
    // In bit-reversed order, neighbouring streams come from distant parts of the sequence.
    let part = |number: u64| {
        let index = number
            .reverse_bits()
            .unbounded_shr(u64::BITS - count.ilog2());
        total * index / count..total * (index + 1) / count
    };
    let parts: Vec<_> = (0..count).map(part).collect();
    let lengths: Vec<_> = parts.iter().map(|part| part.end - part.start).collect();
    // Each rank gets as many records as if those of all epochs were handed out round-robin.
    let world_size = u128::from(world_size);
    let first = u128::from(epoch) * u128::from(total);
    let [from, to] = [rank, rank + 1].map(u128::from).map(|ranks| {
        let below = |end: u128| end / world_size * ranks + (end % world_size).min(ranks);
        stream_positions(
            &lengths,
            (below(first + u128::from(total)) - below(first)) as u64,
        )
    });
    let own_part = |(k, part): (usize, &Range<u64>)| {
        substream(sequence, part.start + from[k]..part.start + to[k])
    };
    let streams = parts.iter().enumerate().map(own_part);
    streams.filter(|stream| !stream.is_empty()).collect()
}
