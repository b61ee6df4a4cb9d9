//! The piles of a shuffle. Each collects the records whose keys share some leading bits, and spills
//! its buffer to a scratch file when that is full.

use std::ops::Range;

use parking_lot::Mutex;

use super::scratch::{Chains, LINK_BYTES, Scratch};
use crate::error::Result;

/// In a pile, each payload follows its key (a u64) and its length (a u32).
const KEYED_HEADER: usize = 12;
/// The size of a record's entry in the array that is sorted.
const SORT_BYTES_PER_RECORD: u64 = 16;
const MIN_BUFFER: usize = 64 << 10;
/// One pass partitions by at most this many bits.
const MAX_BITS: u32 = 10;

#[derive(Clone, Copy, Default)]
pub struct Pile<'a> {
    /// The number of leading bits that all its keys share.
    pub bits: u32,
    pub records: u64,
    bytes: u64,
    /// The records that are in scratch.
    pub spilled: Chains,
    /// The records that are not in scratch.
    pub tail: &'a [u8],
}

/// A pile that is still being filled.
struct PileBuffer<'a> {
    pile: Pile<'static>,
    buffer: &'a mut [u8],
    used: usize,
}

pub struct Piles<'a> {
    /// The number of leading bits that earlier passes have partitioned by.
    used_bits: u32,
    /// The number of further bits that select one of these piles.
    bits: u32,
    piles: Vec<Mutex<PileBuffer<'a>>>,
    scratch: &'a Scratch,
}

/// Yields the key and the payload's range of each record in a pile's bytes.
pub fn records(bytes: &[u8]) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (key, rest) = bytes.get(end..)?.split_first_chunk()?;
        let start = end + KEYED_HEADER;
        end = start + u32::from_le_bytes(*rest.first_chunk()?) as usize;
        (end <= bytes.len()).then_some((u64::from_le_bytes(*key), start..end))
    })
}

impl Pile<'_> {
    /// The memory that sorting this pile takes.
    pub fn sort_memory(&self) -> u64 {
        self.bytes + SORT_BYTES_PER_RECORD * self.records
    }

    /// Reads all of the pile's records into `into`.
    pub fn load(&self, scratch: &Scratch, into: &mut Vec<u8>) -> Result<()> {
        let length = self.bytes as usize;
        let mut end = self.tail.len();
        let mut extents = scratch.reader(&self.spilled)?;
        into.reserve_exact((length + LINK_BYTES).saturating_sub(into.len()));
        into.resize(length + LINK_BYTES, 0);
        into[..end].copy_from_slice(self.tail);
        while let Some(extent_bytes) = extents.next_length() {
            let room = into.get_mut(end..end + extent_bytes);
            extents.read(room.ok_or_else(|| scratch.damaged())?)?;
            end += extent_bytes - LINK_BYTES;
        }
        into.truncate(length);
        (end == length)
            .then_some(())
            .ok_or_else(|| scratch.damaged())
    }
}

impl PileBuffer<'_> {
    fn flush(&mut self, scratch: &Scratch) -> Result<()> {
        if self.used > 0 {
            let full = &self.buffer[..std::mem::take(&mut self.used)];
            scratch.write([full, &[]], &mut self.pile.spilled)?;
        }
        Ok(())
    }
}

impl<'a> Piles<'a> {
    pub fn new(buffers: &'a mut [u8], used_bits: u32, scratch: &'a Scratch) -> Self {
        let bits = (buffers.len() / MIN_BUFFER).ilog2().min(MAX_BITS);
        let pile = Pile {
            bits: used_bits + bits,
            ..Pile::default()
        };
        let buffers = buffers.chunks_exact_mut(buffers.len() >> bits);
        let buffered = buffers.map(|buffer| PileBuffer {
            pile,
            buffer,
            used: 0,
        });
        Self {
            used_bits,
            bits,
            piles: buffered.map(Mutex::new).collect(),
            scratch,
        }
    }

    pub fn add(&self, key: u64, payload: &[u8]) -> Result<()> {
        let index = (key << self.used_bits) >> (u64::BITS - self.bits);
        let buffered = &mut *self.piles[index as usize].lock();
        let size = KEYED_HEADER + payload.len();
        let mut header = [0; KEYED_HEADER];
        header[..8].copy_from_slice(&key.to_le_bytes());
        header[8..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        buffered.pile.records += 1;
        buffered.pile.bytes += size as u64;
        if size > buffered.buffer.len() {
            return (self.scratch).write([&header, payload], &mut buffered.pile.spilled);
        } else if buffered.used + size > buffered.buffer.len() {
            buffered.flush(self.scratch)?;
        }
        let place = &mut buffered.buffer[buffered.used..][..size];
        place[..KEYED_HEADER].copy_from_slice(&header);
        place[KEYED_HEADER..].copy_from_slice(payload);
        buffered.used += size;
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.piles
            .iter()
            .map(|buffered| buffered.lock().pile.bytes)
            .sum()
    }

    /// Finishes the piles without spilling what is in their buffers.
    pub fn into_memory_piles(self) -> Vec<Pile<'a>> {
        let pile = |PileBuffer { pile, buffer, used }: PileBuffer<'a>| Pile {
            tail: &buffer[..used],
            ..pile
        };
        self.piles
            .into_iter()
            .map(Mutex::into_inner)
            .map(pile)
            .collect()
    }

    /// Finishes the piles, and spills everything, so that the buffers can be freed.
    pub fn spill(self) -> Result<Vec<Pile<'static>>> {
        let all = self.piles.into_iter().map(Mutex::into_inner);
        all.map(|mut buffered| buffered.flush(self.scratch).map(|()| buffered.pile))
            .collect()
    }
}
