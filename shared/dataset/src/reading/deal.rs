//! How an epoch's records are divided among ranks. Python's `zwerm.data` computes the same.
//!
//! The epoch's blocks are lined up in a seeded order, and the line is cut into equal *streams*.
//! A reader takes one record from each stream in turn, so a batch mixes blocks from all over the
//! dataset. Each rank has one contiguous part of every stream, so it reads few blocks but its own.

use std::collections::VecDeque;
use std::ops::Range;

/// A block's number, and a range of positions in that block's order for the epoch.
pub type Slice = (u64, u64, u64);
pub type Stream = VecDeque<Slice>;

/// A reader keeps one block of each stream in memory. Together they take about this much.
const MEMORY: u64 = 128 << 20;
const MIN_STREAMS: u64 = 2;
const MAX_STREAMS: u64 = 32;

/// The number of streams, a power of two, for blocks that hold up to that many bytes.
pub fn stream_count(block_bytes: u64) -> u64 {
    1 << (MEMORY / block_bytes.max(1))
        .clamp(MIN_STREAMS, MAX_STREAMS)
        .ilog2()
}

pub fn length(stream: &Stream) -> u64 {
    stream.iter().map(|(_, start, end)| end - start).sum()
}

/// The records at those positions of a stream.
fn cut(stream: &Stream, wanted: Range<u64>) -> Stream {
    let mut passed = 0;
    let overlap = |&(block, start, end): &Slice| {
        let within = |position: u64| (start + position.saturating_sub(passed)).min(end);
        let (from, to) = (within(wanted.start), within(wanted.end));
        passed += end - start;
        (from < to).then_some((block, from, to))
    };
    stream.iter().filter_map(overlap).collect()
}

/// How far each stream has come after that many records. The next record always comes from the
/// stream with the most left, and of several from the first.
fn positions(lengths: &[u64], records: u64) -> Vec<u64> {
    let above = |level: u64| -> u64 { lengths.iter().map(|n| n.saturating_sub(level)).sum() };
    let (mut low, mut level) = (0, lengths.iter().copied().max().unwrap_or(0));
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

/// One rank's streams of the `line`. Ranks differ by one record at most, and take turns from epoch
/// to epoch at having one more.
pub fn deal(line: &Stream, count: u64, epoch: u64, rank: u64, world_size: u64) -> Vec<Stream> {
    let total = length(line);
    // In bit-reversed order, neighbouring streams come from distant parts of the line.
    let part = |number: u64| {
        let place = number
            .reverse_bits()
            .unbounded_shr(u64::BITS - count.ilog2());
        total * place / count..total * (place + 1) / count
    };
    let parts: Vec<_> = (0..count).map(part).collect();
    let lengths: Vec<_> = parts.iter().map(|part| part.end - part.start).collect();
    // As if the records of all epochs were handed to the ranks in turn.
    let (world_size, first) = (
        u128::from(world_size),
        u128::from(epoch) * u128::from(total),
    );
    let [from, to] = [rank, rank + 1].map(u128::from).map(|ranks| {
        let below = |end: u128| end / world_size * ranks + (end % world_size).min(ranks);
        positions(
            &lengths,
            (below(first + u128::from(total)) - below(first)) as u64,
        )
    });
    let own = |(k, part): (usize, &Range<u64>)| cut(line, part.start + from[k]..part.start + to[k]);
    let streams = parts.iter().enumerate().map(own);
    streams.filter(|stream| !stream.is_empty()).collect()
}
