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
use zwerm_proto::units::show_size;

use self::piles::{Pile, Piles, records};
pub use self::scratch::Scratch;
use crate::format::{Batch, Packer};
use crate::input::Destination;
use crate::order::Keys;
use crate::pipeline::{self, Size, Stages};
use crate::{Control, Result, wrong};

const MIN_MEMORY: u64 = 32 << 20;
/// The program itself.
const RESERVE: u64 = 12 << 20;
/// Beyond this, more memory gains nothing.
const MAX_MEMORY: u64 = 4 << 30;
const PIECES: (usize, usize) = (32 << 10, 256 << 10);
/// A thread holds its piece as it was read and as payloads, with their spans, and one write.
const PIECES_HELD: usize = 16;

/// How a job's memory is divided.
#[derive(Clone, Copy)]
pub struct Budget {
    pub threads: usize,
    /// What a thread reads at once.
    pub piece: usize,
    /// The longest record. Only one thread at a time holds one that is longer than a piece.
    pub record: usize,
    /// For the piles' buffers, and as much again for those that are being sorted.
    piles: usize,
}

impl Budget {
    pub fn new(memory: u64, threads: Option<usize>) -> Result<Self> {
        if memory < MIN_MEMORY {
            let given = show_size(memory);
            return Err(wrong(format!(
                "--memory is {given}, and a job needs at least 32MiB"
            )));
        }
        let memory = memory.min(MAX_MEMORY);
        let usable = (memory - RESERVE) as usize;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let for_pieces = usable / 4 / PIECES_HELD;
        let threads = threads.unwrap_or(cores).clamp(1, for_pieces / PIECES.0);
        Ok(Self {
            threads,
            piece: (for_pieces / threads).min(PIECES.1),
            record: memory as usize / 16,
            piles: usable / 8 * 3,
        })
    }
}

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

impl Destination for Packer {
    fn claim(&self, batch: &Batch) -> u64 {
        self.claim(batch.iter().map(<[u8]>::len))
    }

    fn accept(&self, claim: u64, batch: &Batch, buffer: &mut Vec<u8>) -> Result<()> {
        self.write(claim, batch.iter(), buffer)
    }
}
