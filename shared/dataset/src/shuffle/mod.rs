//! A uniform shuffle in bounded memory, as an external sort by random keys.
//!
//! Each record gets a key from the seed and its index, and the output is the records in key order.
//! So it depends on neither the threads nor the memory. Records are partitioned into *piles* by
//! their keys' leading bits, and each pile is then sorted in memory. A pile that is too large for
//! that is partitioned again.

mod piles;
mod scratch;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use self::piles::{Pile, Piles, records};
pub use self::scratch::Scratch;
use crate::Control;
use crate::budget::Budget;
use crate::error::Result;
use crate::format::{Batch, RecordWriter};
use crate::input::Destination;
use crate::order::ShuffleKeys;
use crate::pipeline::{self, Size, Stages};

pub struct Shuffle<'a> {
    pub seed: u64,
    pub budget: Budget,
    pub scratch: &'a Scratch,
    pub writer: &'a RecordWriter,
    pub target: &'a Path,
    pub control: &'a Control,
}

/// Gives each incoming record its key, and adds it to its pile.
pub struct Partitioner<'a> {
    keys: ShuffleKeys,
    count: AtomicU64,
    piles: Piles<'a>,
}

impl Destination for Partitioner<'_> {
    fn reserve(&self, batch: &Batch) -> u64 {
        self.count.fetch_add(batch.spans.len() as u64, Relaxed)
    }

    fn accept(&self, first: u64, batch: &Batch, _: &mut Vec<u8>) -> Result<()> {
        for (number, payload) in (first..).zip(batch.iter()) {
            self.piles.add(self.keys.of(number), payload)?;
        }
        Ok(())
    }
}

impl Shuffle<'_> {
    /// Shuffles the records that `feed` sends to the partitioner, and writes them out.
    pub fn run(&self, feed: impl FnOnce(&Partitioner) -> Result<()>) -> Result<()> {
        let mut buffers = vec![0; self.budget.pile_bytes];
        let partitioner = Partitioner {
            keys: ShuffleKeys::new(&[self.seed]),
            count: AtomicU64::new(0),
            piles: Piles::new(&mut buffers, 0, self.scratch),
        };
        feed(&partitioner)?;
        let total = Some(partitioner.piles.bytes());
        let target = self.target.display();
        self.control.gauge.begin("writing", target, total);
        if self.scratch.is_unused() {
            return self.write_sorted(&partitioner.piles.into_memory_piles());
        }
        let piles = partitioner.piles.spill()?;
        drop(buffers);
        self.write_sorted(&piles)
    }

    /// Sorts and writes the piles in order, as many at once as memory allows.
    fn write_sorted(&self, piles: &[Pile]) -> Result<()> {
        let memory = self.budget.pile_bytes as u64;
        for group in piles.chunk_by(|a, b| a.sort_memory().max(b.sort_memory()) <= memory) {
            let largest = group.iter().map(Pile::sort_memory).max().unwrap_or(0);
            if largest > memory {
                self.write_sorted(&self.split(&group[0])?)?;
                continue;
            }
            let sort_pipeline = SortPipeline {
                shuffle: self,
                piles: group,
                next: Mutex::new(0..group.len()),
            };
            let threads = (memory / largest.max(1)).min(self.budget.threads as u64);
            pipeline::run(&sort_pipeline, threads as usize)?;
        }
        Ok(())
    }

    /// Partitions a pile that is too large to sort, by its keys' next bits.
    fn split(&self, pile: &Pile) -> Result<Vec<Pile<'static>>> {
        let mut buffers = vec![0; self.budget.pile_bytes];
        let mut extent = Vec::new();
        let piles = Piles::new(&mut buffers, pile.bits, self.scratch);
        let mut extents = self.scratch.reader(&pile.spilled)?;
        extent.extend_from_slice(pile.tail);
        loop {
            for (key, span) in records(&extent) {
                piles.add(key, &extent[span])?;
            }
            self.control.advance(0)?;
            let Some(length) = extents.next_length() else {
                return piles.spill();
            };
            extent.resize(length, 0);
            extents.read(&mut extent)?;
            extent.truncate(length - scratch::LINK_BYTES);
        }
    }
}

/// Loads and sorts piles in parallel, and reserves their places in the output in order.
struct SortPipeline<'a> {
    shuffle: &'a Shuffle<'a>,
    piles: &'a [Pile<'a>],
    next: Mutex<std::ops::Range<usize>>,
}

/// A record's key, and where its payload is in the pile's bytes.
struct SortEntry {
    key: u64,
    start: u32,
    length: u32,
}

#[derive(Default)]
struct SortedPile {
    pile: usize,
    bytes: Vec<u8>,
    order: Vec<SortEntry>,
    reservation: u64,
    buffer: Vec<u8>,
}

impl Stages for SortPipeline<'_> {
    type Piece = SortedPile;

    fn fetch(&self, piece: &mut SortedPile) -> Result<Option<Size>> {
        let Some(pile) = self.next.lock().next() else {
            return Ok(None);
        };
        piece.pile = pile;
        Ok(Some(Size::Usual))
    }

    fn work(&self, piece: &mut SortedPile) -> Result<()> {
        let pile = &self.piles[piece.pile];
        pile.load(self.shuffle.scratch, &mut piece.bytes)?;
        let found = records(&piece.bytes).map(|(key, span)| SortEntry {
            key,
            start: span.start as u32,
            length: span.len() as u32,
        });
        piece.order.clear();
        piece.order.reserve_exact(pile.records as usize);
        piece.order.extend(found);
        piece.order.sort_unstable_by_key(|entry| entry.key);
        Ok(())
    }

    fn take_turn(&self, piece: &mut SortedPile) -> Result<()> {
        piece.reservation =
            (self.shuffle.writer).reserve(piece.order.iter().map(|entry| entry.length as usize));
        Ok(())
    }

    fn finish(&self, piece: &mut SortedPile) -> Result<()> {
        let payload = |&SortEntry { start, length, .. }: &SortEntry| {
            &piece.bytes[start as usize..(start + length) as usize]
        };
        let payloads = piece.order.iter().map(payload);
        (self.shuffle.writer).write(piece.reservation, payloads, &mut piece.buffer)?;
        self.shuffle.control.advance(piece.bytes.len() as u64)
    }
}
