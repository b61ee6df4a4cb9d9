//! Records with their keys, by the keys' next bits. A pile's buffer goes to scratch when it is full.

use std::ops::Range;

use parking_lot::Mutex;

use super::scratch::{Extent, LINK, Scratch};
use crate::Result;

/// A record's key and length.
const HEADER: usize = 12;
/// What sorting needs for each record.
const SORTING: u64 = 16;
const MIN_BUFFER: usize = 64 << 10;
const MAX_BITS: u32 = 10;

#[derive(Clone, Copy, Default)]
pub struct Pile<'a> {
    /// The first bits, which all its keys share.
    pub bits: u32,
    pub records: u64,
    bytes: u64,
    pub last: Option<Extent>,
    /// The records that are not in scratch.
    pub tail: &'a [u8],
}

struct Growing<'a> {
    pile: Pile<'static>,
    buffer: &'a mut [u8],
    used: usize,
}

pub struct Piles<'a> {
    /// The bits that earlier piles have used, and those that these do.
    bits: (u32, u32),
    piles: Vec<Mutex<Growing<'a>>>,
    scratch: &'a Scratch,
}

/// Each one's key, and where its payload is.
pub fn records(bytes: &[u8]) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (key, rest) = bytes.get(end..)?.split_first_chunk()?;
        let start = end + HEADER;
        end = start + u32::from_le_bytes(*rest.first_chunk()?) as usize;
        (end <= bytes.len()).then_some((u64::from_le_bytes(*key), start..end))
    })
}

impl Pile<'_> {
    /// The memory that sorting it takes.
    pub fn cost(&self) -> u64 {
        self.bytes + SORTING * self.records
    }

    pub fn load(&self, scratch: &Scratch, into: &mut Vec<u8>) -> Result<()> {
        let (length, mut end, mut next) = (self.bytes as usize, self.tail.len(), self.last);
        into.reserve_exact((length + LINK).saturating_sub(into.len()));
        into.resize(length + LINK, 0);
        into[..end].copy_from_slice(self.tail);
        while let Some(extent) = next {
            let room = into.get_mut(end..end + extent.length());
            next = scratch.read(extent, room.ok_or_else(|| scratch.damaged())?)?;
            end += extent.length() - LINK;
        }
        into.truncate(length);
        (end == length)
            .then_some(())
            .ok_or_else(|| scratch.damaged())
    }
}

impl Growing<'_> {
    fn flush(&mut self, scratch: &Scratch) -> Result<()> {
        if self.used > 0 {
            let full = &self.buffer[..std::mem::take(&mut self.used)];
            self.pile.last = Some(scratch.write([full, &[]], self.pile.last)?);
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
        let growing = buffers.map(|buffer| Growing {
            pile,
            buffer,
            used: 0,
        });
        Self {
            bits: (used_bits, bits),
            piles: growing.map(Mutex::new).collect(),
            scratch,
        }
    }

    pub fn add(&self, key: u64, payload: &[u8]) -> Result<()> {
        let index = (key << self.bits.0) >> (u64::BITS - self.bits.1);
        let (growing, size) = (
            &mut *self.piles[index as usize].lock(),
            HEADER + payload.len(),
        );
        let mut header = [0; HEADER];
        header[..8].copy_from_slice(&key.to_le_bytes());
        header[8..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        growing.pile.records += 1;
        growing.pile.bytes += size as u64;
        if size > growing.buffer.len() {
            growing.pile.last = Some(self.scratch.write([&header, payload], growing.pile.last)?);
            return Ok(());
        } else if growing.used + size > growing.buffer.len() {
            growing.flush(self.scratch)?;
        }
        let place = &mut growing.buffer[growing.used..][..size];
        place[..HEADER].copy_from_slice(&header);
        place[HEADER..].copy_from_slice(payload);
        growing.used += size;
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.piles
            .iter()
            .map(|growing| growing.lock().pile.bytes)
            .sum()
    }

    /// With their tails still in the buffers.
    pub fn in_place(self) -> Vec<Pile<'a>> {
        let pile = |Growing { pile, buffer, used }: Growing<'a>| Pile {
            tail: &buffer[..used],
            ..pile
        };
        self.piles
            .into_iter()
            .map(Mutex::into_inner)
            .map(pile)
            .collect()
    }

    /// All in scratch, so that the buffers can be freed.
    pub fn put_away(self) -> Result<Vec<Pile<'static>>> {
        let all = self.piles.into_iter().map(Mutex::into_inner);
        all.map(|mut growing| growing.flush(self.scratch).map(|()| growing.pile))
            .collect()
    }
}
