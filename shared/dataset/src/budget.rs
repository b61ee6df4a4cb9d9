//! Divides a job's `--memory` among the file decoder, the threads' buffers, the longest record and
//! a shuffle's piles.

use std::path::Path;

use zwerm_proto::Failure;
use zwerm_proto::units::show_size;

use crate::error::{Result, failed, usage_error};

const MIN_MEMORY: u64 = 32 << 20;
/// The memory that the program takes before it reads anything.
const PROGRAM_BYTES: u64 = 12 << 20;
/// A decoder must leave at least this much for the rest of the job, and at least a quarter of all.
const MIN_USABLE: u64 = 12 << 20;
/// Memory beyond this is not used, since it would not make a job faster.
const MAX_MEMORY: u64 = 4 << 30;
const MIN_PIECE: usize = 32 << 10;
const MAX_PIECE: usize = 256 << 10;
/// A thread's memory, in pieces: it holds the raw input, the encoded payloads, their spans, and a
/// write buffer.
const PIECES_HELD: usize = 16;

#[derive(Clone, Copy)]
pub struct Budget {
    pub threads: usize,
    /// How much input a thread reads at a time.
    pub piece_bytes: usize,
    /// The size limit of a record. Only one thread at a time holds a record that is longer than a
    /// piece.
    pub max_record_bytes: usize,
    /// The size of the piles' buffers. The piles that are being sorted may take as much again.
    pub pile_bytes: usize,
}

/// Builds the error for a file whose decoder needs `needed` bytes, with the `--memory` that would
/// be enough.
pub fn too_little_memory(file: &Path, what: &str, needed: u64) -> Failure {
    let with_reserve = needed.saturating_add(PROGRAM_BYTES);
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
    /// Fails if `memory` is too little for any job.
    pub fn check(memory: u64) -> Result<()> {
        if memory < MIN_MEMORY {
            let given = show_size(memory);
            return Err(usage_error(format!(
                "--memory is {given}, and a job needs at least 32MiB"
            )));
        }
        Ok(())
    }

    /// The most that a file's decoder may use. `memory` must have passed [`Self::check`].
    pub fn for_decoder(memory: u64) -> u64 {
        memory - PROGRAM_BYTES - MIN_USABLE.max(memory / 4)
    }

    /// `decoder` is the memory that the most demanding file needs, and must be within
    /// [`Self::for_decoder`].
    pub fn new(memory: u64, decoder: u64, threads: Option<usize>) -> Self {
        let usable = ((memory - decoder).min(MAX_MEMORY) - PROGRAM_BYTES) as usize;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // A quarter goes to the threads' pieces, and twice three eighths to a shuffle's piles.
        let for_pieces = usable / 4 / PIECES_HELD;
        let threads = threads.unwrap_or(cores).clamp(1, for_pieces / MIN_PIECE);
        Self {
            threads,
            piece_bytes: (for_pieces / threads).min(MAX_PIECE),
            max_record_bytes: memory.min(MAX_MEMORY) as usize / 16,
            pile_bytes: usable / 8 * 3,
        }
    }
}
