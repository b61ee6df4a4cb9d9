//! The CPM block format: an index, and data files of blocks of records.

pub mod checksums;
mod index;
mod packing;
mod scanner;

pub use self::checksums::{BlockSum, CHECKSUMS, Checksums};
pub use self::index::{Entry, INDEX, Index, check_name};
pub use self::packing::{Framing, Packer};
pub use self::scanner::{Records, Scanner, open_file};

pub const DEFAULT_BLOCK_SIZE: u64 = 16 << 20;
pub const MAX_BLOCK_SIZE: u64 = 1 << 30;
const MARKER: u8 = 0x1f;
/// A record's marker and length.
const HEADER: usize = 5;
/// What a block needs beside one payload: a header, and a zero at the end.
pub const OVERHEAD: u64 = HEADER as u64 + 1;

/// Payloads that lie in one buffer.
#[derive(Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    pub spans: Vec<std::ops::Range<u32>>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.spans.clear();
    }

    /// The bytes from `start` on become a record.
    pub fn close(&mut self, start: usize) {
        self.spans.push(start as u32..self.bytes.len() as u32);
    }

    pub fn get(&self, index: usize) -> &[u8] {
        let span = &self.spans[index];
        &self.bytes[span.start as usize..span.end as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        (0..self.spans.len()).map(|index| self.get(index))
    }
}
