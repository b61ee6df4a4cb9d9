//! How a job's memory is divided between its decoder, its threads, its longest record and a shuffle's piles.

use std::path::Path;

use zwerm_proto::Failure;
use zwerm_proto::units::show_size;

use crate::{Result, failed, wrong};

const MIN_MEMORY: u64 = 32 << 20;
/// The program itself.
const RESERVE: u64 = 12 << 20;
/// What a decoder must leave for the rest, besides a quarter of all.
const MIN_USABLE: u64 = 12 << 20;
/// Beyond this, more memory gains nothing.
const MAX_MEMORY: u64 = 4 << 30;
const MIN_PIECE: usize = 32 << 10;
const MAX_PIECE: usize = 256 << 10;
/// A thread holds its piece as it was read and as payloads, with their spans, and one write.
const PIECES_HELD: usize = 16;

#[derive(Clone, Copy)]
pub struct Budget {
    pub threads: usize,
    /// What a thread reads at once.
    pub piece: usize,
    /// The longest record. Only one thread at a time holds one that is longer than a piece.
    pub record: usize,
    /// For the piles' buffers, and as much again for those that are being sorted.
    pub piles: usize,
}

/// For a file of which the decoder must hold `needed` bytes at once.
pub fn too_little_memory(file: &Path, what: &str, needed: u64) -> Failure {
    let with_reserve = needed.saturating_add(RESERVE);
    let enough =
        (with_reserve.saturating_add(MIN_USABLE)).max(with_reserve.div_ceil(3).saturating_mul(4));
    failed(format!(
        "cannot read {}: {what} would take up to {}, which needs --memory {}MiB",
        file.display(),
        show_size(needed),
        enough.div_ceil(1 << 20)
    ))
}

impl Budget {
    pub fn check(memory: u64) -> Result<()> {
        if memory < MIN_MEMORY {
            let given = show_size(memory);
            return Err(wrong(format!(
                "--memory is {given}, and a job needs at least 32MiB"
            )));
        }
        Ok(())
    }

    /// The most that a source's decoder may hold, of memory that has passed `check`.
    pub fn for_decoder(memory: u64) -> u64 {
        memory - RESERVE - MIN_USABLE.max(memory / 4)
    }

    /// `decoder` is what the most demanding source takes, and no more than `for_decoder`.
    pub fn new(memory: u64, decoder: u64, threads: Option<usize>) -> Self {
        let usable = ((memory - decoder).min(MAX_MEMORY) - RESERVE) as usize;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let for_pieces = usable / 4 / PIECES_HELD;
        let threads = threads.unwrap_or(cores).clamp(1, for_pieces / MIN_PIECE);
        Self {
            threads,
            piece: (for_pieces / threads).min(MAX_PIECE),
            record: memory.min(MAX_MEMORY) as usize / 16,
            piles: usable / 8 * 3,
        }
    }
}
