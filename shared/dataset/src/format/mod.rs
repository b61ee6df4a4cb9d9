//! The CPM block format. A dataset is a folder with an index (`meta.bin`) and data files.
//!
//! A data file is a series of fixed-size blocks. A block holds whole records, and then at least one
//! zero of padding. A record is a marker byte, a little-endian u32 length, and a payload, which is
//! usually a pickle.

pub mod checksum_file;
mod checksums;
mod entry;
mod index;
mod scanner;
mod writer;

pub use self::checksum_file::CHECKSUMS;
pub use self::checksums::{BlockChecksum, Checksums};
pub use self::entry::FileEntry;
pub use self::index::{INDEX, Index, check_name};
pub use self::scanner::{FileReader, Scanner, open_file};
pub use self::writer::{Framing, RecordWriter};

pub const DEFAULT_BLOCK_SIZE: u64 = 16 << 20;
pub const MAX_BLOCK_SIZE: u64 = 1 << 30;
const RECORD_MARKER: u8 = 0x1f;
/// The size of a record's length field.
const LENGTH_BYTES: u64 = 4;
/// The size of a record's marker and length.
const RECORD_HEADER: usize = 5;
/// The bytes that a block needs beside its only payload: a record header, and one zero of padding.
pub const BLOCK_OVERHEAD: u64 = RECORD_HEADER as u64 + 1;

/// Several payloads in one buffer. `spans` gives each one's range in `bytes`.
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

    /// Makes the bytes from `start` to the end of the buffer a record.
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
