//! How a job's memory is divided between its threads, its longest record and a shuffle's piles.

use zwerm_proto::units::show_size;

use crate::{Result, wrong};

const MIN_MEMORY: u64 = 32 << 20;
/// The program itself.
const RESERVE: u64 = 12 << 20;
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
        let threads = threads.unwrap_or(cores).clamp(1, for_pieces / MIN_PIECE);
        Ok(Self {
            threads,
            piece: (for_pieces / threads).min(MAX_PIECE),
            record: memory as usize / 16,
            piles: usable / 8 * 3,
        })
    }
}
