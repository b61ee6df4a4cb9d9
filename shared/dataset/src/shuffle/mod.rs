//! A uniform shuffle in bounded memory.
//!
//! Each record gets a key from the seed and its number, and the output is the records in the keys'
//! order, so neither threads nor memory change it. The records are dealt to piles by their keys'
//! first bits, and each pile is sorted in memory. One that is too large is dealt out again.

mod piles;
mod scratch;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use self::piles::{Pile, Piles, records};
pub use self::scratch::Scratch;
use crate::budget::Budget;
use crate::format::{Batch, Packer};
use crate::input::Destination;
use crate::order::Keys;
use crate::pipeline::{self, Size, Stages};
use crate::{Control, Result};

pub struct Shuffle<'a> {
    pub seed: u64,
    pub budget: Budget,
    pub scratch: &'a Scratch,
    pub packer: &'a Packer,
    pub target: &'a Path,
    pub control: &'a Control,
}

/// Gives the records their keys, and deals them.
pub struct Dealer<'a> {
    keys: Keys,
    count: AtomicU64,
    piles: Piles<'a>,
}

impl Destination for Dealer<'_> {
    fn claim(&self, batch: &Batch) -> u64 {
        self.count.fetch_add(batch.spans.len() as u64, Relaxed)
    }

    fn accept(&self, first: u64, batch: &Batch, _: &mut Vec<u8>) -> Result<()> {
        let mut numbered = (first..).zip(batch.iter());
        numbered.try_for_each(|(number, payload)| self.piles.add(self.keys.of(number), payload))
    }
}

impl Shuffle<'_> {
    pub fn run(&self, feed: impl FnOnce(&Dealer) -> Result<()>) -> Result<()> {
        let mut buffers = vec![0; self.budget.piles];
        let dealer = Dealer {
            keys: Keys::new(&[self.seed]),
            count: AtomicU64::new(0),
            piles: Piles::new(&mut buffers, 0, self.scratch),
        };
        feed(&dealer)?;
        let (total, target) = (Some(dealer.piles.bytes()), self.target.display());
        self.control.gauge.begin("writing", target, total);
        if self.scratch.is_unused() {
            return self.drain(&dealer.piles.in_place());
        }
        let piles = dealer.piles.put_away()?;
        drop(buffers);
        self.drain(&piles)
    }

    fn drain(&self, piles: &[Pile]) -> Result<()> {
        let room = self.budget.piles as u64;
        for group in piles.chunk_by(|a, b| a.cost().max(b.cost()) <= room) {
            let largest = group.iter().map(Pile::cost).max().unwrap_or(0);
            if largest > room {
                self.drain(&self.split(&group[0])?)?;
                continue;
            }
            let sorting = Sorting {
                shuffle: self,
                piles: group,
                next: Mutex::new(0..group.len()),
            };
            let threads = (room / largest.max(1)).min(self.budget.threads as u64);
            pipeline::run(&sorting, threads as usize)?;
        }
        Ok(())
    }

    fn split(&self, pile: &Pile) -> Result<Vec<Pile<'static>>> {
        let (mut buffers, mut extent) = (vec![0; self.budget.piles], Vec::new());
        let (piles, mut next) = (Piles::new(&mut buffers, pile.bits, self.scratch), pile.last);
        extent.extend_from_slice(pile.tail);
        loop {
            records(&extent).try_for_each(|(key, span)| piles.add(key, &extent[span]))?;
            self.control.advance(0)?;
            let Some(place) = next else {
                return piles.put_away();
            };
            extent.resize(place.length(), 0);
            next = self.scratch.read(place, &mut extent)?;
            extent.truncate(place.length() - scratch::LINK);
        }
    }
}

struct Sorting<'a> {
    shuffle: &'a Shuffle<'a>,
    piles: &'a [Pile<'a>],
    next: Mutex<std::ops::Range<usize>>,
}

#[derive(Default)]
struct Sorted {
    pile: usize,
    bytes: Vec<u8>,
    /// Each record's key, start and length.
    order: Vec<(u64, u32, u32)>,
    claim: u64,
    buffer: Vec<u8>,
}

impl Stages for Sorting<'_> {
    type Piece = Sorted;

    fn fetch(&self, piece: &mut Sorted) -> Result<Option<Size>> {
        let next = self.next.lock().next();
        Ok(next.inspect(|&pile| piece.pile = pile).map(|_| Size::Usual))
    }

    fn work(&self, piece: &mut Sorted) -> Result<()> {
        let pile = &self.piles[piece.pile];
        pile.load(self.shuffle.scratch, &mut piece.bytes)?;
        let found = records(&piece.bytes).map(|(key, s)| (key, s.start as u32, s.len() as u32));
        piece.order.clear();
        piece.order.reserve_exact(pile.records as usize);
        piece.order.extend(found);
        piece.order.sort_unstable_by_key(|record| record.0);
        Ok(())
    }

    fn take_turn(&self, piece: &mut Sorted) -> Result<()> {
        piece.claim = (self.shuffle.packer).claim(piece.order.iter().map(|r| r.2 as usize));
        Ok(())
    }

    fn finish(&self, piece: &mut Sorted) -> Result<()> {
        let payload = |&(_, start, length): &(u64, u32, u32)| {
            &piece.bytes[start as usize..(start + length) as usize]
        };
        let payloads = piece.order.iter().map(payload);
        (self.shuffle.packer).write(piece.claim, payloads, &mut piece.buffer)?;
        self.shuffle.control.advance(piece.bytes.len() as u64)
    }
}
